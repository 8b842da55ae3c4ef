"""A layer as data: what each of its parts computes, and from which tensors."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from orbitquant.formats.checkpoint import Linear
from orbitquant.kernels.limits import BLOCK_POSITIONS
from orbitquant.kernels.matmul import Activation, ClampedGate
from orbitquant.kernels.rms_quant import Norm

Shapes = dict[str, tuple[int, ...]]  # By the name of the tensor.


@dataclass(frozen=True)
class NormSpec:
    """A module with a weight [width], and a bias too if it is a LayerNorm."""

    name: str
    width: int
    eps: float
    kind: Norm = Norm.RMS
    adds_one: bool = False  # The norm multiplies by 1 + weight.
    weight_name: str = "weight"

    def shapes(self) -> Shapes:
        shapes: Shapes = {f"{self.name}.{self.weight_name}": (self.width,)}
        if self.kind is Norm.LAYER:
            shapes[f"{self.name}.bias"] = (self.width,)
        return shapes


@dataclass(frozen=True)
class ProjectionSpec:
    """Linear modules that read the same input, and whose outputs are concatenated."""

    linears: tuple[Linear, ...]
    norm: NormSpec | None = None  # Applied to the input.
    activation: Activation = Activation.NONE
    gated: bool = False  # The result is activation(first half) * second half.
    post_norm: NormSpec | None = None  # Applied to the result, before it joins the residual stream.
    scale: float = 1.0  # Multiplies the result, before any activation.
    alternating: int = 0  # If set, the first module's rows alternate between so many queries and as many gates.

    def row_order(self) -> Tensor | slice:
        """The order in which the result has the modules' rows: any gates first, and then the rest as they are."""
        if not self.alternating:
            return slice(None)
        rows = torch.arange(self.outputs)
        first_outputs = self.linears[0].outputs
        queries, gates = rows[:first_outputs].view(-1, 2, self.alternating).unbind(1)
        return torch.cat([gates.flatten(), queries.flatten(), rows[first_outputs:]])

    @property
    def is_mxfp4(self) -> bool:
        """Whether the source has its matrices in MXFP4, so that they are never rounded."""
        return self.linears[0].mxfp4 is not None

    @property
    def inputs(self) -> int:
        return self.linears[0].inputs

    @property
    def outputs(self) -> int:
        rows = sum(linear.outputs for linear in self.linears)
        return rows // 2 if self.gated else rows

    def shapes(self) -> Shapes:
        """The shape of every tensor except the weight matrices, by name."""
        shapes: Shapes = {f"{linear.name}.bias": (linear.outputs,) for linear in self.linears if linear.bias}
        return shapes | joined_shapes([self.norm, self.post_norm])


@dataclass(frozen=True, eq=False)
class RopeSpec:
    """Rotary position embedding. Layers that have the same object share one table of angles."""

    frequencies: Tensor  # float32 [pairs]
    amplitude: float = 1.0
    long_frequencies: Tensor | None = None  # For sequences longer than Architecture.rope_switch.
    # For each pair, whether it turns by an image token's time (0), row (1) or column (2). Empty if all go by position.
    axes: tuple[int, ...] = ()


@dataclass(frozen=True)
class IndexerSpec:
    """Chooses the blocks of positions that a query attends to, by the mean of a small key of each of their tokens."""

    heads: int  # Of its queries. There is one head of keys.
    head_size: int
    budget: int  # The most positions in the chosen blocks. Those of a query's own, unfinished block come on top.
    query_norm: NormSpec
    key_norm: NormSpec

    @property
    def most_chosen(self) -> int:
        """The most complete blocks that a query attends to."""
        return self.budget // BLOCK_POSITIONS

    def shapes(self) -> Shapes:
        return joined_shapes([self.query_norm, self.key_norm])


@dataclass(frozen=True)
class AttentionSpec:
    """Causal attention, in which each key and value head serves a group of query heads."""

    heads: int
    kv_heads: int
    head_size: int
    rope: RopeSpec
    scale: float  # Multiplies the scores.
    window: int = 0  # The positions that a query sees, or 0 for all.
    query_norm: NormSpec | None = None  # As wide as a head, or as the whole projection.
    key_norm: NormSpec | None = None
    norm_values: bool = False  # Each value head gets an RMS norm without a weight.
    keys_as_values: bool = False  # The keys' projection gives the values too.
    gated: bool = False  # The projection begins with gates, whose sigmoid multiplies the result.
    gates_heads: bool = False  # Those gates are one for each head, rather than for each element.
    query_growth: tuple[float, int] | None = None  # (b, n): queries grow by 1 + b ln(1 + position // n).
    shared_cache: str | None = None  # Layers that name the same have one cache.
    stores: bool = True  # Otherwise it has only queries, and reads what the last layer of that name has stored.
    first_key: int = 0  # Later queries do not see the positions before it.
    two_way_spans: bool = False  # The tokens of an image also see its later ones.
    sinks: str | None = None  # A tensor [heads]: for each, a score that joins the softmax without a value.
    indexer: IndexerSpec | None = None  # Its layer then has an `index_projection`.

    @property
    def gate_width(self) -> int:
        """The number of gates with which the projection begins."""
        if not self.gated:
            return 0
        return self.heads if self.gates_heads else self.heads * self.head_size

    def shapes(self) -> Shapes:
        sinks: Shapes = {self.sinks: (self.heads,)} if self.sinks else {}
        return sinks | joined_shapes([self.query_norm, self.key_norm, self.indexer])


