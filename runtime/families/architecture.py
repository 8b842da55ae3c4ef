"""A model as data: its layers, and what lies around them. A family only fills this in."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any, TypeVar

from orbitquant.formats.checkpoint import Linear
from orbitquant.runtime.families.layer_specs import (
    AttentionSpec,
    LayerSpec,
    NgramTableSpec,
    NormSpec,
    ProjectionSpec,
    RecurrenceSpec,
    RopeSpec,
    Shapes,
    joined_shapes,
)

Spec = TypeVar("Spec")
MTP_PREFIX = "mtp."  # The names of a multi-token prediction layer's tensors begin with it.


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
        return joined_shapes([self.embedding_norm, self.hidden_norm, *self.outer_projections, *self.layers, self.norm])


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
        shapes = joined_shapes([self.head, self.draft_head]) | self.extra_shapes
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
