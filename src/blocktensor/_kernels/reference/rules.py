"""The scale rules, in plain torch. Each takes the blocks of a tensor and returns its codes and per-block parts."""

import math
from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor

from ..._formats import COVER, INTEGER_SCALES, Element, Format, element_type
from ..._packed import Packed
from ..._packed.blocks import reduce_blocks, spread
from ..._packed.codec import (
    block_outer_scales,
    decode_scale,
    divide,
    encode_aligned,
    encode_integers,
    encode_nearest,
    exponent_field,
    integer_parts,
    outer_at_blocks,
    power_of_two,
)

Encoded = tuple[Tensor, dict[str, Tensor]]
_E4M3 = element_type("e4m3")


class Blocks:
    """Float32 values on the grid of `target`, with the statistics that the rules need.

    Where blocks reach beyond the values, as in a shard, the statistics of the whole blocks can be assigned.
    """

    def __init__(self, values: Tensor, target: Packed) -> None:
        self.values, self.target = values, target
        self.element, self.scale_dtype = target.layout.format._element, target.layout.scale_dtype

    def reduce(self, values: Tensor, reduction: Callable[..., Tensor], neutral: float = 0) -> Tensor:
        return reduce_blocks(values, self.target.layout.grid, reduction, neutral)

    def spread(self, part: Tensor) -> Tensor:
        return spread(part, self.target.layout.grid)

    @cached_property
    def amax(self) -> Tensor:
        return self.reduce(self.values.abs(), torch.amax)

    @cached_property
    def range(self) -> tuple[Tensor, Tensor]:
        """The least and the greatest value, widened to include zero."""
        low, high = self.reduce(self.values, torch.amin), self.reduce(self.values, torch.amax)
        return -low.clamp(max=0).abs(), high.clamp(min=0).abs()

    @cached_property
    def ends(self) -> tuple[Tensor, Tensor]:
        """The least and the greatest value."""
        return self.reduce(self.values, torch.amin, math.inf), self.reduce(self.values, torch.amax, -math.inf)

    @cached_property
    def leads_negative(self) -> Tensor:
        """Whether the first value of largest magnitude in each block is negative, which decides ggml's signed scale.

        Each candidate gets the key `2 * position + sign`, so that the smallest key has the sign in its lowest bit.
        """
        values = self.values
        order = torch.arange(values.numel(), dtype=torch.float64, device=values.device).view(values.shape)
        keys = torch.where(values.abs() == self.spread(self.amax), 2 * order + values.signbit(), math.inf)
        return self.reduce(keys, torch.amin, math.inf) % 2 == 1

    def poison(self, scale: Tensor) -> Tensor:
        """`scale`, with NaN for each block that holds NaN or Inf."""
        return torch.where(self.amax.isfinite(), scale, math.nan)

    def store(self, scale: Tensor) -> Tensor:
        """Round scales to their stored type. Casts differ in the bits of a NaN, so a fixed NaN is stored instead."""
        finite = self.amax.isfinite() & ~scale.isnan()
        return torch.where(finite, scale.to(self.scale_dtype), _quiet_nan(self.scale_dtype, scale.device))

    def store_positive(self, scale: Tensor) -> Tensor:
        return self.store(scale.clamp(min=torch.finfo(self.scale_dtype).tiny))

    def times(self, multiplier: Tensor, origin: Tensor | None = None) -> Tensor:
        values = self.values if origin is None else self.values - self.spread(origin)
        return (values * self.spread(self.poison(multiplier))).nan_to_num(nan=0.0)


def _quiet_nan(dtype: torch.dtype, device: torch.device) -> Tensor:
    if dtype == torch.float32:
        return torch.tensor(0x7FC00000, dtype=torch.int32, device=device).view(dtype)
    return torch.tensor(0x7FC0 if dtype == torch.bfloat16 else 0x7E00, dtype=torch.int16, device=device).view(dtype)


def exponent_carry(rule: str, element: Element) -> int:
    """The MX rules differ only in where they round amax up to the next power of two.

    Each adds this constant to the float32 bits of amax. A carry out of the fraction then raises the exponent.
    """
    largest_fraction = round((element.max / 2**element.emax - 1) * 2**23)
    width = element.mantissa_bits if element.kind == "float" else element.bits - 2
    return {"floor": 0, "ceil": 0x7FFFFF, "rceil": 0x7FFFFF - largest_fraction, "even": 1 << (22 - width)}[rule]


