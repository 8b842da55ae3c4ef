"""Attention over the cache: one query per row in decode, a run of them in prefill."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from orbitquant.kernels.cache import Cache
from orbitquant.kernels.kv_append import Rope, check_heads
from orbitquant.kernels.op import Op, check_floats, check_tensor, row_fields

GPU_SDPA_DTYPE = torch.bfloat16
# cuDNN's kernel is left out, because it builds a plan for every new prompt length.
_SDPA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class AttentionLayout(IntEnum):
    PLAIN = 0
    ORDERED = 1
    SUBWARP = 2


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """Each row attends to its own sequence, up to and including its position."""

    kernel = "attention"
    rows: Tensor
    queries: Tensor
    cache: Cache
    rope: Rope
    scale: float
    out: Tensor
    window: int = 0
    key_bias: Tensor | None = None  # Added to the keys as they are read; the cache stores them without it.
    layout: AttentionLayout = AttentionLayout.ORDERED

    def __post_init__(self) -> None:
        check_heads(self.rows, self.queries, self.cache, self.rope)
        device = self.rows.device
        check_floats("out", self.out, (len(self.rows), self.queries.shape[1]), device)
        check_tensor("key_bias", self.key_bias, torch.float32, (self.cache.heads * self.cache.head_size,), device)

    def reference(self) -> None:
        cache = self.cache
        active, positions, sequences, offsets = row_fields(self.rows, "position", "sequence", "rope_offset")
        # On a GPU, reading the positions would break graph capture, so the whole cache is read and masked.
        length = int(positions.max()) + 1 if positions.is_cpu else cache.capacity
        keys, values = self._keys_and_values(sequences, offsets[:, None, None], 0, length, torch.float32)
        visible = self._visible(positions, 0, length)[:, None]

        queries = self.queries.view(len(sequences), cache.heads, -1, cache.head_size)
        scores = (queries @ keys.mT * self.scale).masked_fill(~visible[:, :, None], -torch.inf)
        mixed = scores.softmax(dim=-1) @ values.masked_fill(~visible[..., None], 0)
        self.out.copy_(torch.where(active[:, None], mixed.flatten(1), 0.0))

    def _keys_and_values(
        self, sequences: Tensor | slice, rope_offset: Tensor | int, begin: int, end: int, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        keys, values = self.cache.read(sequences, begin, end, dtype)
        if self.key_bias is not None:
            # A last page can reach past the table. No query sees those keys.
            positions = (torch.arange(begin, end, device=keys.device) + rope_offset).clamp_max(len(self.rope.table) - 1)
            keys = keys + self.rope.rotate(self.key_bias.view(self.cache.heads, 1, -1), positions)
        return keys, values

    def _visible(self, positions: Tensor, begin: int, end: int) -> Tensor:
        """Which of the keys [begin, end) each query attends to: bool [queries, keys]."""
        distance = positions[:, None] - torch.arange(begin, end, device=positions.device)
        return (distance >= 0) & (distance < (self.window or end))


@dataclass(frozen=True, eq=False)
class PromptAttention(Attention):
    """Attention whose rows the host knows to be consecutive positions of one sequence, so that SDPA can serve it."""

    sequence: int = field(kw_only=True)
    first_position: int = field(kw_only=True)
    rope_offset: int = field(kw_only=True)

    def reference(self) -> None:
        start, end = self.first_position, self.first_position + len(self.rows)
        begin = max(0, start + 1 - self.window) if self.window else 0
        dtype = sdpa_dtype(self.out.device, precise=self.cache.keys.dtype == torch.float32 or self.key_bias is not None)
        own = slice(self.sequence, self.sequence + 1)
        keys, values = self._keys_and_values(own, self.rope_offset, begin, end, dtype)
        queries = self.queries.view(1, end - start, -1, self.cache.head_size).transpose(1, 2)
        # Not every fused kernel takes grouped heads, and SDPA would then store the whole score matrix.
        group = queries.shape[1] // self.cache.heads
        keys, values = keys.repeat_interleave(group, dim=1), values.repeat_interleave(group, dim=1)
        mixed = sdpa(queries, keys, values, self.scale, dtype, **self._masking(begin, end))
        self.out.copy_(mixed[0].transpose(0, 1).flatten(1))

    def _masking(self, begin: int, end: int) -> dict[str, Any]:
        """The keyword arguments that give SDPA its mask.

        An explicit mask tensor rules out flash attention, so it is the last resort.
        """
        start, device = self.first_position, self.out.device
        if not self.window or end - begin <= self.window:
            if start == begin:
                return {"is_causal": True}
            if device.type == "cuda":
                from torch.nn.attention.bias import causal_lower_right  # It imports torch's compiler, which is slow.

                return {"attn_mask": causal_lower_right(end - start, end - begin)}
        return {"attn_mask": self._visible(torch.arange(start, end, device=device), begin, end)}


def sdpa_dtype(device: torch.device, *, precise: bool) -> torch.dtype:
    """The dtype to run SDPA in. A CPU stays with float32, since many only emulate BF16 products."""
    return GPU_SDPA_DTYPE if device.type == "cuda" and not precise else torch.float32


def sdpa(queries: Tensor, keys: Tensor, values: Tensor, scale: float, dtype: torch.dtype, **masking: Any) -> Tensor:
    with sdpa_kernel(_SDPA_KERNELS):
        return scaled_dot_product_attention(queries.to(dtype), keys.to(dtype), values.to(dtype), scale=scale, **masking)
