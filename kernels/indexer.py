"""The ops of an indexer, which chooses the blocks that a row attends to. csrc/ops/indexer.h states their arithmetic."""

from dataclasses import dataclass

import torch
from torch import Tensor

from orbitquant.kernels.cache import MAX_HEAD_SIZE, Cache, count_pages, rotate_heads
from orbitquant.kernels.index_cache import PAGE_BLOCKS, IndexCache, keys_by_block
from orbitquant.kernels.kv_append import Rope
from orbitquant.kernels.limits import BLOCK_POSITIONS, MAX_INDEX_HEADS
from orbitquant.kernels.op import (
    ROW,
    Op,
    absmax_int8,
    check_floats,
    check_tensor,
    rms_normalized,
    row_fields,
    writing_rows,
)

MOST_PRODUCTS = 1 << 22  # The reference of a prompt holds no more products of a query and a block's key at once.


@dataclass(frozen=True, eq=False)
class _IndexerOp(Op):
    """What both ops take. No gradient passes through a choice, so their references record none."""

    rows: Tensor  # ROW records
    cache: Cache
    rope: Rope
    norm: Tensor  # An RMS norm's weights [head_size].
    eps: float

    def __post_init__(self) -> None:
        if self.cache.index is None:
            raise ValueError("an indexer needs a cache with an index.")
        device = self.cache.keys.device
        size = self._index.head_size
        check_tensor("rows", self.rows, torch.int32, (len(self.rows), ROW.words), device)
        check_tensor("norm", self.norm, torch.float32, (size,), device)
        table_shape = (len(self.rope.table), self._index.angles.shape[-1])
        check_tensor("rope.table", self.rope.table, torch.float32, table_shape, device)
        if not 2 * self.rope.pairs <= size <= MAX_HEAD_SIZE:
            raise ValueError(f"an indexer's head of {size} must hold RoPE's pairs, and be {MAX_HEAD_SIZE} at most.")

    @property
    def _index(self) -> IndexCache:
        assert self.cache.index
        return self.cache.index

    def _normalize(self, heads: Tensor) -> Tensor:
        return rms_normalized(heads, (-1,), self.eps) * self.norm


