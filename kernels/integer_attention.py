"""Attention over an INT8 cache in torch, with the kernels' bits. `Attention` in csrc/ops.h states the arithmetic."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from orbitquant.kernels.cache import TILE_POSITIONS, rotate_heads, rotation_block
from orbitquant.kernels.op import LEAST_PEAK, absmax_int8

SEGMENT_POSITIONS = 512
_SEGMENT_TILES = SEGMENT_POSITIONS // TILE_POSITIONS
_LOG2_E = np.float32(1.44269504)
_EXP2_TERMS = (0.009582853, 0.055906426, 0.24024099, 0.6931242, 1.0)
_EXPONENT_ROUNDER = 1.5 * 2**23 + 127
_LOWEST_EXPONENT = torch.finfo(torch.float32).min


class _Sums(NamedTuple):
    """Softmax's partial sums over runs of positions (tiles or segments), in units of 2^exponent."""

    exponent: Tensor  # [..., runs, 1]
    mass: Tensor  # [..., runs, 1]
    values: Tensor  # [..., runs, head_size], in units of `step` as well
    step: Tensor  # [..., runs, 1]


def attend_in_integers(
    queries: Tensor,
    stored: list[Tensor],
    visible: Tensor,
    scale: float,
    bias_scores: Tensor | None,
    sinks: Tensor | None,
) -> Tensor:
    """The attention of float32 queries [sequences, heads, queries, head_size], in their shape.

    `stored` is what `Cache.gather` gives for whole tiles, from the start of a segment. `visible` and `bias_scores`
    broadcast against [sequences, heads, queries, positions]. `sinks` is [heads, queries, 1].
    """
    keys, values, key_scales, value_scales = stored
    log2_scale = float(np.float32(scale) * _LOG2_E)
    levels, query_scales = absmax_int8(rotate_heads(queries))
    query_scales = query_scales * (log2_scale / rotation_block(queries.shape[-1]))
    # Float32 holds every sum of these integers exactly.
    scores = levels.float() @ keys.float().mT * key_scales[:, :, None] * query_scales[..., None]
    if bias_scores is not None:
        scores = _fma(bias_scores, log2_scale, scores)
    scores = torch.where(visible, scores, -torch.inf)
    tiles = _sum_tiles(scores, values, torch.where(visible, value_scales[:, :, None], 0.0))

    tile_count = tiles.mass.shape[-2]
    segments = _add_in_order(_in_groups(tiles, min(tile_count, _SEGMENT_TILES)))
    total = _add_in_order(segments)
    return total.values * (total.mass.reciprocal() if sinks is None else _factor_beside(sinks, total))


def _factor_beside(sinks: Tensor, total: _Sums) -> Tensor:
    """What the sums of values are multiplied by, if each query's sink takes its share."""
    scores = sinks * float(_LOG2_E)
    exponent = scores.ceil().clamp_min(_LOWEST_EXPONENT)
    raised = torch.maximum(total.exponent, exponent)
    earlier_factor = _exp2(total.exponent - raised)
    return earlier_factor / _fma(_exp2(scores - exponent), _exp2(exponent - raised), total.mass * earlier_factor)


def _sum_tiles(scores: Tensor, values: Tensor, value_scales: Tensor) -> _Sums:
    """Each tile's sums, from scores [sequences, heads, queries, positions] that are logarithms to base 2."""
    scores = scores.unflatten(-1, (-1, TILE_POSITIONS))
    exponent = scores.amax(dim=-1, keepdim=True).ceil().clamp_min(_LOWEST_EXPONENT)
    numerators = _exp2(scores - exponent)
    weights = numerators * value_scales.unflatten(-1, (-1, TILE_POSITIONS))
    peak = weights.amax(dim=-1, keepdim=True).clamp_min(LEAST_PEAK)
    levels = (weights.double() * (torch.full_like(peak, 255) / peak)).round().float()
    products = levels.transpose(2, 3) @ values.float().unflatten(2, (-1, TILE_POSITIONS))
    return _Sums(exponent, mass=_add_tile(numerators), values=products.transpose(2, 3), step=peak * (1 / 255))


def _add_tile(terms: Tensor) -> Tensor:
    """Adds a tile's terms in the kernels' order: its halves, the halves of that, and then neighbours."""
    for _ in range(2):
        first, second = terms.chunk(2, dim=-1)
        terms = first + second
    while terms.shape[-1] > 1:
        terms = terms[..., 0::2] + terms[..., 1::2]
    return terms


def _in_groups(sums: _Sums, size: int) -> _Sums:
    """Splits the axis of runs in two. The last group is filled up with runs that add nothing."""
    padding = (0, 0, 0, -sums.mass.shape[-2] % size)
    fillers = (_LOWEST_EXPONENT, 0.0, 0.0, 0.0)
    padded = (pad(part, padding, value=filler) for part, filler in zip(sums, fillers, strict=True))
    return _Sums(*(part.unflatten(-2, (-1, size)) for part in padded))


def _add_in_order(sums: _Sums) -> _Sums:
    """Adds the runs up from first to last, which removes their axis."""
    exponent = torch.full_like(sums.exponent[..., 0, :], _LOWEST_EXPONENT)
    mass = torch.zeros_like(exponent)
    values = torch.zeros_like(sums.values[..., 0, :])
    for parts in zip(*(part.unbind(-2) for part in sums), strict=True):
        run = _Sums(*parts)
        raised = torch.maximum(exponent, run.exponent)
        earlier_factor = _exp2(exponent - raised)
        own_factor = _exp2(run.exponent - raised)
        exponent = raised
        mass = _fma(run.mass, own_factor, mass * earlier_factor)
        values = _fma(run.values, run.step * own_factor, values * earlier_factor)
    return _Sums(exponent, mass, values, torch.ones_like(mass))


def _exp2(x: Tensor) -> Tensor:
    """2^x for x <= 0, by the kernels' polynomial. It is exact for whole numbers, and 0 from -127 down."""
    x = x.clamp_min(-127)
    rounded = x + _EXPONENT_ROUNDER  # Its low bits now hold the nearest whole number, as a float's biased exponent.
    fraction = x - (rounded - _EXPONENT_ROUNDER)
    series = torch.full_like(x, _EXP2_TERMS[0])
    for term in _EXP2_TERMS[1:]:
        series = _fma(series, fraction, float(np.float32(term)))
    return series * (rounded.view(torch.int32) << 23).view(torch.float32)


def _fma(a: Tensor, b: Tensor | float, c: Tensor | float) -> Tensor:
    """a * b + c by way of float64, which differs from a single rounding about once in a billion times."""
    return (a.double() * b + c).float()
