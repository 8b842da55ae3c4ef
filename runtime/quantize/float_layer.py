"""A source layer, unquantized, whose products can be watched, changed and differentiated."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn import functional

from orbitquant.formats.checkpoint import Linear
from orbitquant.kernels.experts import Routing
from orbitquant.kernels.host import release_freed_memory
from orbitquant.kernels.matmul import ClampedGate, Combine
from orbitquant.kernels.op import Op
from orbitquant.kernels.recurrent import States
from orbitquant.kernels.rms_quant import Norm
from orbitquant.runtime.families.architecture import Architecture
from orbitquant.runtime.families.layer_specs import ExpertsSpec, LayerSpec, MlpSpec, NgramTableSpec, ProjectionSpec
from orbitquant.runtime.network.experts import ExpertsLike, load_biases
from orbitquant.runtime.network.layer import Layer
from orbitquant.runtime.network.mixers import MixTokens, PromptSpan
from orbitquant.runtime.network.positions import PositionTables
from orbitquant.runtime.network.projection import LoadedNorm, Loader, ProjectionLike, joined_bias
from orbitquant.runtime.network.streams import NgramInputs
from orbitquant.runtime.network.workspace import Workspace


@dataclass(frozen=True, eq=False)
class CalibrationSequence:
    """The state of one calibration sequence between two layers."""

    residual: Tensor  # [tokens, width]; a layer advances it in place.
    mixing: Callable[[Layer], MixTokens]
    own_inputs: Mapping[MlpSpec, Tensor] = field(default_factory=dict)  # By the part of a layer that takes each.
    first_position: int = 0
    ngrams: Mapping[NgramTableSpec, Tensor] = field(default_factory=dict)  # Its embeddings in each table.

    def copy(self) -> "CalibrationSequence":
        return replace(self, residual=self.residual.clone(), mixing=copy.copy(self.mixing))


def product_dtype(device: torch.device) -> torch.dtype:
    """The dtype of calibration's matmuls: BF16 where the hardware has it, and otherwise float32.

    BF16 is precise enough for statistics, and at least twice as fast there.
    """
    return torch.bfloat16 if device.type == "cuda" or torch.cpu._is_avx512_bf16_supported() else torch.float32


def normalized(x: Tensor, norm: LoadedNorm | None) -> Tensor:
    """Applies a norm, if there is one, to x [tokens, width]."""
    if x.requires_grad:  # Autograd needs x after the residual is updated in place.
        x = x.clone()
    if norm is None:
        return x
    spec = norm.spec
    if spec.kind is Norm.LAYER:
        return functional.layer_norm(x, [spec.width], norm.weight, norm.bias, spec.eps)
    return functional.rms_norm(x, [spec.width], norm.weight, spec.eps)


def _joined_matrix(spec: ProjectionSpec, loader: Loader) -> Tensor:
    """The matrices of a projection's modules, one below the other. They are read in pieces, since a head is large."""
    device = loader.backend.device
    rows = sum(linear.outputs for linear in spec.linears)
    matrix = torch.empty(rows, spec.inputs, dtype=product_dtype(device), device=device)
    begin = 0
    for linear in spec.linears:
        for chunk in _row_chunks(linear, loader):
            matrix[begin : begin + len(chunk)] = chunk
            begin += len(chunk)
    return matrix


def _row_chunks(linear: Linear, loader: Loader) -> Iterable[Tensor]:
    """Calibration reads each matrix four times or more, so a GPU would wait for minutes if the host expanded MXFP4."""
    if linear.mxfp4:
        return [linear.mxfp4.expanded(loader.checkpoint.files, loader.backend.device)]
    return loader.checkpoint.row_chunks(linear)


class FloatProjection:
    """A projection's norm, unquantized matrix and bias."""

    def __init__(self, spec: ProjectionSpec, loader: Loader, bias: Tensor | None = None) -> None:
        self.spec = spec
        self.bias = joined_bias(spec, loader) if bias is None else bias
        self.matrix = _joined_matrix(spec, loader)
        self.norm = LoadedNorm(spec.norm, loader) if spec.norm else None

    def ops(self, x: Tensor, out: Tensor, work: Workspace, combine: Combine = Combine.STORE) -> Iterator["Product"]:
        """Yields the projection as one op. It reads x immediately, so the ops before it must have run."""
        yield Product(self, normalized(x, self.norm), out, combine)


@dataclass(eq=False)
class Product(Op):
    """One use of a projection, with its normalized inputs [tokens, K] in view."""

    projection: FloatProjection
    inputs: Tensor
    out: Tensor
    combine: Combine
    outputs: Tensor | None = None  # The values before the activation, kept only for their gradient.
    pooled_energies: Tensor | None = None  # For an expert's up projection: of the channels of all the sample's tokens.
    clamp: ClampedGate | None = None

    def reference(self) -> None:
        spec = self.projection.spec
        matrix = self.projection.matrix
        y = functional.linear(self.inputs.to(matrix.dtype), matrix).float()
        if self.projection.bias is not None:
            y = y + self.projection.bias
        if y.requires_grad:
            self.outputs = y
        if spec.alternating or spec.scale != 1:
            y = y[:, spec.row_order()] * spec.scale
        if spec.gated:
            gate, up = y.tensor_split([spec.outputs], dim=1)
            y = self.clamp(gate, up) if self.clamp else spec.activation(gate) * up
        else:
            y = spec.activation(y)
        self.combine.apply(self.out, y)


