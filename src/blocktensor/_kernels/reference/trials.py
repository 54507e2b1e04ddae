"""Which scales a search tries, for each kind of format. All backends go through the same list."""

from functools import cache
from typing import NamedTuple

import torch

from ..._formats import INTEGER_SCALES, Format


class Move(NamedTuple):
    scale: float = 1  # a factor for a float or an integer scale
    shift: float = 0  # added to a zero point or an integer offset; for a float offset, in quarters of a step
    from_best: bool = False  # whether this and the next moves start from the best so far
    step: float = 0  # added to a one-byte scale


@cache
def moves(fmt: Format, scale_dtype: torch.dtype) -> tuple[Move, ...]:
    element = fmt._element
    if scale_dtype.itemsize == 1 and scale_dtype not in INTEGER_SCALES:
        steps = (-1, 1, 2, 3, 4, 5, 6, 7) if scale_dtype == torch.float8_e4m3fn else (-1, 1)
        return tuple(Move(step=step) for step in steps)
    if element.kind == "float":  # float elements lose little under a larger scale, which may round better
        return tuple(map(Move, (0.85, 0.92) * (element.mantissa_bits < 2) + (0.97, 1.05, 1.12, 1.25, 1.4, 1.6, 1.8)))
    # Shrink the range by some quantization steps on each side, in a coarse sweep and then a fine one.
    half = 2**element.bits / 2 * element.unit + (1 - element.unit) / 2
    coarse = [Move(half / (half + steps)) for steps in (-0.75, 0.75, 1.5, 2.5, 4)]
    fine = [Move(half / (half + steps), from_best=steps == -0.4) for steps in (-0.4, -0.2, 0.2, 0.4)]
    return (*coarse, *fine, *(Move(1, -1, from_best=True), Move(1, 1)) * (fmt._extra_part is not None))
