"""Decoding whole runs of 32 codes, which is how the usual weight can be read.

`decode_tile` takes any grid and any start, and pays for that with a load and several masks for each code. A GPU has
time for only about six instructions per 4-bit weight if it is to keep up with its memory. So here each thread owns a
run, which is `bits` whole words of 32 bits, and the code is unrolled over the run's 32 places. A tensor has one
entry for each run, and the words and the parts of a run are tuples of such tensors, so nothing moves between threads.
"""

import triton
import triton.language as tl

from .decode import load_offset, load_part, load_scale, rounded

RUN = tl.constexpr(32)


@triton.jit
def _load(pointers, mask):
    return tl.load(pointers) if mask is None else tl.load(pointers, mask, 0)


@triton.jit
def load_words(starts, runs, COUNT: tl.constexpr, mask=None):
    """The COUNT words of each of these runs in the rows that begin at `starts`, by the widest loads that fit."""
    pointers = starts.to(tl.pointer_type(tl.uint32)) + runs * COUNT
    WIDTH: tl.constexpr = 4 if COUNT % 4 == 0 else 2 if COUNT % 2 == 0 else 1
    words = ()
    for first in tl.static_range(0, COUNT, WIDTH):
        if WIDTH == 1:
            words += (_load(pointers + first, mask),)
        else:
            places = tl.expand_dims(pointers, -1) + tl.arange(first, first + WIDTH)
            vector = _load(places, None if mask is None else tl.expand_dims(mask, -1))
            if WIDTH == 2:
                a, b = tl.split(vector)
                words += (a, b)
            else:
                even, odd = tl.split(tl.reshape(vector, pointers.shape + (2, 2)))
                a, c = tl.split(even)
                b, d = tl.split(odd)
                words += (a, b, c, d)
    return words


