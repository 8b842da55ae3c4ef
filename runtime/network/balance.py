"""Evens out the weights of a query norm and a key norm, so that neither's outliers use up the range of INT8."""

import torch
from torch import Tensor

_MOST_OCTAVES = 12  # A weight of zero would otherwise ask for an unbounded factor.


def balancing_factors(query_norm: Tensor, key_norm: Tensor, head_size: int, pairs: int) -> Tensor:
    """The factors [cache heads, 1, head_size] to move from the key norm's weights to the query norm's.

    `query_norm` is [query heads * head_size] and `key_norm` is [cache heads * head_size]. RoPE turns `pairs` pairs.

    A score's rounding error grows with |q| |k|, which is least when both have the same size in every element. The two
    elements of a RoPE pair get the same factor, and it is a power of two, so the products themselves keep their bits.
    """
    keys = key_norm.view(-1, 1, head_size)
    queries = query_norm.view(len(keys), -1, head_size)
    difference = _octaves(keys, pairs) - _octaves(queries, pairs)
    octaves = difference.div(2, rounding_mode="trunc").clamp(-_MOST_OCTAVES, _MOST_OCTAVES)
    factors: Tensor = (1 << (octaves + _MOST_OCTAVES)) / (1 << _MOST_OCTAVES)
    return factors


def _octaves(weights: Tensor, pairs: int) -> Tensor:
    """The binary exponent of the largest weight among a group's heads and a RoPE pair's elements."""
    peaks = weights.abs().amax(dim=1, keepdim=True).clamp_min(torch.finfo(torch.float32).tiny)
    first, second, without_rope = peaks.split([pairs, pairs, peaks.shape[-1] - 2 * pairs], dim=-1)
    pair_peaks = torch.maximum(first, second)
    return torch.cat([pair_peaks, pair_peaks, without_rope], dim=-1).frexp().exponent
