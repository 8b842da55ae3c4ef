"""A weight matrix row by row, as quantizing makes it and before any back end has put it into its own layout."""

from dataclasses import dataclass, replace
from enum import StrEnum

import torch
from torch import Tensor

from orbitquant.method.codebook import Codebook
from orbitquant.method.mxfp4 import FP4, expand
from orbitquant.method.packing import pack, unpack
from orbitquant.method.rotation import Rotation, hadamard_products
from orbitquant.method.trellis import Trellis

GROUP_COLUMNS = 32


class Encoding(StrEnum):
    """What the codes of a stored matrix mean. The values are those of a manifest; see docs/format.md."""

    CODEBOOK4 = "codebook4"
    CODEBOOK5 = "codebook5"
    TRELLIS3 = "trellis3"
    TRELLIS4 = "trellis4"
    CENTERED4 = "centered4"
    INT8 = "int8"
    INT8_GROUPS = "int8_groups"
    MXFP4 = "mxfp4"

    @property
    def bits(self) -> int:
        if self in (Encoding.INT8, Encoding.INT8_GROUPS):
            return 8
        return int(self.value[-1])

    def row_bytes(self, columns: int) -> int:
        """The size of a row of `Weight.data`."""
        if self.bits == 8:
            return columns
        nibble_bytes = (columns + 1) // 2
        return nibble_bytes if self.bits <= 4 else nibble_bytes + (columns + 7) // 8