@triton.jit
def _half(word, IS_HIGH: tl.constexpr, HAS_PTX: tl.constexpr):
    if HAS_PTX:  # The conversion can read either half of a word, but the compiler would move it first.
        CODE: tl.constexpr = "{.reg .f16 h<2>; mov.b32 {h0, h1}, $1; cvt.f32.f16 $0, " + ("h1;}" if IS_HIGH else "h0;}")
        return tl.inline_asm_elementwise(CODE, "=r,r", [word], tl.float32, True, 1)
    else:
        return (word >> 16 if IS_HIGH else word).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def dense_value(words, PLACE: tl.constexpr, TYPE: tl.constexpr):
    """One of the 32 dense values that these words hold, as float32."""
    if TYPE == "float32":
        return words[PLACE].to(tl.float32, bitcast=True)
    elif TYPE == "float16":
        return _half(words[PLACE // 2], PLACE % 2, False)
    else:
        return (words[PLACE // 2] >> 16 << 16 if PLACE % 2 else words[PLACE // 2] << 16).to(tl.float32, bitcast=True)


@triton.jit
def shifted(words, BIT: tl.constexpr, COUNT: tl.constexpr, TO: tl.constexpr):
    """A word that has the COUNT bits from BIT of the run at bit TO, among others."""
    word = words[BIT // 32]
    if BIT % 32 + COUNT > 32:
        return word >> (BIT % 32 - TO) | words[BIT // 32 + 1] << (32 - BIT % 32 + TO)
    elif BIT % 32 >= TO:
        return word >> (BIT % 32 - TO)
    else:
        return word << (TO - BIT % 32)


@triton.jit
def _integer(words, zero_point, nothing, PLACE: tl.constexpr, KIND: tl.constexpr):
    """A conversion from integer runs at a quarter of the speed of a sum. So the code stays where it is, as the mantissa
    of a float whose exponent makes its last bit worth 1, and the float's leading bit is subtracted with the bias.
    """
    BIT: tl.constexpr = PLACE * KIND.bits
    AT: tl.constexpr = BIT % 32 if BIT % 32 + KIND.bits <= 23 else BIT % 16
    field = shifted(words, BIT, KIND.bits, AT) & ((1 << KIND.bits) - 1 << AT)
    # One instruction can mask and merge if only one of its operands is a constant, and `nothing` hides the other.
    floats = (field ^ (nothing + (150 - AT << 23 | KIND.flip << AT))).to(tl.float32, bitcast=True)
    return floats - (zero_point + ((1 << 23 - AT) + KIND.bias))


@triton.jit
def float_pair(words, BIT: tl.constexpr, KIND: tl.constexpr, MANTISSA_BITS: tl.constexpr):
    """The small floats at BIT and 16 bits further, as two 16-bit floats, without correcting their bias."""
    BITS: tl.constexpr = KIND.bits
    AT: tl.constexpr = MANTISSA_BITS + 1 - BITS + KIND.exponent_bits
    ONES: tl.constexpr = (1 << BITS - 1) - 1
    magnitudes = shifted(words, BIT, BITS - 1, AT) & (ONES << AT) * 0x10001
    pair = magnitudes | shifted(words, BIT + BITS - 1, 1, 15) & 0x80008000
    if KIND.has_nan:  # adding 1 to a magnitude of all ones carries into the top bit of a float16's exponent
        pair |= magnitudes + (0x10001 << AT) & 0x40004000
    return pair


@triton.jit
def element(words, cell, table, nothing, PLACE: tl.constexpr, KIND: tl.constexpr):
    """The element at one place of the runs, less its zero point, in units of `KIND.unit`."""
    if KIND.element == "int":
        return _integer(words, cell[1], nothing, PLACE, KIND)
    elif KIND.element == "table":
        index = shifted(words, PLACE * KIND.bits, KIND.bits, 0)
        if KIND.has_ptx and KIND.bits <= 5:
            return tl.inline_asm_elementwise(
                "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=r,r,r", [table, index], tl.float32, False, 1
            )
        else:
            return tl.load(table + (index & (1 << KIND.bits) - 1))
    else:
        IS_HIGH: tl.constexpr = 16 % KIND.bits == 0 and PLACE * KIND.bits % 32 >= 16
        return _half(float_pair(words, PLACE * KIND.bits - 16 * IS_HIGH, KIND, 10), IS_HIGH, KIND.has_ptx)


@triton.jit
def table_of(operand, KIND: tl.constexpr):
    """A short table has one entry in each thread of the warp, where a shuffle finds it faster than a load would."""
    if KIND.element == "table" and KIND.has_ptx and KIND.bits <= 5:
        lane = tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1)
        return tl.load(operand[6][0] + (lane & (1 << KIND.bits) - 1))
    elif KIND.element == "table":
        return operand[6][0]
    else:
        return 0


@triton.jit
def load_cell(operand, rows, columns, KIND: tl.constexpr):
    """The scale, the zero point and the offset of the cells that start at these columns."""
    zero_point = load_part(operand[2], rows, columns, True, "int") if KIND.extra == "zero_point" else 0.0
    offset = load_offset(operand, rows, columns, True, KIND) if KIND.extra == "offset" else 0.0
    return load_scale(operand, rows, columns, True, KIND), zero_point, offset


@triton.jit
def value(words, cell, table, nothing, PLACE: tl.constexpr, KIND: tl.constexpr):
    """The value at one place of the runs, with the reference's bits."""
    values = element(words, cell, table, nothing, PLACE, KIND) * KIND.unit
    if KIND.element == "magnitude":  # as in `decode_tile`
        is_top = cell[0].to(tl.int32, bitcast=True) == 0x7F000000
        values = tl.where(is_top & (tl.abs(values) > 2), float("nan"), values)
    return values * cell[0] + cell[2] if KIND.extra == "offset" else values * cell[0]


@triton.jit
def in_order(values, FIRST: tl.constexpr, STEP: tl.constexpr):
    """A tuple of tensors as one, in which the entries that a thread holds stand side by side."""
    if len(values) == STEP:
        return values[FIRST]
    else:
        return tl.interleave(in_order(values, FIRST, 2 * STEP), in_order(values, FIRST + STEP, 2 * STEP))


@triton.jit
def decode_runs(operand, rows, runs, KIND: tl.constexpr, TYPE: tl.constexpr):
    """The values of run `runs[i]` of row `rows[i]` for each i, one run after another, as TYPE. All must exist.

    These tensors have one dim, since with two Triton would give neighbouring threads different rows.
    """
    pointer, stride, _, columns = operand[0][:4]
    words, table = load_words(pointer + rows * stride, runs, KIND.bits), table_of(operand, KIND)
    nothing = (columns >> 31).to(tl.uint32)
    values = ()
    CELL: tl.constexpr = KIND.cell
    for first in tl.static_range(0, RUN, CELL):
        cell = load_cell(operand, rows, runs * RUN + first, KIND)
        for place in tl.static_range(first, first + CELL):
            values += (value(words, cell, table, nothing, place, KIND),)
    return rounded(in_order(values, 0, 1), TYPE)


@triton.jit
def dequantize_runs(
    operand, index, out, count, KIND: tl.constexpr, TYPE: tl.constexpr, ROWS: tl.constexpr, RUNS: tl.constexpr
):
    """As `decode.dequantize`, into contiguous rows."""
    width, tile = operand[0][3], tl.program_id(0)
    across = tl.cdiv(width, RUNS * RUN)
    top, first, places = (tile // across).to(tl.int64) * ROWS, tile % across * RUNS, tl.arange(0, ROWS * RUNS)
    rows = tl.minimum(top + places // RUNS, count - 1)
    if index is not None:
        rows = tl.load(index + rows)
    values = decode_runs(operand, rows, tl.minimum(first + places % RUNS, width // RUN - 1), KIND, TYPE)
    targets, columns = top + tl.arange(0, ROWS), first * RUN + tl.arange(0, RUNS * RUN)
    mask = (targets < count)[:, None] & (columns < width)[None, :]
    tl.store(out[0] + targets[:, None] * out[1] + columns[None, :], tl.reshape(values, (ROWS, RUNS * RUN)), mask)
