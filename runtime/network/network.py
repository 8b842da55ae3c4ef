"""A model's weights on a back end. It holds no state of any request."""

from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING

from torch import Tensor

from orbitquant.formats.checkpoint import Stack
from orbitquant.kernels.embed import Embed
from orbitquant.kernels.matrix import Matrix
from orbitquant.kernels.op import Op
from orbitquant.kernels.rms_quant import Mixing
from orbitquant.method.weights import Weight
from orbitquant.runtime.families.architecture import Architecture, LayerInputsSpec
from orbitquant.runtime.network.head import Head
from orbitquant.runtime.network.layer import Layer, load_layers
from orbitquant.runtime.network.mixers import MixTokens
from orbitquant.runtime.network.ngram_table import NgramTable
from orbitquant.runtime.network.positions import PositionTables
from orbitquant.runtime.network.projection import LoadedNorm, Loader, Projection, ProjectionLike, rotation_and_scales
from orbitquant.runtime.network.spans import NO_SPANS, SpanInputs, Tower
from orbitquant.runtime.network.streams import NgramInputs
from orbitquant.runtime.network.workspace import Workspace

if TYPE_CHECKING:
    from orbitquant.runtime.network.draft_head import DraftHead


class Embedding:
    """Looks tokens up in a table, and undoes the basis that the table is stored in."""

    def __init__(self, weight: Weight, table: Matrix, scale: float, positions: Tensor | None = None) -> None:
        """`table` is the weight as the back end holds it. For a tied embedding that is the head's matrix.

        `positions` is a table of learned position embeddings [positions, width], as GPT-2 has.
        """
        rotation, channel_scales = rotation_and_scales(weight)
        self.table = table
        self._positions = positions
        self._mixing = Mixing.of(rotation, scale / channel_scales, None, table.device)

    @classmethod
    def of_tokens(cls, architecture: Architecture, weight: Weight, table: Matrix, loader: Loader) -> "Embedding":
        """The embedding that starts the residual stream, with the architecture's scale and any learned positions."""
        positions = loader.vector(architecture.position_table) if architecture.position_table else None
        return cls(weight, table, architecture.embedding_scale, positions)

    def op(self, rows: Tensor, out: Tensor) -> Embed:
        """The op that writes the embeddings of the rows' tokens to out [rows, width]."""
        return Embed(rows, self.table, self._mixing, out, self._positions)


class LayerInputs:
    """Gives each layer an input of its own, from a second table and from the token's embedding."""

    def __init__(self, spec: LayerInputsSpec, loader: Loader, weight: Weight, projection: ProjectionLike) -> None:
        table = loader.matrix(Stack((spec.table,)), [weight])
        self.embedding = Embedding(weight, table, spec.norm.width**0.5)
        self.projection = projection
        self._norm = LoadedNorm(spec.norm, loader)

    def ops(self, rows: Tensor, embedded: Tensor, out: Tensor, work: Workspace) -> Iterator[Op]:
        """Yields the ops that fill out [rows, layers * input width], given the tokens' embeddings [rows, width]."""
        input_width = self._norm.spec.width
        projected = work.floats("projected", out.shape[1])
        yield self.embedding.op(rows, out)
        yield from self.projection.ops(embedded, projected, work)
        yield self._norm.op(
            projected.view(-1, input_width), out.view(-1, input_width), accumulate=True, out_scale=0.5**0.5
        )


def _load_head_and_embedding(architecture: Architecture, loader: Loader, selective: bool) -> tuple[Head, Embedding]:
    weight = loader.checkpoint.outline(architecture.head.linears[0])
    head = Head(architecture, weight, loader, selective=selective)
    if architecture.tied:
        table = head.table
    else:
        weight = loader.checkpoint.outline(architecture.embedding)
        table = loader.matrix(Stack((architecture.embedding,)), [weight])
    return head, Embedding.of_tokens(architecture, weight, table, loader)


def _load_layer_inputs(spec: LayerInputsSpec | None, loader: Loader) -> LayerInputs | None:
    if spec is None:
        return None
    return LayerInputs(spec, loader, loader.checkpoint.outline(spec.table), Projection(spec.projection, loader))


class Network:
    """A model's embedding, layers and head on a back end. Caches and recurrent states belong to its callers."""

    def __init__(
        self,
        architecture: Architecture,
        loader: Loader,
        max_length: int,
        *,
        selective_head: bool = False,
        tables_on_demand: bool = False,
    ) -> None:
        """With `tables_on_demand`, whoever runs a position must first call `tables.fill`, as the paged cache does."""
        self.architecture = architecture
        self.backend = loader.backend
        self.max_length = max_length
        # Stands for all that decides its bits, so that its cache can be kept on disk. Whoever loads it may set this.
        self.identity: str | None = None
        self.quantizes_activations = loader.activations.quantizer != "none"
        # The largest tensors load first, when their temporary copies add least to the peak memory.
        self.head, self.embedding = _load_head_and_embedding(architecture, loader, selective_head)
        self.layer_inputs = _load_layer_inputs(architecture.layer_inputs, loader)
        self.tables = PositionTables(max_length, self.backend.device, on_demand=tables_on_demand)
        self.layers = load_layers(architecture.layers, loader, self.tables)
        self.ngram_tables = {
            layer: NgramTable(layer.spec.streams.ngrams.table, loader.checkpoint)
            for layer in self.layers
            if layer.spec.streams and layer.spec.streams.ngrams
        }
        # Whoever loads it may set these two, before it is first run.
        self.draft_head: DraftHead | None = None
        self.tower: Tower | None = None

    def ops(
        self,
        rows: Tensor,
        residual: Tensor,
        work: Workspace,
        mixing: Callable[[Layer], MixTokens],
        spans: SpanInputs = NO_SPANS,
        ngram_inputs: Mapping[Layer, NgramInputs] = MappingProxyType({}),
    ) -> Iterator[list[Op]]:
        """Yields the ops from the rows' tokens to the residual [rows, residual width], a list for each layer.

        The first list begins with the embedding. `mixing` binds a layer's mixer to the caller's cache or state.
        """
        embedded = residual[:, : self.architecture.width]
        embedding_ops: list[Op] = [self.embedding.op(rows, embedded), *spans.overwriting_ops(embedded)]
        own_inputs: tuple[Tensor | None, ...] = (None,) * len(self.layers)
        if self.layer_inputs:
            inputs = work.floats("layer inputs", self.layer_inputs.embedding.table.columns)
            embedding_ops += self.layer_inputs.ops(rows, residual, inputs, work)
            own_inputs = inputs.chunk(len(self.layers), dim=1)
        for index, (layer, own_input) in enumerate(zip(self.layers, own_inputs, strict=True)):
            layer_ops = layer.ops(residual, work, mixing(layer), own_input, ngram_inputs.get(layer))
            yield [*embedding_ops, *layer_ops, *spans.adding_ops(index, residual)]
            embedding_ops = []

    def layer_bytes(self, *, chosen_only: bool = False) -> int:
        """The size of all layers' matrices. With `chosen_only`, only the experts that one row reads count."""
        return sum(layer.matrix_bytes(chosen_only=chosen_only) for layer in self.layers)
