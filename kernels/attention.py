"""Attention over the cache: one query per row in decode, a run of them in prefill."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import ClassVar

import torch
from torch import Tensor

from orbitquant.kernels.cache import TILE_POSITIONS, Cache
from orbitquant.kernels.integer_attention import SEGMENT_POSITIONS, attend_in_integers
from orbitquant.kernels.kv_append import Rope, check_heads
from orbitquant.kernels.limits import BLOCK_POSITIONS
from orbitquant.kernels.op import Op, check_floats, check_tensor, round_up, row_fields
from orbitquant.kernels.sdpa import attend_causally, attend_to_blocks, sdpa_dtype, visible_keys

_MOST_SCORES = 1 << 22  # The reference of a prompt over an INT8 cache holds no more scores than this at once.
# A GPU gathers a long prefix in multiples of this, so that torch's allocator can reuse one chunk's copy for the next.
_GATHERED_POSITIONS = 8192
# By the type of device: the reference holds no more elements of chosen keys than this at once, or else one row's.
MOST_PICKED = {"cpu": 1 << 23, "cuda": 1 << 26}
# Up to so many times an indexer's budget, it is quicker to mask a prompt's float keys than to gather each row's.
MOST_MASKED_BUDGETS = 16


class AttentionSchedule(IntEnum):
    """The schedule of a step's attention over an INT8 cache on a GPU. Both give the same bits; see docs/cuda.md."""

    ORDERED = 0
    SUBWARP = 1


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """Each row attends to its own sequence, up to and including its position."""

    kernel = "attention"
    is_prompt: ClassVar[bool] = False
    rows: Tensor  # ROW records
    queries: Tensor  # float32 [rows, query heads * head_size]
    cache: Cache
    rope: Rope
    scale: float
    out: Tensor  # In the shape of the queries. Inactive rows get zeros.
    window: int = 0  # How many of the latest positions a query sees, or 0 for all.
    key_bias: Tensor | None = None  # Added to the keys as they are read; the cache stores them without it.
    layout: AttentionSchedule = AttentionSchedule.ORDERED
    first_key: int = 0  # No later row sees the positions before it. Only a step may set it.
    # Only a prompt may set this int32 [rows]: the last position that each row sees, from its own to the last row's.
    last_keys: Tensor | None = None
    sinks: Tensor | None = None  # float32 [query heads]: for each, a score that joins the softmax without a value.
    chosen: Tensor | None = None  # For a cache with an index, from ChooseBlocks: the only blocks that each row sees.

    def __post_init__(self) -> None:
        check_heads(self.rows, self.queries, self.cache, self.rope)
        device = self.rows.device
        check_floats("out", self.out, (len(self.rows), self.queries.shape[1]), device)
        check_tensor("key_bias", self.key_bias, torch.float32, (self.cache.heads * self.cache.head_size,), device)
        check_tensor("last_keys", self.last_keys, torch.int32, (len(self.rows),), device)
        check_tensor("sinks", self.sinks, torch.float32, (self.queries.shape[1] // self.cache.head_size,), device)
        if self.sinks is not None and self.key_bias is not None and 2 * self.rope.pairs < self.cache.head_size:
            raise ValueError("beside a sink, a key bias that RoPE does not wholly turn must be stored in the cache.")
        if self.first_key and self.is_prompt:
            raise ValueError("a prompt's attention sees all positions from 0 on.")
        if self.last_keys is not None and not self.is_prompt:
            raise ValueError("a step's attention sees no later positions.")
        if self.cache.is_indexed != (self.chosen is not None):
            raise ValueError("attention takes chosen blocks if and only if its cache has an index.")
        if self.chosen is not None:
            check_tensor("chosen", self.chosen, torch.int32, (len(self.rows), self.most_chosen + 1), device)
            hides_more = self.window or self.first_key >= BLOCK_POSITIONS
            if hides_more or self.last_keys is not None or self.key_bias is not None:
                raise ValueError("attention over chosen blocks takes no window, no later positions and no key bias.")

    @property
    def most_chosen(self) -> int:
        """The most complete blocks that a row has chosen."""
        return 0 if self.chosen is None else self.chosen.shape[-1] - 1

    @property
    def reach(self) -> int:
        """A bound above every row's position. A GPU launches blocks for this many positions."""
        return self.cache.capacity

    def reference(self) -> None:
        if self.chosen is not None:
            self._attend_to_chosen(self.chosen)
            return
        cache = self.cache
        active, positions, sequences, rope_offsets = row_fields(self.rows, "position", "sequence", "rope_offset")
        # On a GPU, reading the positions would break graph capture, so the whole cache is read and masked.
        length = int(positions.max()) + 1 if positions.is_cpu else cache.capacity
        queries = self.queries.view(len(sequences), cache.heads, -1, cache.head_size)
        rope_offsets = rope_offsets[:, None, None]
        if cache.is_int8:
            length = round_up(length, TILE_POSITIONS)
            visible = self._visible(positions, length)[:, None, None]
            stored = cache.gather(sequences, 0, length)
            bias_scores = self._bias_scores(queries, rope_offsets, 0, length)
            mixed = attend_in_integers(queries, stored, visible, self.scale, bias_scores, self._sinks_for(rows=1))
        else:
            keys, values = self._keys_and_values(sequences, rope_offsets, 0, length, torch.float32)
            mixed = self._attend_in_floats(queries, keys, values, self._visible(positions, length))
        self.out.copy_(torch.where(active[:, None], mixed.flatten(1), 0.0))

    def _attend_in_floats(self, queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
        """Each row has keys and values [heads, positions, head_size] of its own, and `visible` is [rows, positions]."""
        scores = (queries @ keys.mT * self.scale).masked_fill(~visible[:, None, None], -torch.inf)
        sinks = self._sinks_for(rows=1)
        if sinks is not None:
            scores = torch.cat([scores, sinks.expand(len(scores), -1, -1, -1)], dim=-1)
        return scores.softmax(dim=-1)[..., : keys.shape[2]] @ values.masked_fill(~visible[:, None, :, None], 0)

    def _attend_to_chosen(self, chosen: Tensor) -> None:
        """Gathers each row's own blocks, for a few rows at a time."""
        cache = self.cache
        active, positions, sequences = row_fields(self.rows, "position", "sequence")
        reach = int(positions.max()) + 1 if positions.is_cpu else self.reach
        count = round_up(min(reach, (self.most_chosen + 1) * BLOCK_POSITIONS), TILE_POSITIONS)
        # Which of a row's positions lies at each place. A tile has the first positions of its blocks first.
        counted = torch.arange(count, device=chosen.device).view(-1, TILE_POSITIONS // BLOCK_POSITIONS, BLOCK_POSITIONS)
        counted = counted.mT.flatten()
        entries = (counted // BLOCK_POSITIONS).clamp_max(self.most_chosen)
        skipped = ((positions + 1) // BLOCK_POSITIONS - self.most_chosen).clamp_min(0)
        last_counted = positions - skipped * BLOCK_POSITIONS

        queries = self.queries.view(len(sequences), cache.heads, -1, cache.head_size)
        rows_at_once = max(1, MOST_PICKED[chosen.device.type] // (count * cache.heads * cache.head_size))
        for first_row in range(0, len(sequences), rows_at_once):
            rows = slice(first_row, first_row + rows_at_once)
            picked = chosen[rows, entries].long() * BLOCK_POSITIONS + counted % BLOCK_POSITIONS
            visible = (counted <= last_counted[rows, None]) & (
                picked >= positions[rows, None].clamp_max(self.first_key)
            )
            stored = cache.pick(sequences[rows], picked.where(visible & active[rows, None], 0))
            if cache.is_int8:
                sinks = self._sinks_for(rows=1)
                mixed = attend_in_integers(queries[rows], stored, visible[:, None, None], self.scale, None, sinks)
            else:
                keys, values = stored
                mixed = self._attend_in_floats(queries[rows], keys.float(), values.float(), visible)
            self.out[rows].copy_(torch.where(active[rows, None], mixed.flatten(1), 0.0))

    def _sinks_for(self, rows: int) -> Tensor | None:
        """The sink of each query that reads a cache head: [cache heads, group * rows, 1]."""
        if self.sinks is None:
            return None
        return self.sinks.view(self.cache.heads, -1, 1, 1).expand(-1, -1, rows, -1).flatten(1, 2)

    def _visible(self, positions: Tensor, length: int) -> Tensor:
        """Which of the first `length` keys each row sees: bool [rows, length]."""
        keys = torch.arange(length, device=positions.device)
        return visible_keys(positions, 0, length, self.window) & (keys >= positions.clamp_max(self.first_key)[:, None])

    def _keys_and_values(
        self, sequences: Tensor | slice, rope_offset: Tensor | int, begin: int, end: int, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """Positions [begin, end) as floats [sequences, heads, positions, head_size], with any key bias added."""
        keys, values = self.cache.read(sequences, begin, end, dtype)
        if self.key_bias is not None:
            keys = keys + self._rotated_bias(self.key_bias, rope_offset, begin, end)
        return keys, values

    def _bias_scores(self, queries: Tensor, rope_offset: Tensor | int, begin: int, end: int) -> Tensor | None:
        """The key bias's share of the scores. The kernels add it up in another order, so here the last bits differ."""
        if self.key_bias is None:
            return None
        return queries @ self._rotated_bias(self.key_bias, rope_offset, begin, end).mT

    def _rotated_bias(self, bias: Tensor, rope_offset: Tensor | int, begin: int, end: int) -> Tensor:
        """The bias after RoPE, as it adds to the keys [begin, end): [..., heads, positions, head_size]."""
        # A last page can reach past the table. No query sees those keys.
        positions = (torch.arange(begin, end, device=bias.device) + rope_offset).clamp_max(len(self.rope.table) - 1)
        return self.rope.rotate(bias.view(self.cache.heads, 1, -1), positions)


@dataclass(frozen=True, eq=False)
class PromptAttention(Attention):
    """Attention whose rows the host knows to be consecutive positions of one sequence."""

    is_prompt: ClassVar[bool] = True
    sequence: int = field(kw_only=True)
    first_position: int = field(kw_only=True)
    rope_offset: int = field(kw_only=True)

    @property
    def reach(self) -> int:
        return self.first_position + len(self.rows)

    def reference(self) -> None:
        is_too_long_to_mask = self.reach > MOST_MASKED_BUDGETS * self.most_chosen * BLOCK_POSITIONS
        if self.chosen is not None and (self.cache.is_int8 or self.sinks is not None or is_too_long_to_mask):
            self._attend_to_chosen(self.chosen)
        elif self.cache.is_int8:
            self._attend_in_integers()
        else:
            self.attend_by_sdpa()

    def attend_by_sdpa(self) -> None:
        """Does the op's work with PyTorch's attention, whose last bits depend on how a prompt is cut into chunks."""
        cache = self.cache
        begin = self._first_visible(self.first_position)
        length = self.reach - begin
        gathered = length
        if self.out.is_cuda and length > _GATHERED_POSITIONS:
            gathered = round_up(length, _GATHERED_POSITIONS)
        end = min(begin + gathered, cache.capacity)
        dtype = sdpa_dtype(self.out.device, precise=cache.keys.dtype == torch.float32 or self.key_bias is not None)
        keys, values = self._keys_and_values(self._own_sequence, self.rope_offset, begin, end, dtype)
        keys = keys[0, :, :length]
        values = values[0, :, :length]
        if cache.page_table is None:  # Then they may be views of the cache itself, which must not be overwritten.
            keys = keys.clone()
            values = values.clone()
        last_keys = None if self.last_keys is None else self.last_keys - begin
        queries = self._by_head(self.queries)
        if self.chosen is not None and self.reach // BLOCK_POSITIONS > self.most_chosen:
            mixed = attend_to_blocks(queries, keys, values, self.scale, self.chosen[:, :-1])
        else:
            mixed = attend_causally(queries, keys, values, self.scale, self.window, last_keys, self.sinks)
        self.out.copy_(mixed.permute(2, 0, 1, 3).flatten(1))

    def _attend_in_integers(self) -> None:
        """Gathers the visible segments once, and takes the rows through them a block at a time."""
        cache = self.cache
        begin = self._first_visible(self.first_position) // SEGMENT_POSITIONS * SEGMENT_POSITIONS
        stored = cache.gather(self._own_sequence, begin, round_up(self.reach, TILE_POSITIONS))
        scores_per_row = (self.reach - begin) * self.queries.shape[1] // cache.head_size
        block_rows = max(1, _MOST_SCORES // scores_per_row)
        for first_row in range(0, len(self.rows), block_rows):
            block = slice(first_row, first_row + block_rows)
            queries = self._by_head(self.queries[block])
            _, group, rows, _ = queries.shape
            first_position = self.first_position + first_row
            end = round_up(first_position + rows if self.last_keys is None else self.reach, TILE_POSITIONS)
            # A group's heads count as further queries of their cache head.
            positions = torch.arange(first_position, first_position + rows, device=queries.device).repeat(group)
            last_keys = None if self.last_keys is None else self.last_keys[block].repeat(group)
            queries = queries.flatten(1, 2)[None]
            mixed = attend_in_integers(
                queries,
                [part[:, :, : end - begin] for part in stored],
                visible_keys(positions, begin, end, self.window, last_keys),
                self.scale,
                self._bias_scores(queries, self.rope_offset, begin, end),
                self._sinks_for(rows),
            )
            self._by_head(self.out[block]).copy_(mixed[0].unflatten(1, (group, rows)))

    @property
    def _own_sequence(self) -> slice:
        return slice(self.sequence, self.sequence + 1)

    def _first_visible(self, position: int) -> int:
        return max(0, position + 1 - self.window) if self.window else 0

    def _by_head(self, table: Tensor) -> Tensor:
        """A view of some rows of the queries or the output: [cache heads, group, rows, head_size]."""
        return table.view(len(table), self.cache.heads, -1, self.cache.head_size).permute(1, 2, 0, 3)
