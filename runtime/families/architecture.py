"""A model as data: what each layer computes, and from which tensors. A family only fills this in."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, is_dataclass, replace
from enum import Enum
from typing import Any, TypeVar

import torch
from torch import Tensor

from orbitquant.formats.checkpoint import Linear
from orbitquant.formats.mxfp4 import Mxfp4Part  # noqa: F401 - A remembered description finds its types here.
from orbitquant.kernels.matmul import Activation, ClampedGate
from orbitquant.kernels.rms_quant import Norm

Spec = TypeVar("Spec")
Shapes = dict[str, tuple[int, ...]]  # By the name of the tensor.
MTP_PREFIX = "mtp."  # The names of a multi-token prediction layer's tensors begin with it.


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
        return shapes | _joined_shapes([self.norm, self.post_norm])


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
    block_size: int
    budget: int  # The most positions in the chosen blocks. Those of a query's own, unfinished block come on top.
    query_norm: NormSpec
    key_norm: NormSpec

    @property
    def most_chosen(self) -> int:
        """The most complete blocks that a query attends to."""
        return self.budget // self.block_size

    def shapes(self) -> Shapes:
        return _joined_shapes([self.query_norm, self.key_norm])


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
        return sinks | _joined_shapes([self.query_norm, self.key_norm, self.indexer])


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
        return shapes | _joined_shapes([self.router_norm, *self.post_norms])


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
        return _joined_shapes([self.query_norm, self.key_norm, self.convolution_norm, self.convolution])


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
        shapes = _joined_shapes([self.ngrams, *(connection.norm for connection in self.connections)])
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
        return scalar | _joined_shapes([*self.projections, self.mixer, self.experts, self.streams])


@dataclass(frozen=True)
class LayerInputsSpec:
    """An input for each layer: a slice of the token's row in a second table, and one of its projected embedding."""

    table: Linear
    projection: ProjectionSpec
    norm: NormSpec  # Of each slice of the projection.
    span_token: int = 0  # The row of the table that an image's tokens read.


@dataclass(frozen=True)
class DraftHeadSpec:
    """Layers that guess the token after next, from a token's embedding and the model's hidden state before that token.

    They are either one MTP layer, which has a cache of its own, or an assistant's, which read the model's.
    """

    fusion: ProjectionSpec  # From [embedding | hidden state] to the layers' width, or else from one stream to one.
    layers: tuple[LayerSpec, ...]
    norm: NormSpec | None  # After the layers, unless they have streams.
    embedding_norm: NormSpec | None = None  # Both come before the fusion.
    hidden_norm: NormSpec | None = None
    # Makes the hidden state for the next guess from the normalized result. Without it, that result is the state.
    feedback: ProjectionSpec | None = None
    # With streams, the hidden state is all of those. This then projects the embedding, which is added to each.
    embedding_projection: ProjectionSpec | None = None

    @property
    def state_size(self) -> int:
        """The width of the model's hidden state."""
        streams = self.layers[0].streams
        return streams.count * self.fusion.inputs if streams else self.fusion.inputs // 2

    @property
    def has_cache(self) -> bool:
        return any(isinstance(layer.mixer, AttentionSpec) and layer.mixer.stores for layer in self.layers)

    @property
    def outer_projections(self) -> tuple[ProjectionSpec, ...]:
        """Those before and after the layers."""
        return tuple(filter(None, (self.fusion, self.embedding_projection, self.feedback)))

    def linears(self) -> Iterator[Linear]:
        for projection in self.outer_projections:
            yield from projection.linears
        for layer in self.layers:
            for projection in layer.projections:
                yield from projection.linears

    def shapes(self) -> Shapes:
        return _joined_shapes([self.embedding_norm, self.hidden_norm, *self.outer_projections, *self.layers, self.norm])


def _joined_shapes(parts: Iterable[Any]) -> Shapes:
    """The shapes of all these specs, any of which may be None."""
    shapes: Shapes = {}
    for part in parts:
        if part:
            shapes |= part.shapes()
    return shapes