def _power_of_two(rule: str, blocks: Blocks) -> Encoded:
    finite = blocks.amax.isfinite()
    amax_bits = torch.where(finite, blocks.amax, 0).view(torch.int32)
    # A subnormal amax has one bit less of fraction. Only 2^-127 and above can reach a scale other than the least.
    amax_bits = torch.where(amax_bits < 0x800000, 2 * amax_bits - 0x800000, amax_bits)
    byte = (((amax_bits + exponent_carry(rule, blocks.element)) >> 23) - blocks.element.emax).clamp(0, 254)
    codes = encode_nearest(blocks.times(power_of_two(127 - byte)), blocks.element)
    return codes, {"scale": torch.where(finite, byte, 255).to(torch.uint8)}


def outer_reach(fmt: Format) -> dict[str, float]:
    """For each outer factor, the largest magnitude that the blocks can hold when that factor is 1."""
    element = fmt._element
    if fmt.scale_dtype not in INTEGER_SCALES:
        return {"outer_scale": _E4M3.max * element.max}
    most = INTEGER_SCALES[fmt.scale_dtype][1]
    if fmt._extra_part is None:
        # This leaves a search some room above the scale that puts the extreme value on the outermost code.
        return {"outer_scale": most * element.largest * (1 - 2 / 2**element.bits)}
    # A block's codes have to span both signs.
    return {"outer_scale": most * element.max / 2, "outer_offset": -most}


def outer_factors(amax: Tensor, fmt: Format, rule: str | None = None) -> dict[str, Tensor]:
    """The outer parts under which the largest block scale just holds `amax`."""
    if rule == COVER and fmt.scale_dtype in INTEGER_SCALES:
        # Rounding the factors to float16 must lose no reach, and both signs must have it.
        most = INTEGER_SCALES[fmt.scale_dtype][1] * fmt._element.symmetric_reach
        amax = amax * ((1 + 2.0**-10) * (1 if fmt._extra_part else outer_reach(fmt)["outer_scale"] / most))
    wanted = {name: divide(amax, reach) for name, reach in outer_reach(fmt).items()}
    if fmt.scale_dtype in INTEGER_SCALES:
        return {name: _half_factor(factor) for name, factor in wanted.items()}
    # Below 2^-121 the encoder's multiplier, 1 / (outer * scale), could overflow.
    outer = wanted["outer_scale"].clamp(min=2.0**-121)
    return {"outer_scale": torch.where(amax.isfinite(), torch.where(amax == 0, 1.0, outer), math.nan)}


def _half_factor(factor: Tensor) -> Tensor:
    """Round to float16, or to NaN beyond its range. Subnormals are coarse, so they round up and clip nothing."""
    size = torch.where(factor == 0, 0, (factor.abs() * 2.0**24).ceil().clamp(min=1) * 2.0**-24)
    rounded = size.copysign(factor).half()
    return torch.where(rounded.isfinite(), rounded, _quiet_nan(torch.float16, factor.device))


def outer_divisor(amax: Tensor, fmt: Format) -> Tensor:
    """As `outer_scale`, for files that divide by it."""
    divisor = (amax.new_full((), _E4M3.max * fmt._element.max) / amax).clamp(max=2.0**121)
    return torch.where(amax.isfinite(), torch.where(amax == 0, 1.0, divisor), math.nan)


def _two_level(blocks: Blocks) -> Encoded:
    outer = block_outer_scales(blocks.target)
    wanted = blocks.poison(divide(blocks.amax, blocks.element.max) / outer)
    byte = torch.where(wanted.isnan(), 0x7F, encode_nearest(wanted.clamp(min=2.0**-6), _E4M3))
    multiplier = outer.reciprocal() / decode_scale(byte, blocks.scale_dtype)
    return encode_nearest(blocks.times(multiplier), blocks.element), {"scale": byte}


def _absmax(blocks: Blocks) -> Encoded:
    scale = blocks.store(divide(blocks.amax, blocks.element.largest))
    # A table may lack a zero, so its blocks of zeros keep the scale 0.
    is_too_small = (scale == 0) & (blocks.amax != 0) if blocks.element.kind == "table" else scale == 0
    scale = scale.masked_fill(is_too_small, torch.finfo(scale.dtype).tiny)
    return encode_nearest(blocks.values / blocks.spread(scale.float()), blocks.element), {"scale": scale}


def _symmetric(blocks: Blocks) -> Encoded:
    scale = blocks.store_positive(divide(blocks.amax, (blocks.element.max - blocks.element.min) / 2))
    return encode_nearest(blocks.times(scale.float().reciprocal()), blocks.element), {"scale": scale}


def _range_scale(blocks: Blocks) -> Tensor:
    low, high = blocks.range
    return blocks.store_positive(divide(high - low, blocks.element.max - blocks.element.min))


