"""How a draft head's layers are joined to a model: by one hidden state, or by all its residual streams."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator

from torch import Tensor

from orbitquant.kernels.op import Op
from orbitquant.kernels.streams import Inject
from orbitquant.runtime.families.architecture import DraftHeadSpec
from orbitquant.runtime.network.projection import LoadedNorm, Loader, Projection
from orbitquant.runtime.network.streams import ResidualParts
from orbitquant.runtime.network.workspace import Workspace

OpsAndResult = Generator[Op, None, Tensor]  # It yields ops, and returns the buffer that they fill.


class Link(ABC):
    """The weights and the buffers around a draft head's layers."""

    def __init__(self, spec: DraftHeadSpec, loader: Loader) -> None:
        self._spec = spec
        self._fusion = Projection(spec.fusion, loader)

    def residual(self, work: Workspace) -> Tensor:
        """The buffer that the head's layers update."""
        return work.floats("draft's residual", self._spec.layers[0].residual_width)

    @abstractmethod
    def embedding_input(self, work: Workspace) -> Tensor:
        """The buffer from which `fusion_ops` take the tokens' embeddings."""

    @abstractmethod
    def hidden_input(self, work: Workspace) -> Tensor:
        """The buffer from which `fusion_ops` take the hidden states, and in which `result_ops` leave the next."""

    @abstractmethod
    def hidden_state_ops(self, model_residual: Tensor, work: Workspace) -> OpsAndResult:
        """Gives the model's hidden states as the head takes them."""

    @abstractmethod
    def fusion_ops(self, work: Workspace) -> Iterator[Op]:
        """Yields the ops that fill the `residual` from the two inputs, which they may overwrite."""

    @abstractmethod
    def result_ops(self, work: Workspace) -> OpsAndResult:
        """Gives the input for the logits, once the layers have run."""


def link_of(spec: DraftHeadSpec, loader: Loader, final_norm: LoadedNorm | None) -> Link:
    """`final_norm` is the model's. A model with streams has none."""
    return _HiddenStateLink(spec, loader, final_norm) if final_norm else _StreamsLink(spec, loader)


class _HiddenStateLink(Link):
    """Projects a token's embedding together with the model's hidden state, which it takes after the final norm."""

    def __init__(self, spec: DraftHeadSpec, loader: Loader, final_norm: LoadedNorm) -> None:
        super().__init__(spec, loader)
        self._final_norm = final_norm
        self._feedback = Projection(spec.feedback, loader) if spec.feedback else None
        norms = filter(None, (spec.embedding_norm, spec.hidden_norm, spec.norm))
        self._norms = {norm: LoadedNorm(norm, loader) for norm in norms}

    def embedding_input(self, work: Workspace) -> Tensor:
        return self._joined(work)[:, : self._spec.state_size]

    def hidden_input(self, work: Workspace) -> Tensor:
        return self._joined(work)[:, self._spec.state_size :]

    def hidden_state_ops(self, model_residual: Tensor, work: Workspace) -> OpsAndResult:
        hidden = work.floats("normalized", self._spec.state_size)
        yield self._final_norm.op(model_residual, hidden)
        return hidden

    def fusion_ops(self, work: Workspace) -> Iterator[Op]:
        spec = self._spec
        inputs = ((spec.embedding_norm, self.embedding_input(work)), (spec.hidden_norm, self.hidden_input(work)))
        for norm, part in inputs:
            if norm:
                yield self._norms[norm].op(part, part)
        yield from self._fusion.ops(self._joined(work), self.residual(work), work)

    def result_ops(self, work: Workspace) -> OpsAndResult:
        assert self._spec.norm
        residual = self.residual(work)
        result = residual if self._feedback else self.hidden_input(work)
        yield self._norms[self._spec.norm].op(residual, result)
        if self._feedback:
            yield from self._feedback.ops(result, self.hidden_input(work), work)
        return result

    def _joined(self, work: Workspace) -> Tensor:
        return work.floats("joined", self._spec.fusion.inputs)


class _StreamsLink(Link):
    """Projects each of the model's streams, and hands the projected embedding to the layer to add to them all."""

    def __init__(self, spec: DraftHeadSpec, loader: Loader) -> None:
        super().__init__(spec, loader)
        assert spec.embedding_projection and spec.hidden_norm
        self._count = spec.state_size // spec.fusion.inputs
        self._embedding_projection = Projection(spec.embedding_projection, loader)
        self._hidden_norm = LoadedNorm(spec.hidden_norm, loader)

    def embedding_input(self, work: Workspace) -> Tensor:
        return work.floats("sublayer", self._spec.fusion.inputs)

    def hidden_input(self, work: Workspace) -> Tensor:
        return self._parts(work).streams

    def hidden_state_ops(self, model_residual: Tensor, work: Workspace) -> OpsAndResult:
        yield from ()
        return ResidualParts.of(model_residual, self._count).streams

    def fusion_ops(self, work: Workspace) -> Iterator[Op]:
        parts = self._parts(work)
        norm = self._hidden_norm
        normalized = work.floats("normalized streams", norm.spec.width)
        yield Inject(parts.streams, self._count, norm.spec.eps, norm.weight, normalized)
        for x, stream in zip(
            normalized.chunk(self._count, dim=1), parts.streams.chunk(self._count, dim=1), strict=True
        ):
            yield from self._fusion.ops(x, stream, work)
        yield from self._embedding_projection.ops(self.embedding_input(work), parts.hidden, work)

    def result_ops(self, work: Workspace) -> OpsAndResult:
        yield from ()  # The layer's last hyper-connection has done it all.
        return self._parts(work).hidden

    def _parts(self, work: Workspace) -> ResidualParts:
        return ResidualParts.of(self.residual(work), self._count)
