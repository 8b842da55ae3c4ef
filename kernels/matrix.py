"""A weight matrix as a back end holds it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor
from torch.nn.functional import pad

from orbitquant.formats.layouts import TILE_ROWS, Layout
from orbitquant.formats.tiling import pad_to_tiles, padded_columns, tile_codes
from orbitquant.kernels.op import round_up
from orbitquant.method.mxfp4 import FP4, powers_of_two
from orbitquant.method.packing import look_up, unpack
from orbitquant.method.trellis import Trellis
from orbitquant.method.weights import GROUP_COLUMNS, Weight, spread_scales

MAX_WIDTH = 32768  # Of a row. It keeps INT32 sums from overflowing.


class Format(IntEnum):
    """The encoding of a matrix's levels, as the kernels know it. The values are those of csrc/ops.h."""

    CODEBOOK4 = 0  # A nibble that picks one of 16 levels.
    INT8 = 1
    INT8_GROUPS = 2  # With a further scale for every 32 columns.
    BF16 = 3
    CODEBOOK5 = 4  # A nibble that picks one of 16 magnitudes, and a sign bit.
    TRELLIS4 = 5  # A nibble that picks one of 16 entries, and is added to the level eight columns later.
    TRELLIS3 = 6  # The same with even nibbles.
    MXFP4 = 7  # A nibble that picks one of FP4's values, with a power of two for every 32 columns. Only for experts.

    @classmethod
    def of(cls, weight: Weight) -> "Format":
        """The format that a weight runs in. Codes of more than 5 bits run as their INT8 surrogates."""
        if weight.is_dense:
            return cls.BF16
        if weight.is_mxfp4:
            return cls.MXFP4
        if weight.grouped:
            return cls.INT8_GROUPS
        if weight.codebook is None or weight.codebook.bits > 5:
            return cls.INT8
        if isinstance(weight.codebook, Trellis):
            return cls.TRELLIS3 if weight.codebook.bits == 3 else cls.TRELLIS4
        return cls.CODEBOOK5 if weight.codebook.bits == 5 else cls.CODEBOOK4

    @property
    def bits(self) -> int:
        return _BITS[self]

    @property
    def has_codebook(self) -> bool:
        """Whether a weight has a nibble, which is looked up in a table."""
        return self.bits < 8

    @property
    def is_trellis(self) -> bool:
        return self in (Format.TRELLIS4, Format.TRELLIS3)

    @property
    def element_type(self) -> torch.dtype:
        """The type of the data of a weight in this format."""
        if self.has_codebook:
            return torch.uint8
        return torch.bfloat16 if self is Format.BF16 else torch.int8


_BITS = {
    Format.TRELLIS3: 3,
    Format.TRELLIS4: 4,
    Format.CODEBOOK4: 4,
    Format.MXFP4: 4,
    Format.CODEBOOK5: 5,
    Format.INT8: 8,
    Format.INT8_GROUPS: 8,
    Format.BF16: 16,
}


