"""Matmul for many rows, in Triton: INT8 tensor cores on the same packed weights that the GEMV reads.

A block takes 128 weight rows and 128 tokens. The weights are the left operand, which a tensor core
accepts from registers, where they are decoded. Sums are INT32, so they equal the GEMV's.

A kernel is compiled for each weight format and epilogue. It is not specialized on any size, nor on
any alignment beyond what Activations and Matrix guarantee.
"""

# mypy: allow-untyped-decorators

import struct
from typing import Any

import triton  # type: ignore[import-untyped, import-not-found, unused-ignore]
import triton.language as tl  # type: ignore[import-untyped, import-not-found, unused-ignore]

from orbitquant.kernels.layouts import TILE_COLUMNS, TILE_ROWS
from orbitquant.kernels.matmul import Activation, Combine, Matmul
from orbitquant.kernels.matrix import Format
from orbitquant.weights import GROUP_COLUMNS

# Estimates: four stages fit every target's shared memory, and a decoded weight serves enough tokens to hide its cost.
# Fused multiply-adds would round the epilogue differently from the GEMV's.
OPTIONS = {"num_warps": 8, "num_stages": 4, "enable_fp_fusion": False}
BLOCK = tl.constexpr(128)
# With more, a thread needs over 128 registers, and two blocks no longer fit on one SM.
_TOKENS_PER_STORE = tl.constexpr(16)

_TILE_ROWS, _TILE_COLUMNS = tl.constexpr(TILE_ROWS), tl.constexpr(TILE_COLUMNS)
_GROUP_COLUMNS = tl.constexpr(GROUP_COLUMNS)
_CODEBOOK4, _CODEBOOK5 = tl.constexpr(Format.CODEBOOK4.value), tl.constexpr(Format.CODEBOOK5.value)
_INT8_GROUPS = tl.constexpr(Format.INT8_GROUPS.value)
_NONE, _SILU, _GELU = (tl.constexpr(kind.value) for kind in (Activation.NONE, Activation.SILU, Activation.GELU))
_STORE, _ADD = tl.constexpr(Combine.STORE.value), tl.constexpr(Combine.ADD.value)

# Looks each code up in both halves of the table, and lets its top bit choose. The GEMV's shorter lookup doubles the
# work of the tensor cores, which are the limit here. $2 holds four bytes of codes. Triton gives each of those bytes
# its own copy of a table word, so the four words are $3, $7, $11 and $15.
LOOK_UP_PTX = tl.constexpr("""{
    .reg .b32 entries, halves, low, high, first, second;
    and.b32 entries, $2, 0x77777777;
    shr.b32 halves, $2, 1;
    and.b32 halves, halves, 0x44444444;
    or.b32 halves, halves, 0x32103210;
    prmt.b32 low, $3, $7, entries;
    prmt.b32 high, $11, $15, entries;
    prmt.b32 first, low, high, halves;
    shr.b32 entries, entries, 16;
    shr.b32 halves, halves, 16;
    prmt.b32 low, $3, $7, entries;
    prmt.b32 high, $11, $15, entries;
    prmt.b32 second, low, high, halves;
    prmt.b32 $0, first, second, 0x6420;
    prmt.b32 $1, first, second, 0x7531;
}""")
_LOOK_UP_CONSTRAINTS = tl.constexpr("=r,=r" + ",r" * 17)

# The same for 5 bits, with four bytes of signs in $19, and in $20 and $21 the bits of them that are these codes'. No
# magnitude has a sign, so the wrong half of the table gives 0. None is 0, so negating one carries into no other byte.
SIGNED_LOOK_UP_PTX = tl.constexpr("""{
    .reg .b32 even, odd, entries, flipped, low, high, mask, first, second;
    and.b32 even, $19, $20;
    add.s32 even, even, 0x7F7F7F7F;
    and.b32 odd, $19, $21;
    add.s32 odd, odd, 0x7F7F7F7F;
    xor.b32 flipped, $2, 0x88888888;
    prmt.b32 low, $3, $7, $2;
    prmt.b32 high, $11, $15, flipped;
    prmt.b32 mask, even, odd, 0xD9C8;
    or.b32 first, low, high;
    xor.b32 first, first, mask;
    and.b32 mask, mask, 0x01010101;
    add.s32 first, first, mask;
    shr.b32 entries, $2, 16;
    shr.b32 flipped, flipped, 16;
    prmt.b32 low, $3, $7, entries;
    prmt.b32 high, $11, $15, flipped;
    prmt.b32 mask, even, odd, 0xFBEA;
    or.b32 second, low, high;
    xor.b32 second, second, mask;
    and.b32 mask, mask, 0x01010101;
    add.s32 second, second, mask;
    prmt.b32 $0, first, second, 0x6420;
    prmt.b32 $1, first, second, 0x7531;
}""")
_SIGNED_LOOK_UP_CONSTRAINTS = tl.constexpr("=r,=r" + ",r" * 20)


