"""Stochastic rounding: the scale rule that clips nothing, and the encoding of values with noise.

csrc/loops/stochastic.h follows this file operation for operation.
"""

import math

import torch
from torch import Tensor

from ..._formats import E8M0, INTEGER_SCALES, Element
from ..._packed import Packed
from ..._packed.blocks import spread
from ..._packed.codec import (
    block_outer_scales,
    divide,
    element_offsets,
    element_scales,
    encode_integers,
    integer_parts,
    outer_at_blocks,
    sorted_table,
)
from ..noise import BITS, Noise
from .rules import Blocks


def _leading_bits(values: Tensor, kept: int) -> Tensor:
    """The bits of positive floats, rounded up to `kept` bits of mantissa, without the others."""
    return values.view(torch.int32) + (1 << 23 - kept) - 1 >> 23 - kept


def _round_up_to(dtype: torch.dtype, sizes: Tensor) -> Tensor:
    """Magnitudes rounded up to a float type, as float32."""
    if dtype == torch.float32:
        return sizes
    if dtype == torch.bfloat16:
        return (_leading_bits(sizes, 7) << 16).view(torch.float32)
    normal = (_leading_bits(sizes, 10) << 13).view(torch.float32).half().float()
    return torch.where(sizes < 2.0**-14, (sizes * 2.0**24).ceil() * 2.0**-24, normal)


def _in_units(blocks: Blocks, sizes: Tensor, outer: Tensor) -> Tensor:
    """Magnitudes rounded up to integer scales or offsets."""
    units = (blocks.poison(sizes) / outer.abs()).nan_to_num(nan=0.0)
    return units.clamp(max=INTEGER_SCALES[blocks.scale_dtype][1]).ceil()


def _stored(blocks: Blocks, need: Tensor) -> Tensor:
    """The least scale that is no less than `need`, unless scales are integers."""
    dtype, finite, need = blocks.scale_dtype, blocks.amax.isfinite(), need.clamp(min=2.0**-126)
    if blocks.element.kind == "table":  # it may lack a zero, so its blocks of zeros keep the scale 0
        need = need.masked_fill(blocks.amax == 0, 0)
    if dtype in (E8M0, torch.uint8):
        return torch.where(finite, (_leading_bits(need, 0) + (dtype != E8M0)).clamp(max=254), 255).to(torch.uint8)
    if dtype == torch.float8_e4m3fn:
        wanted = blocks.poison(need / block_outer_scales(blocks.target))
        byte = _leading_bits(wanted.clamp(2.0**-6, 448), 3) - (120 << 3)
        return torch.where(wanted.isnan(), 0x7F, byte).to(torch.uint8)
    return blocks.store(_round_up_to(dtype, need))


def cover(blocks: Blocks) -> dict[str, Tensor]:
    """Per-block parts under which every value lies between two codes. Published rules clip a block's largest values."""
    element, dtype, target = blocks.element, blocks.scale_dtype, blocks.target
    if target.layout.format._extra_part is None:
        need = divide(blocks.amax, element.symmetric_reach)
        if dtype in INTEGER_SCALES:
            return integer_parts(dtype, _in_units(blocks, need, outer_at_blocks(target, "outer_scale")), None)
        return {"scale": _stored(blocks, need)}
    low, high = (end.abs() for end in blocks.range)
    if dtype in INTEGER_SCALES:
        outer_offset = outer_at_blocks(target, "outer_offset")
        offset = _in_units(blocks, low, outer_offset)
        need = divide((high - offset * outer_offset).abs(), element.max)
        return integer_parts(dtype, _in_units(blocks, need, outer_at_blocks(target, "outer_scale")), offset)
    if target.layout.has_offset:
        offset = 0.0 - _round_up_to(dtype, low)
        return {"scale": _stored(blocks, divide(high - offset, element.max)), "offset": blocks.store(offset)}
    # The zero point divides the steps between the two signs, and each sign that occurs needs at least one.
    steps = element.max - element.min
    share = ((low / (high + low)).nan_to_num(nan=0.0) * steps).round()
    below = torch.where(blocks.amax.isfinite(), share.clamp((low > 0).float(), steps - (high > 0).float()), 0)
    need = torch.maximum(low / below.clamp(min=1), high / (steps - below).clamp(min=1))
    zero_point = (element.min + below).to(target.layout.part_dtypes["zero_point"])
    return {"scale": _stored(blocks, need), "zero_point": zero_point}


def divisors(scales: Tensor) -> Tensor:
    """What values are divided by. Under a scale of zero, that gives them the code of zero."""
    return scales.masked_fill(scales == 0, math.inf)


def _table_codes(scaled: Tensor, element: Element, bits: Tensor) -> Tensor:
    entries, codes, _ = sorted_table(element, scaled.device)
    scaled = scaled.nan_to_num(nan=0.0).contiguous()
    place = torch.bucketize(scaled, entries[1:-1], right=True)
    return codes[place + (scaled - entries[place] > bits * 2.0**-BITS * entries.diff()[place])]


def encode_stochastic(values: Tensor, packed: Packed, noise: Noise) -> Tensor:
    """One of the two codes around each value, under the scales that `packed` already has, with unbiased odds.

    A value is written in fixed point, with its code above 16 bits of fraction. Adding 16 bits of noise then carries
    into the code with a probability equal to that fraction. NaN, which has spoilt its block anyway, saturates.
    """
    layout, bits = packed.layout, noise.bits(values.shape)
    element, offsets = layout.format._element, element_offsets(packed)
    scaled = (values if offsets is None else values - offsets) / divisors(element_scales(packed))
    if element.kind == "table":
        return _table_codes(scaled, element, bits)
    if element.kind == "int":
        fixed = (scaled * (2.0**BITS / element.unit)).nan_to_num(nan=2.0**26).clamp(-(2.0**26), 2.0**26).int()
        integers = fixed + bits >> BITS
        if "zero_point" in packed.parts:
            integers = integers + spread(packed.parts["zero_point"], layout.grid)
        return encode_integers(integers, element)
    # Adding the least normal number moves the subnormal codes into one binade. The normal ones are doubled, to follow
    # it. The bits of the float32 then count codes in fixed point.
    size = scaled.abs().nan_to_num(nan=element.max).clamp(max=element.max)
    shifted = (size + size.clamp(min=2.0 ** (1 - element.bias))).view(torch.int32) - (128 - element.bias << 23)
    codes = (shifted >> 23 - BITS - element.mantissa_bits) + bits >> BITS
    is_negative = values.signbit() & (codes > 0) if element.kind == "magnitude" else values.signbit()
    return (codes | is_negative.int() << element.bits - 1).to(torch.uint8)
