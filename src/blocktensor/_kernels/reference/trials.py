"""Which scales a search tries, for each kind of format. All backends go through the same list."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import torch

from ..._formats import FITTED, INTEGER_SCALES, SEARCH, Format


class Move(NamedTuple):
    scale: float = 1  # a factor for a float or an integer scale
    shift: float = 0  # added to a zero point or an integer offset; for a float offset, in quarters of a step
    from_best: bool = False  # whether this and the next moves start from the best so far
    step: float = 0  # added to a one-byte scale


def _stage(trials: Iterable[Move]) -> tuple[Move, ...]:
    """Moves that all start from the best of the stages before."""
    first, *others = (move for move in trials if move != Move())
    return first._replace(from_best=True), *others


def _steps(first: float, last: float, step: float) -> list[float]:
    return [round(first + i * step, 6) for i in range(round((last - first) / step) + 1)]


def moves(fmt: Format, scale_dtype: torch.dtype, rule: str = SEARCH) -> tuple[Move, ...]:
    """Empty for a closed-form rule. A first guess shares the search's code, under one move that changes nothing."""
    return _sweeps(fmt, scale_dtype) if rule == SEARCH else (Move(),) if rule in FITTED else ()


@cache
def _sweeps(fmt: Format, scale_dtype: torch.dtype) -> tuple[Move, ...]:
    """A coarse sweep, and then finer ones around its best.

    A block's error is a jagged function of its scale, so trying more scales beats following a gradient. The sweeps for
    ggml's types are about the shortest that gave less error than its own encoders, on real and on random weights.
    """
    element, has_integers = fmt._element, scale_dtype in INTEGER_SCALES
    if scale_dtype.itemsize == 1 and not has_integers:
        steps = (-1, 1, 2, 3, 4, 5, 6, 7) if scale_dtype == torch.float8_e4m3fn else (-1, 1)
        return tuple(Move(step=step) for step in steps)
    if element.kind == "float":  # float elements lose little under a larger scale, which may round better
        return tuple(map(Move, (0.85, 0.92) * (element.mantissa_bits < 2) + (0.97, 1.05, 1.12, 1.25, 1.4, 1.6, 1.8)))
    half = 2**element.bits / 2 if element.kind == "table" else (element.max - element.min + 1) / 2

    def sweep(steps: Sequence[float], shifts: Sequence[float] = (0,), sign: int = 1) -> list[Move]:
        """Shrink the range by some quantization steps on each side."""
        return [Move(sign * half / (half + step), shift) for step in steps for shift in shifts]

    if fmt.scale_rule == "fit_offset":
        reach = {2: (-0.2, 0.8, 0.25), 3: (-0.4, 0.8, 0.2), 4: (-0.6, 0.8, 0.2)}.get(element.bits, (-0.8, 0.8, 0.4))
        coarse = sweep(_steps(*reach), (-2, 0, 2) if element.bits < 5 else (-1, 0, 1))
        return _stage(coarse) + _stage(Move(shift=shift, step=step) for step in (-1, 0, 1) for shift in (-1, 0, 1))
    if fmt.scale_rule == "ggml_offset":
        coarse = sweep(_steps(-0.4, 0.8, 0.2), (-1.33, 0, 1.33))
        fine, finer = sweep((-0.1, 0, 0.1), (-0.5, 0, 0.5)), sweep((-0.05, 0.05)) + sweep((0,), (-0.25, 0.25))
        return _stage(coarse) + _stage(fine) + _stage(finer)
    if has_integers and element.bits > 5:
        return _stage(Move(step=step) for step in range(-8, 9))
    if fmt.scale_rule == "fit" or element.kind == "table" or (fmt.scale_rule == "ggml_signed" and element.bits > 4):
        # The two ends of these elements differ, so the other sign of the scale may fit better.
        coarse = sweep([*_steps(-1, 1, 0.2), 1.5, 2.5]) + sweep(_steps(-1.4, -0.2, 0.3), sign=-1)
        return _stage(coarse) + _stage(
            [Move(step=-1), Move(step=1)] if has_integers else sweep((-0.1, -0.05, 0.05, 0.1))
        )
    shifts = _stage(sweep((0,), (-1, 1))) if fmt._extra_part else ()
    return _stage(sweep((-0.75, 0.75, 1.5, 2.5, 4))) + _stage(sweep((-0.4, -0.2, 0.2, 0.4))) + shifts