def _asymmetric(blocks: Blocks) -> Encoded:
    element, scale = blocks.element, _range_scale(blocks)
    zero = (element.min - (blocks.range[0] / scale.float()).nan_to_num(nan=0.0).round()).clamp(element.min, element.max)
    codes = encode_nearest(blocks.times(scale.float().reciprocal()), element, blocks.spread(zero))
    return codes, {"scale": scale, "zero_point": zero.to(blocks.target.layout.part_dtypes["zero_point"])}


def _offset(blocks: Blocks) -> Encoded:
    scale, offset = _range_scale(blocks), blocks.store(blocks.range[0])
    shifted = blocks.values - blocks.spread(offset.float())
    codes = encode_nearest(shifted * blocks.spread(scale.float().reciprocal()), blocks.element)
    return codes, {"scale": scale, "offset": offset}


def _ggml_scaled(blocks: Blocks, scale: Tensor) -> Tensor:
    """ggml finds the codes with the float32 scale, before it is rounded for storage."""
    return blocks.times(scale.reciprocal().nan_to_num(posinf=0.0, neginf=0.0))


def _ggml_absmax(blocks: Blocks) -> Encoded:
    scale = divide(blocks.amax, blocks.element.max)
    scaled = _ggml_scaled(blocks, scale)
    half_away_from_zero = scaled.trunc() + (2 * scaled.frac()).trunc()
    return encode_integers(half_away_from_zero, blocks.element), {"scale": blocks.store(scale)}


def _ggml_signed(blocks: Blocks) -> Encoded:
    element = blocks.element
    scale = divide(torch.where(blocks.leads_negative, -blocks.amax, blocks.amax), element.min)
    integers = (_ggml_scaled(blocks, scale) + (0.5 - element.min)).trunc() + element.min
    return encode_integers(integers, element), {"scale": blocks.store(scale)}


def _ggml_offset(blocks: Blocks) -> Encoded:
    low, high = (end + 0.0 for end in blocks.ends)  # so that it does not matter which of two zeros a reduction keeps
    scale = divide(high - low, blocks.element.max)
    scaled = blocks.times(scale.reciprocal().nan_to_num(posinf=0.0), origin=low)
    parts = {"scale": blocks.store(scale), "offset": blocks.store(low)}
    return encode_integers((scaled + 0.5).trunc(), blocks.element), parts


def _max_exponent(blocks: Blocks) -> Encoded:
    shared = exponent_field(blocks.amax)
    return encode_aligned(blocks.values, blocks.element, blocks.spread(shared)), {"scale": shared.to(torch.uint8)}


MX_RULES = ("floor", "ceil", "rceil", "even")
RULES: dict[str, Callable[[Blocks], Encoded]] = {
    **{name: partial(_power_of_two, name) for name in MX_RULES},
    "two_level": _two_level,
    "absmax": _absmax,
    "symmetric": _symmetric,
    "asymmetric": _asymmetric,
    "offset": _offset,
    "ggml_absmax": _ggml_absmax,
    "ggml_signed": _ggml_signed,
    "max_exponent": _max_exponent,
    "ggml_offset": _ggml_offset,
}


def _in_units(blocks: Blocks, values: Tensor, outer: Tensor) -> Tensor:
    """The nearest integer scales or offsets. A value that is not finite has made the outer factor NaN, and gives 0."""
    return (values / outer).nan_to_num(nan=0.0).clamp(*INTEGER_SCALES[blocks.scale_dtype]).round() + 0.0


def _fit(blocks: Blocks) -> dict[str, Tensor]:
    """The value of largest magnitude goes to the longer end of the element's range, under a scale of either sign."""
    element, (low, high) = blocks.element, blocks.range
    end = element.min if -element.min >= element.max else element.max
    scale = divide(torch.where(-low > high, low, high), end) + 0.0
    if blocks.scale_dtype not in INTEGER_SCALES:
        return {"scale": blocks.store(scale)}
    scale = _in_units(blocks, blocks.poison(scale), outer_at_blocks(blocks.target, "outer_scale"))
    return integer_parts(blocks.scale_dtype, scale, None)


def _fit_offset(blocks: Blocks) -> dict[str, Tensor]:
    low, high = map(blocks.poison, blocks.range)
    outer_offset = outer_at_blocks(blocks.target, "outer_offset")
    offset = _in_units(blocks, low, outer_offset)
    scale = divide(high - offset * outer_offset, blocks.element.max)
    scale = _in_units(blocks, scale, outer_at_blocks(blocks.target, "outer_scale"))
    return integer_parts(blocks.scale_dtype, scale, offset)


def guess_parts(blocks: Blocks, rule: str) -> dict[str, Tensor]:
    """The per-block parts from which a search starts."""
    return RULES[rule](blocks)[1] if rule in RULES else {"fit": _fit, "fit_offset": _fit_offset}[rule](blocks)