@dataclass(frozen=True, eq=False)
class IndexAppend(_IndexerOp):
    """Caches each row's key. A row that ends a block caches the block's key, from the mean of its tokens'."""

    kernel = "index_append"
    keys: Tensor  # float32 [rows, head_size]

    def __post_init__(self) -> None:
        super().__post_init__()
        check_floats("keys", self.keys, (len(self.rows), self._index.head_size), self.rows.device)

    @torch.no_grad()
    def reference(self) -> None:
        index = self._index
        active, positions, sequences, rope_offsets = row_fields(self.rows, "position", "sequence", "rope_offset")
        pages, offsets = self.cache.locate(sequences, positions)
        blocks = offsets // BLOCK_POSITIONS
        places = offsets % BLOCK_POSITIONS
        ends_block = places == BLOCK_POSITIONS - 1
        own_keys = self.keys.to(index.token_keys.dtype)
        _write(index.token_keys, (pages, blocks, places.where(~ends_block, 0)), own_keys, active & ~ends_block)
        _write(index.angles, (pages, blocks), self.rope.table[positions + rope_offsets], active & (places == 0))

        first, second, third = index.token_keys[pages, blocks].float().unbind(1)
        means = (first + second + third + own_keys.float()) / BLOCK_POSITIONS
        by_first_position = Rope(index.angles[pages, blocks])
        keys = by_first_position.rotate(self._normalize(means), torch.arange(len(means), device=means.device))
        if index.scales is not None:
            keys, scales = absmax_int8(rotate_heads(keys))
            _write(index.scales, (pages, blocks), scales, active & ends_block)
        stored = keys_by_block(index.keys)
        in_words = keys.view(len(keys), *stored.shape[-2:])
        _write(stored, (pages, blocks // PAGE_BLOCKS, blocks % PAGE_BLOCKS), in_words, active & ends_block)


def _write(table: Tensor, places: tuple[Tensor, ...], entries: Tensor, enabled: Tensor) -> None:
    """Writes the entries of the enabled rows. Graph capture needs fixed shapes, so the others repeat the first of them.

    If no row is enabled, all go to the first row's place, and write back what it holds.
    """
    writer = writing_rows(enabled)
    places = tuple(each[writer] for each in places)
    table[places] = torch.where(enabled.any(), entries[writer], table[places])


@dataclass(frozen=True, eq=False)
class ChooseBlocks(_IndexerOp):
    """Lists each row's best complete blocks in rising order, and then its unfinished one. Of equals, the earlier wins."""

    kernel = "choose_blocks"
    queries: Tensor  # float32 [rows, heads * head_size]
    chosen: Tensor  # The output, int32 [rows, most_chosen + 1]. A list is filled up with zeros.
    # float32 [rows, any]. A list cannot say that a row had a score that is not finite, so its first here becomes NaN.
    fault_marks: Tensor
    prompt_end: int | None = None  # If the rows are a prompt's, the position after their last.

    def __post_init__(self) -> None:
        super().__post_init__()
        device = self.rows.device
        size = self._index.head_size
        heads = min(max(self.queries.shape[-1] // size, 1), MAX_INDEX_HEADS)
        check_floats("queries", self.queries, (len(self.rows), heads * size), device)
        check_tensor("chosen", self.chosen, torch.int32, (len(self.rows), max(self.most_chosen, 1) + 1), device)
        check_floats("fault_marks", self.fault_marks, (len(self.rows), self.fault_marks.shape[-1]), device)

    @property
    def most_chosen(self) -> int:
        """The most complete blocks in a list."""
        return self.chosen.shape[-1] - 1

    @property
    def reach(self) -> int:
        """A bound above every row's position."""
        return self.prompt_end or self.cache.capacity

    @torch.no_grad()
    def reference(self) -> None:
        active, positions, sequences, rope_offsets = row_fields(self.rows, "position", "sequence", "rope_offset")
        lengths = (positions + 1).where(active, 0)
        complete = lengths // BLOCK_POSITIONS
        # On a GPU, reading the positions would break graph capture.
        reach = int(lengths.max()) if lengths.is_cpu else self.reach
        blocks = torch.arange(self.most_chosen + 1, device=lengths.device).expand(len(lengths), -1)
        if reach // BLOCK_POSITIONS > self.most_chosen:
            queries = self._normalize(self.queries.unflatten(1, (-1, self._index.head_size)))
            queries = self.rope.rotate(queries, (positions + rope_offsets)[:, None])
            best = self._best_blocks(queries, sequences, complete, reach)
            blocks = torch.cat([best, complete[:, None]], dim=1).where(complete[:, None] > self.most_chosen, blocks)
        self.chosen.copy_(blocks.where(blocks * BLOCK_POSITIONS < lengths[:, None], 0))

    def _best_blocks(self, queries: Tensor, sequences: Tensor, complete: Tensor, reach: int) -> Tensor:
        """Each row's best among its complete blocks, in rising order: [rows, most_chosen]."""
        keys, key_scales = self._stored_keys(sequences[:1] if self.prompt_end else sequences, reach)
        blocks = torch.arange(keys.shape[1], device=keys.device)
        rows_at_once = max(1, MOST_PRODUCTS // (len(blocks) * queries.shape[1])) if self.prompt_end else len(queries)
        lists = []
        for first in range(0, len(queries), rows_at_once):
            rows = slice(first, first + rows_at_once)
            scores = _scores(queries[rows], keys, key_scales).where(blocks < complete[rows, None], -1.0)
            is_faulty = ~scores.isfinite().all(dim=1) & (complete[rows] > self.most_chosen)
            self.fault_marks[rows, 0].masked_fill_(is_faulty, torch.nan)
            ranking = scores.nan_to_num(torch.inf, torch.inf).argsort(dim=1, descending=True, stable=True)
            lists.append(ranking[:, : self.most_chosen].sort(dim=1).values)
        return torch.cat(lists)

    def _stored_keys(self, sequences: Tensor, reach: int) -> tuple[Tensor, Tensor | None]:
        """The float32 keys or levels [sequences, blocks, head_size] before `reach`, and any scales [sequences, blocks]."""
        index = self._index
        table = self.cache.page_table
        pages = sequences[:, None] if table is None else table[:, : count_pages(reach)][sequences].long()
        blocks = reach // BLOCK_POSITIONS
        keys = keys_by_block(index.keys[pages]).reshape(len(sequences), -1, index.head_size)[:, :blocks]
        return keys.float(), None if index.scales is None else index.scales[pages].flatten(1)[:, :blocks]


def _scores(queries: Tensor, keys: Tensor, key_scales: Tensor | None) -> Tensor:
    """The scores [rows, blocks] of queries [rows, heads, head_size]. The keys are each row's own, or the same for all."""
    keys = keys.squeeze(0)
    if key_scales is None:
        return (queries @ keys.mT).relu().sum(dim=1)
    levels, query_scales = absmax_int8(rotate_heads(queries).flatten(1))
    products = levels.view(queries.shape).float() @ keys.mT  # Float32 holds these exactly, but not their sum.
    return products.int().relu().sum(dim=1, dtype=torch.int32).float() * key_scales * query_scales[:, None]
