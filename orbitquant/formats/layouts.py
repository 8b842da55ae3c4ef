"""How each back end orders a matrix in memory.

A layout only moves whole 32-bit words (8 codes, 4 INT8 or 2 BF16 weights) within a tile of 16 rows,
so repacking is one strided copy, and a range of tiles is a matrix too.

A lane reads four words of nibbles at a time, and the lanes' words together are a chunk. The signs of 5-bit codes follow
their chunk: bit 4n + j of a lane's word of signs negates nibble n of its word j. 3-bit codes are even nibbles, so a
lane's fourth word fits into the others: bit 4n of word j holds bit 4n + j + 1 of the fourth.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

TILE_ROWS = 16
TILE_COLUMNS = 64
_LOWEST_BITS = 0x11111111  # Of a word's nibbles.


@dataclass(frozen=True)
class Layout:
    """A memory order for tiles: a tile viewed as [*row_axes, *word_axes] is stored with those axes in `order`."""

    row_axes: tuple[int, ...]
    word_axes: tuple[int, ...]  # The first is -1, which is inferred from the matrix's width.
    order: tuple[int, ...]
    chunk: tuple[int, int, int]  # A chunk's shape in words. A lane's four lie along its middle.

    def tile(self, words: Tensor) -> Tensor:
        """A view of int32 [N, W] whose elements are in this layout's order."""
        tiles = words.view(len(words) // TILE_ROWS, *self.row_axes, *self.word_axes)
        return tiles.permute(0, *(axis + 1 for axis in self.order))

    def untile(self, tiles: Tensor) -> Tensor:
        """Converts int32 [tiles, 16 * W] back to row-major [N, W]."""
        width = tiles.shape[1] // TILE_ROWS
        sizes = (*self.row_axes, width // math.prod(self.word_axes[1:]), *self.word_axes[1:])
        stored = tiles.view(len(tiles), *(sizes[axis] for axis in self.order))
        rows = stored.permute(0, *(self.order.index(axis) + 1 for axis in range(len(sizes))))
        return rows.contiguous().view(-1, width)

    def join_signs(self, nibbles: Tensor, flags: Tensor) -> Tensor:
        """Packs the signs of 5-bit codes behind each chunk of their nibbles.

        Both arguments are int32 [tiles, words] in this layout. A nibble of `flags` is 1 where the weight is negative.
        """
        first, second, third, fourth = flags.unflatten(1, (-1, *self.chunk)).unbind(3)
        signs = first | second << 1 | third << 2 | fourth << 3
        return torch.cat([nibbles.unflatten(1, (signs.shape[1], -1)), signs.flatten(2)], dim=2).flatten(1)

    def split_signs(self, tiles: Tensor) -> tuple[Tensor, Tensor]:
        """Undoes `join_signs`."""
        outer, _, inner = self.chunk
        sign_words = outer * inner  # Of one chunk, which has four times as many words of nibbles.
        nibbles, signs = tiles.unflatten(1, (-1, 5 * sign_words)).split([4 * sign_words, sign_words], dim=2)
        flags = [(signs.unflatten(2, (outer, inner)) >> word) & _LOWEST_BITS for word in range(4)]
        return nibbles.flatten(1), torch.stack(flags, dim=3).flatten(1)

    def squeeze(self, nibbles: Tensor) -> Tensor:
        """Packs even nibbles, int32 [tiles, words] in this layout, into 3 bits each.

        A chunk then holds every lane's first two words, and behind them every lane's third.
        """
        *others, fourth = nibbles.unflatten(1, (-1, *self.chunk)).unbind(3)
        first, second, third = (
            (word & ~_LOWEST_BITS) | (fourth >> (index + 1) & _LOWEST_BITS) for index, word in enumerate(others)
        )
        return torch.cat([torch.stack([first, second], dim=3).flatten(2), third.flatten(2)], dim=2).flatten(1)

    def unsqueeze(self, tiles: Tensor) -> Tensor:
        """Undoes `squeeze`."""
        outer, _, inner = self.chunk
        lanes = outer * inner
        pairs, thirds = tiles.unflatten(1, (-1, 3 * lanes)).split([2 * lanes, lanes], dim=2)
        first, second = pairs.unflatten(2, (outer, 2, inner)).unbind(3)
        third = thirds.unflatten(2, (outer, inner))
        fourth = (first & _LOWEST_BITS) << 1 | (second & _LOWEST_BITS) << 2 | (third & _LOWEST_BITS) << 3
        return (torch.stack([first, second, third, fourth], dim=3) & ~_LOWEST_BITS).flatten(1)


# [word][row]: each INT32 lane of a vector is one output, so no horizontal sum is needed.
CPU_LAYOUT = Layout(row_axes=(16,), word_axes=(-1,), order=(1, 0), chunk=(1, 4, 16))

# [chunk of 8 words][g][t][row g or g + 8][2 words]: lane 4g + t of a warp loads its share of an mma's
# A operand in 16 bytes, and the warp reads 512 contiguous ones.
CUDA_LAYOUT = Layout(row_axes=(2, 8), word_axes=(-1, 4, 2), order=(2, 1, 3, 0, 4), chunk=(32, 4, 1))
