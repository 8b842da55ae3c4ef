"""PyTorch's attention, for unquantized caches. It never repeats a cached prefix for the heads of a group."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from orbitquant.kernels.limits import BLOCK_POSITIONS

GPU_SDPA_DTYPE = torch.bfloat16
# cuDNN's kernel is left out, because it builds a plan for every new prompt length.
_SDPA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
MASKED_ROWS = 512  # The most queries under one mask, which lets a sliding layer skip most of what it cannot see.
MOST_MASK_ELEMENTS = 1 << 26
_HEAD_SIZE_STEP = 8  # PyTorch's quick kernels take only multiples of it.
_LARGEST_PRODUCT = 1e30  # An infinite sink would meet the other keys' zeros, and give NaN.


def sdpa_dtype(device: torch.device, *, precise: bool) -> torch.dtype:
    """The dtype to run SDPA in. A CPU stays with float32, since many only emulate BF16 products."""
    return GPU_SDPA_DTYPE if device.type == "cuda" and not precise else torch.float32


def sdpa(queries: Tensor, keys: Tensor, values: Tensor, scale: float, dtype: torch.dtype, **masking: Any) -> Tensor:
    """Runs `scaled_dot_product_attention` in `dtype`, on one of the kernels above."""
    with sdpa_kernel(_SDPA_KERNELS):
        return scaled_dot_product_attention(queries.to(dtype), keys.to(dtype), values.to(dtype), scale=scale, **masking)


def visible_keys(positions: Tensor, begin: int, end: int, window: int, last_keys: Tensor | None = None) -> Tensor:
    """Which of the keys [begin, end) the query at each position attends to: bool [queries, keys].

    A query sees up to its own position, or up to its entry of `last_keys`.
    """
    keys = torch.arange(begin, end, device=positions.device)
    visible = keys <= (positions if last_keys is None else last_keys)[:, None]
    if window:
        visible.logical_and_(keys > positions[:, None] - window)
    return visible


def attend_causally(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    window: int,
    last_keys: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """The attention of queries [heads, group, rows, head_size] that stand at the last positions of keys and values.

    Those are [heads, positions, head_size], and the first query sees the first of them. They may be overwritten.
    `last_keys` [rows] lets queries see beyond their own position. `sinks` is [heads * group].
    """
    rows = queries.shape[2]
    if window >= keys.shape[1]:  # Such a window hides nothing, and there are quicker kernels without one.
        window = 0
    spoilt_rows = _remove_non_finite(keys, values, rows, window)
    arguments = (queries.to(keys.dtype), keys[None], values[None], scale, window)
    is_plain = last_keys is None and sinks is None
    mixed = _attend(*arguments) if is_plain else _attend_under_masks(*arguments, last_keys, sinks)
    return mixed.masked_fill(spoilt_rows[:, None, :, None], torch.nan)


def attend_to_blocks(queries: Tensor, keys: Tensor, values: Tensor, scale: float, chosen: Tensor) -> Tensor:
    """Like `attend_causally`, but a row sees only its unfinished block and the complete ones in `chosen` [rows, any]."""
    _, group, rows, _ = queries.shape
    length = keys.shape[1]
    is_broken = ~(keys.isfinite() & values.isfinite()).all(dim=2)
    keys = keys.nan_to_num(0, 0, 0)[None]
    values = values.nan_to_num(0, 0, 0)[None]
    positions = torch.arange(length - rows, length, device=keys.device)
    rows_at_once = _rows_under_one_mask(group, length)
    parts = []
    for first_row in range(0, rows, rows_at_once):
        own = slice(first_row, first_row + rows_at_once)
        mask = _keys_of_blocks(positions[own], chosen[own], length)
        own_queries = queries[:, :, own]
        mixed = sdpa(own_queries.flatten(1, 2)[None], keys, values, scale, keys.dtype, attn_mask=mask.repeat(group, 1))
        is_spoilt = (mask & is_broken[:, None]).any(dim=2)[:, None] | own_queries.isnan().any(dim=3)
        parts.append(mixed[0].unflatten(1, (group, -1)).masked_fill(is_spoilt[..., None], torch.nan))
    return torch.cat(parts, dim=2)


def _keys_of_blocks(positions: Tensor, chosen: Tensor, length: int) -> Tensor:
    """Which of the first `length` keys the row at each position sees: bool [rows, length]."""
    blocks = torch.arange(length // BLOCK_POSITIONS + 1, device=positions.device)
    is_unfinished = blocks == (positions[:, None] + 1) // BLOCK_POSITIONS
    is_seen = is_unfinished.scatter_(1, chosen.long(), True).repeat_interleave(BLOCK_POSITIONS, dim=1)
    return is_seen[:, :length] & visible_keys(positions, 0, length, window=0)


def _rows_under_one_mask(group: int, length: int) -> int:
    return min(MASKED_ROWS, max(1, MOST_MASK_ELEMENTS // (group * length)))


def _remove_non_finite(keys: Tensor, values: Tensor, rows: int, window: int) -> Tensor:
    """Zeroes NaN and infinity wherever a query is masked, and returns the queries that see any: bool [heads, rows].

    SDPA would carry them past the mask, to earlier positions that other prompts may reuse.
    """
    length = keys.shape[1]
    first_masked = 0 if window else length - rows
    keys = keys[:, first_masked:]
    values = values[:, first_masked:]
    is_broken = ~(keys.isfinite() & values.isfinite()).all(dim=2)
    keys.nan_to_num_(0, 0, 0)
    values.nan_to_num_(0, 0, 0)
    broken_in_sight = is_broken.cumsum(dim=1)
    if window:
        broken_in_sight = broken_in_sight - pad(broken_in_sight[:, :-window], (window, 0))
    return broken_in_sight[:, -rows:] > 0


def _attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float, window: int) -> Tensor:
    """Attends with the quickest kernel that fits. Keys and values are [1, heads, positions, head_size].

    They are never given a stride of 0 for a group, with which some of torch's GPU kernels read the wrong row of a mask.
    """
    _, group, rows, _ = queries.shape
    by_head = queries.flatten(0, 1)[None]
    if not window and _has_flash_kernel(by_head, keys, values):
        # This op aligns its mask with the last key. The public way to ask for that imports torch's compiler.
        flash = torch.ops.aten._scaled_dot_product_flash_attention
        mixed: Tensor = flash(by_head, keys, values, is_causal=True, scale=scale)[0]
    elif not window and rows == keys.shape[2]:
        keys = keys.repeat_interleave(group, dim=1)
        values = values.repeat_interleave(group, dim=1)
        mixed = sdpa(by_head, keys, values, scale, keys.dtype, is_causal=True)
    else:
        return _attend_under_masks(queries, keys, values, scale, window)
    return mixed.reshape(queries.shape)


def _attend_under_masks(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    window: int,
    last_keys: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attends a block of rows at a time, under an explicit mask. A group's heads count as further rows."""
    _, group, rows, head_size = queries.shape
    length = keys.shape[2]
    block_rows = _rows_under_one_mask(group, length)
    blocks = []
    positions = torch.arange(length - rows, length, device=keys.device)
    for first_row in range(0, rows, block_rows):
        own = slice(first_row, min(first_row + block_rows, rows))
        begin = max(0, length - rows + own.start + 1 - window) if window else 0
        end = length - rows + own.stop if last_keys is None else length
        own_last_keys = None if last_keys is None else last_keys[own].repeat(group)
        mask = visible_keys(positions[own].repeat(group), begin, end, window, own_last_keys)
        block, own_keys, own_values = queries[:, :, own], keys[:, :, begin:end], values[:, :, begin:end]
        if sinks is not None:
            block, own_keys, own_values = _with_sink_key(block, own_keys, own_values, sinks / scale)
            mask = pad(mask, (0, 1), value=True)
        mixed = sdpa(block.flatten(1, 2)[None], own_keys, own_values, scale, keys.dtype, attn_mask=mask)
        blocks.append(mixed[0, :, :, :head_size].unflatten(1, (group, -1)))
    return torch.cat(blocks, dim=2)


