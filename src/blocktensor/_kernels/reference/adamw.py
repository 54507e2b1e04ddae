"""One step of AdamW on quantized moments, in plain torch. All arithmetic is float32, in the order written.

A moment changes by less than one code in most steps, and rounding to nearest would undo each such change. So moments
are rounded stochastically. Their elements are mu-law codes: a code is the leading bits of the float32
`magnitude + bias`. Noise that is added below those bits carries into them with just the probability that makes the
rounding unbiased. csrc/loops/adamw.h and triton/optimizer.py give the same bytes.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._formats import Element
from ..._grid import Box, pieces
from ..._packed import Packed
from ..._packed.blocks import block_window, reduce_blocks, spread, window
from ..._packed.codec import divide
from ..noise import BITS, noise_at

LEAST_PEAK = 2.0**-100  # keeps decaying moments clear of subnormal numbers, which are slow
SHRINK = 1 - 2.0**-22  # on the inverse of a scale, so that no rounding error lifts a peak above the largest code
MANTISSA_BITS = {8: 4, 4: 1}
_ONE = 0x3F800000


class Factors(NamedTuple):
    """The numbers of one step, with the bias corrections folded in.

    `m = beta1 * m + gain1 * g`, `v = beta2 * v + gain2 * g^2` and `p = decay * p - rate * m / (sqrt(v) + epsilon)`.
    """

    beta1: float
    gain1: float
    beta2: float
    gain2: float
    decay: float
    rate: float
    epsilon: float


class Moments(NamedTuple):
    """The moments of a parameter or a shard, as contiguous matrices with one layout of blocks, each inside a row.

    Element `(i, j)` has the row-major index `row_index[i] + column_index[j]` in the whole parameter.
    """

    first: Packed
    second: Packed
    row_index: Tensor | None  # None if this is the whole parameter
    column_index: Tensor | None  # None if a row has no gaps, so that it would count up from zero


class Update(NamedTuple):
    """A parameter and its gradient, whose elements are those of the moments in row-major order.

    `peaks` is for blocks that other ranks hold a part of. It is float32 `[2, rows, blocks]`, and has the largest new
    magnitudes of each moment in those parts.
    """

    parameter: Tensor
    gradient: Tensor
    moments: Moments
    seed: int
    peaks: Tensor | None = None


def adamw(updates: Sequence[Update], factors: Factors, measures: bool) -> None:
    for update in updates:
        for box in pieces.boxes(update.moments.first.layout.grid, (0, 1), pieces.INDEXED):
            _update_piece(update, box, factors, measures)


def _update_piece(update: Update, box: Box, factors: Factors, measures: bool) -> None:
    layout = update.moments.first.layout
    first, second = update.moments.first.cut(box), update.moments.second.cut(box)
    grid = first.layout.grid
    g = window(update.gradient.view(layout.shape), box).float()
    m = _decayed(first, factors.beta1) + g * factors.gain1
    v = _decayed(second, factors.beta2) + g * g * factors.gain2
    # A moment that is not finite would spoil the scale of its neighbours, so it shows only in its parameter.
    is_sound = m.isfinite() & v.isfinite() & (v >= 0)
    kept = [torch.where(is_sound, each, 0) for each in (m, v)]
    peaks = torch.stack([reduce_blocks(each.abs(), grid, torch.amax) for each in kept]).clamp(min=LEAST_PEAK)
    if update.peaks is not None:
        for own, shared in zip(peaks, update.peaks, strict=True):
            known = block_window(shared, layout.grid, box)
            known.copy_(own.clamp_(min=known))
    if measures:
        return

    noise = _noise(update, box)
    for packed, values, peak in zip((first, second), kept, peaks, strict=True):
        element = packed.layout.format._element
        packed.parts["scale"].copy_(divide(peak, element.max))
        inverse = peak.new_full((), element.max * SHRINK) / peak
        packed.store(_encode(values, spread(inverse, grid), noise, element))

    parameter = window(update.parameter.view(layout.shape), box)
    # On a CPU, torch's float32 root is not always the nearest one.
    root = v.double().sqrt().float() if v.is_cpu else v.sqrt()
    wide = torch.promote_types(parameter.dtype, torch.float32)
    values = parameter.to(wide) * factors.decay - m * factors.rate / (root + factors.epsilon)
    if parameter.dtype == torch.bfloat16:
        rounded = (values.view(torch.int32) + noise & -(1 << BITS)).view(torch.float32)
        values = torch.where(values.isnan(), math.nan, rounded)
    parameter.copy_(values)


def _decayed(moment: Packed, beta: float) -> Tensor:
    table = torch.tensor(moment.layout.format._element.values, dtype=torch.float32, device=moment.device)
    return table[moment.unpack().int()] * spread(moment.parts["scale"] * beta, moment.layout.grid)


def _noise(update: Update, box: Box) -> Tensor:
    """One draw for each element. Both moments and the parameter share it, and each of them is still unbiased."""
    moments, device = update.moments, update.parameter.device
    rows, columns = (torch.arange(start, start + size, dtype=torch.int64, device=device) for start, size in box)
    rows = rows * moments.first.layout.shape[1] if moments.row_index is None else moments.row_index[rows]
    columns = columns if moments.column_index is None else moments.column_index[columns]
    return noise_at(rows.new_full((), update.seed), rows[:, None] + columns)


def _encode(values: Tensor, inverse: Tensor, noise: Tensor, element: Element) -> Tensor:
    shift = 23 - MANTISSA_BITS[element.bits]
    carry = (noise << shift - BITS) + ((1 << shift - BITS - 1) - _ONE)
    biased = values.abs() * inverse + (1 - element.values[0])
    codes = (biased.view(torch.int32) + carry >> shift).clamp(min=0)
    if element.min < 0:
        codes |= values.signbit().int() << element.bits - 1
    return codes.to(torch.uint8)
