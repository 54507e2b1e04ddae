"""A few rows of 16-bit activations times 4-bit weights, on NVIDIA's tensor cores.

Decoding to float32 and multiplying takes five instructions for each weight, which is about all the time that there is.
This kernel needs two or three. It decodes two codes at once into a pair of 16-bit floats, which hold elements exactly,
and leaves the products to the `mma` instruction. Scales then multiply float32 sums, so no weight is ever rounded.

`mma` adds up the products of four threads, whose runs have different scales. To keep those apart, each of the four gets
two columns of the right operand for itself, one for each of two rows of activations, with zeros against the other
three. Each thread then receives the dot products of its own runs.

Every tensor has one entry for each thread. The interpreter has no assembly, so there each instruction is spelled out.
"""

import triton
import triton.language as tl

from .decode import IS_INTERPRETED, rounded
from .products import finish
from .runs import RUN, dense_value, float_pair, in_order, load_cell, load_words, shifted


@triton.jit
def _pair(low, high, TYPE: tl.constexpr):
    low, high = rounded(low, TYPE).to(tl.uint16, bitcast=True), rounded(high, TYPE).to(tl.uint16, bitcast=True)
    return low.to(tl.uint32) | high.to(tl.uint32) << 16


@triton.jit
def _fma(a, b, c, TYPE: tl.constexpr):
    """On both halves of each word."""
    if IS_INTERPRETED:
        low = dense_value((a,), 0, TYPE) * dense_value((b,), 0, TYPE) + dense_value((c,), 0, TYPE)
        return _pair(low, dense_value((a,), 1, TYPE) * dense_value((b,), 1, TYPE) + dense_value((c,), 1, TYPE), TYPE)
    else:
        CODE: tl.constexpr = "fma.rn." + ("f16x2" if TYPE == "float16" else "bf16x2") + " $0, $1, $2, $3;"
        return tl.inline_asm_elementwise(CODE, "=r,r,r,r", [a, b, c], tl.uint32, True, 1)


@triton.jit
def _products(a, b, TYPE: tl.constexpr):
    """What `mma` adds for one word of each operand. Thread 4g + t has row g, column g, and depths 2t and 2t + 1."""
    WARPS: tl.constexpr = a.shape[0] // 32
    rows = tl.reshape(tl.join(dense_value((a,), 0, TYPE), dense_value((a,), 1, TYPE)), (WARPS, 8, 1, 8))
    columns = tl.reshape(tl.join(dense_value((b,), 0, TYPE), dense_value((b,), 1, TYPE)), (WARPS, 1, 8, 8))
    return tl.reshape(tl.sum(rows * columns, 3), (32 * WARPS, 2))


@triton.jit
def _mma(upper, lower, inputs, sums, TYPE: tl.constexpr):
    """Each operand is two words. The sums are those of the upper and then the lower row, each with two columns."""
    if IS_INTERPRETED:
        a, b = tl.split(_products(upper[0], inputs[0], TYPE) + _products(upper[1], inputs[1], TYPE))
        c, d = tl.split(_products(lower[0], inputs[0], TYPE) + _products(lower[1], inputs[1], TYPE))
        return sums[0] + a, sums[1] + b, sums[2] + c, sums[3] + d
    else:
        NAME: tl.constexpr = "mma.sync.aligned.m16n8k16.row.col.f32." + (
            "f16.f16" if TYPE == "float16" else "bf16.bf16"
        )
        return tl.inline_asm_elementwise(
            NAME + ".f32 {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
            "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
            [upper[0], lower[0], upper[1], lower[1], inputs[0], inputs[1], sums[0], sums[1], sums[2], sums[3]],
            (tl.float32, tl.float32, tl.float32, tl.float32),
            False,  # All threads must get here together, so the compiler may not move it into a branch.
            1,
        )


@triton.jit
def _elements(word, zero_point, nothing, KIND: tl.constexpr, TYPE: tl.constexpr):
    """The eight elements of a word as four pairs, of places j and j + 4."""
    IS_HALF: tl.constexpr = TYPE == "float16"
    ONE: tl.constexpr = 0x3C00 if IS_HALF else 0x3F80
    MAGIC: tl.constexpr = 0x6400 if IS_HALF else 0x4300  # the number whose last bit is worth 1
    FACTOR: tl.constexpr = 30 - KIND.bias << 10 if IS_HALF else 254 - KIND.bias << 7  # corrects a float's bias
    pairs = ()
    for j in tl.static_range(4):
        if KIND.element == "int":
            pair = shifted((word,), 4 * j, 4, 0) & 0xF000F ^ (nothing + MAGIC * 0x10001)
            pair = _fma(pair, nothing + ONE * 0x10001, nothing + (0x8000 + MAGIC + KIND.bias) * 0x10001, TYPE)
            if KIND.extra == "zero_point":
                pair = _fma(pair, nothing + ONE * 0x10001, _pair(-zero_point, -zero_point, TYPE), TYPE)
        else:
            pair = float_pair((word,), 4 * j, KIND, 10 if IS_HALF else 7)
            pair = _fma(pair, nothing + FACTOR * 0x10001, nothing + 0x80008000, TYPE)
        pairs += (pair,)
    return pairs


