"""Single numbers to codes and back, in plain torch. All arithmetic is float32, in the order written."""

import math

import torch
from torch import Tensor

from .._formats import E8M0, Element
from .._grid.refine import refines
from .blocks import resample, spread
from .data import Packed


def power_of_two(exponent: Tensor) -> Tensor:
    """`2 ** exponent` for int32 exponents from -149 to 127, subnormal results included."""
    subnormal = torch.ones_like(exponent) << (exponent + 149).clamp(0, 22)
    return torch.where(exponent > -127, (exponent + 127) << 23, subnormal).view(torch.float32)


def exponent_field(values: Tensor) -> Tensor:
    return values.view(torch.int32) >> 23 & 0xFF


def divide(values: Tensor, divisor: float) -> Tensor:
    """A true division on every device: CUDA turns division by a Python number into a product with its inverse."""
    return values / values.new_full((), divisor)


def decode_scale(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """A stored scale of type `dtype` as float32."""
    if dtype == E8M0:
        return torch.where(scale == 255, math.nan, power_of_two(scale.int() - 127))
    if dtype == torch.uint8:
        return power_of_two(scale.int() - 128)
    return scale.view(dtype).float()


def element_scales(packed: Packed) -> Tensor:
    """`(scale * outer_scale) / outer_divisor`, as a tensor that broadcasts to the elements."""
    layout, parts = packed.layout, packed.parts
    scale = spread(decode_scale(parts["scale"], layout.scale_dtype), layout.grid)
    if "outer_scale" in parts:
        scale = scale * spread(parts["outer_scale"], layout.outer_grid)
    if "outer_divisor" in parts:
        scale = scale / spread(parts["outer_divisor"], layout.outer_grid)
    return scale


def outer_is_nested(packed: Packed) -> bool:
    """Whether each block has a single outer scale."""
    return all(map(refines, packed.layout.grid, packed.layout.outer_grid))


def block_outer_scales(packed: Packed) -> Tensor:
    """The outer scale at the start of each block, as one multiplier."""
    outer = outer_at_blocks(packed, "outer_scale")
    return outer / outer_at_blocks(packed, "outer_divisor") if "outer_divisor" in packed.parts else outer


def outer_at_blocks(packed: Packed, name: str) -> Tensor:
    """The multiplier or the divisor at the start of each block."""
    part = packed.parts[name]
    return part if part.numel() == 1 else resample(part, packed.layout.outer_grid, packed.layout.grid)


def decode(packed: Packed, codes: Tensor) -> Tensor:
    """The float32 values that `codes`, one per byte, have under the scales of `packed`."""
    layout, parts = packed.layout, packed.parts
    element = layout.format._element
    values = torch.tensor(element.values, dtype=torch.float32, device=codes.device)[codes.int()]
    if element.kind == "magnitude":
        # As in IEEE 754, under the largest exponent the code for 1.0 is infinity, and larger codes are NaN.
        values = torch.where((spread(parts["scale"], layout.grid) == 255) & (values.abs() > 2), math.nan, values)
    if "zero_point" in parts:
        values = values - spread(parts["zero_point"], layout.grid)
    values = values * element_scales(packed)
    if "offset" in parts:
        values = values + spread(parts["offset"], layout.grid).float()
    return values


def encode_integers(integers: Tensor, element: Element) -> Tensor:
    """Codes for whole numbers of `element.unit`, clamped to the type's range."""
    return (integers + element.bias).clamp(0, (1 << element.bits) - 1).to(torch.uint8) ^ element.flip


def encode_nearest(values: Tensor, element: Element, zero_point: Tensor | None = None) -> Tensor:
    """Clamp, then round to nearest, ties to even. NaN gives the code of zero."""
    values = values.nan_to_num(nan=0.0)
    if element.kind == "int":
        integers = (values * (1 / element.unit)).round()
        return encode_integers(integers if zero_point is None else integers + zero_point, element)
    magnitude = values.abs().clamp(max=element.max)
    exponent = (exponent_field(magnitude) - 127).clamp(min=1 - element.bias)
    steps = (magnitude * power_of_two(element.mantissa_bits - exponent)).round().int()
    codes = steps + ((exponent + element.bias - 1) << element.mantissa_bits)
    return (codes | (values.signbit().int() << (element.bits - 1))).to(torch.uint8)


def encode_under(values: Tensor, packed: Packed) -> Tensor:
    """The nearest codes to `values` under the scales that `packed` already has."""
    layout, parts = packed.layout, packed.parts
    element = layout.format._element
    if element.kind == "magnitude":
        return encode_aligned(values, element, spread(parts["scale"], layout.grid).int())
    if "offset" in parts:
        values = values - spread(parts["offset"], layout.grid).float()
    zero_point = spread(parts["zero_point"], layout.grid) if "zero_point" in parts else None
    return encode_nearest(values / element_scales(packed), element, zero_point)


def encode_saturating(values: Tensor, packed: Packed) -> Tensor:
    """As `encode_under`, for values that may lie out of range. Only block floats have to be clamped first."""
    element = packed.layout.format._element
    if element.kind == "magnitude":
        most = element.max * element_scales(packed)
        values = torch.where(values.abs() > most, most.copysign(values), values)
    return encode_under(values, packed)


def encode_aligned(values: Tensor, element: Element, shared_exponent: Tensor) -> Tensor:
    """Block floats: shift each significand to the shared exponent, which truncates, and then round it."""
    exponent = exponent_field(values)
    significand = torch.where(exponent == 0, 0, values.view(torch.int32) & 0x7FFFFF | 0x800000)
    aligned = significand >> (shared_exponent - exponent).clamp(0, 31)
    width = element.mantissa_bits
    magnitude = (aligned.float() * 2.0 ** (width - 24)).round().int().clamp(max=(1 << width) - 1)
    return (magnitude | ((values.signbit() & (magnitude > 0)).int() << width)).to(torch.uint8)