@dataclass(frozen=True)
class RecurrenceSpec:
    """Mamba-2 or gated DeltaNet. `name` is the module that has the convolution and the constants."""

    name: str
    delta_rule: bool  # True for DeltaNet.
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    taps: int  # Of the convolution.
    norm: NormSpec
    convolution_bias: bool = False
    silu_gate: bool = True  # Otherwise the output's gate is a sigmoid.

    @property
    def channels(self) -> int:
        """The width of the convolution, which covers the queries, the keys and the values."""
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size

    def shapes(self) -> Shapes:
        own: Shapes = {"dt_bias": (self.heads,), "A_log": (self.heads,)}
        if not self.delta_rule:
            own["D"] = (self.heads,)
        own["conv1d.weight"] = (self.channels, 1, self.taps)
        if self.convolution_bias:
            own["conv1d.bias"] = (self.channels,)
        return {f"{self.name}.{name}": shape for name, shape in own.items()} | self.norm.shapes()


@dataclass(frozen=True)
class ConvolutionSpec:
    """A causal convolution of each channel on its own.

    As a mixer it lies between two gates, and the projection gives the inner gates, the outer gates and its input.
    """

    weight: str  # A tensor [channels, 1, taps].
    channels: int
    taps: int
    dilation: int = 1

    @property
    def state_size(self) -> int:
        return (self.taps - 1) * self.dilation * self.channels

    def shapes(self) -> Shapes:
        return {self.weight: (self.channels, 1, self.taps)}


@dataclass(frozen=True)
class MlpSpec:
    """Two projections in a row. The first has the activation."""

    up: ProjectionSpec
    down: ProjectionSpec

    @property
    def projections(self) -> tuple[ProjectionSpec, ...]:
        return self.up, self.down


@dataclass(frozen=True)
class ExpertsSpec:
    """Gated MLPs of one shape behind one norm, of which a router chooses a few for each token."""

    mlps: tuple[MlpSpec, ...]
    chosen: int  # The number of experts for each token.
    router: str  # A tensor [experts, width].
    router_norm: NormSpec | None
    # The tensors [experts, outputs, inputs] that a source may have instead: of the gate and up matrices, and the down.
    fused: tuple[str, str]
    may_be_transposed: bool = False  # Some sources have both of those as [experts, inputs, outputs].
    interleaved: bool = False  # They always are transposed, and the first has gate and up columns in turn.
    biases: tuple[str, str] | None = None  # The tensors [experts, outputs] of those two, with their order of outputs.
    clamp: ClampedGate | None = None  # Takes the place of the MLPs' activation.
    among_chosen: bool = True  # The softmax that weighs the experts covers only the chosen ones.
    router_scale: float = 1.0
    router_bias: str | None = None  # A tensor [experts].
    scale: float = 1.0  # Multiplies the result.
    expert_scales: str | None = None  # A tensor [experts] that multiplies each one's.
    shared_gate: str | None = None  # A tensor [1, width] whose sigmoid weighs the layer's MLP.
    post_norms: tuple[NormSpec, ...] = ()  # None, or one for the experts' sum and one for that and the MLP's result.

    def shapes(self) -> Shapes:
        width = self.mlps[0].up.inputs
        shapes: Shapes = {self.router: (len(self.mlps), width)}
        if self.biases:
            up_bias, down_bias = self.biases
            shapes[up_bias] = (len(self.mlps), 2 * self.mlps[0].up.outputs)
            shapes[down_bias] = (len(self.mlps), width)
        if self.router_bias:
            shapes[self.router_bias] = (len(self.mlps),)
        if self.expert_scales:
            shapes[self.expert_scales] = (len(self.mlps),)
        if self.shared_gate:
            shapes[self.shared_gate] = (1, width)
        return shapes | joined_shapes([self.router_norm, *self.post_norms])


@dataclass(frozen=True)
class NgramTableSpec:
    """A table with a row for each hash of a token's latest 2 to `ngram_size` tokens. `name` is its module."""

    name: str
    ngram_size: int
    heads_per_ngram: int  # So many hashes are taken of each n-gram, and each has a part of the table.
    width: int  # Of the rows of all a token's hashes together.
    rows: int
    end_id: int  # No n-gram reaches across it, and it stands for the tokens that one lacks.