@triton.jit
def _look_up(codes: tl.tensor, table: tl.tuple) -> tl.tensor:
    """Decodes packed codes, uint8 [N, K / 2], to int8 levels [N, K], low nibble first."""
    even, odd = tl.inline_asm_elementwise(
        LOOK_UP_PTX, _LOOK_UP_CONSTRAINTS, [codes, table[0], table[1], table[2], table[3]], (tl.int8, tl.int8), True, 4
    )
    return tl.join(even, odd).reshape(BLOCK, _TILE_COLUMNS)


@triton.jit
def _look_up_signed(codes: tl.tensor, table: tl.tuple, signs: tl.tensor, sign_bits: tl.tensor) -> tl.tensor:
    """The same with a byte of `signs` for each byte of codes, in which `sign_bits` marks the low nibble's."""
    even, odd = tl.inline_asm_elementwise(
        SIGNED_LOOK_UP_PTX,
        _SIGNED_LOOK_UP_CONSTRAINTS,
        [codes, table[0], table[1], table[2], table[3], signs, sign_bits.to(tl.uint8), (sign_bits << 4).to(tl.uint8)],
        (tl.int8, tl.int8),
        True,
        4,
    )
    return tl.join(even, odd).reshape(BLOCK, _TILE_COLUMNS)


