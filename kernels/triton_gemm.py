"""Matmul and ExpertMatmul for many rows, in Triton: INT8 tensor cores on the packed weights that the GEMV reads.

A block takes 128 weight rows and 128 tokens, or 64 slots of one expert. Every result has the decode kernel's bits:
sums are INT32, or floats added in that kernel's order, and the epilogue has its operations.

A kernel is compiled for each weight format and epilogue. It is not specialized on any size, nor on
any alignment beyond what Activations and Matrix guarantee.
"""

# mypy: allow-untyped-decorators

import struct
from typing import Any

import numpy as np
import triton  # type: ignore[import-untyped, import-not-found, unused-ignore]
import triton.language as tl  # type: ignore[import-untyped, import-not-found, unused-ignore]

from orbitquant.formats.layouts import TILE_COLUMNS, TILE_ROWS
from orbitquant.kernels.experts import MAX_EXPERTS, ExpertMatmul
from orbitquant.kernels.matmul import Combine, Matmul
from orbitquant.kernels.matrix import Format
from orbitquant.kernels.triton_activations import activate, apply_gate, soft_cap
from orbitquant.kernels.triton_codes import load_trellis_codes, look_up, look_up_signed, look_up_trellis
from orbitquant.method.weights import GROUP_COLUMNS

# Fused multiply-adds would round the epilogue differently from the GEMV's.
OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}
# So many fit every target's shared memory. At 3 bits, a stage holds six loads for each word of codes.
_STAGES = 4
_STAGES_AT_3_BITS = 2
_MXFP4_STAGES = tl.constexpr(_STAGES)  # A loop that names its stages also loads its scales ahead.
# An estimate: a decoded weight then serves enough tokens to hide its cost.
BLOCK = tl.constexpr(128)
# An expert's last block is partly empty, and a chunk gives it only 64 to 128 slots on average. Group scales need three
# sums for each result, which leaves registers for no more tokens than this either.
_FEW_TOKENS = 64
# With more, a thread needs over 128 registers, and two blocks no longer fit on one SM.
_TOKENS_PER_STORE = tl.constexpr(16)

# A Triton kernel can read only those globals that are constexpr.
_TILE_ROWS = tl.constexpr(TILE_ROWS)
_TILE_COLUMNS = tl.constexpr(TILE_COLUMNS)
_GROUP_COLUMNS = tl.constexpr(GROUP_COLUMNS)
_CODEBOOK4 = tl.constexpr(Format.CODEBOOK4.value)
_CODEBOOK5 = tl.constexpr(Format.CODEBOOK5.value)
_TRELLIS4 = tl.constexpr(Format.TRELLIS4.value)
_TRELLIS3 = tl.constexpr(Format.TRELLIS3.value)
_INT8_GROUPS = tl.constexpr(Format.INT8_GROUPS.value)
_MXFP4 = tl.constexpr(Format.MXFP4.value)
_MAX_EXPERTS = tl.constexpr(MAX_EXPERTS)
_STORE = tl.constexpr(Combine.STORE.value)
_ADD = tl.constexpr(Combine.ADD.value)

FLUSHING_ADD_PTX = tl.constexpr("add.rn.ftz.f32 $0, $1, $2;")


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
    run_steps: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """A block's dot products, float32 [weight rows, tokens]. `tokens` points at each token's first value.

    With group scales, each run of `run_steps` steps is added up on its own, as by one warp of the GEMV.
    """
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

    sums = tl.full((BLOCK, tokens.shape[0]), 0, tl.float32 if FORMAT == _INT8_GROUPS else tl.int32)
    earlier_runs = tl.full(sums.shape, 0, tl.float32)
    run_end = run_steps
    for step in range(steps):
        left, right = tl.load(weights + step * STEP_BYTES), tl.load(inputs + step * COLUMNS)
        if FORMAT == _CODEBOOK4:
            left = look_up(left, table)
        if FORMAT == _CODEBOOK5:
            left = look_up_signed(left, table, tl.load(signs + step * STEP_BYTES), sign_bits)
        if FORMAT == _INT8_GROUPS:
            scales = tl.load(group_scales + (first_step + step) * _TILE_ROWS + row % _TILE_ROWS).to(tl.float32)
            sums = tl.fma(tl.dot(left, right, out_dtype=tl.int32).to(tl.float32), scales[:, None], sums)
            if step + 1 == run_end:
                earlier_runs += sums
                sums = tl.full(sums.shape, 0, tl.float32)
                run_end += run_steps
        else:
            sums = tl.dot(left, right, sums, out_dtype=tl.int32)
    return earlier_runs + sums if FORMAT == _INT8_GROUPS else sums.to(tl.float32)


