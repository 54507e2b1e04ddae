"""Rounding one block of columns with error feedback."""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _kernels
from ..._formats import SEARCH, Element
from ..._packed import Packed
from ..._packed.blocks import spread
from ..._packed.codec import element_offsets, element_scales
from .curvature import Feedback

_RUN = 128  # columns whose errors are applied to all later columns in one matmul (GPTQ's lazy batch update)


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
    """Round `columns`, which has one in each row, in order. Writes the block's scales to `out`.

    A block's scales do not depend on the order of its columns.
    """
    width, levels = len(columns), _levels(out.layout.format._element, columns.device)
    _kernels.encode(columns.t().contiguous(), out, rule, feedback.costs if rule == SEARCH else None)
    scale, offset = _lines(out)
    # A scale of zero would divide by zero. Under this stand-in, all of a value is still its error.
    divisor = torch.where(scale == 0, columns.abs().amax(0).mul_(2.0**-20).clamp_(min=2.0**-100), scale)
    left = ((columns - offset) / divisor).nan_to_num_(0, 0, 0).contiguous()
    chosen, shares = torch.empty_like(left), feedback.shares
    for run in range(0, width, _RUN):
        stop = min(run + _RUN, width)
        for index in range(run, stop):  # each row of `left` is overwritten by its error
            (column := left[index]).sub_(levels.round(column, chosen[index]))
            left[index + 1 : stop].addr_(shares[index, index + 1 : stop], column, alpha=-1)
        left[stop:].addmm_(shares[run:stop, stop:].t(), left[run:stop], alpha=-1)
    codes = levels.codes[torch.bucketize(chosen, levels.midpoints)]
    return Rounded(codes, chosen * scale + offset, left.mul_(divisor).nan_to_num_(0, 0, 0))


def _lines(block: Packed) -> tuple[Tensor, Tensor]:
    """For each row, the scale and the offset that turn a level into a value."""
    scale, offset = element_scales(block), element_offsets(block)
    if "zero_point" in block.parts:
        offset = -scale * spread(block.parts["zero_point"], block.layout.grid)
    shape = (block.layout.shape[0], 1)
    offset = torch.zeros_like(scale) if offset is None else offset
    return scale.expand(shape)[:, 0], offset.expand(shape)[:, 0]
