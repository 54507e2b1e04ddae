"""The scale rules, in plain torch. Each takes the blocks of a tensor and returns its codes and per-block parts."""

import math
from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor

from ..._formats import Element, Format, element_type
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

    def times(self, multiplier: Tensor) -> Tensor:
        return (self.values * self.spread(self.poison(multiplier))).nan_to_num(nan=0.0)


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


def outer_scale(amax: Tensor, fmt: Format) -> Tensor:
    """The outer scale that takes `amax` to the largest element under the largest block scale."""
    # Below 2^-121 the encoder's multiplier, 1 / (outer * scale), could overflow.
    outer = divide(amax, _E4M3.max * fmt._element.max).clamp(min=2.0**-121)
    return torch.where(amax.isfinite(), torch.where(amax == 0, 1.0, outer), math.nan)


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
    scale = blocks.store(divide(blocks.amax, blocks.element.max))
    scale = scale.masked_fill(scale == 0, torch.finfo(scale.dtype).tiny)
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
}


def encode_blocks(blocks: Blocks, rule: str) -> None:
    codes, parts = RULES[rule](blocks)
    blocks.target.store(codes)
    for name, part in parts.items():
        blocks.target.parts[name].copy_(part)