@dataclass(frozen=True, eq=False)
class Basis:
    """The coordinates of a quantized layer: it holds R(W * c) and is fed R(x / c), for the same product."""

    rotation: Rotation
    channel_scales: Tensor | None = None  # c, float32 [K]

    def weights(self, matrix: Tensor) -> Tensor:
        """Takes a matrix W [N, K] to R(W * c)."""
        if self.channel_scales is None:
            return self.rotation(matrix.float(), hadamard_products)
        return self.rotation(matrix * self.channel_scales.to(matrix.device), hadamard_products)

    def inputs(self, x: Tensor) -> Tensor:
        """Takes inputs x [M, K] to R(x / c)."""
        if self.channel_scales is None:
            return self.rotation(x.float(), hadamard_products)
        return self.rotation(x / self.channel_scales.to(x.device), hadamard_products)

    def original_weights(self, rotated: Tensor) -> Tensor:
        """Undoes `weights`."""
        matrix = self.rotation.inverse(rotated)
        if self.channel_scales is not None:
            matrix /= self.channel_scales.to(matrix.device)
        return matrix


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix W [N, K] = scales * levels, in `basis`. The fields that are given say what `data` holds.

    a codebook    uint8 indices into it. Up to 4 bits, two share a byte, and above 5 each has its own. A codebook of
                  5 bits is symmetric: a row holds a nibble for each magnitude, and then a bit for each sign
    a trellis     its nibbles, two to a byte, also at 3 bits
    FP4           MXFP4's nibbles, two to a byte. The scales are uint8 exponents, one per 32 columns
    scales alone  the int8 levels themselves, with a scale per row or per 32 columns
    neither       the unquantized weights

    An outline is a weight whose `data` has no columns. It has all else, and its rows can be stacked and selected.
    """

    data: Tensor
    columns: int
    scales: Tensor | None = None  # [N], or [N, ceil(K / 32)]
    codebook: Codebook | Trellis | None = None
    basis: Basis | None = None
    grouped: bool = False  # Whether there is a scale for every 32 columns.

    def __post_init__(self) -> None:
        if self.scales is not None and self.scales.ndim != (2 if self.grouped else 1):
            raise ValueError(f"the scales are {list(self.scales.shape)}, but grouped is {self.grouped}.")

    @classmethod
    def dense(cls, matrix: Tensor) -> "Weight":
        return cls(matrix, matrix.shape[1])

    @classmethod
    def mxfp4(cls, codes: Tensor, exponents: Tensor) -> "Weight":
        """The weight of packed codes [N, K / 2], or of none for an outline, and of exponents [N, K / 32]."""
        return cls(codes, exponents.shape[1] * GROUP_COLUMNS, exponents, FP4, grouped=True)

    @classmethod
    def coded(cls, codes: Tensor, scales: Tensor, codebook: Codebook | Trellis, basis: Basis | None = None) -> "Weight":
        """Packs uint8 codes [N, K]."""
        if codebook.bits <= 4:
            data = pack(codes, 4)
        elif codebook.bits == 5:
            # Codes 16 to 31 are the positive centroids by rising magnitude, and 15 down to 0 are their mirror images.
            is_negative = codes < 16
            magnitudes = torch.where(is_negative, 15 - codes, codes - 16)
            data = torch.cat([pack(magnitudes, 4), pack(is_negative.to(torch.uint8), 1)], dim=1)
        else:
            data = codes
        return cls(data, codes.shape[1], scales, codebook, basis)

    @property
    def rows(self) -> int:
        return len(self.data)

    @property
    def is_outline(self) -> bool:
        return self.data.shape[1] == 0

    @property
    def is_dense(self) -> bool:
        return self.scales is None

    @property
    def is_int8(self) -> bool:
        return not self.is_dense and self.codebook is None

    @property
    def is_mxfp4(self) -> bool:
        return self.codebook is FP4

    def nibbles(self) -> Tensor:
        """The packed codes, or at 5 bits their magnitudes."""
        return self.data[:, : (self.columns + 1) // 2]

    def signs(self) -> Tensor:
        """The packed sign bits of 5-bit codes."""
        return self.data[:, (self.columns + 1) // 2 :]

    def codes(self) -> Tensor:
        """The codes [N, K], one to a byte."""
        if self.codebook is None or self.codebook.bits > 5:
            return self.data
        nibbles = unpack(self.nibbles(), 4, self.columns)
        if self.codebook.bits < 5:
            return nibbles
        # Inverting all five bits of a positive centroid's code gives that of its mirror image.
        inverted_bits = unpack(self.signs(), 1, self.columns) * 0b11111
        return (nibbles + 16) ^ inverted_bits

    def select(self, rows: slice | Tensor) -> "Weight":
        """The weight that consists of these rows."""
        scales = None if self.scales is None else self.scales[rows]
        return replace(self, data=self.data[rows], scales=scales)

    def times(self, factors: Tensor) -> "Weight":
        """Multiplies each row by its factor. Scales per group stay bfloat16, so they are rounded again."""
        if self.is_mxfp4:
            raise ValueError("the scales of MXFP4 are powers of two, and take no factors.")
        factors = factors.to(self.data.device)
        if self.scales is None:
            return replace(self, data=(self.data * factors[:, None]).to(self.data.dtype))
        if self.grouped:
            return replace(self, scales=(self.scales * factors[:, None]).bfloat16())
        return replace(self, scales=self.scales * factors)

    def to(self, device: torch.device | str) -> "Weight":
        scales = None if self.scales is None else self.scales.to(device)
        return replace(self, data=self.data.to(device), scales=scales)

    def dequantize(self) -> Tensor:
        """The weights as float32 [N, K], still in the rotated basis."""
        if self.scales is None:
            return self.data.float()
        if self.is_mxfp4:
            return expand(self.data, self.scales).float()
        if self.codebook is not None:
            return self.codebook.decode(self.codes()).mul_(self.scales.float()[:, None])
        return self.data * spread_scales(self.scales, self.columns)

    def same_kind(self, other: "Weight") -> bool:
        """Whether the two weights can be stacked into one matrix."""
        return (
            self.basis is other.basis
            and self.codebook is other.codebook
            and self.grouped == other.grouped
            and self.is_dense == other.is_dense
        )


def spread_scales(scales: Tensor, columns: int) -> Tensor:
    """Row or group scales as float32 factors that broadcast over [N, K]."""
    if scales.ndim == 1:
        return scales.float()[:, None]
    return scales.float().repeat_interleave(GROUP_COLUMNS, dim=1)[:, :columns]


def stack(weights: list[Weight]) -> Weight:
    """Concatenates the rows of several weights of the same kind."""
    first = weights[0]
    if len(weights) == 1:
        return first
    data = torch.cat([weight.data for weight in weights])
    if first.is_dense:
        return replace(first, data=data)
    scales = torch.cat([weight.scales for weight in weights if weight.scales is not None])
    return replace(first, data=data, scales=scales)
