"""A source layer, unquantized, whose products can be watched, changed and differentiated."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from orbitquant.kernels.matmul import Combine
from orbitquant.kernels.op import Op
from orbitquant.kernels.rms_quant import Norm
from orbitquant.runtime.families.architecture import LayerSpec, ProjectionSpec
from orbitquant.runtime.network.layer import Attend, Layer, rope_table
from orbitquant.runtime.network.projection import LoadedNorm, Loader, ProjectionLike, joined_bias
from orbitquant.runtime.network.workspace import Workspace


@dataclass(frozen=True, eq=False)
class CalibrationSequence:
    """The state of one calibration sequence between two layers."""

    residual: Tensor  # [tokens, width]; a layer advances it in place.
    attend: Callable[[Layer], Attend]

    def copy(self) -> "CalibrationSequence":
        return CalibrationSequence(self.residual.clone(), self.attend)


def product_dtype(device: torch.device) -> torch.dtype:
    """The dtype of calibration's matmuls: BF16 where the hardware has it, and otherwise float32.

    BF16 is precise enough for statistics, and at least twice as fast there.
    """
    return torch.bfloat16 if device.type == "cuda" or torch.cpu._is_avx512_bf16_supported() else torch.float32


def normalized(x: Tensor, norm: LoadedNorm | None) -> Tensor:
    x = x.clone() if x.requires_grad else x  # Autograd needs x after the residual is updated in place.
    if norm is None:
        return x
    spec = norm.spec
    if spec.kind is Norm.LAYER:
        return functional.layer_norm(x, [spec.width], norm.weight, norm.bias, spec.eps)
    return functional.rms_norm(x, [spec.width], norm.weight, spec.eps)


class FloatProjection:
    def __init__(self, spec: ProjectionSpec, loader: Loader, bias: Tensor | None = None) -> None:
        self.spec, self.bias = spec, joined_bias(spec, loader) if bias is None else bias
        matrix, device = torch.cat([loader.checkpoint.weight(m).data for m in spec.linears]), loader.backend.device
        self.matrix = matrix.to(device, product_dtype(device))
        self._norm = LoadedNorm(spec.norm, loader) if spec.norm else None

    def ops(self, x: Tensor, out: Tensor, work: Workspace, combine: Combine = Combine.STORE) -> Iterator["Product"]:
        """Yields the projection as one op. It reads x immediately, so the ops before it must have run."""
        yield Product(self, normalized(x, self._norm), out, combine)


@dataclass(eq=False)
class Product(Op):
    projection: FloatProjection
    inputs: Tensor
    out: Tensor
    combine: Combine
    outputs: Tensor | None = None  # The values before the activation, kept only for their gradient.

    def reference(self) -> None:
        spec, matrix, bias = self.projection.spec, self.projection.matrix, self.projection.bias
        y = functional.linear(self.inputs.to(matrix.dtype), matrix).float()
        y = y if bias is None else y + bias
        self.outputs = y if y.requires_grad else None
        y = spec.activation(y[:, : spec.outputs]) * y[:, spec.outputs :] if spec.gated else spec.activation(y)
        (self.out.add_ if self.combine is Combine.ADD else self.out.copy_)(y)


class _FreshBuffers(Workspace):
    """A workspace that never reuses a buffer, since autograd needs the values that reuse would overwrite."""

    def floats(self, name: str, width: int) -> Tensor:
        return torch.empty(self.rows, width, device=self.device)


def _load_float_projections(
    spec: LayerSpec, loader: Loader, qkv_bias: Tensor | None
) -> dict[ProjectionSpec, ProjectionLike]:
    return {p: FloatProjection(p, loader, qkv_bias if p is spec.qkv else None) for p in spec.projections}


class FloatLayer(Layer):
    def __init__(self, spec: LayerSpec, loader: Loader, positions: int) -> None:
        super().__init__(
            spec, loader, rope_table(spec.attention.rope, positions, loader.backend.device), _load_float_projections
        )

    def products(self, sample: CalibrationSequence) -> Iterator[Product]:
        """Runs the sample through the layer, and yields each product just before it runs."""
        for op in self.ops(
            sample.residual, _FreshBuffers(len(sample.residual), sample.residual.device), sample.attend(self)
        ):
            if isinstance(op, Product):
                yield op
            op.reference()
