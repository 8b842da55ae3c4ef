"""A tower's attention, in which every patch of an image sees all others. It makes no mask and no matrix of scores."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from itertools import product
from typing import Any

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

# Transformers makes no mask for a name that it has no mask function for. Pixtral makes its own, with a number for each
# pair of patches, unless the name has "flash" in it.
IMPLEMENTATION = "orbitquant_flash"
# The queries of one piece of work. Should torch lack a fused kernel, it computes the scores of only so many at once.
_PIECE_QUERIES = {"cpu": 1024, "cuda": 2048}

RunAll = Callable[[Sequence[Callable[[], None]]], None]
_RUN_ALL = ContextVar[RunAll]("run_all")


@contextlib.contextmanager
def attending_with(run_all: RunAll) -> Iterator[None]:
    """Within the block, this thread's attention hands its pieces of work to `run_all`, which may take any order."""
    from transformers import AttentionInterface

    AttentionInterface.register(IMPLEMENTATION, _attend)
    token = _RUN_ALL.set(run_all)
    try:
        yield
    finally:
        _RUN_ALL.reset(token)


def _attend(
    module: object, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: None, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """Takes [images, heads, patches, head size] to [images, patches, heads, head size], as Transformers expects."""
    assert attention_mask is None, "a pass has no padding"
    images, heads, patches, head_size = queries.shape
    group = heads // keys.shape[1]
    if group > 1:
        keys = keys.repeat_interleave(group, dim=1)
        values = values.repeat_interleave(group, dim=1)
    out = queries.new_empty(images, patches, heads, head_size)

    def attend_piece(own_heads: slice, rows: slice) -> None:
        # A head's rows lie far apart. Without a copy, they would evict one another from a CPU's cache.
        own_queries = queries[:, own_heads, rows].contiguous()
        own_keys = keys[:, own_heads].contiguous()
        own_values = values[:, own_heads].contiguous()
        mixed = scaled_dot_product_attention(own_queries, own_keys, own_values, scale=scaling)
        out[:, rows, own_heads] = mixed.transpose(1, 2)

    head_runs = _runs(heads, 1 if queries.is_cpu else heads)
    row_runs = _runs(patches, _PIECE_QUERIES[queries.device.type])
    _RUN_ALL.get()([partial(attend_piece, own_heads, rows) for own_heads, rows in product(head_runs, row_runs)])
    return out, None


def _runs(count: int, length: int) -> list[slice]:
    return [slice(begin, begin + length) for begin in range(0, count, length)]
