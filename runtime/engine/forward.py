"""The forward pass of up to 8 sequences: their caches, the ops of a decode step, and prefill."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from orbitquant.errors import InputError
from orbitquant.kernels.attention import AttentionLayout
from orbitquant.kernels.host import available_memory_bytes
from orbitquant.kernels.kv_append import Cache
from orbitquant.kernels.op import ROW, Op
from orbitquant.runtime.network.layer import Layer, PromptSpan
from orbitquant.runtime.network.network import Network
from orbitquant.runtime.network.workspace import Workspace

PREFILL_CHUNK = 512
LONGEST_UNCHUNKED_PROMPT = 1024


def make_rows(tokens: Sequence[int], span: PromptSpan) -> Tensor:
    rows = ROW.zeros(len(tokens))
    rows["token"], rows["position"] = tokens, span.first_position + np.arange(len(tokens))
    rows["slot"], rows["rope_offset"], rows["active"] = span.slot, span.rope_offset, 1
    return ROW.tensor(rows)


class Forward:
    """Row i of a step decodes the sequence in slot i."""

    def __init__(
        self, network: Network, slots: int, capacity: int, cache_dtype: torch.dtype, layout: AttentionLayout
    ) -> None:
        self.network, self.slots, self.capacity = network, slots, 0
        self._cache_dtype, self._layout = cache_dtype, layout
        self.rows = ROW.tensor(ROW.zeros(slots)).to(network.backend.device)
        self.residual = torch.empty(slots, network.architecture.width, device=network.backend.device)
        self.caches: list[Cache] = []
        self._resize(capacity)

    def cache_bytes(self, capacity: int) -> int:
        scale_bytes = 4 if self._cache_dtype == torch.int8 else 0
        heads = (layer.spec.attention for layer in self.network.layers)
        per_position = sum(2 * a.kv_heads * (a.head_size * self._cache_dtype.itemsize + scale_bytes) for a in heads)
        return self.slots * capacity * per_position

    def grow_to_hold(self, length: int, most: int) -> None:
        """Double the capacity as often as needed. Ops made before this point at the old caches."""
        self._resize(min(most, self.capacity << ((length - 1) // self.capacity).bit_length()))

    def _resize(self, capacity: int) -> None:
        needed, free = self.cache_bytes(capacity - self.capacity), _free_bytes(self.network.backend.device)
        if needed > free:
            raise InputError(
                f"a cache of {capacity} positions needs {needed / 1e9:.1f} GB, but {free / 1e9:.1f} GB are free. "
                "Ask for fewer tokens, or use --kv int8 or --memory."
            )
        for index, layer in enumerate(self.network.layers):
            larger = layer.empty_cache(self.slots, capacity, self._cache_dtype)
            if self.capacity:
                for new, old in zip(larger.tensors(), self.caches[index].tensors(), strict=True):
                    new[:, :, : self.capacity] = old
            self.caches[index : index + 1] = [larger]
        self.capacity = capacity

    def step_ops(self, work: Workspace) -> Iterator[Op]:
        """From the tokens of the first `work.rows` rows to their last hidden states, in `residual`."""
        rows, residual = self.rows[: work.rows], self.residual[: work.rows]

        def attend(layer: Layer, cache: Cache, qkv: Tensor, queries: Tensor, out: Tensor) -> list[Op]:
            return [layer.append(rows, qkv, cache, queries), layer.attention(rows, queries, cache, out, self._layout)]

        yield self.network.embedding.op(rows, residual)
        for layer, cache in zip(self.network.layers, self.caches, strict=True):
            yield from layer.ops(residual, work, partial(attend, layer, cache))

    def prefill(self, tokens: Sequence[int], span: PromptSpan, *, chunk: int | None = None) -> Tensor:
        """Cache the tokens, leave the slot's row at the last one, and return their hidden states [tokens, width].

        A layer takes all chunks before the next layer begins, so one layer's unquantized keys suffice as scratch.
        """
        network, device, count = self.network, self.network.backend.device, len(tokens)
        chunk = chunk or (count if count <= LONGEST_UNCHUNKED_PROMPT else PREFILL_CHUNK)
        rows, residual = (
            make_rows(tokens, span).to(device),
            torch.empty(count, network.architecture.width, device=device),
        )
        pieces = [slice(begin, min(begin + chunk, count)) for begin in range(0, count, chunk)]
        works = {size: Workspace(size, device) for size in {piece.stop - piece.start for piece in pieces}}

        # A later turn has only the cache to read its earlier tokens from.
        use_scratch = self._cache_dtype == torch.int8 and span.first_position == 0
        scratch_rows = make_rows(tokens, PromptSpan(0, 0, span.rope_offset)).to(device)
        scratches: dict[tuple[int, int], Cache] = {}

        def attend(layer: Layer, cache: Cache, piece: slice, qkv: Tensor, queries: Tensor, out: Tensor) -> Iterator[Op]:
            own, slot = rows[piece], span.slot
            yield layer.append(own, qkv, cache, queries)
            if use_scratch:
                if (shape := (cache.heads, cache.head_size)) not in scratches:
                    scratches[shape] = layer.empty_cache(1, count, network.backend.dtype)
                own, slot, cache = scratch_rows[piece], 0, scratches[shape]
                yield layer.append(own, qkv, cache, queries)
            where = PromptSpan(slot, span.first_position + piece.start, span.rope_offset)
            yield layer.attention(own, queries, cache, out, where)

        ops: list[Op] = [network.embedding.op(rows, residual)]
        for layer, cache in zip(network.layers, self.caches, strict=True):
            for piece in pieces:
                ops += layer.ops(residual[piece], works[piece.stop - piece.start], partial(attend, layer, cache, piece))
        network.backend.record(ops)()
        self.rows[span.slot], self.residual[span.slot] = rows[-1], residual[-1]
        return residual

    def switch_rope(self, slot: int, tokens: Sequence[int]) -> None:
        """Cache all but the last token again, with the table for the whole length, and leave the row at the last."""
        offset = self.network.rope_offset(len(tokens))
        self.prefill(tokens[:-1], PromptSpan(slot, 0, offset))
        self.rows[slot] = make_rows(tokens[-1:], PromptSpan(slot, len(tokens) - 1, offset))[0]


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return available_memory_bytes()
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
