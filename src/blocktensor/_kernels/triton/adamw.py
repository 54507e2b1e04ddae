"""Launches the optimizer's kernel, once for each parameter."""

from collections.abc import Sequence

import torch
import triton

from ..reference import adamw as reference
from ..reference.adamw import MANTISSA_BITS, Factors, Update
from . import launching, optimizer

_BLOCKS = 8  # for each program


def adamw(updates: Sequence[Update], factors: Factors, measures: bool) -> None:
    for update in updates:
        parameter, gradient, (first, second, row_index, column_index), seed, peaks = update
        if parameter.dtype == torch.float64 or column_index is not None:
            reference.adamw([update], factors, measures)
            continue
        rows, axis = first.layout.grid
        count, bits, is_bfloat16 = rows.size * axis.blocks, first.layout.format.bits, parameter.dtype == torch.bfloat16
        launching.launch(
            optimizer.update,
            triton.cdiv(count, _BLOCKS),
            parameter.device,
            *(parameter.view(torch.int16) if is_bfloat16 else parameter, gradient),
            *(first.codes, second.codes, first.parts["scale"], second.parts["scale"], row_index, peaks),
            *(seed, count, (*axis, axis.blocks), tuple(factors), bits, MANTISSA_BITS[bits]),
            *(first.layout.format._element.max, second.layout.format._element.max, is_bfloat16, measures, _BLOCKS),
        )