@triton.jit
def _beside(words):
    """Eight activations in four words, paired as `_elements` pairs the weights."""
    pairs = ()
    for j in tl.static_range(2):
        a, b = words[j], words[j + 2]
        if IS_INTERPRETED:
            pairs += (a & 0xFFFF | b << 16, a >> 16 | b >> 16 << 16)
        else:
            low = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, 0x5410;", "=r,r,r", [a, b], tl.uint32, True, 1)
            high = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, 0x7632;", "=r,r,r", [a, b], tl.uint32, True, 1)
            pairs += (low, high)
    return pairs


@triton.jit
def _add_runs(sums, operand, rows, runs, inputs, nothing, KIND: tl.constexpr, TYPE: tl.constexpr):
    """Adds a run of each of two rows. For each pair of the batch, `inputs` has 16 words and `sums` four sums."""
    pointer, stride, _, _ = operand[0]
    upper, lower = load_words(pointer + rows[0] * stride, runs, 4), load_words(pointer + rows[1] * stride, runs, 4)
    zero, ones = nothing.to(tl.float32) * 0, nothing + (0x3C003C00 if TYPE == "float16" else 0x3F803F80)
    WORDS: tl.constexpr = KIND.cell // 8
    for first in tl.static_range(0, 4, WORDS):
        columns = runs * RUN + 8 * first
        cells = load_cell(operand, rows[0], columns, KIND), load_cell(operand, rows[1], columns, KIND)
        above, below, added = (), (), ()
        for word in tl.static_range(first, first + WORDS):
            above += _elements(upper[word], cells[0][1], nothing, KIND, TYPE)
            below += _elements(lower[word], cells[1][1], nothing, KIND, TYPE)
        for pair in tl.static_range(len(inputs)):
            products, totals = (zero, zero, zero, zero), (zero, zero, zero, zero)
            for j in tl.static_range(0, 4 * WORDS, 2):
                each = inputs[pair][4 * first + j], inputs[pair][4 * first + j + 1]
                products = _mma((above[j], above[j + 1]), (below[j], below[j + 1]), each, products, TYPE)
                if KIND.extra == "offset":
                    totals = _mma((ones, ones), (ones, ones), each, totals, TYPE)
            for i in tl.static_range(4):
                more = tl.fma(products[i], cells[i // 2][0], sums[4 * pair + i])
                added += (tl.fma(totals[i], cells[i // 2][2], more) if KIND.extra == "offset" else more,)
        sums = added
    return sums


@triton.jit(do_not_specialize=["m"])
def nibble_gemv(
    operand,
    x,
    out,
    bias,
    m,
    n,
    k,
    alpha,
    beta,
    KIND: tl.constexpr,
    TYPES: tl.constexpr,
    PAIRS: tl.constexpr,
    TILES: tl.constexpr,
    WARPS: tl.constexpr,
    UNROLL: tl.constexpr,
    STAGES: tl.constexpr,
):
    """16 * TILES results for each of at most 2 * PAIRS rows of activations. The warps share out the depth."""
    TYPE: tl.constexpr = TYPES.x
    threads, top, count = tl.arange(0, 32 * WARPS), tl.program_id(0).to(tl.int64) * 16 * TILES, k // RUN
    group, place = threads // 4 % 8, threads % 4
    nothing = tl.zeros((32 * WARPS,), tl.uint32) + (operand[0][3] >> 31).to(tl.uint32)  # see `runs._integer`
    sums = ()
    for _ in tl.static_range(4 * PAIRS * TILES):
        sums += (tl.zeros((32 * WARPS,), tl.float32),)
    for step in tl.range(0, count, 4 * WARPS * UNROLL, num_stages=STAGES):
        for part in tl.static_range(UNROLL):
            wanted = (threads // 32 * UNROLL + part) * 4 + place + step
            runs, inputs, added = tl.minimum(wanted, count - 1), (), ()
            for pair in tl.static_range(PAIRS):
                batch = group % 2 + 2 * pair
                words = load_words(x[0] + batch * x[1], runs, 16, (group // 2 == place) & (batch < m))
                inputs += (_beside(words[:4]) + _beside(words[4:8]) + _beside(words[8:12]) + _beside(words[12:]),)
            for tile in tl.static_range(TILES):
                rows = tl.minimum(top + group + 16 * tile, n - 1), tl.minimum(top + group + 16 * tile + 8, n - 1)
                before = sums[4 * PAIRS * tile : 4 * PAIRS * (tile + 1)]
                after = _add_runs(before, operand, rows, runs, inputs, nothing, KIND, TYPE)
                for i in tl.static_range(4 * PAIRS):
                    added += (tl.where(wanted < count, after[i], before[i]),)
            sums = added
    # The sums are in the order of tile, pair, upper or lower row, and row of the pair.
    results = tl.sum(tl.sum(tl.reshape(in_order(sums, 0, 1), (WARPS, 8, 4, 4 * PAIRS * TILES)), 2), 0)
    results = tl.permute(tl.reshape(results, (8, TILES, PAIRS, 2, 2)), (2, 4, 1, 3, 0))
    batch, outputs = tl.arange(0, 2 * PAIRS).to(tl.int64), top + tl.arange(0, 16 * TILES)
    mask = (batch < m)[:, None] & (outputs < n)[None, :]
    finish(tl.reshape(results, (2 * PAIRS, 16 * TILES)), batch, outputs, mask, out, bias, alpha, beta, TYPES)