def _with_sink_key(queries: Tensor, keys: Tensor, values: Tensor, products: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Appends a key whose value is zero, and whose product with each head's queries is its entry of `products`.

    PyTorch's attention has no sinks. So the heads get a further element, which among the keys only this one uses.
    """
    heads, group, _, head_size = queries.shape
    queries = pad(queries, (0, _HEAD_SIZE_STEP))
    keys = pad(keys, (0, _HEAD_SIZE_STEP, 0, 1))
    queries[..., head_size] = products.view(heads, group, 1).clamp(-_LARGEST_PRODUCT, _LARGEST_PRODUCT)
    keys[:, :, -1, head_size].fill_(1)
    return queries, keys, pad(values, (0, _HEAD_SIZE_STEP, 0, 1))


def _has_flash_kernel(queries: Tensor, keys: Tensor, values: Tensor) -> bool:
    if not queries.is_cuda or queries.dtype == torch.float32 or queries.shape[-1] % _HEAD_SIZE_STEP:
        return False
    # The last four are the mask, the dropout, is_causal and enable_gqa. It refuses a causal mask that is not square.
    arguments = torch.backends.cuda.SDPAParams(queries, keys, values, None, 0.0, False, True)
    return torch.backends.cuda.can_use_flash_attention(arguments)
