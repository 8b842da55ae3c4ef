"""A draft head on a back end: a model's own MTP layer, or the layers of an assistant."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from orbitquant.kernels.cache import Cache
from orbitquant.kernels.op import Op
from orbitquant.kernels.recurrent import Delay, States
from orbitquant.runtime.families.architecture import Architecture, AttentionSpec, DraftHeadSpec
from orbitquant.runtime.network.head import DraftLogits
from orbitquant.runtime.network.layer import Layer, load_layers
from orbitquant.runtime.network.mixers import AttentionMixer, MixTokens, PromptSpan
from orbitquant.runtime.network.network import Network
from orbitquant.runtime.network.projection import LoadedNorm, Loader, Projection
from orbitquant.runtime.network.spans import NO_SPANS, SpanInputs
from orbitquant.runtime.network.workspace import Workspace

# An assistant's query stands one position before the model's, and its window holds one key more than the model's does.
_ASSISTANT_LOOKBACK = 2


class DraftHead:
    """Guesses the token after next. `follow_ops` come after the model's layers, and `draft_ops` make one guess.

    It takes the model's hidden states after their final norm. Its state, of `state_size` floats for each sequence, is
    the latest of them.
    """

    def __init__(self, spec: DraftHeadSpec, loader: Loader, logits: DraftLogits, model: Network) -> None:
        self.spec = spec
        self.state_size = spec.model_width
        self.logits = logits
        self.layers = load_layers(spec.layers, loader, model.tables)
        self.writers: dict[AttentionMixer, AttentionMixer] = {}  # For an assistant's layers, whose cache each reads.
        self._embedding = model.embedding
        self._final_norm = model.head.norm
        self._fusion = Projection(spec.fusion, loader)
        self._feedback = Projection(spec.feedback, loader) if spec.feedback else None
        self._norms = {
            norm: LoadedNorm(norm, loader) for norm in (spec.embedding_norm, spec.hidden_norm, spec.norm) if norm
        }

    @classmethod
    def of_model(cls, spec: DraftHeadSpec, loader: Loader, model: Network) -> "DraftHead":
        """Loads a model's own MTP layer, which shares its embedding and its head."""
        return cls(spec, loader, DraftLogits(model.architecture.head, loader, model.head), model)

    @classmethod
    def of_assistant(cls, assistant: Architecture, loader: Loader, model: Network) -> "DraftHead":
        """Loads an assistant that has been checked against the model."""
        assert assistant.draft_head
        writers = []
        layers = []
        for layer in assistant.draft_head.layers:
            assert isinstance(layer.mixer, AttentionSpec)
            index = model.architecture.last_writer_like(layer.mixer)
            assert index is not None
            writer = model.layers[index].attention
            window = layer.mixer.window + 1 if layer.mixer.window else 0
            layers.append(replace(layer, mixer=replace(layer.mixer, rope=writer.spec.rope, window=window)))
            writers.append(writer)
        spec = replace(assistant.draft_head, layers=tuple(layers))
        head = cls(spec, loader, DraftLogits(assistant.head, loader), model)
        for loaded, writer in zip(head.layers, writers, strict=True):
            loaded.attention.read_keys_of(writer)
            head.writers[loaded.attention] = writer
        return head

    @property
    def cache_layers(self) -> Sequence[Layer]:
        """Its layers that store keys and values."""
        return self.layers if self.spec.has_cache else ()

    @property
    def lookback(self) -> int:
        """How many positions it reads before a sliding window of the model."""
        return _ASSISTANT_LOOKBACK if self.writers else 0

    def follow_ops(
        self,
        states: States,
        residual: Tensor,
        work: Workspace,
        cache_of: Callable[[AttentionMixer], Cache],
        chunk: PromptSpan | None,
        spans: SpanInputs,
    ) -> Iterator[Op]:
        """Yields the ops that keep its state and its cache up to date, given the model's residual [rows, width].

        A key depends only on the layer's input, so the layer's attention and MLP need not run for that. `chunk` is
        None in a decode step.
        """
        assert self._final_norm
        hidden = work.floats("normalized", self.state_size)
        earlier_hidden = self.hidden_input(work) if self.cache_layers else work.floats("sublayer", self.state_size)
        yield self._final_norm.op(residual, hidden)
        yield Delay(states, hidden, earlier_hidden)
        for layer in self.cache_layers:
            fused = work.floats("sublayer", self.spec.fusion.outputs)
            yield from self._fusion_ops(states.rows, fused, work, spans)
            yield from layer.caching_ops(states.rows, fused, cache_of(layer.attention), chunk, work)

    def hidden_input(self, work: Workspace) -> Tensor:
        """The buffer [rows, model width] from which `draft_ops` take a hidden state, and in which they leave the next."""
        return work.floats("joined", 2 * self.state_size)[:, self.state_size :]

    def draft_ops(
        self, rows: Tensor, logits: Tensor, first_id: int, work: Workspace, mixing: Callable[[Layer], MixTokens]
    ) -> Iterator[Op]:
        """Yields the ops from the rows' tokens to the logits [rows, ids] of the tokens after them."""
        residual = work.floats("residual", self.spec.fusion.outputs)
        yield from self._fusion_ops(rows, residual, work)
        for layer in self.layers:
            yield from layer.ops(residual, work, mixing(layer))
        result = work.floats("result", residual.shape[1]) if self._feedback else self.hidden_input(work)
        yield self._norms[self.spec.norm].op(residual, result)
        if self._feedback:
            yield from self._feedback.ops(result, self.hidden_input(work), work)
        yield from self.logits.ops(result, logits, work, first_id)

    def _fusion_ops(self, rows: Tensor, out: Tensor, work: Workspace, spans: SpanInputs = NO_SPANS) -> Iterator[Op]:
        """Yields the ops from the rows' tokens and the `hidden_input` to the layers' input."""
        joined = work.floats("joined", 2 * self.state_size)
        embedded = joined[:, : self.state_size]
        yield self._embedding.op(rows, embedded)
        yield from spans.overwriting_ops(embedded)
        for norm, part in ((self.spec.embedding_norm, embedded), (self.spec.hidden_norm, self.hidden_input(work))):
            if norm:
                yield self._norms[norm].op(part, part)
        yield from self._fusion.ops(joined, out, work)
