"""Activation rows times a weight matrix: a GEMV for up to 8 rows, and a GEMM for more."""

from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor
from torch.nn import functional

from orbitquant.formats.layouts import TILE_ROWS
from orbitquant.kernels.matrix import MAX_WIDTH, Format, Matrix
from orbitquant.kernels.op import Op, check_floats, check_tensor, round_up
from orbitquant.kernels.rms_quant import Activations

_HALF_TILE = TILE_ROWS // 2


class Activation(IntEnum):
    """The function that a product applies to its results. Calling a member applies it in torch."""

    NONE = 0
    SILU = 1
    GELU = 2
    GELU_TANH = 3

    def __call__(self, x: Tensor) -> Tensor:
        if self is Activation.NONE:
            return x
        if self is Activation.SILU:
            return functional.silu(x)
        return functional.gelu(x, approximate="tanh" if self is Activation.GELU_TANH else "none")


@dataclass(frozen=True)
class ClampedGate:
    """gpt-oss's gate, which takes the place of activation(gate) * up. Calling it applies it in torch."""

    limit: float
    alpha: float

    def __call__(self, gates: Tensor, ups: Tensor) -> Tensor:
        gates = gates.clamp_max(self.limit)
        return gates * torch.sigmoid(gates * self.alpha) * (ups.clamp(-self.limit, self.limit) + 1)


class Combine(IntEnum):
    """How a product's results meet what its output holds."""

    STORE = 0
    ADD = 1
    MULTIPLY = 2

    def apply(self, out: Tensor, results: Tensor) -> None:
        """Stores, adds or multiplies the results into `out`, in torch."""
        if self is Combine.STORE:
            out.copy_(results)
        elif self is Combine.ADD:
            out.add_(results)
        else:
            out.mul_(results)


def gated_row_order(width: int) -> Tensor:
    """The row order of a gated matrix, as indices into [gate; up].

    Each tile holds 8 gate rows and then their 8 up rows. The last tile is padded with repeats.
    """
    gates = torch.arange(round_up(width, _HALF_TILE)).clamp_max(width - 1).view(-1, _HALF_TILE)
    return torch.cat([gates, gates + width], dim=1).flatten()


def activated(y: Tensor, activation: Activation, gated: bool, clamp: ClampedGate | None = None) -> Tensor:
    """Activates y [M, N]. If it is `gated`, and so in `gated_row_order`, the result is activation(gate) * up."""
    if not gated:
        return activation(y)
    tiles = y.reshape(len(y), -1, 2, _HALF_TILE)
    gates = tiles[:, :, 0]
    ups = tiles[:, :, 1]
    results = clamp(gates, ups) if clamp else activation(gates) * ups
    return results.flatten(1)


@dataclass(frozen=True, eq=False)
class Matmul(Op):
    """Computes out [M, N] from x [M, K] and weight [N, K]. A gated weight has twice the rows, in gated_row_order."""

    kernel = "matmul"
    x: Activations
    weight: Matrix
    out: Tensor
    bias: Tensor | None = None  # float32 [N padded to whole tiles]
    softcap: float = 0.0  # If positive, y becomes softcap * tanh(y / softcap) before the activation.
    activation: Activation = Activation.NONE
    gated: bool = False
    combine: Combine = Combine.STORE
    wanted_tiles: Tensor | None = None  # uint8 [M, tiles]. A kernel may skip a tile that no row wants.
    precise: bool = False  # Its reference multiplies in float32, as the kernels do, even where BF16 is quicker.
    # Many rows times BF16 weights get the bits of a single row on a GPU too, where cuBLAS would be quicker.
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        x = self.x
        weight = self.weight
        if x.columns != weight.columns or x.columns > MAX_WIDTH or x.values.device != weight.device:
            raise ValueError(
                f"x has {x.columns} columns on {x.values.device}, the weight {weight.columns} on {weight.device}; "
                f"they must agree, and be at most {MAX_WIDTH}."
            )
        if weight.layout and x.is_float != (weight.format is Format.BF16):
            raise ValueError(f"native kernels do not multiply {x.values.dtype} rows by {weight.format.name} weights.")
        if weight.layout and (x.group_scales is not None) != (weight.format is Format.MXFP4):
            raise ValueError("native kernels take rows with group scales for MXFP4 weights, and for no others.")
        if self.gated and self.wanted_tiles is not None:
            raise ValueError("a gated product computes all its tiles; it takes no wanted_tiles.")
        columns = self.out.shape[-1]
        needed_rows = 2 * round_up(columns, _HALF_TILE) if self.gated else columns
        if weight.rows != needed_rows:
            raise ValueError(f"a weight of {weight.rows} rows does not give {columns} columns.")
        check_floats("out", self.out, (x.rows, columns), weight.device)
        check_tensor("bias", self.bias, torch.float32, (weight.tiles * TILE_ROWS,), weight.device)
        check_tensor("wanted_tiles", self.wanted_tiles, torch.uint8, (x.rows, weight.tiles), weight.device)

    def reference(self) -> None:
        levels = self.weight.levels().float() if self.precise else self.weight.levels()
        sums = self.x.levels(levels.dtype) @ levels.T
        y = sums.float().mul_(self.x.scales[:, None] * self.weight.scales)
        if self.bias is not None:
            y += self.bias
        if self.softcap:
            y = self.softcap * torch.tanh(y / self.softcap)
        y = activated(y, self.activation, self.gated)
        self.combine.apply(self.out, y[:, : self.out.shape[1]])
