"""The KV cache, and the op that fills it: Q/K norm, RoPE and quantization."""

from dataclasses import dataclass

import torch
from torch import Tensor

from orbitquant.kernels.op import ROW, Op, absmax_int8, check_aligned, check_floats, check_tensor, row_fields

MAX_HEAD_SIZE = 512


@dataclass(frozen=True, eq=False)
class Cache:
    """One layer's keys and values [slots, heads, capacity, head_size]; INT8 ones have a scale per token and head."""

    keys: Tensor
    values: Tensor
    key_scales: Tensor | None
    value_scales: Tensor | None

    @classmethod
    def empty(cls, shape: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device) -> "Cache":
        def scales() -> Tensor | None:
            return torch.empty(shape[:3], device=device) if dtype == torch.int8 else None

        keys = torch.empty(shape, dtype=dtype, device=device)
        return cls(keys, torch.empty_like(keys), scales(), scales())

    def __post_init__(self) -> None:
        for name in ("keys", "values"):
            check_tensor(name, getattr(self, name), self.keys.dtype, self.keys.shape, self.keys.device)
            check_aligned(name, getattr(self, name))
        for name in ("key_scales", "value_scales"):
            check_tensor(name, getattr(self, name), torch.float32, self.keys.shape[:3], self.keys.device)

    @property
    def heads(self) -> int:
        return self.keys.shape[1]

    @property
    def capacity(self) -> int:
        return self.keys.shape[2]

    @property
    def head_size(self) -> int:
        return self.keys.shape[3]

    def tensors(self) -> list[Tensor]:
        return [t for t in (self.keys, self.values, self.key_scales, self.value_scales) if t is not None]

    def read(self, slots: Tensor | slice, length: int) -> tuple[Tensor, Tensor]:
        """The first positions of some slots, dequantized: float32 [slots, heads, length, head_size] twice."""
        keys, values = self.keys[:, :, :length][slots].float(), self.values[:, :, :length][slots].float()
        if self.key_scales is None or self.value_scales is None:
            return keys, values
        return keys * self.key_scales[slots, :, :length, None], values * self.value_scales[slots, :, :length, None]


@dataclass(frozen=True, eq=False)
class Rope:
    table: Tensor  # float32 [positions, 2 * pairs]: cosines, then sines

    @property
    def pairs(self) -> int:
        return self.table.shape[1] // 2

    def turn(self, x: Tensor, positions: Tensor) -> Tensor:
        """Rotate x [..., head_size]; positions broadcasts against its leading axes."""
        if not self.pairs:
            return x
        cos, sin = self.table[positions].chunk(2, dim=-1)
        a, b, rest = x.split([self.pairs, self.pairs, x.shape[-1] - 2 * self.pairs], dim=-1)
        first = a * cos - b * sin
        return torch.cat([first, b * cos + a * sin, rest.expand(*first.shape[:-1], -1)], dim=-1)


def check_heads(rows: Tensor, queries: Tensor, cache: Cache, rope: Rope) -> None:
    """What appending and attending both ask of their arguments."""
    device, width = cache.keys.device, queries.shape[-1]
    check_tensor("rows", rows, torch.int32, (len(rows), ROW.words), device)
    check_floats("queries", queries, (len(rows), width), device)
    check_tensor("rope.table", rope.table, torch.float32, (len(rope.table), 2 * rope.pairs), device)
    if width % (cache.heads * cache.head_size) or 2 * rope.pairs > cache.head_size:
        raise ValueError(
            f"{width} query lanes and {rope.pairs} RoPE pairs do not fit {cache.heads} heads of {cache.head_size}."
        )


@dataclass(frozen=True, eq=False)
class KvAppend(Op):
    """Split qkv [M, queries | keys | values], write the queries out, and cache the rest at each row's position."""

    kernel = "kv_append"
    rows: Tensor
    qkv: Tensor
    rope: Rope
    cache: Cache
    queries: Tensor
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    norm_across_heads: bool = False
    norm_values: bool = False
    keys_as_values: bool = False
    eps: float = 0.0

    def __post_init__(self) -> None:
        check_heads(self.rows, self.queries, self.cache, self.rope)
        query_width, key_width = self.queries.shape[1], self.cache.heads * self.cache.head_size
        width, device = query_width + key_width * (1 if self.keys_as_values else 2), self.rows.device
        check_floats("qkv", self.qkv, (len(self.rows), width), device)
        check_tensor("query_norm", self.query_norm, torch.float32, (query_width,), device)
        check_tensor("key_norm", self.key_norm, torch.float32, (key_width,), device)

    def reference(self) -> None:
        cache, count = self.cache, len(self.rows)
        active, positions, slots, offsets = row_fields(self.rows, "position", "slot", "rope_offset")
        heads = self.qkv.unflatten(1, (-1, cache.head_size))
        query_heads = self.queries.shape[1] // cache.head_size
        queries, keys, values = (
            heads[:, :query_heads],
            heads[:, query_heads:][:, : cache.heads],
            heads[:, -cache.heads :],
        )

        if self.query_norm is not None and self.key_norm is not None:
            axes = (1, 2) if self.norm_across_heads else (2,)
            queries = self._normalize(queries, axes) * self.query_norm.view(-1, cache.head_size)
            keys = self._normalize(keys, axes) * self.key_norm.view(-1, cache.head_size)
        if self.norm_values:
            values = self._normalize(values, (2,))
        angles = (positions + offsets)[:, None]
        self.queries.copy_(self.rope.turn(queries, angles).reshape(count, -1))

        # No row may be left out under capture. So an inactive one repeats the write of the first active row,
        # and if there is none, they all write back what they find.
        writer = torch.where(active, torch.arange(count, device=active.device), active.int().argmax())
        where = (slots[writer], slice(None), positions[writer])
        fresh = [self.rope.turn(keys, angles), values]
        if cache.key_scales is not None:
            (keys, key_scales), (values, value_scales) = map(absmax_int8, fresh)
            fresh = [keys, values, key_scales, value_scales]
        for stored, new in zip(cache.tensors(), fresh, strict=True):
            stored[where] = torch.where(active.any(), new[writer].to(stored.dtype), stored[where])

    def _normalize(self, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        return x * (x.square().mean(dim=axes, keepdim=True) + self.eps).rsqrt()
