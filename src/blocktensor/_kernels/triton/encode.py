"""The two passes over the values that quantizing takes. The scales between them are chosen by the reference's rules."""

import triton
import triton.language as tl

from .decode import load_float, load_part


@triton.jit
def extremes(
    values, out, rows, columns, block, phase, blocks, TYPE: tl.constexpr, BLOCKS: tl.constexpr, COLUMNS: tl.constexpr
):
    """For each block of each row, four integers whose order is that of the floats, with NaN on top.

    They are the largest positive and negative magnitudes, whether the first value of largest magnitude is negative,
    and the least magnitude.
    """
    pointer, row_stride, stride = values
    places = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    has_block, start = places < tl.cast(rows, tl.int64) * blocks, tl.maximum(places % blocks * block - phase, 0)
    length = tl.minimum((places % blocks + 1) * block - phase, columns) - start
    high, low = tl.zeros((BLOCKS, COLUMNS), tl.int32), tl.zeros((BLOCKS, COLUMNS), tl.int32)
    key, least = tl.zeros((BLOCKS, COLUMNS), tl.int64), tl.full((BLOCKS, COLUMNS), 0x7FFFFFFF, tl.int32)
    for step in range(tl.cdiv(tl.minimum(block, columns), COLUMNS)):
        inside = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        mask = has_block[:, None] & (inside < length[:, None])
        pointers = pointer + (places // blocks * row_stride)[:, None] + (start[:, None] + inside) * stride
        bits = load_float(pointers, mask, TYPE).to(tl.int32, bitcast=True)
        magnitude = bits & 0x7FFFFFFF
        high, low = tl.maximum(high, bits), tl.maximum(low, tl.where(bits < 0, magnitude, 0))
        least = tl.where(mask, tl.minimum(least, magnitude), least)
        key = tl.maximum(
            key, magnitude.to(tl.int64) << 32 | (0x7FFFFFFF - inside).to(tl.int64) << 1 | (bits < 0).to(tl.int64)
        )
    tl.store(out + 4 * places, tl.max(high, 1), mask=has_block)
    tl.store(out + 4 * places + 1, tl.max(low, 1), mask=has_block)
    tl.store(out + 4 * places + 2, (tl.max(key, 1) & 1).to(tl.int32), mask=has_block)
    tl.store(out + 4 * places + 3, tl.min(least, 1), mask=has_block)


@triton.jit
def _float_codes(x, KIND: tl.constexpr):
    """Round to nearest even by adding a constant whose last mantissa bit is worth one step of the element type."""
    SHIFT: tl.constexpr = 24 - KIND.bits + KIND.exponent_bits
    LEAST: tl.constexpr = (128 - KIND.bias) << 23
    magnitude = tl.minimum(tl.abs(x), KIND.max)
    exponent = tl.maximum(magnitude.to(tl.int32, bitcast=True) & 0x7F800000, LEAST)
    magic = exponent + (SHIFT << 23)
    codes = (
        (magnitude + magic.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True)
        - magic
        + ((exponent - LEAST) >> SHIFT)
    )
    return codes | x.to(tl.int32, bitcast=True) >> 31 & 1 << (KIND.bits - 1)


@triton.jit
def _aligned_codes(x, shared, KIND: tl.constexpr):
    DROPPED: tl.constexpr = 25 - KIND.bits
    bits = x.to(tl.int32, bitcast=True)
    exponent = bits >> 23 & 0xFF
    aligned = tl.where(exponent > 0, bits & 0x7FFFFF | 0x800000, 0) >> tl.minimum(tl.maximum(shared - exponent, 0), 31)
    rounded = (aligned + ((1 << (DROPPED - 1)) - 1) + (aligned >> DROPPED & 1)) >> DROPPED
    return tl.minimum(rounded, (1 << (KIND.bits - 1)) - 1) | tl.where(
        (bits < 0) & (rounded > 0), 1 << (KIND.bits - 1), 0
    )


@triton.jit
def _table_codes(x, table, BITS: tl.constexpr):
    """A binary search among the midpoints of the sorted entries."""
    codes, midpoints, _ = table
    place = tl.zeros(x.shape, tl.int32)
    for bit in tl.static_range(BITS):
        further = place + (1 << (BITS - 1 - bit))
        place = tl.where(x > tl.load(midpoints + further - 1), further, place)
    return tl.load(codes + place).to(tl.int32)


@triton.jit
def _codes(x, factor, extra, table, KIND: tl.constexpr, RULE: tl.constexpr):
    if RULE == "max_exponent":
        return _aligned_codes(x, factor.to(tl.int32), KIND)
    else:
        if RULE == "absmax":
            scaled = tl.div_rn(x, factor)
        elif RULE == "offset" or RULE == "ggml_offset":
            scaled = (x - extra) * factor
        else:
            scaled = x * factor
        scaled = tl.where(scaled == scaled, scaled, 0.0)
        if KIND.element == "float":
            return _float_codes(scaled, KIND)
        elif KIND.element == "table":
            return _table_codes(scaled, table, KIND.bits)
        else:
            scaled = tl.minimum(tl.maximum(scaled * (1 / KIND.unit), -1024.0), 1024.0)
            if RULE == "ggml_absmax":  # half away from zero
                whole = (scaled + scaled).to(tl.int32) - scaled.to(tl.int32)
            elif RULE == "ggml_signed" or RULE == "ggml_offset":
                whole = (scaled + (KIND.bias + 0.5)).to(tl.int32) - KIND.bias
            else:
                whole = (scaled + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000
            if RULE == "asymmetric":
                whole += extra.to(tl.int32)
            return tl.minimum(tl.maximum(whole + KIND.bias, 0), (1 << KIND.bits) - 1) ^ KIND.flip


@triton.jit
def noise_bits(seed, index):
    """16 random bits for each int64 index, as int32. `_kernels/noise.py` is the definition."""
    key = seed.to(tl.uint64) + ((index >> 32) + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9
    key = (key ^ key >> 27) * 0x94D049BB133111EB
    key ^= key >> 31
    low = index.to(tl.uint32)
    x = (low >> 1) * 0x9E3779B9 + key.to(tl.uint32)
    x = (x ^ x >> 16) * 0x21F0AAAD + (key >> 32).to(tl.uint32)
    x = (x ^ x >> 15) * 0x735A2D97
    return ((x ^ x >> 15) >> (low & 1) * 16 & 0xFFFF).to(tl.int32)


@triton.jit
def _random_table_codes(x, table, bits, BITS: tl.constexpr):
    codes, _, entries = table
    place = tl.zeros(x.shape, tl.int32)
    for bit in tl.static_range(BITS):
        further = place + (1 << (BITS - 1 - bit))
        place = tl.where(x >= tl.load(entries + further), further, place)
    place = tl.minimum(place, (1 << BITS) - 2)
    start = tl.load(entries + place)
    is_up = x - start > bits.to(tl.float32) * (1 / 65536) * (tl.load(entries + place + 1) - start)
    return tl.load(codes + place + is_up.to(tl.int32)).to(tl.int32)


@triton.jit
def _random_codes(x, scale, extra, table, bits, KIND: tl.constexpr):
    """The reference's `encode_stochastic`."""
    scaled = tl.div_rn(x - extra if KIND.extra == "offset" else x, scale)
    if KIND.element == "table":
        return _random_table_codes(tl.where(scaled == scaled, scaled, 0.0), table, bits, KIND.bits)
    elif KIND.element == "int":
        scaled *= 65536 / KIND.unit
        whole = tl.maximum(tl.where(scaled < 67108864.0, scaled, 67108864.0), -67108864.0).to(tl.int32) + bits >> 16
        if KIND.extra == "zero_point":
            whole += extra.to(tl.int32)
        return tl.minimum(tl.maximum(whole + KIND.bias, 0), (1 << KIND.bits) - 1) ^ KIND.flip
    else:
        size = tl.where(tl.abs(scaled) < KIND.max, tl.abs(scaled), KIND.max)
        shifted = (size + tl.maximum(size, 2.0 ** (1 - KIND.bias))).to(tl.int32, bitcast=True)
        codes = (shifted - (128 - KIND.bias << 23) >> 8 - KIND.bits + KIND.exponent_bits) + bits >> 16
        sign = x.to(tl.int32, bitcast=True) >> 31 & 1 << (KIND.bits - 1)
        return codes | (tl.where(codes > 0, sign, 0) if KIND.element == "magnitude" else sign)


@triton.jit
def encode(
    values,
    factors,
    extras,
    table,
    noise,
    data,
    count,
    KIND: tl.constexpr,
    RULE: tl.constexpr,
    TYPE: tl.constexpr,
    ROWS: tl.constexpr,
    BYTES: tl.constexpr,
):
    """Each lane makes one byte, from the codes that reach into it. Bits that belong to no code stay as they are."""
    BITS: tl.constexpr = KIND.bits
    pointer, stride, start, columns = data
    across, tile = tl.cdiv(((start + columns) * BITS + 7) // 8, BYTES), tl.program_id(0).to(tl.int64)
    rows, places = tile // across * ROWS + tl.arange(0, ROWS), tile % across * BYTES + tl.arange(0, BYTES)
    has_row = (rows < count)[:, None]
    byte, covered = tl.zeros((ROWS, BYTES), tl.int32), tl.zeros((1, BYTES), tl.int32)
    for nth in tl.static_range(8 // BITS if 8 % BITS == 0 else 8 // BITS + 2):
        column = places * 8 // BITS + nth - start
        # From 1 to 15 for a code that reaches into the byte.
        shift = ((start + column) * BITS - places * 8 + 8).to(tl.int32)[None, :]
        has_code = ((column >= 0) & (column < columns))[None, :] & (shift < 16)
        mask = has_row & has_code
        x = load_float(values[0] + rows[:, None] * values[1] + column[None, :] * values[2], mask, TYPE)
        factor = load_part(factors, rows[:, None], column[None, :], mask, "float32")
        extra = factor if extras is None else load_part(extras, rows[:, None], column[None, :], mask, "float32")
        if noise is None:
            codes = _codes(x, factor, extra, table, KIND, RULE)
        else:
            index = tl.load(noise[1] + rows[:, None], mask=has_row, other=0) + column[None, :] * noise[2]
            codes = _random_codes(x, factor, extra, table, noise_bits(tl.load(noise[0]), index), KIND)
        byte |= tl.where(has_code, codes << (shift & 15) >> 8, 0)
        covered |= tl.where(has_code, ((1 << BITS) - 1) << (shift & 15) >> 8, 0) & 0xFF
    pointers = pointer + rows[:, None] * stride + places[None, :]
    old = tl.load(pointers, mask=has_row & (covered != 0) & (covered != 0xFF), other=0).to(tl.int32)
    tl.store(pointers, (old & ~covered | byte).to(tl.uint8), mask=has_row & (covered != 0))