@triton.jit
def _byte_offsets(BYTES: tl.constexpr) -> tl.tensor:
    """The offsets of a row's first BYTES bytes from its start in CUDA_LAYOUT: runs of 8 bytes, four to a chunk."""
    byte = tl.arange(0, BYTES)
    return tl.max_contiguous(tl.multiple_of(byte // 32 * 512 + byte % 32 // 8 * 16 + byte % 8, 8), 8)


@triton.jit
def _sum_products(
    tokens: tl.tensor,
    levels: tl.tensor,
    group_scales: tl.tensor,
    table: tl.tuple,
    row: tl.tensor,
    width: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """A block's dot products, float32 [weight rows, tokens]. `tokens` points at each token's first value."""
    COLUMNS: tl.constexpr = _GROUP_COLUMNS if FORMAT == _INT8_GROUPS else _TILE_COLUMNS
    BYTES: tl.constexpr = COLUMNS // 2 if (FORMAT == _CODEBOOK4) | (FORMAT == _CODEBOOK5) else COLUMNS
    STEP_BYTES: tl.constexpr = _TILE_ROWS * (BYTES + (COLUMNS // 8 if FORMAT == _CODEBOOK5 else 0))
    steps = width // COLUMNS
    first_step = (row // _TILE_ROWS).to(tl.int64) * steps
    first_byte = first_step * STEP_BYTES + row % 8 * 64 + row % _TILE_ROWS // 8 * 8
    weights = levels + (first_byte[:, None] + _byte_offsets(BYTES)[None, :])
    inputs = tokens[None, :] + tl.arange(0, COLUMNS)[:, None]
    if FORMAT == _CODEBOOK5:
        byte = tl.arange(0, BYTES)
        sign_offsets = tl.max_contiguous(tl.multiple_of(byte // 8 * 4 + byte % 4, 4), 4)
        signs = levels + (
            (first_step * STEP_BYTES + _TILE_ROWS * BYTES + row % 8 * 16)[:, None] + sign_offsets[None, :]
        )
        sign_bits = 1 << ((row % _TILE_ROWS // 8 * 2)[:, None] + (byte % 8 // 4)[None, :])

    sums = tl.full((BLOCK, BLOCK), 0, tl.float32 if FORMAT == _INT8_GROUPS else tl.int32)
    for step in range(steps):
        left, right = tl.load(weights + step * STEP_BYTES), tl.load(inputs + step * COLUMNS)
        if FORMAT == _CODEBOOK4:
            left = _look_up(left, table)
        if FORMAT == _CODEBOOK5:
            left = _look_up_signed(left, table, tl.load(signs + step * STEP_BYTES), sign_bits)
        if FORMAT == _INT8_GROUPS:
            scales = tl.load(group_scales + (first_step + step) * _TILE_ROWS + row % _TILE_ROWS).to(tl.float32)
            sums = tl.fma(tl.dot(left, right, out_dtype=tl.int32).to(tl.float32), scales[:, None], sums)
        else:
            sums = tl.dot(left, right, sums, out_dtype=tl.int32)
    return sums.to(tl.float32)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def _activate(y: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == _SILU:
        y *= _sigmoid(y)
    elif ACTIVATION == _GELU:
        y *= 0.5 * (1 + tl.erf(y * 0.70710678))
    elif ACTIVATION != _NONE:
        y *= _sigmoid(1.59576912 * (y + 0.044715 * y * y * y))  # (1 + tanh u) / 2 is sigmoid 2u.
    return y


@triton.jit
def _combine(
    y: tl.tensor,
    columns: tl.tensor,
    exists: tl.tensor,
    stride: tl.tensor,
    first_token: tl.tensor,
    token_count: tl.tensor,
    COMBINE: tl.constexpr,
) -> None:
    """Writes y [columns, tokens] a few tokens at a time: the addresses of all would not fit in registers."""
    HALF: tl.constexpr = y.shape[1] // 2
    if HALF >= _TOKENS_PER_STORE:
        earlier, later = y.reshape(y.shape[0], 2, HALF).permute(0, 2, 1).split()
        _combine(earlier, columns, exists, stride, first_token, token_count, COMBINE)
        _combine(later, columns, exists, stride, first_token + HALF, token_count, COMBINE)
    else:
        token = first_token + tl.arange(0, y.shape[1])
        targets = columns[:, None] + token.to(tl.int64)[None, :] * stride
        inside = exists[:, None] & (token < token_count)[None, :]
        if COMBINE != _STORE:
            before = tl.load(targets, inside)
            y = before + y if COMBINE == _ADD else before * y
        tl.store(targets, y, inside)


@triton.jit(
    do_not_specialize=[
        *("token_count", "width_in_tiles", "tiles", "out_columns", "out_stride"),
        *("table0", "table1", "table2", "table3"),
    ],
    do_not_specialize_on_alignment=["token_scales", "row_scales", "group_scales", "bias", "out"],
)
def gemm(
    values: tl.tensor,
    token_scales: tl.tensor,
    levels: tl.tensor,
    row_scales: tl.tensor,
    group_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    token_count: tl.int32,
    width_in_tiles: tl.int32,
    tiles: tl.int32,
    out_columns: tl.int32,
    out_stride: tl.int32,
    table0: tl.int32,
    table1: tl.int32,
    table2: tl.int32,
    table3: tl.int32,
    SOFTCAP: tl.constexpr,
    FORMAT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    COMBINE: tl.constexpr,
) -> None:
    # Blocks that share weights are neighbours in the grid. Past an edge they read the last row or token again.
    first_token = tl.program_id(0) * BLOCK
    token = tl.minimum(first_token + tl.arange(0, BLOCK), token_count - 1).to(tl.int64)
    row = tl.minimum(tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tiles * _TILE_ROWS - 1)
    width = width_in_tiles * _TILE_COLUMNS
    table = (table0, table1, table2, table3)

    y = _sum_products(values + token * width, levels, group_scales, table, row, width, FORMAT)
    y *= tl.load(token_scales + token)[None, :] * tl.load(row_scales + row)[:, None]
    if bias is not None:
        y += tl.load(bias + row)[:, None]
    if SOFTCAP > 0:
        y = SOFTCAP * (2 * _sigmoid(y * (2 / SOFTCAP)) - 1)
    if GATED:
        gates, partners = y.reshape(BLOCK // _TILE_ROWS, 2, _TILE_ROWS // 2, BLOCK).permute(0, 2, 3, 1).split()
        y = (_activate(gates, ACTIVATION) * partners).reshape(BLOCK // 2, BLOCK)
    else:
        y = _activate(y, ACTIVATION)

    column = tl.program_id(1) * y.shape[0] + tl.arange(0, y.shape[0])
    _combine(y, out + column, column < out_columns, out_stride, first_token, token_count, COMBINE)


def arguments(op: Matmul) -> dict[str, Any]:
    """The arguments of `gemm` for an op with INT8 rows and a quantized weight in CUDA_LAYOUT."""
    x, weight = op.x, op.weight
    table = struct.unpack("<4i", struct.pack("16b", *weight.codebook, *[0] * (16 - len(weight.codebook))))
    return {
        "values": x.values,
        "token_scales": x.scales,
        "levels": weight.data.view(x.values.dtype),
        "row_scales": weight.scales,
        "group_scales": weight.group_scales,
        "bias": op.bias,
        "out": op.out,
        "token_count": x.rows,
        "width_in_tiles": x.values.shape[1] // TILE_COLUMNS,
        "tiles": weight.tiles,
        "out_columns": op.out.shape[1],
        "out_stride": op.out.stride(0),
        **{f"table{index}": word for index, word in enumerate(table)},
        "SOFTCAP": op.softcap,
        "FORMAT": weight.format.value,
        "ACTIVATION": op.activation.value,
        "GATED": op.gated,
        "COMBINE": op.combine.value,
    }


def launch(op: Matmul) -> None:
    """Launches the GEMM on the current device and stream. The first call for a format and an epilogue compiles it."""
    grid = (triton.cdiv(op.x.rows, BLOCK.value), triton.cdiv(op.weight.tiles * TILE_ROWS, BLOCK.value))
    gemm[grid](**arguments(op), **OPTIONS)
