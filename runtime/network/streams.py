"""A layer's residual streams on a back end: its hyper-connections, and any n-gram embeddings that it adds."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from orbitquant.kernels.op import Op
from orbitquant.kernels.recurrent import GatedConvolve, States
from orbitquant.kernels.streams import Inject, Merge, Recall
from orbitquant.runtime.families.layer_specs import (
    HyperConnectionSpec,
    NgramsSpec,
    NormSpec,
    ProjectionSpec,
    StreamsEntry,
    StreamsSpec,
)
from orbitquant.runtime.network.convolution import Convolution
from orbitquant.runtime.network.projection import LoadedNorm, Loader, ProjectionLike
from orbitquant.runtime.network.workspace import Workspace


class NgramInputs(NamedTuple):
    """What a layer with n-gram embeddings needs of its caller."""

    embeddings: Tensor  # float32 [rows, the table's width]
    states: States  # Of its convolution.


class ResidualParts(NamedTuple):
    """Views of the rows between layers; see StreamsSpec."""

    hidden: Tensor  # A sublayer's input, which its result then replaces.
    streams: Tensor
    gates: Tensor

    @classmethod
    def of(cls, residual: Tensor, count: int) -> "ResidualParts":
        streams_end = residual.shape[1] - count**2
        width = streams_end // (1 + count)
        return cls(residual[:, :width], residual[:, width:streams_end], residual[:, streams_end:])


class _Update(NamedTuple):
    """A sublayer's result on its way into the streams. The fields are Inject's."""

    update: Tensor | None = None
    gates: Tensor | None = None
    starts: bool = False


class Streams:
    """Each of its methods yields the ops that leave a sublayer's input in the residual's `hidden` part.

    A sublayer's result is added to the streams by the op that normalizes them for the next one. So a hyper-connection
    takes only two ops besides its two products.
    """

    def __init__(self, spec: StreamsSpec, loader: Loader, projections: Mapping[ProjectionSpec, ProjectionLike]) -> None:
        self.spec = spec
        self._projections = projections
        norms = [connection.norm for connection in spec.connections]
        self.convolution: Convolution | None = None
        if spec.ngrams:
            norms += [spec.ngrams.query_norm, spec.ngrams.key_norm, spec.ngrams.convolution_norm]
            self.convolution = Convolution(spec.ngrams.convolution, loader)
        self._norm_weights = {norm: LoadedNorm(norm, loader).weight for norm in norms}
        self._gate_weights = {
            connection: loader.vector(connection.gate_weights) / spec.count
            for connection in spec.connections
            if connection.gate_weights
        }

    def before_mixer(
        self, residual: Tensor, mixer_gates: Tensor, work: Workspace, ngram_inputs: NgramInputs | None = None
    ) -> Iterator[Op]:
        """It fills `mixer_gates` [rows, count * count], since an op cannot write the gates that it reads."""
        spec = self.spec
        parts = ResidualParts.of(residual, spec.count)
        gates = parts.gates if spec.entry is StreamsEntry.GATED else None
        update = _Update(parts.hidden, gates, starts=spec.entry is StreamsEntry.START)
        if spec.ngrams:
            assert ngram_inputs
            yield from self._ngram_ops(spec.ngrams, parts, update, ngram_inputs, work)
            update = _Update()
        yield from self._connect(spec.before_mixer, parts, update, mixer_gates, work)

    def before_feed_forward(self, residual: Tensor, mixer_gates: Tensor, work: Workspace) -> Iterator[Op]:
        parts = ResidualParts.of(residual, self.spec.count)
        update = _Update(parts.hidden, mixer_gates)
        yield from self._connect(self.spec.before_feed_forward, parts, update, parts.gates, work)

    def before_head(self, residual: Tensor, work: Workspace) -> Iterator[Op]:
        """Yields nothing unless the layer is the last."""
        if self.spec.before_head:
            parts = ResidualParts.of(residual, self.spec.count)
            yield from self._connect(self.spec.before_head, parts, _Update(parts.hidden, parts.gates), None, work)

    def _connect(
        self,
        connection: HyperConnectionSpec,
        parts: ResidualParts,
        update: _Update,
        next_gates: Tensor | None,
        work: Workspace,
    ) -> Iterator[Op]:
        mlp = connection.mlp
        normalized = work.floats("normalized streams", connection.norm.width)
        low_rank = work.floats("low rank", mlp.up.outputs)
        logits = work.floats("streams' logits", connection.norm.width)
        gate_weights = self._gate_weights.get(connection)
        yield self._inject(parts, update, connection.norm, normalized, gate_weights, next_gates)
        yield from self._projections[mlp.up].ops(normalized, low_rank, work)
        yield from self._projections[mlp.down].ops(low_rank, logits, work)
        yield Merge(normalized, logits, parts.hidden)

    def _ngram_ops(
        self, spec: NgramsSpec, parts: ResidualParts, update: _Update, inputs: NgramInputs, work: Workspace
    ) -> Iterator[Op]:
        assert self.convolution
        all_streams = spec.query_norm.width
        queries = work.floats("normalized streams", all_streams)
        projected = work.floats("keys and value", spec.projection.outputs)
        recalled = work.floats("streams' logits", all_streams)
        yield self._inject(parts, update, spec.query_norm, queries)
        yield from self._projections[spec.projection].ops(inputs.embeddings, projected, work)
        yield Recall(
            parts.streams,
            queries,
            keys=projected[:, :all_streams],
            value=projected[:, all_streams:],
            eps=spec.key_norm.eps,
            key_weight=self._norm_weights[spec.key_norm],
            out_weight=self._norm_weights[spec.convolution_norm],
            out=recalled,
        )
        taps = self.convolution.taps
        dilation = spec.convolution.dilation
        yield GatedConvolve(inputs.states, recalled, taps, parts.streams, dilation=dilation, silu=True, accumulate=True)

    def _inject(
        self,
        parts: ResidualParts,
        update: _Update,
        norm: NormSpec,
        normalized: Tensor,
        gate_weights: Tensor | None = None,
        next_gates: Tensor | None = None,
    ) -> Inject:
        weight = self._norm_weights[norm]
        return Inject(parts.streams, self.spec.count, norm.eps, weight, normalized, *update, gate_weights, next_gates)