class FloatExperts:
    """A layer's experts, each with unquantized projections of its own."""

    def __init__(self, spec: ExpertsSpec, loader: Loader) -> None:
        self._clamp = spec.clamp
        self._ups = [FloatProjection(mlp.up, loader) for mlp in spec.mlps]
        self._downs = [FloatProjection(mlp.down, loader) for mlp in spec.mlps]
        if spec.biases:
            up_biases, down_biases = load_biases(spec, loader)
            for projection, bias in zip([*self._ups, *self._downs], [*up_biases, *down_biases], strict=True):
                projection.bias = bias

    def ops(self, x: Tensor, routing: Routing, out: Tensor, work: Workspace) -> Iterator[Op]:
        """Yields two products for every expert, even for one that no token has chosen."""
        inputs = normalized(x, self._ups[0].norm)
        energies = inputs.detach().square().sum(dim=0)
        chosen_slots = dict(routing.slots_by_expert())
        no_slots = routing.slots[:0].long()
        slots_by_expert = [chosen_slots.get(expert, no_slots) for expert in range(routing.experts)]
        results = []
        for up, down, slots in zip(self._ups, self._downs, slots_by_expert, strict=True):
            inner = x.new_empty(len(slots), up.spec.outputs)
            result = x.new_empty(len(slots), down.spec.outputs)
            own_inputs = inputs[slots // routing.chosen]
            yield Product(up, own_inputs, inner, Combine.STORE, pooled_energies=energies, clamp=self._clamp)
            yield Product(down, inner, result, Combine.STORE)
            results.append(result)
        out[torch.cat(slots_by_expert)] = torch.cat(results)


class FloatHead:
    """The unquantized output head."""

    def __init__(self, architecture: Architecture, loader: Loader) -> None:
        self._architecture = architecture
        self._projection = FloatProjection(architecture.head, loader)

    def logits(self, residual: Tensor) -> Tensor:
        """The logits [tokens, vocabulary] of the last layer's residual."""
        work = Workspace(len(residual), residual.device)
        logits = work.floats("logits", self._architecture.vocabulary)
        for op in self._projection.ops(residual[:, : self._architecture.width], logits, work):
            op.reference()
        softcap = self._architecture.softcap
        return softcap * torch.tanh(logits / softcap) if softcap else logits


class _FreshBuffers(Workspace):
    """A workspace that never reuses a buffer, since autograd needs the values that reuse would overwrite."""

    def floats(self, name: str, width: int) -> Tensor:
        return torch.empty(self.rows, width, device=self.device)


class FloatLayer(Layer):
    """The runtime's own layer, with float projections in place of the quantized ones."""

    def __init__(self, spec: LayerSpec, loader: Loader, positions: int) -> None:
        release_freed_memory()  # The last layer's matrices lay between codes that are still in use.
        super().__init__(spec, loader, PositionTables(positions, loader.backend.device))

    def products(self, sample: CalibrationSequence) -> Iterator[Product]:
        """Runs the sample through the layer, and yields each product just before it runs."""
        work = _FreshBuffers(len(sample.residual), sample.residual.device)
        own_input = sample.own_inputs[self.spec.own_input].clone() if self.spec.own_input else None
        return _run_observed(
            self.ops(sample.residual, work, sample.mixing(self), own_input, self._ngram_inputs(sample))
        )

    def _ngram_inputs(self, sample: CalibrationSequence) -> NgramInputs | None:
        ngrams = self.spec.streams.ngrams if self.spec.streams else None
        if ngrams is None:
            return None
        embeddings = sample.ngrams[ngrams.table]
        rows = PromptSpan(0, 0).rows(range(len(embeddings))).to(embeddings.device)
        states = States(rows, embeddings.new_zeros(1, ngrams.convolution.state_size), is_prompt=True)
        # Its projection must get a gradient, which a constant input would not give it.
        return NgramInputs(embeddings.clone().requires_grad_(sample.residual.requires_grad), states)

    def _load_projection(self, spec: ProjectionSpec, loader: Loader, bias: Tensor | None = None) -> ProjectionLike:
        return FloatProjection(spec, loader, bias)

    def _load_mlp(self, spec: MlpSpec, loader: Loader) -> dict[ProjectionSpec, ProjectionLike]:
        return {projection: FloatProjection(projection, loader) for projection in spec.projections}

    def _load_experts(self, spec: ExpertsSpec, loader: Loader) -> ExpertsLike:
        return FloatExperts(spec, loader)


def _run_observed(ops: Iterable[Op]) -> Iterator[Product]:
    """Runs the ops, and yields each product just before it runs."""
    for op in ops:
        if isinstance(op, Product):
            yield op
        op.reference()
