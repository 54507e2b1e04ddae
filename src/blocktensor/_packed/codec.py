"""Single numbers to codes and back, in plain torch. All arithmetic is float32, in the order written."""

import math

import torch
from torch import Tensor

from .._formats import E8M0, INTEGER_SCALES, NIBBLES, Element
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
    return (integer_scale(scale, dtype) if dtype in INTEGER_SCALES else scale.view(dtype)).float()


def integer_scale(stored: Tensor, dtype: torch.dtype) -> Tensor:
    """Stored scales of one of the `INTEGER_SCALES`, as int8 or uint8."""
    return stored & 15 if dtype == NIBBLES else stored.view(torch.int8) if INTEGER_SCALES[dtype][0] else stored


def block_offsets(packed: Packed) -> Tensor | None:
    """The offset of each block, before any outer offset multiplies it."""
    return packed.parts["scale"] >> 4 if packed.layout.scale_dtype == NIBBLES else packed.parts.get("offset")


def integer_parts(dtype: torch.dtype, scale: Tensor, offset: Tensor | None) -> dict[str, Tensor]:
    """The stored form of integer scales and offsets, which must be in range. They may be given as floats."""
    stored = scale.to(torch.int8).view(torch.uint8)
    if offset is None:
        return {"scale": stored}
    offset = offset.to(torch.uint8)
    return {"scale": stored | offset << 4} if dtype == NIBBLES else {"scale": stored, "offset": offset}


def element_offsets(packed: Packed) -> Tensor | None:
    """`offset * outer_offset`, as a tensor that broadcasts to the elements."""
    if (offset := block_offsets(packed)) is None:
        return None
    offset, outer = spread(offset, packed.layout.grid).float(), packed.parts.get("outer_offset")
    return offset if outer is None else offset * spread(outer, packed.layout.outer_grid)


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
    """An outer part at the start of each block, as float32."""
    part = packed.parts[name].float()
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
    return values if (offsets := element_offsets(packed)) is None else values + offsets


def encode_integers(integers: Tensor, element: Element) -> Tensor:
    """Codes for whole numbers of `element.unit`, clamped to the type's range."""
    return (integers + element.bias).clamp(0, (1 << element.bits) - 1).to(torch.uint8) ^ element.flip


def sorted_table(element: Element, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The entries of a table in order, the first code of each, and the midpoints between them."""
    ordered = sorted(element.table)
    codes = torch.tensor([element.table.index(value) for value in ordered], dtype=torch.uint8, device=device)
    entries = torch.tensor([element.table[element.table.index(v)] for v in ordered], dtype=torch.float32, device=device)
    return entries, codes, (entries[:-1] + entries[1:]) * 0.5


def nearest_in_table(values: Tensor, element: Element) -> tuple[Tensor, Tensor]:
    """The code and the value of the nearest entry. A tie goes to the lower value, and equal entries to the first."""
    entries, codes, midpoints = sorted_table(element, values.device)
    place = torch.bucketize(values.nan_to_num(nan=0.0).contiguous(), midpoints)
    return codes[place], entries[place]


def encode_nearest(values: Tensor, element: Element, zero_point: Tensor | None = None) -> Tensor:
    """Clamp, then round to nearest, ties to even. NaN gives the code of zero."""
    if element.kind == "table":
        return nearest_in_table(values, element)[0]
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
    if (offsets := element_offsets(packed)) is not None:
        values = values - offsets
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
