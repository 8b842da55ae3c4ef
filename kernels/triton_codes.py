"""Turns packed codes into INT8 levels for the Triton product, four bytes at a time in inline PTX."""

# mypy: allow-untyped-decorators

import triton  # type: ignore[import-untyped, import-not-found, unused-ignore]
import triton.language as tl  # type: ignore[import-untyped, import-not-found, unused-ignore]

# Looks each code up in both halves of the table, and lets its top bit choose. The GEMV's shorter lookup doubles the
# work of the tensor cores, which are the limit here. $2 holds four bytes of codes. Triton gives each of those bytes
# its own copy of a table word, so the four words are $3, $7, $11 and $15.
_LOOK_UP = """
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
"""
LOOK_UP_PTX = tl.constexpr("{" + _LOOK_UP + "}")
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

# The same for a trellis, with the codes of the previous word in $19. Its table is raised by 128, so that adding those
# nibbles carries into no other byte. The operands must all be read before a result is written, since they may share
# registers with it.
TRELLIS_LOOK_UP_PTX = tl.constexpr(
    """{
    .reg .b32 even, odd;
    and.b32 even, $19, 0x0F0F0F0F;
    shr.b32 odd, $19, 4;
    and.b32 odd, odd, 0x0F0F0F0F;"""
    + _LOOK_UP
    + """
    add.s32 $0, $0, even;
    xor.b32 $0, $0, 0x80808080;
    add.s32 $1, $1, odd;
    xor.b32 $1, $1, 0x80808080;
}"""
)
_TRELLIS_LOOK_UP_CONSTRAINTS = tl.constexpr("=r,=r" + ",r" * 18)

# Makes a word of even nibbles from 3-bit codes. For a lane's first three words, $1 is the stored word, $4 masks its
# codes, and $2 and $3 are 0. For its fourth, $1 to $3 are all three, and $4 masks the lowest bits.
UNSQUEEZE_PTX = tl.constexpr("""{
    .reg .b32 own, part, lowest;
    and.b32 own, $1, $4;
    shl.b32 lowest, own, 1;
    and.b32 lowest, lowest, 0x22222222;
    and.b32 part, $2, 0x11111111;
    shl.b32 part, part, 2;
    or.b32 lowest, lowest, part;
    and.b32 part, $3, 0x11111111;
    shl.b32 part, part, 3;
    or.b32 lowest, lowest, part;
    and.b32 own, own, 0xEEEEEEEE;
    or.b32 $0, own, lowest;
}""")


@triton.jit
def look_up(codes: tl.tensor, table: tl.tuple) -> tl.tensor:
    """Decodes packed codes, uint8 [N, K / 2], to int8 levels [N, K], low nibble first."""
    even, odd = tl.inline_asm_elementwise(
        LOOK_UP_PTX, _LOOK_UP_CONSTRAINTS, [codes, table[0], table[1], table[2], table[3]], (tl.int8, tl.int8), True, 4
    )
    return tl.join(even, odd).reshape(codes.shape[0], 2 * codes.shape[1])


@triton.jit
def look_up_signed(codes: tl.tensor, table: tl.tuple, signs: tl.tensor, sign_bits: tl.tensor) -> tl.tensor:
    """The same with a byte of `signs` for each byte of codes, in which `sign_bits` marks the low nibble's."""
    even, odd = tl.inline_asm_elementwise(
        SIGNED_LOOK_UP_PTX,
        _SIGNED_LOOK_UP_CONSTRAINTS,
        [codes, table[0], table[1], table[2], table[3], signs, sign_bits.to(tl.uint8), (sign_bits << 4).to(tl.uint8)],
        (tl.int8, tl.int8),
        True,
        4,
    )
    return tl.join(even, odd).reshape(codes.shape[0], 2 * codes.shape[1])


@triton.jit
def look_up_trellis(codes: tl.tensor, table: tl.tuple, earlier: tl.tensor) -> tl.tensor:
    """The same for a trellis. `earlier` holds the codes eight columns before each."""
    even, odd = tl.inline_asm_elementwise(
        TRELLIS_LOOK_UP_PTX,
        _TRELLIS_LOOK_UP_CONSTRAINTS,
        [codes, table[0], table[1], table[2], table[3], earlier],
        (tl.int8, tl.int8),
        True,
        4,
    )
    return tl.join(even, odd).reshape(codes.shape[0], 2 * codes.shape[1])


@triton.jit
def load_trellis_codes(
    tiles: tl.tensor, row: tl.tensor, step: tl.tensor, LAG_WORDS: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """A step's packed nibbles, int8 [N, 32], or those LAG_WORDS before them. Before a row's start they are 0.

    `tiles` points at each row's tile in CUDA_LAYOUT. At 3 bits, a step has two words for each of the 32 lanes and then
    one more for each; see `Layout.squeeze`.
    """
    STEP_WORDS: tl.constexpr = 32 * BITS
    place = (tl.arange(0, 8) + (8 - LAG_WORDS))[None, :]  # In the row, counted from the start of the previous step.
    exists = (step > 0) | (place >= 8)
    lane = (row % 8 * 4)[:, None] + place % 8 // 2
    word = (row % 16 // 8 * 2)[:, None] + place % 2  # Which of its lane's four.
    start = tiles[:, None] + 4 * STEP_WORDS * (step - 1 + place // 8)
    if BITS == 4:
        codes = _load_words(start, 4 * lane + word, exists)
    else:
        is_fourth = word == 3
        own = _load_words(start, tl.where(word == 2, 64 + lane, 2 * lane + word % 3), exists)
        second = _load_words(start, 2 * lane + 1, exists & is_fourth)
        third = _load_words(start, 64 + lane, exists & is_fourth)
        own_bits = tl.where(is_fourth, 0x11, 0xEE).to(tl.uint8)[:, :, None]
        codes = tl.inline_asm_elementwise(UNSQUEEZE_PTX, "=r,r,r,r,r", [own, second, third, own_bits], tl.int8, True, 4)
    return codes.reshape(row.shape[0], 32)


@triton.jit
def _load_words(start: tl.tensor, words: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Words [N, 8] as int8 [N, 8, 4]. With an axis for the bytes, the compiler sees that one load takes all four."""
    return tl.load((start + 4 * words)[:, :, None] + tl.arange(0, 4)[None, None, :], wanted[:, :, None], 0)
