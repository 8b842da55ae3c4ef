"""One transformer layer as ops. Decode, prefill and calibration differ only in how they attend."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from orbitquant.kernels.attention import Attention, AttentionLayout, PromptAttention
from orbitquant.kernels.cache import Cache
from orbitquant.kernels.host import release_freed_memory
from orbitquant.kernels.kv_append import KvAppend, Rope
from orbitquant.kernels.matmul import Combine
from orbitquant.kernels.op import ROW, Op
from orbitquant.runtime.families.architecture import LayerSpec, NormSpec, ProjectionSpec, RopeSpec
from orbitquant.runtime.network.projection import LoadedNorm, Loader, ProjectionLike, joined_bias, load_projections
from orbitquant.runtime.network.workspace import Workspace

# Takes the buffers qkv, queries and out, and returns the ops that fill the last two from the first.
Attend = Callable[[Tensor, Tensor, Tensor], Iterable[Op]]
LoadProjections = Callable[[LayerSpec, Loader, Tensor | None], dict[ProjectionSpec, ProjectionLike]]


@dataclass(frozen=True)
class PromptSpan:
    """Where the rows of a prefill lie: consecutive positions of one sequence."""

    sequence: int
    first_position: int
    rope_offset: int = 0

    def rows(self, tokens: Sequence[int]) -> Tensor:
        """A ROW record for each token, on the CPU."""
        rows = ROW.zeros(len(tokens))
        rows["token"], rows["position"] = tokens, self.first_position + np.arange(len(tokens))
        rows["sequence"], rows["rope_offset"], rows["active"] = self.sequence, self.rope_offset, 1
        return ROW.tensor(rows)


def rope_table(spec: RopeSpec, positions: int, device: torch.device) -> Rope:
    """RoPE's cosines and sines for each position. LongRoPE's second table follows the first, from row `positions`."""
    frequencies = torch.stack([f for f in (spec.frequencies, spec.long_frequencies) if f is not None]).float()
    angles = (torch.arange(positions).float()[:, None] * frequencies[:, None]).flatten(0, 1)
    return Rope((torch.cat([angles.cos(), angles.sin()], dim=1) * spec.amplitude).to(device))


class Layer:
    def __init__(self, spec: LayerSpec, loader: Loader, rope: Rope, load: LoadProjections = load_projections) -> None:
        self.spec, self.rope = spec, rope
        attention = spec.attention
        self._query_norm = self._norm_weights(attention.query_norm, attention.heads, loader)
        self._key_norm = self._norm_weights(attention.key_norm, attention.kv_heads, loader)
        self._post_norms = {p: LoadedNorm(p.post_norm, loader) for p in (spec.out, spec.down) if p.post_norm}
        self._scalar = float(loader.vector(spec.scalar)) if spec.scalar else 1.0

        # Attention adds the key bias itself, to keep it out of the cache, unless a key norm has to come after it.
        qkv_bias, self._key_bias = joined_bias(spec.qkv, loader), None
        if qkv_bias is not None and attention.key_norm is None:
            key_part = qkv_bias[attention.heads * attention.head_size :][: attention.kv_heads * attention.head_size]
            # Without RoPE, a key bias adds the same amount to all of a query's scores, which softmax ignores.
            self._key_bias = key_part.clone() if rope.pairs else None
            key_part.zero_()
        self.projections = load(spec, loader, qkv_bias)
        release_freed_memory()

    def _norm_weights(self, norm: NormSpec | None, heads: int, loader: Loader) -> Tensor | None:
        width = heads * self.spec.attention.head_size
        return None if norm is None else loader.vector(f"{norm.name}.weight").repeat(width // norm.width)

    def empty_cache(self, pages: int, page_size: int, dtype: torch.dtype) -> Cache:
        attention = self.spec.attention
        return Cache.empty((pages, attention.kv_heads, page_size, attention.head_size), dtype, self.rope.table.device)

    def ops(self, residual: Tensor, work: Workspace, attend: Attend) -> Iterator[Op]:
        """The layer's ops, which update the residual stream [M, width] in place."""
        spec, projections = self.spec, self.projections
        qkv, inner = work.floats("qkv", spec.qkv.outputs), work.floats("inner", spec.up.outputs)
        queries, attended = work.floats("queries", spec.out.inputs), work.floats("attended", spec.out.inputs)

        yield from projections[spec.qkv].ops(residual, qkv, work)
        yield from attend(qkv, queries, attended)
        if spec.parallel:
            yield from projections[spec.up].ops(residual, inner, work)
        yield from self._add_to(residual, spec.out, attended, work)
        if not spec.parallel:
            yield from projections[spec.up].ops(residual, inner, work)
        yield from self._add_to(residual, spec.down, inner, work, self._scalar)

    def _add_to(
        self, residual: Tensor, projection: ProjectionSpec, x: Tensor, work: Workspace, scale: float = 1.0
    ) -> Iterator[Op]:
        if projection.post_norm is None:
            yield from self.projections[projection].ops(x, residual, work, Combine.ADD)
            return
        result = work.floats("sublayer", projection.outputs)
        yield from self.projections[projection].ops(x, result, work)
        yield self._post_norms[projection].op(result, residual, accumulate=True, out_scale=scale)

    def append(self, rows: Tensor, qkv: Tensor, cache: Cache, queries: Tensor) -> KvAppend:
        attention, norm = self.spec.attention, self.spec.attention.query_norm
        return KvAppend(
            *(rows, qkv, self.rope, cache, queries, self._query_norm, self._key_norm),
            norm_across_heads=norm is not None and norm.width > attention.head_size,
            norm_values=attention.norm_values,
            keys_as_values=attention.keys_as_values,
            eps=norm.eps if norm else 0.0,
        )

    def attention(
        self, rows: Tensor, queries: Tensor, cache: Cache, out: Tensor, how: AttentionLayout | PromptSpan
    ) -> Op:
        attention = self.spec.attention
        arguments = (rows, queries, cache, self.rope, attention.scale, out, attention.window, self._key_bias)
        if isinstance(how, PromptSpan):
            return PromptAttention(
                *arguments, sequence=how.sequence, first_position=how.first_position, rope_offset=how.rope_offset
            )
        return Attention(*arguments, how)
