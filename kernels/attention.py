"""Attention over the cache: one query per row in decode, a run of them in prefill."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from orbitquant.kernels.kv_append import Cache, Rope, check_heads
from orbitquant.kernels.op import Op, check_floats, check_tensor, row_fields

GPU_SDPA_DTYPE = torch.bfloat16
# Not cuDNN's, which builds a plan for every new prompt length.
_SDPA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class AttentionLayout(IntEnum):
    PLAIN = 0
    ORDERED = 1
    SUBWARP = 2


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """Each row attends to its own slot, up to and including its position."""

    kernel = "attention"
    rows: Tensor
    queries: Tensor
    cache: Cache
    rope: Rope
    scale: float
    out: Tensor
    window: int = 0
    key_bias: Tensor | None = None  # The cached keys lack it.
    layout: AttentionLayout = AttentionLayout.ORDERED

    def __post_init__(self) -> None:
        check_heads(self.rows, self.queries, self.cache, self.rope)
        device = self.rows.device
        check_floats("out", self.out, (len(self.rows), self.queries.shape[1]), device)
        check_tensor("key_bias", self.key_bias, torch.float32, (self.cache.heads * self.cache.head_size,), device)

    def reference(self) -> None:
        cache = self.cache
        active, positions, slots, offsets = row_fields(self.rows, "position", "slot", "rope_offset")
        # Only a CPU can look at the positions without breaking capture.
        length = int(positions.max()) + 1 if positions.is_cpu else cache.capacity
        keys, values = self._keys_and_values(slots, offsets[:, None, None], length)
        visible = self._visible(positions, length)[:, None]

        queries = self.queries.view(len(slots), cache.heads, -1, cache.head_size)
        scores = (queries @ keys.mT * self.scale).masked_fill(~visible[:, :, None], -torch.inf)
        mixed = scores.softmax(dim=-1) @ values.masked_fill(~visible[..., None], 0)
        self.out.copy_(torch.where(active[:, None], mixed.flatten(1), 0.0))

    def _keys_and_values(self, slots: Tensor | slice, rope_offset: Tensor | int, length: int) -> tuple[Tensor, Tensor]:
        keys, values = self.cache.read(slots, length)
        if self.key_bias is not None:
            positions = torch.arange(length, device=keys.device) + rope_offset
            keys = keys + self.rope.turn(self.key_bias.view(self.cache.heads, 1, -1), positions)
        return keys, values

    def _visible(self, positions: Tensor, length: int) -> Tensor:
        """bool [queries, length]"""
        distance = positions[:, None] - torch.arange(length, device=positions.device)
        return (distance >= 0) & (distance < (self.window or length))


@dataclass(frozen=True, eq=False)
class PromptAttention(Attention):
    """Attention whose rows the host knows to be consecutive positions of one slot, so that SDPA can serve it."""

    slot: int = field(kw_only=True)
    first_position: int = field(kw_only=True)
    rope_offset: int = field(kw_only=True)

    def reference(self) -> None:
        count, start = len(self.rows), self.first_position
        keys, values = self._keys_and_values(slice(self.slot, self.slot + 1), self.rope_offset, start + count)
        queries = self.queries.view(1, count, -1, self.cache.head_size).transpose(1, 2)
        # Given a mask, only SDPA's score-matrix kernel takes grouped heads.
        group = queries.shape[1] // self.cache.heads
        keys, values = keys.repeat_interleave(group, dim=1), values.repeat_interleave(group, dim=1)
        mask = None
        if start or self.window:
            mask = self._visible(torch.arange(start, start + count, device=keys.device), start + count)
        precise = self.cache.keys.dtype == torch.float32 or self.key_bias is not None
        mixed = sdpa(queries, keys, values, self.scale, precise=precise, attn_mask=mask, is_causal=mask is None)
        self.out.copy_(mixed[0].transpose(0, 1).flatten(1))


def sdpa(queries: Tensor, keys: Tensor, values: Tensor, scale: float, *, precise: bool, **masking: Any) -> Tensor:
    """A CPU stays with float32, since many only emulate BF16 products."""
    dtype = GPU_SDPA_DTYPE if queries.is_cuda and not precise else torch.float32
    with sdpa_kernel(_SDPA_KERNELS):
        return scaled_dot_product_attention(queries.to(dtype), keys.to(dtype), values.to(dtype), scale=scale, **masking)
