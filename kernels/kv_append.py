"""The op that fills the KV cache: Q/K norm, RoPE and quantization."""

from dataclasses import dataclass

import torch
from torch import Tensor

from orbitquant.kernels.cache import Cache
from orbitquant.kernels.op import ROW, Op, check_floats, check_tensor, rms_normalized, row_fields, writing_rows


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotary position embeddings. Element j < pairs of a head turns with element j + pairs, and later ones stay."""

    table: Tensor  # float32 [positions, 2 * pairs]: cosines, then sines

    @property
    def pairs(self) -> int:
        return self.table.shape[1] // 2

    def on_axes(self, positions: Tensor, axes: Tensor) -> "Rope":
        """A table with a row for each of the positions [rows, axes], in which pair j turns by the axis `axes[j]`."""
        return Rope(self.table.gather(0, positions[:, axes.repeat(2)]))

    def rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        """Rotates x [..., head_size] by RoPE. `positions` broadcasts against its leading axes."""
        if not self.pairs:
            return x
        cos, sin = self.table[positions].chunk(2, dim=-1)
        a, b, rest = x.split([self.pairs, self.pairs, x.shape[-1] - 2 * self.pairs], dim=-1)
        first = a * cos - b * sin
        return torch.cat([first, b * cos + a * sin, rest.expand(*first.shape[:-1], -1)], dim=-1)


def check_heads(rows: Tensor, queries: Tensor, cache: Cache, rope: Rope) -> None:
    """Checks the arguments that KvAppend and Attention have in common."""
    device = cache.keys.device
    width = queries.shape[-1]
    check_tensor("rows", rows, torch.int32, (len(rows), ROW.words), device)
    check_floats("queries", queries, (len(rows), width), device)
    check_tensor("rope.table", rope.table, torch.float32, (len(rope.table), 2 * rope.pairs), device)
    if width % (cache.heads * cache.head_size) or 2 * rope.pairs > cache.head_size:
        raise ValueError(
            f"{width} query lanes and {rope.pairs} RoPE pairs do not fit {cache.heads} heads of {cache.head_size}."
        )


@dataclass(frozen=True, eq=False)
class KvAppend(Op):
    """Splits qkv [M, queries | keys | values], writes the queries out, and caches the rest at each row's position."""

    kernel = "kv_append"
    rows: Tensor  # ROW records
    qkv: Tensor
    rope: Rope
    cache: Cache
    queries: Tensor  # The output, float32 [M, query heads * head_size].
    query_norm: Tensor | None = None  # An RMS norm's weights [query heads * head_size].
    key_norm: Tensor | None = None  # Likewise [cache heads * head_size].
    norm_across_heads: bool = False  # Those norms take one mean over all heads, rather than one for each.
    norm_values: bool = False  # Each head of values is normalized too, without weights.
    keys_as_values: bool = False  # qkv has no third part, and the values start from the raw keys.
    eps: float = 0.0
    query_scales: Tensor | None = None  # A factor for the queries of each position.

    def __post_init__(self) -> None:
        check_heads(self.rows, self.queries, self.cache, self.rope)
        device = self.rows.device
        query_width = self.queries.shape[1]
        key_width = self.cache.heads * self.cache.head_size
        qkv_width = query_width
        if self.stores:
            qkv_width += key_width if self.keys_as_values else 2 * key_width
        check_floats("qkv", self.qkv, (len(self.rows), qkv_width), device)
        check_tensor("query_scales", self.query_scales, torch.float32, (len(self.rope.table),), device)
        check_tensor("query_norm", self.query_norm, torch.float32, (query_width,), device)
        check_tensor("key_norm", self.key_norm, torch.float32, (key_width,), device)

    @property
    def stores(self) -> bool:
        """Whether qkv has keys and values. It has only queries in a layer that reads another's cache."""
        return self.qkv.shape[-1] > self.queries.shape[-1]

    def reference(self) -> None:
        cache = self.cache
        row_count = len(self.rows)
        active, positions, sequences, rope_offsets = row_fields(self.rows, "position", "sequence", "rope_offset")
        rope_rows = (positions + rope_offsets)[:, None]
        heads = self.qkv.unflatten(1, (-1, cache.head_size))
        query_heads = self.queries.shape[1] // cache.head_size
        norm_axes = (1, 2) if self.norm_across_heads else (2,)

        queries = heads[:, :query_heads]
        if self.query_norm is not None:
            queries = self._normalize(queries, norm_axes) * self.query_norm.view(-1, cache.head_size)
        if self.query_scales is not None:
            queries = queries * self.query_scales[positions, None, None]
        self.queries.copy_(self.rope.rotate(queries, rope_rows).reshape(row_count, -1))
        if not self.stores:
            return

        keys = heads[:, query_heads : query_heads + cache.heads]
        if self.key_norm is not None:
            keys = self._normalize(keys, norm_axes) * self.key_norm.view(-1, cache.head_size)
        keys = self.rope.rotate(keys, rope_rows)
        values = heads[:, -cache.heads :]
        if self.norm_values:
            values = self._normalize(values, (2,))

        # Graph capture needs fixed shapes, so inactive rows cannot be skipped. They repeat the first active row's
        # write, and if no row is active, they all write back what the cache already holds.
        writer = writing_rows(active)
        cache.store(sequences[writer], positions[writer], keys[writer], values[writer], active.any())

    def _normalize(self, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        return rms_normalized(x, axes, self.eps)
