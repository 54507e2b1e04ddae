"""The optimizer's kernel. `_kernels/reference/adamw.py` defines the results, and explains them."""

import triton
import triton.language as tl

from .encode import noise_bits


@triton.jit
def _decode(codes, byte, place, mask, BITS: tl.constexpr, MANTISSA: tl.constexpr, SIGNED: tl.constexpr):
    code = tl.load(codes + byte + place * BITS // 8, mask=mask, other=0).to(tl.int32) >> place * BITS % 8
    magnitude = code & (1 << BITS - SIGNED) - 1
    value = ((magnitude << 23 - MANTISSA) + 0x3F800000).to(tl.float32, bitcast=True)
    if SIGNED:
        value = ((value - 1.0).to(tl.int32, bitcast=True) | code >> BITS - 1 << 31).to(tl.float32, bitcast=True)
    else:
        value -= 1.0 - 0.5**MANTISSA
    return value


@triton.jit
def _peak(values, peaks, place, has_block):
    peak = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 2.0**-100)
    if peaks is not None:
        peak = tl.maximum(peak, tl.load(peaks + place, mask=has_block, other=0.0))
        tl.store(peaks + place, peak, mask=has_block)
    return peak


@triton.jit
def _encode(
    values,
    peak,
    noise,
    codes,
    mask,
    BITS: tl.constexpr,
    MANTISSA: tl.constexpr,
    SIGNED: tl.constexpr,
    TOP: tl.constexpr,
):
    """`codes` points to the first byte of each block."""
    inverse = tl.div_rn(tl.full(peak.shape, TOP * (1 - 2.0**-22), tl.float32), peak)
    biased = tl.abs(values) * inverse + (1.0 - (1 - SIGNED) * 0.5**MANTISSA)
    carry = (noise << 7 - MANTISSA) + ((1 << 6 - MANTISSA) - 0x3F800000)
    code = tl.maximum(biased.to(tl.int32, bitcast=True) + carry >> 23 - MANTISSA, 0)
    if SIGNED:
        code |= (values.to(tl.int32, bitcast=True) < 0).to(tl.int32) << BITS - 1
    code = tl.where(mask, code, 0)
    if BITS == 4:
        low, high = tl.split(tl.reshape(code, (code.shape[0], 64, 2)))
        code = low | high << 4
        mask = tl.max(tl.reshape(mask.to(tl.int32), (mask.shape[0], 64, 2)), 2) > 0
    tl.store(codes + tl.arange(0, 16 * BITS)[None, :], code.to(tl.uint8), mask=mask)


@triton.jit(do_not_specialize=["seed"])
def update(
    parameter,
    gradient,
    m_codes,
    v_codes,
    m_scale,
    v_scale,
    row_index,
    peaks,
    seed,
    count,
    axis,
    factors,
    BITS: tl.constexpr,
    MANTISSA: tl.constexpr,
    M_TOP: tl.constexpr,
    V_TOP: tl.constexpr,
    IS_BFLOAT16: tl.constexpr,
    MEASURES: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    """Each program takes BLOCKS of the `count` blocks. A bfloat16 parameter is given as int16."""
    size, block, phase, blocks = axis
    beta1, gain1, beta2, gain2, decay, rate, epsilon = factors
    number = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    has_block, row = number < count, number // blocks
    # Places count from the start of a block's first byte, which in a row's first block may hold a spare code.
    start = phase % 2 if BITS == 4 else 0
    first = tl.maximum(number % blocks * block - phase, -start)
    place = tl.arange(0, 128)[None, :]
    column = first + place
    mask = has_block & (column >= 0) & (column < tl.minimum((number % blocks + 1) * block - phase, size))
    byte = row * tl.cdiv((tl.cast(size, tl.int64) + start) * BITS, 8) + (first + start) * BITS // 8
    element = row * size + column

    g = tl.load(gradient + element, mask=mask, other=0).to(tl.float32)
    m = _decode(m_codes, byte, place, mask, BITS, MANTISSA, 1) * (tl.load(m_scale + number, mask=has_block) * beta1)
    v = _decode(v_codes, byte, place, mask, BITS, MANTISSA, 0) * (tl.load(v_scale + number, mask=has_block) * beta2)
    m, v = m + g * gain1, v + g * g * gain2
    is_sound = mask & (tl.abs(m) < float("inf")) & (v < float("inf")) & (v >= 0)
    kept_m, kept_v = tl.where(is_sound, m, 0.0), tl.where(is_sound, v, 0.0)
    m_peak, v_peak = _peak(kept_m, peaks, number, has_block), _peak(kept_v, peaks, number + count, has_block)
    if not MEASURES:
        index = element if row_index is None else tl.load(row_index + row, mask=has_block) + column
        noise = noise_bits(seed, index)
        tl.debug_barrier()  # every thread has read the scales and the codes before any overwrites them
        tl.store(m_scale + number, tl.div_rn(m_peak, tl.full(m_peak.shape, M_TOP, tl.float32)), mask=has_block)
        tl.store(v_scale + number, tl.div_rn(v_peak, tl.full(v_peak.shape, V_TOP, tl.float32)), mask=has_block)
        _encode(kept_m, m_peak, noise, m_codes + byte, mask, BITS, MANTISSA, 1, M_TOP)
        _encode(kept_v, v_peak, noise, v_codes + byte, mask, BITS, MANTISSA, 0, V_TOP)

        old = tl.load(parameter + element, mask=mask, other=0)
        value = (old.to(tl.int32) << 16).to(tl.float32, bitcast=True) if IS_BFLOAT16 else old.to(tl.float32)
        value = value * decay - tl.div_rn(m * rate, tl.sqrt_rn(v) + epsilon)
        if IS_BFLOAT16:
            value = tl.where(value == value, value.to(tl.int32, bitcast=True) + noise >> 16, 0x7FC0)
        tl.store(parameter + element, value.to(old.dtype), mask=mask)