@dataclass(frozen=True)
class NgramsSpec:
    """Adds the embeddings of a token's n-grams to the residual streams, and then a convolution of what it has added."""

    table: NgramTableSpec
    projection: ProjectionSpec  # To a key for each stream, and one value.
    query_norm: NormSpec  # All three norms are of each stream on its own.
    key_norm: NormSpec
    convolution_norm: NormSpec
    convolution: ConvolutionSpec

    def shapes(self) -> Shapes:
        return joined_shapes([self.query_norm, self.key_norm, self.convolution_norm, self.convolution])


@dataclass(frozen=True)
class HyperConnectionSpec:
    """Merges the residual streams into a sublayer's input, and weighs that sublayer's result for each stream."""

    norm: NormSpec  # Of each stream on its own.
    mlp: MlpSpec  # Of a low rank, from the normalized streams to a logit for each of their elements.
    gate_weights: str | None  # A tensor [streams, all their elements]. The connection before the head has none.


class StreamsEntry(Enum):
    """What a layer first does with the sublayer's result that it is handed."""

    START = "start"  # It is the embedding, with which every stream starts.
    ADD = "add"  # It is added to every stream.
    GATED = "gated"  # It is added under the gates that the layer before has left.


@dataclass(frozen=True)
class StreamsSpec:
    """A layer's several residual streams, which hyper-connections join to its sublayers in the place of their norms.

    Between layers, a row is [the latest sublayer's result | the streams | the shares of that result's gates]. After the
    last layer, its first part is the hidden state, and the streams are complete.
    """

    count: int
    entry: StreamsEntry
    before_mixer: HyperConnectionSpec
    before_feed_forward: HyperConnectionSpec
    before_head: HyperConnectionSpec | None = None  # Only the last layer has it.
    ngrams: NgramsSpec | None = None  # They come first.

    @property
    def connections(self) -> tuple[HyperConnectionSpec, ...]:
        return tuple(filter(None, (self.before_mixer, self.before_feed_forward, self.before_head)))

    @property
    def projections(self) -> tuple[ProjectionSpec, ...]:
        of_ngrams = (self.ngrams.projection,) if self.ngrams else ()
        return (*of_ngrams, *(each for connection in self.connections for each in connection.mlp.projections))

    @property
    def residual_width(self) -> int:
        all_streams = self.before_mixer.norm.width
        return all_streams // self.count + all_streams + self.count**2

    def shapes(self) -> Shapes:
        shapes = joined_shapes([self.ngrams, *(connection.norm for connection in self.connections)])
        for connection in self.connections:
            if connection.gate_weights:
                shapes[connection.gate_weights] = (self.count, connection.norm.width)
        return shapes


@dataclass(frozen=True)
class LayerSpec:
    """A mixer between the projections `qkv` and `out`, and then a feed-forward: an MLP, experts, or both."""

    mixer: AttentionSpec | RecurrenceSpec | ConvolutionSpec
    qkv: ProjectionSpec
    out: ProjectionSpec
    mlp: MlpSpec | None
    experts: ExpertsSpec | None = None
    own_input: MlpSpec | None = None  # Comes last. The layer's own input multiplies the result of its `up`.
    parallel: bool = False  # The MLP reads the layer's input instead of the mixer's output.
    scalar: str | None = None  # A tensor [1] that multiplies the layer's output; needs a norm at its end.
    streams: StreamsSpec | None = None
    # Gives an indexer its queries and its key, from the input of `qkv`. It keeps 8 bits in every recipe, since coarser
    # weights would choose other blocks, which calibration cannot see.
    index_projection: ProjectionSpec | None = None

    @property
    def mixer_inputs(self) -> int:
        """The width of the rows that the mixer takes: the result of `qkv`, and then that of any `index_projection`."""
        return self.qkv.outputs + (self.index_projection.outputs if self.index_projection else 0)

    @property
    def residual_width(self) -> int:
        """The width of the rows that it takes and gives."""
        return self.streams.residual_width if self.streams else self.out.outputs

    @property
    def projections(self) -> tuple[ProjectionSpec, ...]:
        """Every projection of the layer, those of all its experts included."""
        projections = [self.qkv, self.out, *(self.streams.projections if self.streams else ())]
        if self.index_projection:
            projections.append(self.index_projection)
        expert_mlps = self.experts.mlps if self.experts else ()
        for mlp in (*expert_mlps, self.mlp, self.own_input):
            if mlp:
                projections += mlp.projections
        return tuple(projections)

    def shapes(self) -> Shapes:
        scalar: Shapes = {self.scalar: (1,)} if self.scalar else {}
        return scalar | joined_shapes([*self.projections, self.mixer, self.experts, self.streams])


def joined_shapes(parts: Iterable[Any]) -> Shapes:
    """The shapes of all these specs, any of which may be None."""
    shapes: Shapes = {}
    for part in parts:
        if part:
            shapes |= part.shapes()
    return shapes
