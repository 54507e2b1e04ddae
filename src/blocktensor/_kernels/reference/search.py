"""The scale rule "search": start from the published scales, try others, and keep what has the least squared error.

A float sum depends on the order of its terms, so backends could choose different scales in a near tie. Each squared
error is therefore converted to fixed point, where sums are exact. csrc/loops/search.h follows this file operation
for operation.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..._formats import E8M0, Format, rule_for
from ..._packed import Packed
from ..._packed.codec import decode_scale, divide, encode_saturating, exponent_field, outer_at_blocks, power_of_two
from .rules import RULES, Blocks

# The fixed point: a block's largest error under the published rule is scaled to this exponent. Errors saturate at a
# cap, which in a small block exceeds the published total, so a scale with a saturated error cannot win.
_ERROR_BITS, _CAP = 12, 2.0**20
_LEAST_SCALE = 2.0**-100  # below it, subnormal numbers would make the errors wrong


class Move(NamedTuple):
    scale: float  # added to a one-byte scale, or a factor for a float one
    shift: float = 0  # for the zero point, or in quarters of a step for the offset
    from_best: bool = False  # whether this and the next moves start from the best so far


@cache
def moves(fmt: Format, scale_dtype: torch.dtype) -> tuple[Move, ...]:
    element = fmt._element
    if scale_dtype.itemsize == 1:
        return tuple(map(Move, (-1, 1, 2, 3, 4, 5, 6, 7) if scale_dtype == torch.float8_e4m3fn else (-1, 1)))
    if element.kind == "float":  # float elements lose little under a larger scale, which may round better
        return tuple(map(Move, (0.85, 0.92) * (element.mantissa_bits < 2) + (0.97, 1.05, 1.12, 1.25, 1.4, 1.6, 1.8)))
    # Shrink the range by some quantization steps on each side, in a coarse sweep and then a fine one.
    half = (element.max - element.min + 1) / 2
    coarse = [Move(half / (half + steps)) for steps in (-0.75, 0.75, 1.5, 2.5, 4)]
    fine = [Move(half / (half + steps), from_best=steps == -0.4) for steps in (-0.4, -0.2, 0.2, 0.4)]
    return (*coarse, *fine, *(Move(1, -1, from_best=True), Move(1, 1)) * (fmt._extra_part is not None))


class _Choice(NamedTuple):
    """What each block would store."""

    stored: Tensor
    extra: Tensor | None


def encode_searched(blocks: Blocks, importance: Tensor | None) -> None:
    """`importance` runs along the last dim, from 0 to 1."""
    target, layout = blocks.target, blocks.target.layout
    parts = RULES[rule_for(layout.format, layout.scale_dtype)](blocks)[1]
    name = next((name for name in parts if name != "scale"), None)
    best = _Choice(parts["scale"].float(), None if name is None else parts[name].float())
    unit = blocks.spread(power_of_two(127 - exponent_field(blocks.amax).clamp(1, 253)))

    def errors(choice: _Choice, weight: Tensor | float) -> Tensor:
        lost = _lost(blocks, choice) * unit
        terms = (lost * lost if importance is None else lost * lost * importance) * weight
        return torch.where(terms < _CAP, terms, _CAP)

    worst = exponent_field(blocks.reduce(errors(best, 1.0), torch.amax))
    weight = blocks.spread(power_of_two((127 + _ERROR_BITS - worst).clamp(max=127)))
    least = blocks.reduce(errors(best, weight).long(), torch.sum).double()
    # A scale must win by more than the fixed point can be off, so that no block gets worse.
    least = least - least * 2.0**-16 - math.prod(min(axis.block, axis.size) for axis in layout.grid)
    size = _scale(target, best.stored).abs()
    least = torch.where(blocks.amax.isfinite() & size.isfinite() & (size >= _LEAST_SCALE), least, 0)
    base = best
    for move in moves(layout.format, layout.scale_dtype):
        base = best if move.from_best else base
        trial = _moved(target, base, move)
        terms = errors(trial, weight)
        total = blocks.reduce(terms.long(), torch.sum).double()
        is_better = (total < least) & (blocks.reduce(terms, torch.amax) < _CAP)
        least = torch.where(is_better, total, least)
        extra = None if trial.extra is None or best.extra is None else torch.where(is_better, trial.extra, best.extra)
        best = _Choice(torch.where(is_better, trial.stored, best.stored), extra)
    for key, values in zip(("scale", name), best, strict=True):
        if key is not None and values is not None:  # a cast could change the bits of a NaN
            target.parts[key].copy_(torch.where(values.isnan(), parts[key], values.to(parts[key].dtype)))
    target.store(encode_saturating(blocks.values, target))


def _scale(target: Packed, stored: Tensor) -> Tensor:
    dtype = target.layout.scale_dtype
    scale = decode_scale(stored.to(torch.uint8), dtype) if dtype.itemsize == 1 else stored
    if "outer_scale" in target.parts:
        scale = scale * outer_at_blocks(target, "outer_scale")
    return scale / outer_at_blocks(target, "outer_divisor") if "outer_divisor" in target.parts else scale


def _moved(target: Packed, base: _Choice, move: Move) -> _Choice:
    dtype, element, (stored, extra) = target.layout.scale_dtype, target.layout.format._element, base
    if dtype.itemsize == 1:
        bounds: Sequence[int] = (0, 254) if dtype == E8M0 else (1, 254) if dtype == torch.uint8 else (1, 126)
        return _Choice((stored + move.scale).clamp(*bounds), extra)
    # The middle of the range stays where it is.
    scale, middle = (stored * move.scale).to(dtype).float(), (element.min + element.max) / 2
    if extra is not None and "zero_point" in target.parts:
        extra = ((middle + divide(extra - middle, move.scale)).round() + move.shift).clamp(element.min, element.max)
    elif extra is not None:
        extra = (extra + middle * (stored - scale) + move.shift / 4 * scale).to(dtype).float()
    return _Choice(scale, extra)


def _lost(blocks: Blocks, choice: _Choice) -> Tensor:
    """The quantization error of each value, up to its sign."""
    element, x, scale = blocks.element, blocks.values, _scale(blocks.target, choice.stored)
    inverse, scale = blocks.spread(scale.reciprocal()), blocks.spread(scale)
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
    if "offset" in blocks.target.parts:
        return x - (nearest((x - extra) * inverse, 0.0) * scale + extra)
    return x - nearest(x * inverse, extra) * scale
