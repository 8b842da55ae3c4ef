"""The attention of the self-test's prompt: each kernel for an INT8 cache, PyTorch's for a BF16 one, and an indexer's."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from orbitquant.kernels.attention import AttentionSchedule, PromptAttention
from orbitquant.kernels.cache import PAGE_POSITIONS
from orbitquant.kernels.index_cache import IndexCache
from orbitquant.kernels.indexer import ChooseBlocks, IndexAppend
from orbitquant.kernels.kv_append import KvAppend
from orbitquant.kernels.op import Op, absmax_int8
from orbitquant.kernels.self_test.inputs import Inputs

_GROUP = 2
_SINK = 5  # Such a score draws about as much attention as all the keys do.
_INDEX_HEADS = 4
_INDEX_SIZE = 128
_CHOSEN_BLOCKS = 130  # They fill more than one segment.


class _Case(NamedTuple):
    """A few rows of one sequence, behind `first_position` cached positions."""

    cache_type: torch.dtype
    head_size: int
    first_position: int
    rows: int  # Up to 8 go through a step's kernel.
    window: int = 0
    is_biased: bool = False
    has_sinks: bool = False
    layout: AttentionSchedule = AttentionSchedule.ORDERED


_CASES = (
    _Case(torch.int8, 64, 0, 20, is_biased=True),
    _Case(torch.int8, 128, 500, 20, window=100),
    _Case(torch.int8, 256, 50, 20, has_sinks=True),
    _Case(torch.int8, 128, 510, 4, window=100, has_sinks=True),
    _Case(torch.int8, 128, 510, 4, window=100, layout=AttentionSchedule.SUBWARP),
    _Case(torch.bfloat16, 128, 50, 20),
    _Case(torch.bfloat16, 128, 50, 65, window=30, has_sinks=True),
)


def attention_ops(inputs: Inputs, results: dict[str, Tensor]) -> Iterator[Op]:
    """Yields each case's append and attention, and names its output in `results`."""
    for number, case in enumerate(_CASES):
        end = case.first_position + case.rows
        rows = inputs.prompt_rows(case.first_position, case.rows)
        cache = inputs.paged_cache(case.cache_type, 1, 1, end, case.head_size)
        rope = inputs.rope(end, case.head_size)
        queries, out = inputs.normal(2, case.rows, _GROUP * case.head_size)
        bias = inputs.normal(case.head_size) if case.is_biased else None
        results[f"attention outputs in case {number}"] = out
        yield KvAppend(rows, inputs.normal(case.rows, (_GROUP + 2) * case.head_size), rope, cache, queries)
        yield PromptAttention(
            rows,
            queries,
            cache,
            rope,
            scale=case.head_size**-0.5,
            out=out,
            window=case.window,
            key_bias=bias,
            layout=case.layout,
            sinks=_SINK + inputs.normal(_GROUP) if case.has_sinks else None,
            sequence=0,
            first_position=case.first_position,
            rope_offset=0,
        )
    for cache_type in (torch.int8, torch.bfloat16):
        yield from _indexed_ops(inputs, results, cache_type)


def _indexed_ops(inputs: Inputs, results: dict[str, Tensor], cache_type: torch.dtype) -> Iterator[Op]:
    """Three rows that end a block and begin the next, behind enough blocks for a GPU to score them in two parts."""
    first_position, count = 2102, 3
    end = first_position + count
    rows = inputs.prompt_rows(first_position, count)
    rope = inputs.rope(end, _INDEX_SIZE)
    cache = inputs.paged_cache(cache_type, 1, 1, end, _INDEX_SIZE)
    # The keys and values are random, so it does not matter that an index gives their bytes another order.
    chosen_from, appended_to = (replace(cache, index=_random_index(inputs, len(cache.keys))) for _ in range(2))
    queries, out = inputs.normal(2, count, _GROUP * _INDEX_SIZE)
    chosen = rows.new_empty(count, _CHOSEN_BLOCKS + 1)
    norm = inputs.normal(_INDEX_SIZE)
    name = str(cache_type).removeprefix("torch.")
    assert appended_to.index
    results[f"keys of blocks beside {name}"] = appended_to.index.keys
    results[f"chosen blocks of {name}"] = chosen
    results[f"attention outputs over blocks of {name}"] = out

    # Any order adds the squares of signs, and of their means, exactly. So no last bit can tip a level or a choice.
    keys = inputs.normal(count, _INDEX_SIZE).sign()
    index_queries = inputs.normal(count, _INDEX_HEADS * _INDEX_SIZE).sign()
    yield KvAppend(rows, inputs.normal(count, (_GROUP + 2) * _INDEX_SIZE), rope, chosen_from, queries)
    yield IndexAppend(rows, appended_to, rope, norm, 0.0, keys)
    yield ChooseBlocks(rows, chosen_from, rope, norm, 0.0, index_queries, chosen, queries, end)
    arguments = (rows, queries, chosen_from, rope, _INDEX_SIZE**-0.5, out)
    yield PromptAttention(*arguments, chosen=chosen, sequence=0, first_position=first_position, rope_offset=0)


def _random_index(inputs: Inputs, pages: int) -> IndexCache:
    index = IndexCache.empty(pages, PAGE_POSITIONS, _INDEX_SIZE, _INDEX_SIZE // 2, torch.int8, inputs.device)
    index.token_keys.copy_(inputs.normal(*index.token_keys.shape).sign())
    index.angles.copy_(inputs.normal(*index.angles.shape))
    keys, scales = absmax_int8(torch.randn(index.keys.shape, generator=inputs.generator))
    return replace(index, keys=keys.to(inputs.device), scales=scales.to(inputs.device))