@dataclass(frozen=True)
class Architecture:
    """A whole model: its embedding, its layers and its head, and how a folder may name their tensors."""

    embedding: Linear  # [vocabulary, width]
    layers: tuple[LayerSpec, ...]
    head: ProjectionSpec  # A tied head names the embedding.
    context: int  # The most positions that the model supports.
    embedding_scale: float = 1.0
    position_table: str | None = None  # A tensor [context, width] of learned positions.
    softcap: float = 0.0  # If set, the logits become softcap * tanh(logits / softcap).
    rope_switch: int | None = None  # The longest sequence that uses LongRoPE's short factors.
    layer_inputs: LayerInputsSpec | None = None
    prefixes: dict[str, str] = field(default_factory=dict)  # Maps other prefixes of tensor names to ours.
    suffixes: dict[str, str] = field(default_factory=dict)  # Likewise.
    ignored_tensors: str = r".*\.rotary_emb\.inv_freq"  # Matches the tensors that may be left unread.
    # Layers that the decode step does not run, but that are stored and quantized with it: YuE2's acoustic ones.
    extra_layers: tuple[LayerSpec, ...] = ()
    extra_shapes: Shapes = field(default_factory=dict)  # Of further tensors that belong to those layers.
    draft_head: DraftHeadSpec | None = None
    tower_weights: int | None = None  # A low estimate of their number, or None if the config has no vision tower.
    is_assistant: bool = False  # It drafts for another model, and has only its draft head and the table for its logits.
    makes_songs: bool = False  # Otherwise it makes text.
    is_encoder: bool = False  # Transformers builds and runs it, so only its sizes are described, and no layers.

    @property
    def width(self) -> int:
        return self.embedding.inputs

    @property
    def residual_width(self) -> int:
        """The width of a row between layers. It begins with the embedding, and in the end with the hidden state."""
        return self.layers[0].residual_width if self.layers else self.width

    @property
    def ngram_tables(self) -> list[NgramTableSpec]:
        return [layer.streams.ngrams.table for layer in self.layers if layer.streams and layer.streams.ngrams]

    @property
    def vocabulary(self) -> int:
        return self.embedding.outputs

    @property
    def tied(self) -> bool:
        return self.head.linears[0].name == self.embedding.name

    @property
    def tables(self) -> set[Linear]:
        """The matrices that have a row for each token."""
        tables = {self.embedding, *self.head.linears}
        if self.layer_inputs:
            tables.add(self.layer_inputs.table)
        return tables

    @property
    def index_linears(self) -> set[Linear]:
        """The matrices of the indexers, which never have fewer than 8 bits."""
        projections = filter(None, (layer.index_projection for layer in self.stored_layers))
        return {linear for projection in projections for linear in projection.linears}

    @property
    def has_two_way_spans(self) -> bool:
        return any(isinstance(layer.mixer, AttentionSpec) and layer.mixer.two_way_spans for layer in self.layers)

    @property
    def stored_layers(self) -> tuple[LayerSpec, ...]:
        """All layers of a checkpoint, also those that a decode step does not run."""
        draft_layers = self.draft_head.layers if self.draft_head else ()
        return (*self.layers, *self.extra_layers, *draft_layers)

    def linears(self) -> Iterator[Linear]:
        """Every weight matrix, with a tied table once."""
        if not self.tied:
            yield self.embedding
        if self.layer_inputs:
            yield from (self.layer_inputs.table, *self.layer_inputs.projection.linears)
        for layer in (*self.layers, *self.extra_layers):
            for projection in layer.projections:
                yield from projection.linears
        if self.draft_head:
            yield from self.draft_head.linears()
        yield from self.head.linears

    def linears_of_a_step(self) -> Iterator[Linear]:
        """The matrices that one token goes through, if it chooses the first experts."""
        if self.layer_inputs:
            yield from self.layer_inputs.projection.linears
        for layer in self.layers:
            experts = layer.experts
            if experts:
                experts = replace(experts, mlps=experts.mlps[: experts.chosen])
            for projection in replace(layer, experts=experts).projections:
                yield from projection.linears
        yield from self.head.linears

    def shapes(self) -> Shapes:
        """The shape of every tensor except the matrices of `linears`, by name."""
        shapes = _joined_shapes([self.head, self.draft_head]) | self.extra_shapes
        if self.layer_inputs:
            shapes |= self.layer_inputs.norm.shapes()
        for layer in (*self.layers, *self.extra_layers):
            shapes |= layer.shapes()
        if self.position_table:
            shapes[self.position_table] = (self.context, self.width)
        return shapes

    def last_writer_like(self, attention: AttentionSpec) -> int | None:
        """The index of the last layer that stores keys for attention with this window, if any does."""
        for index in reversed(range(len(self.layers))):
            mixer = self.layers[index].mixer
            if isinstance(mixer, AttentionSpec) and mixer.stores and mixer.window == attention.window:
                return index
        return None

    def with_head(self, linear: Linear) -> "Architecture":
        """The same model with another matrix as its head."""
        return replace(self, head=replace(self.head, linears=(linear,)))

    def without_draft_head(self) -> "Architecture":
        """The same model, which leaves any MTP layer unread."""
        if self.draft_head is None:
            return self
        return replace(self, draft_head=None, ignored_tensors=rf"{self.ignored_tensors}|{re.escape(MTP_PREFIX)}.*")

    def canonical_name(self, name: str) -> str:
        """Our name for a tensor that a folder stores under this one."""
        name = name.removeprefix("module.").replace("_orig_mod.", "")  # Left by DataParallel and torch.compile.
        for theirs, ours in self.prefixes.items():
            if name.startswith(theirs):
                name = ours + name.removeprefix(theirs)
                break
        for theirs, ours in self.suffixes.items():
            if name.endswith(theirs):
                return name.removesuffix(theirs) + ours
        return name


def with_norms_adding_one(architecture: Architecture) -> Architecture:
    """The same model, but every norm other than a recurrence's own adds 1 to its weight."""

    def adding_one(part: Any) -> Any:
        if isinstance(part, NormSpec):
            return replace(part, adds_one=True)
        return part if isinstance(part, RecurrenceSpec) else None

    return _rebuilt(architecture, adding_one)


def renamed(spec: Spec, old_prefix: str, new_prefix: str) -> Spec:
    """The same spec, for tensors that lie under another module."""

    def moved(part: Any) -> str | None:
        if isinstance(part, str) and part.startswith(old_prefix):
            return new_prefix + part.removeprefix(old_prefix)
        return None

    return _rebuilt(spec, moved)


def _rebuilt(spec: Spec, replacement: Callable[[Any], Any]) -> Spec:
    """A copy of a spec, in which every part is replaced for which `replacement` gives something other than None."""

    def rebuild(part: Any) -> Any:
        replaced = replacement(part)
        if replaced is not None:
            return replaced
        if isinstance(part, tuple):
            return tuple(map(rebuild, part))
        if not is_dataclass(part) or isinstance(part, type | RopeSpec):  # A RopeSpec is known by its identity.
            return part
        return replace(part, **{name: rebuild(value) for name, value in vars(part).items()})

    rebuilt: Spec = rebuild(spec)
    return rebuilt
