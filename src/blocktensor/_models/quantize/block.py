"""Rounding one block of columns with error feedback, under the best of several scales for each row.

A scale search judges a scale by the errors of plain rounding, but feedback moves each value before it is rounded, and
so undoes that choice. Here the feedback runs under several scales at once, and each row keeps the one that ends best.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _kernels
from ..._formats import SEARCH, Element
from ..._grid import Axis
from ..._packed import OUTER_PARTS, Packed
from ..._packed.blocks import spread
from ..._packed.codec import element_offsets, element_scales
from .curvature import Feedback

_RUN = 128  # columns whose errors are applied to all later columns in one matmul (GPTQ's lazy batch update)
# The other scales are those that a search finds for the values, stretched by so many quarters of a step at each end.
STRETCHES = (0, -1, 1, -2, 2, 3, 4, 6)


class _Levels(NamedTuple):
    """The finite values of an element type, in order."""

    values: Tensor
    codes: Tensor
    midpoints: Tensor
    whole_range: tuple[float, float] | None  # if they are consecutive integers, which round faster

    def round(self, values: Tensor, out: Tensor) -> Tensor:
        if self.whole_range:
            return torch.round(values, out=out).clamp_(*self.whole_range)
        return torch.index_select(self.values, 0, torch.bucketize(values, self.midpoints), out=out)


@cache
def _levels(element: Element, device: torch.device) -> _Levels:
    ordered = sorted(set(filter(math.isfinite, element.values)))
    values = torch.tensor(ordered, dtype=torch.float32, device=device)
    codes = torch.tensor(list(map(element.values.index, ordered)), dtype=torch.uint8, device=device)
    whole_range = (element.min, element.max) if element.kind == "int" and element.unit == 1 else None
    return _Levels(values, codes, (values[:-1] + values[1:]) * 0.5, whole_range)


class Rounded(NamedTuple):
    """Each has a row for each column of the block."""

    codes: Tensor
    values: Tensor  # decoded
    errors: Tensor  # of each column when its turn came, which the columns after the block have yet to take on


def round_block(columns: Tensor, out: Packed, feedback: Feedback, rule: str) -> Rounded:
    """Round `columns`, which has one in each row, in order. Writes the block's scales to `out`, but not its codes.

    A block's scales do not depend on the order of its columns.
    """
    (width, rows), levels = columns.shape, _levels(out.layout.format._element, columns.device)
    trials = _trials(columns.t(), out, rule, feedback.costs)
    scale, offset = _lines(trials, rows)
    # A scale of zero would divide by zero. Under this stand-in, all of a value is still its error.
    divisor = torch.where(scale == 0, columns.abs().amax(0).mul_(2.0**-20).clamp_(min=2.0**-100), scale)
    left = ((columns[:, None] - offset) / divisor).nan_to_num_(0, 0, 0).reshape(width, -1).contiguous()
    chosen, shares = torch.empty_like(left), feedback.shares
    for run in range(0, width, _RUN):
        stop = min(run + _RUN, width)
        for index in range(run, stop):  # each row of `left` is overwritten by its error
            (column := left[index]).sub_(levels.round(column, chosen[index]))
            left[index + 1 : stop].addr_(shares[index, index + 1 : stop], column, alpha=-1)
        left[stop:].addmm_(shares[run:stop, stop:].t(), left[run:stop], alpha=-1)
    losses = (feedback.costs @ left.square()).sqrt_().view(-1, rows) * divisor.abs()
    best = losses.nan_to_num_(math.inf).argmin(0) * rows + torch.arange(rows, device=columns.device)
    for name, part in out.parts.items() if trials is not out else ():
        part.copy_(trials.parts[name][best])
    scale, offset, divisor = (each.flatten()[best] for each in (scale, offset, divisor))
    chosen = chosen[:, best].contiguous()
    codes = levels.codes[torch.bucketize(chosen, levels.midpoints)]
    return Rounded(codes, chosen * scale + offset, (left[:, best] * divisor).nan_to_num_(0, 0, 0))


def _trials(values: Tensor, out: Packed, rule: str, costs: Tensor) -> Packed:
    """The scales to try, as copies of the block one below the other. If there is only one, it goes to `out`."""
    layout, (rows, width) = out.layout, values.shape
    if rule != SEARCH or layout.grid[0].block > 1 or width > _RUN:
        _kernels.encode(values.contiguous(), out, rule, costs if rule == SEARCH else None)
        return out
    count, element = len(STRETCHES), layout.format._element
    stacked = layout.regrid(lambda grid: [Axis(count * rows, 1), Axis.whole(width)])._replace(dim=1, start=0)
    trials = Packed.empty(stacked, values.device)
    for name in trials.parts.keys() & OUTER_PARTS:
        trials.parts[name].copy_(out.parts[name].repeat(count, 1))
    quarter = 2.0 ** -(element.mantissa_bits + 3 if element.kind == "float" else element.bits + 1)
    stretched = values.contiguous() * values.new_tensor([1 + each * quarter for each in STRETCHES])[:, None, None]
    _kernels.encode(stretched.view(-1, width), trials, rule, costs)
    return trials


def _lines(trials: Packed, rows: int) -> tuple[Tensor, Tensor]:
    """The scale and the offset that turn a level into a value, each as [trials, rows]."""
    scale, offset = element_scales(trials), element_offsets(trials)
    if "zero_point" in trials.parts:
        offset = -scale * spread(trials.parts["zero_point"], trials.layout.grid)
    shape = (trials.layout.shape[0], 1)
    offset = torch.zeros_like(scale) if offset is None else offset
    return scale.expand(shape).reshape(-1, rows), offset.expand(shape).reshape(-1, rows)
