"""The scale rule "search": start from the published scales, try others, and keep what has the least squared error.

A float sum depends on the order of its terms, so backends could choose different scales in a near tie. Each squared
error is therefore converted to fixed point, where sums are exact. csrc/loops/search.h follows this file operation
for operation.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._formats import E8M0, FITTED, INTEGER_SCALES, first_guess
from ..._packed import Packed
from ..._packed.codec import (
    block_offsets,
    decode_scale,
    divide,
    encode_saturating,
    exponent_field,
    integer_parts,
    nearest_in_table,
    outer_at_blocks,
    power_of_two,
)
from .rules import Blocks, guess_parts
from .trials import Move

# The fixed point: a block's largest error under the published rule is scaled to this exponent. Errors saturate at a
# cap, which in a small block exceeds the published total, so a scale with a saturated error cannot win.
_ERROR_BITS, _CAP = 12, 2.0**20
_LEAST_SCALE = 2.0**-100  # below it, subnormal numbers would make the errors wrong


class _Choice(NamedTuple):
    """What each block would store."""

    stored: Tensor
    extra: Tensor | None


def encode_searched(blocks: Blocks, trials: Sequence[Move], importance: Tensor | None) -> None:
    """`importance` runs along the last dim, from 0 to 1."""
    target, layout = blocks.target, blocks.target.layout
    parts = guess_parts(blocks, first_guess(layout.format, layout.scale_dtype))
    name = next((name for name in parts if name != "scale"), None)
    scale = decode_scale(parts["scale"], layout.scale_dtype) if layout.has_integer_scales else parts["scale"].float()
    extra = parts.get("zero_point", block_offsets(Packed(layout, target.codes, parts)))
    best = _Choice(scale, None if extra is None else extra.float())
    unit = blocks.spread(power_of_two(127 - exponent_field(blocks.amax).clamp(1, 253)))

    def errors(choice: _Choice, weight: Tensor | float) -> Tensor:
        lost = _lost(blocks, choice) * unit
        terms = (lost * lost if importance is None else lost * lost * importance) * weight
        return torch.where(terms < _CAP, terms, _CAP)

    worst = exponent_field(blocks.reduce(errors(best, 1.0), torch.amax))
    weight = blocks.spread(power_of_two((127 + _ERROR_BITS - worst).clamp(max=127)))
    least = blocks.reduce(errors(best, weight).long(), torch.sum).double()
    # A scale must win by more than the fixed point can be off, so that no block gets worse.
    margin = math.prod(min(axis.block, axis.size) for axis in layout.grid)
    if layout.format.scale_rule in FITTED:  # the same for a short block, whichever piece of the tensor it comes in
        margin = max(margin, 32)
    least = least - least * 2.0**-16 - margin
    size = _scale(target, best.stored).abs()
    least = torch.where(blocks.amax.isfinite() & size.isfinite() & (size >= _LEAST_SCALE), least, 0)
    base = best
    for move in trials:
        base = best if move.from_best else base
        trial = _moved(target, base, move)
        terms = errors(trial, weight)
        total = blocks.reduce(terms.long(), torch.sum).double()
        is_better = (total < least) & (blocks.reduce(terms, torch.amax) < _CAP)
        least = torch.where(is_better, total, least)
        extra = None if trial.extra is None or best.extra is None else torch.where(is_better, trial.extra, best.extra)
        best = _Choice(torch.where(is_better, trial.stored, best.stored), extra)
    if layout.has_integer_scales:
        parts = integer_parts(layout.scale_dtype, *best)
    else:
        for key, values in zip(("scale", name), best, strict=True):
            if key is not None and values is not None:  # a cast could change the bits of a NaN
                parts[key] = torch.where(values.isnan(), parts[key], values.to(parts[key].dtype))
    for key, part in parts.items():
        target.parts[key].copy_(part)
    target.store(encode_saturating(blocks.values, target))


def _scale(target: Packed, stored: Tensor) -> Tensor:
    dtype = target.layout.scale_dtype
    is_encoded = dtype.itemsize == 1 and dtype not in INTEGER_SCALES
    scale = decode_scale(stored.to(torch.uint8), dtype) if is_encoded else stored
    if "outer_scale" in target.parts:
        scale = scale * outer_at_blocks(target, "outer_scale")
    return scale / outer_at_blocks(target, "outer_divisor") if "outer_divisor" in target.parts else scale


def _moved(target: Packed, base: _Choice, move: Move) -> _Choice:
    """A zero point or an offset moves with the scale, so that the middle of the range stays where it is."""
    dtype, element, (stored, extra) = target.layout.scale_dtype, target.layout.format._element, base
    middle = (element.min + element.max) / 2
    if dtype in INTEGER_SCALES:
        scale = ((stored * move.scale).round() + move.step).clamp(*INTEGER_SCALES[dtype]) + 0.0
        if extra is None:
            return _Choice(scale, None)
        ratio = outer_at_blocks(target, "outer_scale") / outer_at_blocks(target, "outer_offset")
        extra = (extra + middle * (stored - scale) * ratio + move.shift).nan_to_num(nan=0.0)
        return _Choice(scale, extra.clamp(*INTEGER_SCALES[dtype]).round() + 0.0)
    if dtype.itemsize == 1:
        bounds: Sequence[int] = (0, 254) if dtype == E8M0 else (1, 254) if dtype == torch.uint8 else (1, 126)
        return _Choice((stored + move.step).clamp(*bounds), extra)
    scale = (stored * move.scale).to(dtype).float()
    if extra is not None and "zero_point" in target.parts:
        extra = ((middle + divide(extra - middle, move.scale)).round() + move.shift).clamp(element.min, element.max)
    elif extra is not None:
        extra = (extra + middle * (stored - scale) + move.shift / 4 * scale).to(dtype).float()
    return _Choice(scale, extra)


def _lost(blocks: Blocks, choice: _Choice) -> Tensor:
    """The quantization error of each value, up to its sign."""
    element, x, scale = blocks.element, blocks.values, _scale(blocks.target, choice.stored)
    inverse, scale = blocks.spread(scale.reciprocal()), blocks.spread(scale)
    if element.kind == "table":
        return x - nearest_in_table(x * inverse, element)[1] * scale
    if element.kind != "int":
        size = x.abs() * inverse
        size = torch.where(size < element.max, size, element.max)
        step = power_of_two((exponent_field(size) - 127).clamp(min=1 - element.bias) - element.mantissa_bits)
        return x.abs() - (size / step).round() * step * scale

    def nearest(values: Tensor, zero: Tensor | float) -> Tensor:
        values = torch.where(values > element.min - zero, values, element.min - zero)
        values = torch.where(values < element.max - zero, values, element.max - zero)
        return (values * (1 / element.unit)).round() * element.unit

    extra = 0.0 if choice.extra is None else blocks.spread(choice.extra)
    if choice.extra is not None and "outer_offset" in blocks.target.parts:
        extra = blocks.spread(choice.extra * outer_at_blocks(blocks.target, "outer_offset"))
    if blocks.target.layout.has_offset:
        return x - (nearest((x - extra) * inverse, 0.0) * scale + extra)
    return x - nearest(x * inverse, extra) * scale
