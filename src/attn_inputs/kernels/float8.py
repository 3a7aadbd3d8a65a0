"""float8_e4m3fn in Triton. Kernels take its bytes, since GPUs before Ada lack the type."""

import triton.language as tl

from attn_inputs.kernels.launch import jit

# PTX for two words at once, lacking only which of their bytes to convert.
_SORT_BYTES = tl.constexpr("""{
    .reg .b32 sorted;
    .reg .b16 byte0, byte1;
    prmt.b32 sorted, $1, $1, 0x3120;
    mov.b32 {byte0, byte1}, sorted;
    cvt.rn.f16x2.e4m3x2 $0, """)


@jit()
def to_float8(values: tl.tensor, HAS_FLOAT8: tl.constexpr) -> tl.tensor:
    """The e4m3fn bytes of float32 values that are within ±448 or NaN, rounded to nearest even."""
    if HAS_FLOAT8:
        codes = values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        bits, sizes = values.to(tl.int32, bitcast=True), tl.abs(values)
        # Round away 20 of the 23 mantissa bits, and move the exponent's bias from 127 to 7.
        normal = (((bits & 0x7FFFFFFF) + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        # Next to 2¹⁴, float32 steps by 2⁻⁹, as float8 does below 2⁻⁶.
        subnormal = (sizes + 16384.0).to(tl.int32, bitcast=True) & 0xF
        codes = tl.where(sizes < 0.015625, subnormal, normal) | ((bits >> 24) & 0x80)
        codes = tl.where(values == values, codes, 0x7F).to(tl.uint8)
    return codes


@jit()
def from_float8(codes: tl.tensor, HAS_FLOAT8: tl.constexpr) -> tl.tensor:
    """In float16, which holds every value exactly and takes the fewest instructions."""
    if HAS_FLOAT8:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # In a float16's places, the same bits are worth 2⁸ times less.
        wide = codes.to(tl.uint16)
        halves = ((wide & 0x80) << 8) | ((wide & 0x7F) << 7)
        values = halves.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0
        values = tl.where((wide & 0x7F) == 0x7F, float("nan"), values)
    return values


@jit()
def from_float8_pairs(words: tl.tensor, BYTE: tl.constexpr, HAS_FLOAT8: tl.constexpr) -> tl.tensor:
    """`from_float8` of byte 0 or 1 of each uint16."""
    if HAS_FLOAT8:
        values = tl.inline_asm_elementwise(
            _SORT_BYTES + ("byte1; }" if BYTE else "byte0; }"),
            "=r,r",
            [words],
            tl.float16,
            is_pure=True,
            pack=2,
        )
    else:
        values = from_float8(words >> 8 * BYTE & 0xFF, False)
    return values