@dataclass(frozen=True, eq=False)
class Matrix:
    """A matrix on a back end: weight[n, k] = scales[n] * level[n, k], padded to whole tiles with zero scales."""

    data: Tensor  # With a layout, int32 [tiles, words]. Without, the levels themselves [padded rows, K].
    scales: Tensor  # float32 [padded rows]
    # bfloat16 [tiles, padded K / 32, 16], or for MXFP4 int16 [tiles, padded K / 64, 16] with two exponents in each
    group_scales: Tensor | None
    format: Format
    rows: int
    columns: int
    codebook: tuple[int, ...]  # The level of each nibble, to which a trellis adds its shift.
    layout: Layout | None

    @classmethod
    def tiled(cls, weight: Weight, layout: Layout, allocate: Callable[[int], Tensor]) -> "Matrix":
        """Repacks a weight for the native kernels, into the int32 words that `allocate` returns."""
        format = Format.of(weight)
        codes = _stored_levels(weight, format).to(format.element_type)
        tiles = tile_codes(codes, layout, format.bits, weight.columns)
        data = allocate(tiles.numel()).view(tiles.shape).copy_(tiles).flatten(1)
        return cls.of_tiles(data, layout, weight)

    @classmethod
    def of_tiles(cls, data: Tensor, layout: Layout, outline: Weight) -> "Matrix":
        """The matrix whose codes are int32 [tiles, words] in a layout. Its scales and codebook are the outline's."""
        format = Format.of(outline)
        group_scales = None
        if outline.grouped:
            assert outline.scales is not None
            groups = pad_to_tiles(outline.scales, padded_columns(outline.columns) // GROUP_COLUMNS)
            if format is Format.MXFP4:
                groups = groups.view(torch.int16)
            group_scales = groups.unflatten(0, (-1, TILE_ROWS)).transpose(1, 2).contiguous().to(data.device)
        codebook: tuple[int, ...] = ()
        if outline.codebook and format.has_codebook:
            codebook = outline.codebook.table
        scales = pad(_row_scales(outline, format), (0, -outline.rows % TILE_ROWS)).to(data.device)
        return cls(data, scales, group_scales, format, outline.rows, outline.columns, codebook, layout)

    @classmethod
    def expanded(cls, weight: Weight, dtype: torch.dtype, device: torch.device, *, exact: bool) -> "Matrix":
        """Unpacks a weight to one number per element, for the torch ops.

        With `exact`, codes become their centroids instead of the INT8 surrogates.
        """
        weight = weight.to(device)
        format = Format.of(weight)
        scales = _row_scales(weight, format)
        if weight.grouped or (exact and weight.codebook):
            levels = weight.dequantize()
            scales = torch.ones_like(scales)
        elif weight.codebook and format.has_codebook:
            levels = weight.codebook.levels(weight.codes())
        else:
            levels = _stored_levels(weight, format)
        data = pad_to_tiles(levels.to(dtype), weight.columns)
        scales = pad(scales, (0, -weight.rows % TILE_ROWS))
        return cls(data, scales, None, format, weight.rows, weight.columns, (), None)

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def tiles(self) -> int:
        return self.scales.shape[0] // TILE_ROWS

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.data, self.scales, self.group_scales) if part is not None)

    def levels(self) -> Tensor:
        """The levels [padded rows, K] with any group scales applied, in the dtype that torch multiplies them in."""
        if self.layout is None:
            return self.data
        tiles = self.data
        sign_flags = None
        if self.format is Format.CODEBOOK5:
            tiles, sign_flags = self.layout.split_signs(tiles)
        if self.format is Format.TRELLIS3:
            tiles = self.layout.unsqueeze(tiles)
        levels = self.layout.untile(tiles).view(self.format.element_type)
        if self.format.is_trellis:
            levels = Trellis(self.codebook).levels(unpack(levels, 4, self.columns))
        elif self.format.has_codebook:
            table = torch.tensor(self.codebook, dtype=torch.int8)
            levels = look_up(table, unpack(levels, 4, self.columns))
        if sign_flags is not None:
            negative = unpack(self.layout.untile(sign_flags).view(torch.uint8), 4, self.columns).bool()
            levels = torch.where(negative, -levels, levels)
        levels = levels[:, : self.columns]
        if self.group_scales is not None:
            group_scales = self.group_scales.transpose(1, 2).flatten(0, 1)
            if self.format is Format.MXFP4:
                group_scales = powers_of_two(group_scales.flatten().view(torch.uint8)).view(len(levels), -1)
            levels = levels * spread_scales(group_scales, self.columns)
        return levels.to(torch.bfloat16 if self.data.is_cuda else torch.float32)

    def row_range(self, begin: int, end: int) -> "Matrix":
        """A view of rows [begin, end); begin is a multiple of 16."""
        tiles = slice(begin // TILE_ROWS, round_up(end, TILE_ROWS) // TILE_ROWS)
        rows = slice(begin, round_up(end, TILE_ROWS))
        return replace(
            self,
            data=self.data[tiles if self.layout else rows],
            scales=self.scales[rows],
            group_scales=None if self.group_scales is None else self.group_scales[tiles],
            rows=end - begin,
        )


def _stored_levels(weight: Weight, format: Format) -> Tensor:
    """A weight's data, in which codes too wide for the codebook kernels are replaced by their INT8 surrogates."""
    if format.has_codebook or weight.codebook is None:
        return weight.data
    return weight.codebook.levels(weight.data)


def _row_scales(weight: Weight, format: Format) -> Tensor:
    """The float32 scales [N] that go with the format's levels, which for a codebook are its INT8 surrogates."""
    if format in (Format.BF16, Format.INT8_GROUPS):
        return torch.ones(weight.rows, device=weight.data.device)
    if format is Format.MXFP4:
        return torch.full((weight.rows,), FP4.level_scale, device=weight.data.device)
    assert weight.scales is not None
    if weight.codebook is None:
        return weight.scales.float()
    return weight.scales.float() * weight.codebook.level_scale
