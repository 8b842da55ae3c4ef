"""Norm, rotation and quantization in one pass: everything between the residual stream and a product."""

from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor
from torch.nn.functional import pad

from orbitquant.formats.layouts import TILE_COLUMNS
from orbitquant.kernels.op import Op, absmax_int8, check_aligned, check_floats, check_tensor, round_up
from orbitquant.method.codebook import Codebook
from orbitquant.method.rotation import Rotation, butterflies
from orbitquant.method.weights import GROUP_COLUMNS, spread_scales


class Norm(IntEnum):
    """The kind of a norm: none, RMSNorm or LayerNorm."""

    NONE = 0
    RMS = 1
    LAYER = 2


class Quantizer(IntEnum):
    """How rows become a product's input: as float32, as INT8 scaled by their peak, or as a codebook's levels."""

    NONE = 0
    ABSMAX = 1
    CODEBOOK = 2
    ABSMAX_GROUPS = 3  # As INT8, with a peak for every 32 columns.


@dataclass(frozen=True, eq=False)
class Activations:
    """A matmul's input x [M, K] = scales * values, with the values padded by zeros to whole tiles."""

    values: Tensor  # [M, padded K]: int8, or float32 for BF16 weights
    scales: Tensor  # float32 [M]
    columns: int
    group_scales: Tensor | None = None  # For MXFP4 weights, float32 [M, padded K / 32]: a factor for each 32 values.

    @classmethod
    def empty(cls, rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> "Activations":
        values = torch.empty(rows, round_up(columns, TILE_COLUMNS), dtype=dtype, device=device)
        return cls(values, torch.empty(rows, device=device), columns)

    def __post_init__(self) -> None:
        shape = (self.rows, round_up(self.columns, TILE_COLUMNS))
        device = self.values.device
        check_tensor("values", self.values, torch.float32 if self.is_float else torch.int8, shape, device)
        check_tensor("scales", self.scales, torch.float32, (self.rows,), device)
        check_aligned("values", self.values)
        if self.group_scales is not None:
            groups = (self.rows, shape[1] // GROUP_COLUMNS)
            check_tensor("values with group scales", self.values, torch.int8, shape, device)
            check_tensor("group_scales", self.group_scales, torch.float32, groups, device)
            check_aligned("group_scales", self.group_scales)

    @property
    def rows(self) -> int:
        return self.values.shape[0]

    @property
    def is_float(self) -> bool:
        return self.values.is_floating_point()

    def select(self, rows: Tensor) -> "Activations":
        """A copy of these rows."""
        group_scales = None if self.group_scales is None else self.group_scales[rows]
        return Activations(self.values[rows], self.scales[rows], self.columns, group_scales)

    def levels(self, dtype: torch.dtype) -> Tensor:
        """The values [M, K] with any group scales applied."""
        values = self.values[:, : self.columns]
        if self.group_scales is not None:
            values = values * spread_scales(self.group_scales, self.columns)
        return values.to(dtype)

    def dequantize(self) -> Tensor:
        """The rows as float32 [M, K]."""
        return self.levels(torch.float32) * self.scales[:, None]


@dataclass(frozen=True, eq=False)
class Mixing:
    """A rotation with a per-channel multiplier and shift folded into its signs.

    It maps u to z[j] = u[order[j]] * multiplier[j] + shift[j], and then applies a Hadamard transform to each block of z.
    """

    order: Tensor  # int32 [K]
    multiplier: Tensor  # float32 [K], in that order
    shift: Tensor | None
    block: int
    permutes: bool  # False if the order is 0, 1, 2, ...

    @classmethod
    def of(cls, rotation: Rotation, multiplier: Tensor, shift: Tensor | None, device: torch.device) -> "Mixing":
        """Folds a multiplier and a shift, both [K] in the order of the input's channels, into the rotation."""

        def fold(vector: Tensor) -> Tensor:
            return (vector.float().cpu()[rotation.permutation] * rotation.signs).to(device)

        return cls(
            order=rotation.order.to(device),
            multiplier=fold(multiplier),
            shift=None if shift is None else fold(shift),
            block=rotation.block,
            permutes=not torch.equal(rotation.permutation, torch.arange(len(rotation.permutation))),
        )

    def for_permuted_input(self) -> "Mixing":
        """The same mixing, for rows whose element j is channel order[j] already."""
        unchanged_order = torch.arange(self.width, dtype=torch.int32, device=self.order.device)
        return replace(self, order=unchanged_order, permutes=False)

    @property
    def width(self) -> int:
        return self.order.shape[0]

    @property
    def block_scale(self) -> float:
        """The factor that makes the Hadamard transform keep a row's length."""
        return float(self.block**-0.5)


@dataclass(frozen=True, eq=False)
class ActivationCodebook:
    """The codebook that `w4a4` rounds a product's input to, once the input has unit length."""

    boundaries: Tensor
    levels: Tensor  # INT8 surrogates, or the float32 centroids for the exact torch ops.
    level_scale: float
    quantizer_eps: float

    @classmethod
    def of(cls, codebook: Codebook, eps: float, device: torch.device, *, exact: bool) -> "ActivationCodebook":
        if exact:
            return cls(codebook.boundaries.to(device), codebook.centroids.to(device), 1.0, eps)
        levels, scale = codebook.surrogate
        return cls(codebook.boundaries.to(device), levels.to(device), scale, eps)

    @property
    def level_count(self) -> int:
        return len(self.levels)


def _standardize(x: Tensor, norm: Norm, eps: float) -> tuple[Tensor, Tensor]:
    """Returns rows [M, K] and factors [M, 1] whose product is the normalized x, before any weight and bias.

    An RMS norm leaves the rows as they are, so that a caller can fold its factors into their scales.
    """
    wide = x.double()
    if norm is Norm.LAYER:
        variance, mean = torch.var_mean(wide, dim=1, correction=0, keepdim=True)
        x = (x - mean.float()) * (variance + eps).rsqrt().float()
    if norm is Norm.RMS:
        return x, (wide.square().mean(dim=1, keepdim=True) + eps).rsqrt().float()
    return x, torch.ones_like(x[:, :1])


@dataclass(frozen=True, eq=False)
class RmsQuant(Op):
    """Normalizes, rotates and quantizes x [M, K], once for all the matmuls that read it."""

    kernel = "rms_quant"
    x: Tensor
    norm: Norm
    eps: float
    mixing: Mixing
    out: Activations
    codebook: ActivationCodebook | None = None

    def __post_init__(self) -> None:
        check_floats("x", self.x, (self.out.rows, self.mixing.width), self.out.values.device)
        if self.out.columns != self.mixing.width or self.mixing.order.device != self.x.device:
            raise ValueError(f"the mixing does not fit {self.out.columns} columns on {self.x.device}.")
        if self.codebook and self.codebook.levels.dtype != self.out.values.dtype:
            raise ValueError(f"the levels are {self.codebook.levels.dtype}, but out is {self.out.values.dtype}.")

    @property
    def quantizer(self) -> Quantizer:
        if self.codebook:
            return Quantizer.CODEBOOK
        if self.out.group_scales is not None:
            return Quantizer.ABSMAX_GROUPS
        return Quantizer.NONE if self.out.is_float else Quantizer.ABSMAX

    def reference(self) -> None:
        mixing = self.mixing
        codebook = self.codebook
        standardized, norm_factor = _standardize(self.x, self.norm, self.eps)
        z = standardized.index_select(1, mixing.order) * mixing.multiplier
        if mixing.shift is not None:
            z += mixing.shift

        if codebook:
            length = z.double().square().sum(dim=1, keepdim=True).sqrt().float()
            unit = z / (length + torch.full_like(norm_factor, codebook.quantizer_eps) / norm_factor)
            rotated = butterflies(unit, mixing.block) * mixing.block_scale
            values = codebook.levels[torch.bucketize(rotated.contiguous(), codebook.boundaries)]
            scale = length * norm_factor * codebook.level_scale
        elif self.out.is_float:
            values = butterflies(z, mixing.block) * mixing.block_scale
            scale = norm_factor
        elif self.out.group_scales is not None:
            padded = pad(butterflies(z, mixing.block), (0, -mixing.width % TILE_COLUMNS))
            groups, steps = absmax_int8(padded.unflatten(1, (-1, GROUP_COLUMNS)))
            self.out.group_scales.copy_(steps)
            values = groups.flatten(1)[:, : mixing.width]
            scale = mixing.block_scale * norm_factor
        else:
            values, step = absmax_int8(butterflies(z, mixing.block))
            scale = step[:, None] * mixing.block_scale * norm_factor
        self.out.values[:, : mixing.width] = values
        self.out.values[:, mixing.width :] = 0
        self.out.scales.copy_(scale[:, 0])


@dataclass(frozen=True, eq=False)
class Normalize(Op):
    """A norm on its own: after a sublayer, or ahead of an RmsQuant that was told not to fuse it."""

    kernel = "normalize"
    x: Tensor
    norm: Norm
    eps: float
    weight: Tensor
    bias: Tensor | None
    out: Tensor
    accumulate: bool = False  # The result is added to `out`, rather than stored.
    out_scale: float = 1.0  # Multiplies all that is written, after any accumulation.

    def __post_init__(self) -> None:
        rows = len(self.x)
        width = len(self.weight)
        device = self.x.device
        check_floats("x", self.x, (rows, width), device)
        check_floats("out", self.out, (rows, width), device)
        check_tensor("weight", self.weight, torch.float32, (width,), device)
        check_tensor("bias", self.bias, torch.float32, (width,), device)

    def reference(self) -> None:
        standardized, norm_factor = _standardize(self.x, self.norm, self.eps)
        result = standardized * norm_factor * self.weight
        if self.bias is not None:
            result += self.bias
        if self.accumulate:
            result = self.out + result
        self.out.copy_(result * self.out_scale)
