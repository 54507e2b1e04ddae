"""Decoding a tile of a quantized matrix in registers, for every format and grid."""

import triton
import triton.language as tl

# The interpreter truncates to bfloat16 and has no arithmetic in it.
IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def load_float(pointers, mask, TYPE: tl.constexpr):
    """Any stored number as float32. 8-bit floats come as bytes, since GPUs below sm_89 have no such types."""
    stored = tl.load(pointers, mask=mask, other=0)
    if TYPE == "bfloat16":
        return (stored.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif TYPE == "float8_e8m0fnu":
        byte = stored.to(tl.int32)
        return (tl.maximum(byte << 23, 1 << 22) | tl.where(byte == 255, 1 << 22, 0)).to(tl.float32, bitcast=True)
    elif TYPE == "exponent":
        byte = stored.to(tl.int32)
        return tl.where(byte < 2, (byte + 1) << 21, (byte - 1) << 23).to(tl.float32, bitcast=True)
    elif TYPE == "float8_e4m3fn":
        return small_float(stored.to(tl.int32), 8, 4, 7, True)
    elif TYPE == "signed":
        return stored.to(tl.int8, bitcast=True).to(tl.float32)
    elif TYPE == "nibbles":
        return (stored & 15).to(tl.float32)
    elif TYPE == "high nibble":
        return (stored >> 4).to(tl.float32)
    else:
        return stored.to(tl.float32)


@triton.jit
def rounded(values, TYPE: tl.constexpr):
    """float32 values in one of the three dense types, rounded to nearest even."""
    if TYPE == "bfloat16" and IS_INTERPRETED:
        bits = values.to(tl.int32, bitcast=True)
        bits = tl.where(values == values, bits + 0x7FFF + (bits >> 16 & 1), 0x7FC00000)
        return (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(tl.bfloat16 if TYPE == "bfloat16" else tl.float16 if TYPE == "float16" else tl.float32)


@triton.jit
def dot(a, b, sums):
    """On tensor cores for 16-bit operands, and in full precision for float32."""
    if a.dtype == tl.float32 or IS_INTERPRETED:
        return tl.dot(a.to(tl.float32), b.to(tl.float32), sums, input_precision="ieee")
    else:
        return tl.dot(a, b, sums)


@triton.jit
def store_float(pointers, values, mask, TYPE: tl.constexpr):
    tl.store(pointers, rounded(values, TYPE), mask=mask)


@triton.jit
def small_float(codes, BITS: tl.constexpr, EXPONENT_BITS: tl.constexpr, BIAS: tl.constexpr, HAS_NAN: tl.constexpr):
    """Decode a small float: shift its sign, exponent and mantissa into a float16, and correct the bias."""
    magnitude = codes & ((1 << (BITS - 1)) - 1)
    half = magnitude << (11 - BITS + EXPONENT_BITS) | codes >> (BITS - 1) << 15
    if HAS_NAN:
        half = tl.where(magnitude == 0x7F, 0x7E00, half)
    return half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * (1 << (15 - BIAS))


@triton.jit
def _codes(data, rows, has_row, first, COLUMNS: tl.constexpr, BITS: tl.constexpr, IS_ALIGNED: tl.constexpr):
    pointer, stride, start, columns = data[:4]
    row_starts, length = pointer + rows[:, None] * stride, ((start + columns) * BITS + 7) // 8
    if IS_ALIGNED and (BITS == 8 or BITS == 4):
        places = (start + first) * BITS // 8 + tl.arange(0, COLUMNS * BITS // 8)[None, :]
        codes = tl.load(row_starts + places, mask=has_row[:, None] & (places >= 0) & (places < length), other=0)
        if BITS == 4:
            codes = tl.interleave(codes & 15, codes >> 4)
        return codes.to(tl.int32)
    else:
        bit = (start + first + tl.arange(0, COLUMNS)[None, :]) * BITS
        inside = has_row[:, None] & (bit >= 0)
        codes = tl.load(row_starts + (bit >> 3), mask=inside & (bit >> 3 < length), other=0).to(tl.int32)
        if 8 % BITS != 0:
            codes |= (
                tl.load(row_starts + (bit >> 3) + 1, mask=inside & ((bit >> 3) + 1 < length), other=0).to(tl.int32) << 8
            )
        return codes >> (bit & 7).to(tl.int32) & ((1 << BITS) - 1)


@triton.jit
def load_part(part, rows, columns, mask, TYPE: tl.constexpr):
    """A per-block part at these elements. Rows and columns broadcast."""
    pointer, row_stride, row_block, row_phase, stride, block, phase = part[:7]
    down = ((rows + row_phase).to(tl.uint64) // tl.cast(row_block, tl.uint64)).to(tl.int64) * row_stride
    across = ((columns + phase).to(tl.uint32) // tl.cast(block, tl.uint32)).to(tl.int64) * stride
    return load_float(pointer + down + across, mask, TYPE)


@triton.jit
def load_scale(operand, rows, columns, mask, KIND: tl.constexpr):
    """The scale at these elements, with the outer one applied."""
    SCALE_TYPE: tl.constexpr = KIND.scale_type  # Triton 3.6 can pass on a string field only as a named constant.
    scale = load_part(operand[1], rows, columns, mask, SCALE_TYPE)
    if KIND.has_outer:
        scale *= load_part(operand[3], rows, columns, mask, "float")
    if KIND.has_divisor:
        scale = tl.div_rn(scale, load_part(operand[4], rows, columns, mask, "float"))
    return scale


@triton.jit
def load_offset(operand, rows, columns, mask, KIND: tl.constexpr):
    SCALE_TYPE: tl.constexpr = KIND.scale_type
    if SCALE_TYPE == "nibbles":
        offset = load_part(operand[1], rows, columns, mask, "high nibble")
    else:
        offset = load_part(operand[2], rows, columns, mask, SCALE_TYPE)
    if KIND.has_outer_offset:
        offset *= load_part(operand[5], rows, columns, mask, "float")
    return offset


@triton.jit
def decode_tile(operand, rows, has_row, first, ROWS: tl.constexpr, COLUMNS: tl.constexpr, KIND: tl.constexpr):
    """The float32 values of these rows, from column `first`, which may be negative. Zero outside the matrix.

    Each run of `KIND.cell` columns from `first` lies in one block, so parts are loaded once for each run.
    """
    data, extra_part, table = operand[0], operand[2], operand[6]
    CELL: tl.constexpr = KIND.cell
    codes = tl.reshape(_codes(data, rows, has_row, first, COLUMNS, KIND.bits, CELL > 1), (ROWS, COLUMNS // CELL, CELL))
    cells = first + tl.arange(0, COLUMNS // CELL) * CELL
    has_cell = has_row[:, None] & ((cells + CELL > 0) & (cells < data[3]))[None, :]
    rows, cells = rows[:, None], tl.maximum(cells, 0)[None, :]
    scale = load_scale(operand, rows, cells, has_cell, KIND)[:, :, None]
    if KIND.element == "int":
        values = ((codes ^ KIND.flip) - KIND.bias).to(tl.float32) * KIND.unit
    elif KIND.element == "table":
        values = tl.load(table[0] + codes)
    else:
        values = small_float(codes, KIND.bits, KIND.exponent_bits, KIND.bias, KIND.has_nan)
    if KIND.element == "magnitude":  # as in IEEE, what lies above infinity under the top exponent is NaN
        values = tl.where((scale.to(tl.int32, bitcast=True) == 0x7F000000) & (tl.abs(values) > 2), float("nan"), values)
    if KIND.extra == "zero_point":
        values -= load_part(extra_part, rows, cells, has_cell, "int")[:, :, None]
    values *= scale
    if KIND.extra == "offset":
        values += load_offset(operand, rows, cells, has_cell, KIND)[:, :, None]
    columns = first + tl.arange(0, COLUMNS)
    return tl.where(
        has_row[:, None] & ((columns >= 0) & (columns < data[3]))[None, :], tl.reshape(values, (ROWS, COLUMNS)), 0.0
    )


@triton.jit
def dequantize(
    operand, lead, index, out, count, KIND: tl.constexpr, TYPE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Row i of `out` is row index[i] of the operand, or row i if there is no index."""
    pointer, row_stride, stride = out
    across, tile = tl.cdiv(lead + operand[0][3], COLUMNS), tl.program_id(0).to(tl.int64)
    targets, first = tile // across * ROWS + tl.arange(0, ROWS), tile % across * COLUMNS - lead
    has_row, columns = targets < count, first + tl.arange(0, COLUMNS)
    rows = targets if index is None else tl.load(index + targets, mask=has_row, other=0)
    values = decode_tile(operand, rows, has_row, first, ROWS, COLUMNS, KIND)
    mask = has_row[:, None] & ((columns >= 0) & (columns < operand[0][3]))[None, :]
    store_float(pointer + targets[:, None] * row_stride + columns[None, :] * stride, values, mask, TYPE)
