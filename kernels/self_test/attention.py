"""The attention of the self-test's prompt: each kernel for an INT8 cache, and PyTorch's for a BF16 one."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from orbitquant.kernels.attention import AttentionSchedule, PromptAttention
from orbitquant.kernels.kv_append import KvAppend
from orbitquant.kernels.op import Op
from orbitquant.kernels.self_test.inputs import Inputs

_GROUP = 2
_SINK = 5  # Such a score draws about as much attention as all the keys do.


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
