"""Packs codes as one little-endian bit stream: at 4 bits, an even column is the low nibble."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad


def _regroup(fields: Tensor, bits: int, new_bits: int) -> Tensor:
    """Reinterprets the last axis, a stream of `bits`-wide fields, as `new_bits`-wide ones."""
    span = math.lcm(bits, new_bits)  # The fewest bits that hold whole fields of both widths.
    fields_per_span = span // bits
    groups = pad(fields, (0, -fields.shape[-1] % fields_per_span)).unflatten(-1, (-1, fields_per_span))
    if span > 8:
        groups = groups.int()
    stream = groups[..., 0]
    for index in range(1, fields_per_span):
        stream = stream | (groups[..., index] << (index * bits))
    pieces = [(stream >> shift) & ((1 << new_bits) - 1) for shift in range(0, span, new_bits)]
    return torch.stack(pieces, dim=-1).flatten(-2).to(torch.uint8)


def pack(codes: Tensor, bits: int) -> Tensor:
    """Packs uint8 codes [..., K] into bytes [..., ceil(K * bits / 8)]. Spare bits are zero."""
    byte_count = math.ceil(codes.shape[-1] * bits / 8)
    return _regroup(codes, bits, 8)[..., :byte_count].contiguous()


def look_up(table: Tensor, codes: Tensor) -> Tensor:
    """Each code's entry in a table. Plain indexing takes several times as long."""
    return table.to(codes.device).index_select(0, codes.flatten().int()).view(codes.shape)


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """Unpacks the first `count` codes along the last axis."""
    return _regroup(packed, 8, bits)[..., :count]
