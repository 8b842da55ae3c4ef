"""The indexer of an attention layer: it chooses the blocks of positions that each row attends to."""

import torch
from torch import Tensor

from orbitquant.kernels.cache import Cache
from orbitquant.kernels.index_cache import IndexCache
from orbitquant.kernels.indexer import ChooseBlocks, IndexAppend
from orbitquant.kernels.kv_append import Rope
from orbitquant.runtime.families.layer_specs import IndexerSpec
from orbitquant.runtime.network.balance import balancing_factors
from orbitquant.runtime.network.projection import LoadedNorm, Loader
from orbitquant.runtime.network.workspace import Workspace


class Indexer:
    """Its ops take the mixer's whole input `qkv`, whose last `width` columns are its queries and its key."""

    def __init__(self, spec: IndexerSpec, loader: Loader, rope_pairs: int) -> None:
        self.spec = spec
        self.width = (spec.heads + 1) * spec.head_size
        query_norm = LoadedNorm(spec.query_norm, loader).weight
        key_norm = LoadedNorm(spec.key_norm, loader).weight
        # These factors change no float32 score, so one pair of norms serves every type of cache.
        factors = balancing_factors(query_norm, key_norm, spec.head_size, rope_pairs).flatten()
        self._query_norm = query_norm * factors
        self._key_norm = key_norm / factors

    def empty_cache(self, pages: int, page_size: int, rope: Rope, dtype: torch.dtype) -> IndexCache:
        return IndexCache.empty(pages, page_size, self.spec.head_size, rope.pairs, dtype, rope.table.device)

    def append(self, rows: Tensor, qkv: Tensor, rope: Rope, cache: Cache) -> IndexAppend:
        return IndexAppend(rows, cache, rope, self._key_norm, self.spec.key_norm.eps, qkv[:, -self.spec.head_size :])

    def choose(
        self,
        rows: Tensor,
        qkv: Tensor,
        rope: Rope,
        cache: Cache,
        attention_queries: Tensor,
        prompt_end: int | None,
        work: Workspace,
    ) -> ChooseBlocks:
        """The op that lists each row's blocks, in its `chosen`. `prompt_end` is None in a decode step."""
        spec = self.spec
        return ChooseBlocks(
            rows,
            cache,
            rope,
            self._query_norm,
            spec.query_norm.eps,
            queries=qkv[:, -self.width : -spec.head_size],
            chosen=work.floats("chosen blocks", spec.most_chosen + 1).view(torch.int32),
            fault_marks=attention_queries,  # So a score that is not finite makes attention's result NaN.
            prompt_end=prompt_end,
        )
