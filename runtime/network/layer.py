"""One layer as ops: a mixer and then a feed-forward. Decode, prefill and calibration differ only in how they mix."""

from collections.abc import Iterable, Iterator

from torch import Tensor

from orbitquant.kernels.cache import Cache
from orbitquant.kernels.experts import Blend
from orbitquant.kernels.host import release_freed_memory
from orbitquant.kernels.matmul import Combine
from orbitquant.kernels.op import Op
from orbitquant.runtime.families.layer_specs import (
    AttentionSpec,
    ExpertsSpec,
    LayerSpec,
    MlpSpec,
    ProjectionSpec,
    RecurrenceSpec,
)
from orbitquant.runtime.network.convolution import Convolution
from orbitquant.runtime.network.experts import Experts, ExpertsLike, Router
from orbitquant.runtime.network.mixers import AttentionMixer, Mixer, MixTokens, PromptSpan, RecurrentMixer
from orbitquant.runtime.network.positions import PositionTables
from orbitquant.runtime.network.projection import LoadedNorm, Loader, Projection, ProjectionLike, joined_bias
from orbitquant.runtime.network.streams import NgramInputs, Streams
from orbitquant.runtime.network.workspace import Workspace


class Layer:
    """A layer's weights on a back end, and the ops that take the residual stream through them.

    Calibration overrides the three `_load` methods, to put in projections that it can observe.
    """

    def __init__(self, spec: LayerSpec, loader: Loader, tables: PositionTables) -> None:
        self.spec = spec
        # The mixer comes first, since attention may take the keys' part out of this bias.
        qkv_bias = joined_bias(spec.qkv, loader)
        self.mixer: Mixer
        if isinstance(spec.mixer, AttentionSpec):
            self.mixer = AttentionMixer(spec.mixer, loader, tables, qkv_bias)
        elif isinstance(spec.mixer, RecurrenceSpec):
            self.mixer = RecurrentMixer(spec.mixer, loader)
        else:
            self.mixer = Convolution(spec.mixer, loader)

        self.projections = {
            spec.qkv: self._load_projection(spec.qkv, loader, qkv_bias),
            spec.out: self._load_projection(spec.out, loader),
        }
        if spec.index_projection:
            self.projections[spec.index_projection] = self._load_projection(spec.index_projection, loader)
        if spec.own_input:
            for projection in spec.own_input.projections:
                self.projections[projection] = self._load_projection(projection, loader)
        if spec.mlp:
            self.projections |= self._load_mlp(spec.mlp, loader)

        self.streams: Streams | None = None
        if spec.streams:
            self.projections |= {each: self._load_projection(each, loader) for each in spec.streams.projections}
            self.streams = Streams(spec.streams, loader, self.projections)
        # With streams, a sublayer's result takes the place of its input, and a hyper-connection adds it to them.
        self._combine = Combine.STORE if spec.streams else Combine.ADD

        post_norms = [projection.post_norm for projection in self.projections]
        self.router: Router | None = None
        self.experts: ExpertsLike | None = None
        if spec.experts:
            self.router = Router(spec.experts, loader)
            self.experts = self._load_experts(spec.experts, loader)
            post_norms += spec.experts.post_norms
        self._post_norms = {norm: LoadedNorm(norm, loader) for norm in post_norms if norm}
        self._output_scale = float(loader.vector(spec.scalar)) if spec.scalar else 1.0

    @property
    def attention(self) -> AttentionMixer:
        """The layer's mixer, in a model that is known to have only attention."""
        assert isinstance(self.mixer, AttentionMixer)
        return self.mixer

    @property
    def state_owners(self) -> list[RecurrentMixer | Convolution]:
        """Its parts that remember a state for each sequence."""
        owners = [] if isinstance(self.mixer, AttentionMixer) else [self.mixer]
        if self.streams and self.streams.convolution:
            owners.append(self.streams.convolution)
        return owners

    def matrix_bytes(self, *, chosen_only: bool) -> int:
        """The size of the layer's matrices. With `chosen_only`, only the experts that one row reads count."""
        total = sum(each.nbytes for each in self.projections.values() if isinstance(each, Projection))
        if self.spec.experts and self.router and isinstance(self.experts, Experts):
            expert_bytes = self.experts.nbytes
            if chosen_only:
                expert_bytes = expert_bytes * self.spec.experts.chosen // len(self.spec.experts.mlps)
            total += self.router.matrix.nbytes + expert_bytes
        return total

    def ops(
        self,
        residual: Tensor,
        work: Workspace,
        mix: MixTokens,
        own_input: Tensor | None = None,
        ngram_inputs: NgramInputs | None = None,
    ) -> Iterator[Op]:
        """Yields the ops that update the residual [rows, residual width] in place.

        `own_input` is this layer's columns of `LayerInputs`, in a model that has them. The ops overwrite it.
        """
        mixed = work.floats("mixed", self.spec.out.inputs)
        if self.streams is None:
            yield from self._mixer_ops(residual, mixed, work, mix)
            yield from self._feed_forward_ops(residual, mixed, work, own_input)
            return
        hidden = residual[:, : self.spec.out.outputs]
        mixer_gates = work.floats("mixer's gates", self.streams.spec.count**2)
        yield from self.streams.before_mixer(residual, mixer_gates, work, ngram_inputs)
        yield from self._mixer_ops(hidden, mixed, work, mix)
        yield from self.streams.before_feed_forward(residual, mixer_gates, work)
        yield from self._feed_forward_ops(hidden, mixed, work, own_input)
        yield from self.streams.before_head(residual, work)

    def _mixer_ops(self, residual: Tensor, mixed: Tensor, work: Workspace, mix: MixTokens) -> Iterator[Op]:
        """Yields the ops that fill `mixed`, and that add its projection to the residual unless the MLP is parallel."""
        spec = self.spec
        qkv = work.floats("qkv", spec.mixer_inputs)
        yield from self.projections[spec.qkv].ops(residual, qkv[:, : spec.qkv.outputs], work)
        yield from self._index_projection_ops(residual, qkv, work)
        yield from mix(qkv, mixed, work)
        if not spec.parallel:
            yield from self._add_to(residual, spec.out, mixed, work)

    def _index_projection_ops(self, x: Tensor, qkv: Tensor, work: Workspace) -> Iterator[Op]:
        """Yields the ops that fill the last columns of `qkv` with an indexer's queries and key, if there is one."""
        spec = self.spec
        if spec.index_projection:
            yield from self.projections[spec.index_projection].ops(x, qkv[:, spec.qkv.outputs :], work)

    def _feed_forward_ops(
        self, residual: Tensor, mixed: Tensor, work: Workspace, own_input: Tensor | None
    ) -> Iterator[Op]:
        spec = self.spec
        # The layer's output scale is folded into whichever op writes the residual last.
        feed_forward_scale = 1.0 if spec.own_input else self._output_scale
        if spec.experts:
            yield from self._expert_ops(spec.experts, residual, work, feed_forward_scale)
        elif spec.mlp:
            inner = work.floats("inner", spec.mlp.up.outputs)
            yield from self.projections[spec.mlp.up].ops(residual, inner, work)
            if spec.parallel:  # The MLP has now read the same residual as the mixer did.
                yield from self._add_to(residual, spec.out, mixed, work)
            yield from self._add_to(residual, spec.mlp.down, inner, work, feed_forward_scale)

        if spec.own_input:
            assert own_input is not None
            yield from self.projections[spec.own_input.up].ops(residual, own_input, work, Combine.MULTIPLY)
            yield from self._add_to(residual, spec.own_input.down, own_input, work, self._output_scale)

    def caching_ops(
        self, rows: Tensor, residual: Tensor, cache: Cache, chunk: PromptSpan | None, work: Workspace
    ) -> Iterator[Op]:
        """Yields just the ops that cache the keys and values of the layer's input, residual [rows, residual width]."""
        if self.streams:
            yield from self.streams.before_mixer(
                residual, work.floats("mixer's gates", self.streams.spec.count**2), work
            )
        x = residual[:, : self.spec.qkv.inputs]
        qkv = work.floats("qkv", self.spec.mixer_inputs)
        projection = self.projections[self.spec.qkv]
        assert isinstance(projection, Projection)
        yield from projection.ops_from(self.attention.first_key_column, x, qkv[:, : self.spec.qkv.outputs], work)
        yield from self._index_projection_ops(x, qkv, work)
        yield from self.attention.caching_ops(rows, cache, chunk, qkv, work)

    def _expert_ops(self, spec: ExpertsSpec, residual: Tensor, work: Workspace, scale: float) -> Iterator[Op]:
        """Yields the feed-forward of a layer with experts, and with any dense MLP beside them."""
        assert self.router and self.experts
        width = residual.shape[1]
        routing = self.router.routing(work)
        router_logits = work.floats("router", self.router.matrix.rows)
        results = work.for_slots(spec.chosen).floats("results", width)
        yield from self.router.ops(residual, router_logits, work)
        yield from self.experts.ops(residual, routing, results, work)

        mlp = self.spec.mlp
        if mlp is None:
            yield Blend(results, routing, residual, accumulate=True)
            return

        inner = work.floats("inner", mlp.up.outputs)
        yield from self.projections[mlp.up].ops(residual, inner, work)
        if spec.shared_gate:
            # The MLP is a shared expert, weighted by the router's last logit.
            shared = work.floats("sublayer", width)
            yield from self.projections[mlp.down].ops(inner, shared, work)
            accumulate = self._combine is Combine.ADD
            yield Blend(results, routing, residual, accumulate, shared=shared, shared_logits=router_logits[:, -1:])
        elif spec.post_norms:
            # The MLP and the experts have a norm each, and their sum has a third.
            assert mlp.down.post_norm
            experts_norm, total_norm = spec.post_norms
            dense = work.floats("sublayer", width)
            blended = work.floats("blended", width)
            total = work.floats("total", width)
            yield from self.projections[mlp.down].ops(inner, dense, work)
            yield Blend(results, routing, blended, accumulate=False)
            yield self._post_norms[mlp.down.post_norm].op(dense, total)
            yield self._post_norms[experts_norm].op(blended, total, accumulate=True)
            yield self._post_norms[total_norm].op(total, residual, accumulate=True, out_scale=scale)
        else:
            yield from self._add_to(residual, mlp.down, inner, work)
            yield Blend(results, routing, residual, accumulate=True)

    def _add_to(
        self, residual: Tensor, projection: ProjectionSpec, x: Tensor, work: Workspace, scale: float = 1.0
    ) -> Iterator[Op]:
        """Yields the ops that add the projection of x to the residual. A post-norm then scales the sum by `scale`."""
        if projection.post_norm is None:
            yield from self.projections[projection].ops(x, residual, work, self._combine)
            return
        result = work.floats("sublayer", projection.outputs)
        yield from self.projections[projection].ops(x, result, work)
        yield self._post_norms[projection.post_norm].op(result, residual, accumulate=True, out_scale=scale)

    def _load_projection(self, spec: ProjectionSpec, loader: Loader, bias: Tensor | None = None) -> ProjectionLike:
        return Projection(spec, loader, bias)

    def _load_mlp(self, spec: MlpSpec, loader: Loader) -> dict[ProjectionSpec, ProjectionLike]:
        """Loads an MLP, with the up projection's rows in the order of the down projection's rotation.

        That spares every step the permutation of its widest row, and changes no bit.
        """
        down = Projection(spec.down, loader, permuted_input=True)
        up = Projection(spec.up, loader, output_order=down.input_order)
        return {spec.up: up, spec.down: down}

    def _load_experts(self, spec: ExpertsSpec, loader: Loader) -> ExpertsLike:
        return Experts(spec, loader)


def load_layers(specs: Iterable[LayerSpec], loader: Loader, tables: PositionTables) -> list[Layer]:
    """Loads the layers in turn, and gives each one's temporary copies back to the system."""
    layers = []
    for spec in specs:
        layers.append(Layer(spec, loader, tables))
        release_freed_memory()
    return layers