@triton.jit
def _sum_trellis_products(
    tokens: tl.tensor, levels: tl.tensor, table: tl.tuple, row: tl.tensor, width: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """The same for a trellis of so many bits."""
    steps = width // _TILE_COLUMNS
    tiles = levels + (row // _TILE_ROWS).to(tl.int64) * steps * (_TILE_ROWS * _TILE_COLUMNS * BITS // 8)
    inputs = tokens[None, :] + tl.arange(0, _TILE_COLUMNS)[:, None]
    sums = tl.full((BLOCK, tokens.shape[0]), 0, tl.int32)
    for step in range(steps):
        codes = load_trellis_codes(tiles, row, step, 0, BITS)
        earlier = load_trellis_codes(tiles, row, step, 1, BITS)
        right = tl.load(inputs + step * _TILE_COLUMNS)
        sums = tl.dot(look_up_trellis(codes, table, earlier), right, sums, out_dtype=tl.int32)
    return sums.to(tl.float32)


@triton.jit
def _sum_mxfp4_products(
    tokens: tl.tensor,
    token_groups: tl.tensor,
    levels: tl.tensor,
    exponents: tl.tensor,
    table: tl.tuple,
    row: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    """The same for MXFP4, a group of 32 columns at a time. `token_groups` points at each token's first group scale.

    `exponents` are read as words, each with two rows' bytes, since no narrower load can be started ahead of its use.
    """
    STEP_BYTES: tl.constexpr = _TILE_ROWS * _TILE_COLUMNS // 2  # A step of the layout has two groups.
    first_step = (row // _TILE_ROWS).to(tl.int64) * (width // _TILE_COLUMNS)
    first_byte = first_step * STEP_BYTES + row % 8 * 64 + row % _TILE_ROWS // 8 * 8
    weights = levels + (first_byte[:, None] + _byte_offsets(_GROUP_COLUMNS // 2)[None, :])
    words = exponents + (first_step * (_TILE_ROWS // 2) + row % _TILE_ROWS // 2)
    inputs = tokens[None, :] + tl.arange(0, _GROUP_COLUMNS)[:, None]
    totals = tl.full((BLOCK, tokens.shape[0]), 0, tl.float32)
    for group in tl.range(width // _GROUP_COLUMNS, num_stages=_MXFP4_STAGES):
        left = look_up(tl.load(weights + (group // 2 * STEP_BYTES + group % 2 * 32)), table)
        sums = tl.dot(left, tl.load(inputs + group * _GROUP_COLUMNS), out_dtype=tl.int32)
        word = tl.load(words + group // 2 * (_TILE_ROWS // 2))
        powers = ((word >> (row % 2 * 16 + group % 2 * 8) & 0xFF) << 23).to(tl.float32, bitcast=True)
        totals = tl.fma(sums.to(tl.float32), powers[:, None] * tl.load(token_groups + group)[None, :], totals)
    return totals


@triton.jit
def _add_like_atomic(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The GEMV adds to its output with an atomic instruction, which flushes subnormal inputs and results."""
    return tl.inline_asm_elementwise(FLUSHING_ADD_PTX, "=r,r,r", [a, b], tl.float32, True, 1)


@triton.jit
def _finish(
    y: tl.tensor,
    out: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    slots: tl.tensor,
    SOFTCAP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    COMBINE: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
) -> None:
    """Activates and writes y [weight rows, tokens], a few tokens at a time: all at once would not fit in registers.

    Its tokens are those from `first` on, short of `end`. With `slots`, each goes to the row that is listed for it.
    `out` is the output's address, its number of columns and its stride.
    """
    TOKENS: tl.constexpr = y.shape[1]
    if TOKENS > _TOKENS_PER_STORE:
        earlier, later = y.reshape(BLOCK, 2, TOKENS // 2).permute(0, 2, 1).split()
        _finish(earlier, out, first, end, slots, SOFTCAP, ACTIVATION, GATED, COMBINE, LIMIT, ALPHA)
        _finish(later, out, first + TOKENS // 2, end, slots, SOFTCAP, ACTIVATION, GATED, COMBINE, LIMIT, ALPHA)
    else:
        if SOFTCAP > 0:
            y = soft_cap(y, SOFTCAP)
        if GATED:
            gates, partners = y.reshape(BLOCK // _TILE_ROWS, 2, _TILE_ROWS // 2, TOKENS).permute(0, 2, 3, 1).split()
            if LIMIT > 0:
                y = apply_gate(gates, partners, LIMIT, ALPHA).reshape(BLOCK // 2, TOKENS)
            else:
                y = (activate(gates, ACTIVATION) * partners).reshape(BLOCK // 2, TOKENS)
        else:
            y = activate(y, ACTIVATION)

        address, columns, stride = out
        column = tl.program_id(1) * y.shape[0] + tl.arange(0, y.shape[0])
        token = first + tl.arange(0, TOKENS)
        inside = (column < columns)[:, None] & (token < end)[None, :]
        if slots is not None:
            token = tl.load(slots + tl.minimum(token, end - 1))
        targets = (address + column)[:, None] + token.to(tl.int64)[None, :] * stride
        if COMBINE == _ADD:
            y = _add_like_atomic(tl.load(targets, inside), y)
        elif COMBINE != _STORE:
            y *= tl.load(targets, inside)
        tl.store(targets, y, inside)


@triton.jit
def _find_slots(
    groups: tl.tensor, group_count: tl.tensor, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns this block's expert, its first place in the sorted slots, and the end of the expert's places.

    Group g has the blocks from begin // TOKENS + g on. That is always enough, and needs no prefix sum. A block that
    is left over gets a first place at or past the end.
    """
    index = tl.arange(0, _MAX_EXPERTS)
    begins = tl.load(groups + 3 * index + 1, index < group_count, 0)
    counts = tl.load(groups + 3 * index + 2, index < group_count, 0)
    has_begun = (counts > 0) & (begins // TOKENS + index <= tl.program_id(0))
    group = tl.max(tl.where(has_begun, index, 0), 0)
    begin = tl.load(groups + 3 * group + 1)
    first = begin + (tl.program_id(0) - begin // TOKENS - group) * TOKENS
    return tl.load(groups + 3 * group), first, begin + tl.load(groups + 3 * group + 2)


@triton.jit(
    do_not_specialize=[
        *("token_count", "width_in_tiles", "tiles", "run_steps", "out_columns", "out_stride"),
        *("group_count", "slots_per_input", "table0", "table1", "table2", "table3"),
    ],
    do_not_specialize_on_alignment=[
        *("token_scales", "token_group_scales", "row_scales", "group_scales", "bias", "out", "groups", "slots"),
    ],
)
def gemm(
    values: tl.tensor,
    token_scales: tl.tensor,
    token_group_scales: tl.tensor,
    levels: tl.tensor,
    row_scales: tl.tensor,
    group_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    groups: tl.tensor,
    slots: tl.tensor,
    token_count: tl.int32,
    width_in_tiles: tl.int32,
    tiles: tl.int32,
    run_steps: tl.int32,
    out_columns: tl.int32,
    out_stride: tl.int32,
    group_count: tl.int32,
    slots_per_input: tl.int32,
    table0: tl.int32,
    table1: tl.int32,
    table2: tl.int32,
    table3: tl.int32,
    TOKENS: tl.constexpr,
    SOFTCAP: tl.constexpr,
    FORMAT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    COMBINE: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
) -> None:
    """Multiplies tokens by a matrix, or with a Routing's `groups` and `slots`, each slot by its expert's `tiles`."""
    # Blocks that share weights are neighbours in the grid. Past an edge they read the last row or token again.
    row = tl.minimum(tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tiles * _TILE_ROWS - 1)
    if groups is None:
        first = tl.program_id(0) * TOKENS
        end = token_count
        token = tl.minimum(first + tl.arange(0, TOKENS), end - 1)
    else:
        expert, first, end = _find_slots(groups, group_count, TOKENS)
        if first >= end:
            return
        row += expert * tiles * _TILE_ROWS
        token = tl.load(slots + tl.minimum(first + tl.arange(0, TOKENS), end - 1)) // slots_per_input
    width = width_in_tiles * _TILE_COLUMNS
    table = (table0, table1, table2, table3)

    tokens = values + token.to(tl.int64) * width
    if FORMAT == _TRELLIS4:
        y = _sum_trellis_products(tokens, levels, table, row, width, 4)
    elif FORMAT == _TRELLIS3:
        y = _sum_trellis_products(tokens, levels, table, row, width, 3)
    elif FORMAT == _MXFP4:
        token_groups = token_group_scales + token.to(tl.int64) * (width // _GROUP_COLUMNS)
        y = _sum_mxfp4_products(tokens, token_groups, levels, group_scales, table, row, width)
    else:
        y = _sum_products(tokens, levels, group_scales, table, row, width, run_steps, FORMAT)
    y *= tl.load(token_scales + token)[None, :] * tl.load(row_scales + row)[:, None]
    if bias is not None:
        y += tl.load(bias + row)[:, None]
    _finish(y, (out, out_columns, out_stride), first, end, slots, SOFTCAP, ACTIVATION, GATED, COMBINE, LIMIT, ALPHA)


def arguments(op: Matmul | ExpertMatmul, team_size: int) -> dict[str, Any]:
    """The arguments of `gemm` for an op with INT8 rows and a quantized weight in CUDA_LAYOUT.

    `team_size` is the number of warps among which the op's decode kernel divides a tile.
    """
    x = op.x
    weight = op.weight
    width = x.values.shape[1]
    # The codebook's 16 bytes travel as four words. A format without one passes zeros.
    raised_by = 128 if weight.format.is_trellis else 0
    entries = bytes((entry + raised_by) % 256 for entry in weight.codebook)
    table = struct.unpack("<4i", entries.ljust(16, b"\0"))
    group_scales = weight.group_scales
    if group_scales is not None and weight.format is Format.MXFP4:
        group_scales = group_scales.view(weight.data.dtype)
    common = {
        "values": x.values,
        "token_scales": x.scales,
        "token_group_scales": x.group_scales,
        "levels": weight.data.view(x.values.dtype),
        "row_scales": weight.scales,
        "group_scales": group_scales,
        "bias": op.bias,
        "out": op.out,
        "token_count": len(op.out),
        "width_in_tiles": width // TILE_COLUMNS,
        "run_steps": triton.cdiv(width // GROUP_COLUMNS, team_size),
        "out_columns": op.out.shape[1],
        "out_stride": op.out.stride(0),
        **{f"table{index}": word for index, word in enumerate(table)},
        "FORMAT": weight.format.value,
        "ACTIVATION": op.activation.value,
        "GATED": op.gated,
        "num_stages": _STAGES_AT_3_BITS if weight.format is Format.TRELLIS3 else _STAGES,
    }
    if isinstance(op, ExpertMatmul):
        return common | {
            "groups": op.routing.groups,
            "slots": op.routing.slots,
            "tiles": weight.tiles // op.routing.experts,
            "group_count": op.routing.group_count,
            "slots_per_input": len(op.out) // x.rows,
            "TOKENS": _FEW_TOKENS,
            "SOFTCAP": 0.0,
            "COMBINE": Combine.STORE.value,
            "LIMIT": float(np.float32(op.clamp.limit)) if op.clamp else 0.0,
            "ALPHA": float(np.float32(op.clamp.alpha)) if op.clamp else 0.0,
        }
    return common | {
        "groups": None,
        "slots": None,
        "tiles": weight.tiles,
        "group_count": 0,
        "slots_per_input": 1,
        "TOKENS": _FEW_TOKENS if weight.group_scales is not None else BLOCK.value,
        "SOFTCAP": float(np.float32(op.softcap)),
        "COMBINE": op.combine.value,
        "LIMIT": 0.0,
        "ALPHA": 0.0,
    }


def launch(op: Matmul | ExpertMatmul, team_size: int) -> None:
    """Launches the GEMM on the current device and stream. The first call for a format and an epilogue compiles it."""
    given = arguments(op, team_size)
    # Only the device knows how the slots divide among the experts, so the grid allows for any division.
    token_blocks = triton.cdiv(given["token_count"], given["TOKENS"]) + given["group_count"]
    row_blocks = triton.cdiv(given["tiles"] * TILE_ROWS, BLOCK.value)
    gemm[token_blocks, row_blocks](**given, **OPTIONS)
