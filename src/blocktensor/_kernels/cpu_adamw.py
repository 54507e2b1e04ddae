"""Describes parameters and their moments to the optimizer's C++ kernel, which takes all of them in one call."""

from collections.abc import Sequence

import torch

from .cpu import _DENSE, _SCALE_KINDS, Backend
from .reference import adamw as reference
from .reference.adamw import Factors, Update

_TYPES = {dtype: _SCALE_KINDS[dtype] for dtype in _DENSE}


def adamw(backend: Backend, updates: Sequence[Update], factors: Factors, measures: bool) -> None:
    tensors = []
    for update in updates:
        parameter, gradient, (first, second, row_index, column_index), seed, peaks = update
        dtype = parameter.dtype
        if dtype not in _TYPES or gradient.dtype is not dtype or column_index is not None:
            reference.adamw([update], factors, measures)
            continue
        addresses = (
            parameter.data_ptr(),
            gradient.data_ptr(),
            first.codes.data_ptr(),
            second.codes.data_ptr(),
            first.parts["scale"].data_ptr(),
            second.parts["scale"].data_ptr(),
            0 if row_index is None else row_index.data_ptr(),
            0 if peaks is None else peaks.data_ptr(),
        )
        rows, (size, block, phase) = first.layout.grid
        tensors.append((_TYPES[dtype], rows.size, size, block, phase, seed, addresses))
    bits = updates[0].moments.first.layout.format.bits
    backend._kernels.adamw(tensors, factors, bits, measures, torch.get_num_threads())
