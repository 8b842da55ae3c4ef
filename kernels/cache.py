"""One layer's KV cache, as the ops see it. csrc/ops/attention.h describes how an INT8 one lies in memory."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from orbitquant.kernels.index_cache import IndexCache
from orbitquant.kernels.limits import BLOCK_POSITIONS
from orbitquant.kernels.op import absmax_int8, check_aligned, check_tensor, round_up
from orbitquant.method.rotation import butterflies

MAX_HEAD_SIZE = 512
PAGE_POSITIONS = 128
TILE_POSITIONS = 64
_QUARTERS = 4
_QUARTER_POSITIONS = TILE_POSITIONS // _QUARTERS


def count_pages(positions: int) -> int:
    """The number of pages that hold so many positions."""
    return -(-positions // PAGE_POSITIONS)


def rotation_block(head_size: int) -> int:
    """The size of the Hadamard transforms that rotate a head: the largest power of two that divides it."""
    return head_size & -head_size


def rotate_heads(heads: Tensor) -> Tensor:
    """Applies the unnormalized transforms to heads [..., head_size]. Doing so twice multiplies by the block's size."""
    size = heads.shape[-1]
    return butterflies(heads.reshape(-1, size), rotation_block(size)).reshape(heads.shape)


@dataclass(frozen=True, eq=False)
class Cache:
    """Keys and values [pages, heads, page_size, head_size]. INT8 ones have a scale for each position and head.

    INT8 keys are rotated, and both they and the values are interleaved within each tile of 64 positions, or with an
    `index` within each of its blocks. So only `store`, `gather`, `pick` and `read` can address them by position.

    Row s of the page table lists the pages of sequence s. Without a table, it has the single page s, of any size.
    """

    keys: Tensor
    values: Tensor
    key_scales: Tensor | None
    value_scales: Tensor | None
    page_table: Tensor | None = None  # int32 [sequences, pages]; it may be a wider table's first columns.
    index: IndexCache | None = None  # What the layer's indexer keeps in the same pages.

    @classmethod
    def empty(cls, shape: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device) -> "Cache":
        """A cache without a page table. An INT8 one has its pages rounded up to whole tiles."""
        if dtype != torch.int8:
            keys = torch.empty(shape, dtype=dtype, device=device)
            return cls(keys, torch.empty_like(keys), None, None)
        pages, heads, page_size, head_size = shape
        keys = torch.empty(pages, heads, round_up(page_size, TILE_POSITIONS), head_size, dtype=dtype, device=device)
        key_scales = torch.empty(keys.shape[:3], device=device)
        return cls(keys, torch.empty_like(keys), key_scales, torch.empty_like(key_scales))

    @classmethod
    def holding(cls, keys: Tensor, values: Tensor, dtype: torch.dtype) -> "Cache":
        """A cache without a page table that stores float32 keys and values [sequences, heads, positions, head_size]."""
        sequences, heads, positions, head_size = keys.shape
        cache = cls.empty((sequences, heads, positions, head_size), dtype, keys.device)
        for stored, fresh in zip(cache._by_position(*cache._kv_tensors()), cache._encode(keys, values), strict=True):
            padded = fresh.new_zeros(sequences, heads, cache.page_size, *fresh.shape[3:])
            padded[:, :, :positions] = fresh
            stored.copy_(padded.view(stored.shape))
        return cache

    def __post_init__(self) -> None:
        for name in ("keys", "values"):
            check_tensor(name, getattr(self, name), self.keys.dtype, self.keys.shape, self.keys.device)
            check_aligned(name, getattr(self, name))
        for name in ("key_scales", "value_scales"):
            check_tensor(name, getattr(self, name), torch.float32, self.keys.shape[:3], self.keys.device)
        if self.keys.shape[:3].numel() > 2**32:
            raise ValueError(f"a cache of shape {tuple(self.keys.shape)} holds more than 2^32 keys.")
        if self.is_int8 and self.page_size % TILE_POSITIONS:
            raise ValueError(f"an INT8 cache needs whole tiles of {TILE_POSITIONS} positions, not {self.page_size}.")
        if self.index:
            blocks = (len(self.keys), count_pages(self.page_size) * PAGE_POSITIONS // BLOCK_POSITIONS)
            angles = self.index.angles
            check_tensor("the index's angles", angles, torch.float32, (*blocks, angles.shape[-1]), self.keys.device)
        if self.page_table is not None:
            check_tensor(
                "a page table's row", self.page_table[0], torch.int32, self.page_table.shape[1:], self.keys.device
            )
            if self.page_size != PAGE_POSITIONS:
                raise ValueError(f"a page table needs pages of {PAGE_POSITIONS} positions, not {self.page_size}.")

    @property
    def is_int8(self) -> bool:
        return self.key_scales is not None

    @property
    def is_indexed(self) -> bool:
        return self.index is not None

    @property
    def heads(self) -> int:
        """The number of key and value heads, each of which serves a group of query heads."""
        return self.keys.shape[1]

    @property
    def page_size(self) -> int:
        return self.keys.shape[2]

    @property
    def head_size(self) -> int:
        return self.keys.shape[3]

    @property
    def table_stride(self) -> int:
        """The distance between the page table's rows, in elements."""
        return 0 if self.page_table is None else self.page_table.stride(0)

    @property
    def capacity(self) -> int:
        """The most positions that one sequence can have."""
        return self.page_size * (1 if self.page_table is None else self.page_table.shape[1])

    def tensors(self) -> list[Tensor]:
        """All that it has for each page: the keys and the values, then any scales of both, then any index's tensors."""
        return self._kv_tensors() + (self.index.tensors() if self.index else [])

    def element_positions(self) -> list[Tensor]:
        """For each of `tensors`, the position that each element of a page belongs to: int16 [1, ...] on the CPU."""
        pages = [torch.empty(1, *tensor.shape[1:], dtype=torch.int16) for tensor in self._kv_tensors()]
        positions = torch.arange(self.page_size).view(1, 1, -1, 1)
        for page, stored in zip(pages, self._by_position(*pages), strict=True):
            in_order = positions.expand(1, self.heads, -1, page[0, 0, 0].numel())
            stored.copy_(in_order.reshape(stored.shape))
        return pages + (self.index.element_positions() if self.index else [])

    def locate(self, sequences: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The pages of some sequences' positions, and their offsets within those."""
        if self.page_table is None:
            return sequences, positions
        return self.page_table[sequences, positions // PAGE_POSITIONS].long(), positions % PAGE_POSITIONS

    def store(self, sequences: Tensor, positions: Tensor, keys: Tensor, values: Tensor, enabled: Tensor) -> None:
        """Writes float32 keys and values [rows, heads, head_size], unless the boolean scalar `enabled` is false."""
        pages, offsets = self.locate(sequences, positions)
        index: tuple[Tensor | slice, ...] = (pages, slice(None), *self._on_position_axes(offsets))
        for stored, fresh in zip(self._by_position(*self._kv_tensors()), self._encode(keys, values), strict=True):
            before = stored[index]
            stored[index] = torch.where(enabled, fresh.reshape(before.shape), before)

    def gather(self, sequences: Tensor | slice, begin: int, end: int) -> list[Tensor]:
        """Positions [begin, end) of some sequences, as stored: [sequences, heads, positions, ...] of each tensor.

        With a page table, the results are copies.
        """
        if self.page_table is None:
            skipped = begin // TILE_POSITIONS * TILE_POSITIONS
            parts = [tensor[:, :, skipped : round_up(end, TILE_POSITIONS)][sequences] for tensor in self._kv_tensors()]
        else:
            skipped = begin // PAGE_POSITIONS * PAGE_POSITIONS
            pages = self.page_table[:, begin // PAGE_POSITIONS : count_pages(end)][sequences].long()
            # Indexing by page and head at once puts each head's positions side by side in a single copy.
            page_heads = pages[:, None] * self.heads + torch.arange(self.heads, device=pages.device)[:, None]
            parts = [tensor.flatten(0, 1)[page_heads].flatten(2, 3) for tensor in self._kv_tensors()]
        in_order = (view.reshape(part.shape) for view, part in zip(self._by_position(*parts), parts, strict=True))
        return [part.narrow(2, begin - skipped, end - begin) for part in in_order]

    def pick(self, sequences: Tensor, positions: Tensor) -> list[Tensor]:
        """Like `gather`, for any positions [sequences, count]."""
        pages, offsets = self.locate(sequences[:, None, None], positions[:, None])
        heads = torch.arange(self.heads, device=pages.device)[:, None]
        index = (pages, heads, *self._on_position_axes(offsets))
        keys, values, *scales = (stored[index] for stored in self._by_position(*self._kv_tensors()))
        return [keys.flatten(3), values, *scales]

    def read(
        self, sequences: Tensor | slice, begin: int, end: int, dtype: torch.dtype = torch.float32
    ) -> tuple[Tensor, Tensor]:
        """Like `gather`, but returns just the keys and the values, as they were before they were stored."""
        keys, values, *scales = self.gather(sequences, begin, end)
        if self.is_int8:
            key_scales, value_scales = scales
            keys = rotate_heads(keys * key_scales[..., None]) / rotation_block(self.head_size)
            values = values * value_scales[..., None]
        return keys.to(dtype), values.to(dtype)

    def _kv_tensors(self) -> list[Tensor]:
        return [part for part in (self.keys, self.values, self.key_scales, self.value_scales) if part is not None]

    def _on_position_axes(self, offsets: Tensor) -> tuple[Tensor, ...]:
        """Offsets within a page, as indices into the views of `_by_position`."""
        if not self.is_int8:
            return (offsets,)
        if self.is_indexed:
            return offsets // BLOCK_POSITIONS, offsets % BLOCK_POSITIONS
        return offsets // TILE_POSITIONS, offsets % TILE_POSITIONS // _QUARTER_POSITIONS, offsets % _QUARTER_POSITIONS

    def _encode(self, keys: Tensor, values: Tensor) -> list[Tensor]:
        """What each of the cache's tensors holds for these keys and values, position by position."""
        if not self.is_int8:
            return [keys.to(self.keys.dtype), values.to(self.values.dtype)]
        key_levels, key_scales = absmax_int8(rotate_heads(keys))
        value_levels, value_scales = absmax_int8(values)
        return [key_levels, value_levels, key_scales, value_scales]

    def _by_position(self, keys: Tensor, values: Tensor, *scales: Tensor) -> list[Tensor]:
        """Views of stored tensors, with their elements in the order of positions.

        For INT8, their axes are [page, head, tile, quarter of the tile, position in the quarter, ...], or with an index
        [page, head, block, position in the block, ...].
        """
        if not self.is_int8:
            return [keys, values]
        if self.is_indexed:
            blocks = (*keys.shape[:2], keys.shape[2] // BLOCK_POSITIONS)
            return [
                keys.reshape(*blocks, BLOCK_POSITIONS, -1),
                values.reshape(*blocks, -1, BLOCK_POSITIONS).mT,
                *(each.reshape(*blocks, BLOCK_POSITIONS) for each in scales),
            ]
        tiles = (*keys.shape[:2], keys.shape[2] // TILE_POSITIONS)
        word = math.gcd(self.head_size, 4)  # Only the torch ops take heads that do not fill whole words.
        return [
            keys.reshape(*tiles, -1, _QUARTERS, _QUARTER_POSITIONS, word).permute(0, 1, 2, 4, 5, 3, 6),
            values.reshape(*tiles, _QUARTER_POSITIONS, -1, _QUARTERS).permute(0, 1, 2, 5, 3, 4),
            *(each.reshape(*tiles, _QUARTERS, _QUARTER_POSITIONS) for each in scales),
        ]
