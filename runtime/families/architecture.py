"""A model as data: what each layer computes, and from which tensors. A family only fills this in."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from torch import Tensor

from orbitquant.checkpoint import Linear
from orbitquant.kernels.matmul import Activation
from orbitquant.kernels.rms_quant import Norm


@dataclass(frozen=True)
class NormSpec:
    """A module with a weight [width], and a bias too if it is a LayerNorm."""

    name: str
    width: int
    eps: float
    kind: Norm = Norm.RMS

    def shapes(self) -> dict[str, tuple[int, ...]]:
        parts = ("weight", "bias") if self.kind is Norm.LAYER else ("weight",)
        return {f"{self.name}.{part}": (self.width,) for part in parts}


@dataclass(frozen=True)
class ProjectionSpec:
    """Linear modules that read the same input, and whose outputs are concatenated."""

    linears: tuple[Linear, ...]
    norm: NormSpec | None = None  # Applied to the input.
    activation: Activation = Activation.NONE
    gated: bool = False  # The result is activation(first half) * second half.
    post_norm: NormSpec | None = None  # Applied to the result, before it joins the residual stream.

    @property
    def inputs(self) -> int:
        return self.linears[0].inputs

    @property
    def outputs(self) -> int:
        return sum(linear.outputs for linear in self.linears) // (2 if self.gated else 1)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of every tensor except the weight matrices, by name."""
        shapes: dict[str, tuple[int, ...]] = {f"{m.name}.bias": (m.outputs,) for m in self.linears if m.bias}
        for norm in filter(None, (self.norm, self.post_norm)):
            shapes |= norm.shapes()
        return shapes


@dataclass(frozen=True, eq=False)
class RopeSpec:
    frequencies: Tensor  # float32 [pairs]
    amplitude: float = 1.0
    long_frequencies: Tensor | None = None  # For sequences longer than Architecture.rope_switch.


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_size: int
    rope: RopeSpec
    scale: float
    window: int = 0
    query_norm: NormSpec | None = None  # As wide as a head, or as the whole projection.
    key_norm: NormSpec | None = None
    norm_values: bool = False
    keys_as_values: bool = False


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec
    qkv: ProjectionSpec
    out: ProjectionSpec
    up: ProjectionSpec
    down: ProjectionSpec
    parallel: bool = False  # The MLP reads the layer's input instead of attention's output.
    scalar: str | None = None  # A tensor [1] that multiplies the layer's output; needs down.post_norm.

    @property
    def projections(self) -> tuple[ProjectionSpec, ...]:
        """The layer's projections, in the order in which they run."""
        return (self.qkv, self.up, self.out, self.down) if self.parallel else (self.qkv, self.out, self.up, self.down)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {self.scalar: (1,)} if self.scalar else {}
        for part in filter(None, (*self.projections, self.attention.query_norm, self.attention.key_norm)):
            shapes |= part.shapes()
        return shapes


@dataclass(frozen=True)
class Architecture:
    embedding: Linear  # [vocabulary, width]
    layers: tuple[LayerSpec, ...]
    head: ProjectionSpec  # A tied head names the embedding.
    context: int
    embedding_scale: float = 1.0
    position_table: str | None = None  # A tensor [context, width] of learned positions.
    softcap: float = 0.0
    rope_switch: int | None = None
    prefixes: dict[str, str] = field(default_factory=dict)  # Maps other prefixes of tensor names to ours.
    ignored_tensors: str = r".*\.rotary_emb\.inv_freq"  # Matches the tensors that may be left unread.
    # Layers that the decode step does not run, but that are stored and quantized with it: YuE2's acoustic ones.
    extra_layers: tuple[LayerSpec, ...] = ()
    extra_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)

    @property
    def width(self) -> int:
        return self.embedding.inputs

    @property
    def vocabulary(self) -> int:
        return self.embedding.outputs

    @property
    def tied(self) -> bool:
        return self.head.linears[0].name == self.embedding.name

    def linears(self) -> Iterator[Linear]:
        if not self.tied:
            yield self.embedding
        for layer in (*self.layers, *self.extra_layers):
            for projection in layer.projections:
                yield from projection.linears
        yield from self.head.linears

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of every tensor except the matrices of `linears`, by name."""
        shapes = self.head.shapes() | self.extra_shapes
        for layer in (*self.layers, *self.extra_layers):
            shapes |= layer.shapes()
        return shapes | ({self.position_table: (self.context, self.width)} if self.position_table else {})

    def with_head(self, linear: Linear) -> "Architecture":
        return replace(self, head=replace(self.head, linears=(linear,)))

    def canonical_name(self, name: str) -> str:
        name = name.removeprefix("module.").replace("_orig_mod.", "")  # Left by DataParallel and torch.compile.
        old = next((prefix for prefix in self.prefixes if name.startswith(prefix)), None)
        return name if old is None else self.prefixes[old] + name.removeprefix(old)
