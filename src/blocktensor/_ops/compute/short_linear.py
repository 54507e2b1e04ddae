"""`F.linear` without the dispatcher, for the usual case in inference.

A small product takes less time than finding out how to do it. So a weight keeps the plan of its last call, and the next
call only checks that the plan still holds.
"""

from typing import Any

import torch
from torch import Tensor

from ... import _kernels, _torch
from ..._grid.strided import row_major_strides
from ..._tensor import BlockTensor
from ..table import Table

TABLE = Table()

_PLAIN = (Tensor, torch.nn.Parameter)


def short_linear(input: Any, weight: Any, bias: Any = None, out: Any = None) -> Any:
    """NotImplemented for any other case."""
    if type(weight) is not BlockTensor or out is not None or not _torch.may_skip_dispatch(input, weight, bias):
        return NotImplemented
    size, kind, codes = weight._geometry.size, type(input), weight._holder.packed.codes
    fits = (
        (_torch.is_plain_cpu(input) if kind in _PLAIN else kind is BlockTensor and input.is_cpu)
        and type(codes) is Tensor
        and codes.is_cpu
        and len(size) == 2
        and input.shape[-1:] == size[1:]
        and input.dtype is weight.dtype
    )
    if not fits or not (bias is None or _is_plain(bias, size[:1], weight.dtype)):
        return NotImplemented
    if kind is not BlockTensor:
        input = input.contiguous()
    packed = weight._packed
    if weight._derived is not None and (plan := _plan(input, weight)):  # or else `packed` is a copy
        weight._linear_plan = plan
        if (result := plan(input, weight, bias)) is not None:
            return result
    out = codes.new_empty((*input.shape[:-1], size[0]), dtype=input.dtype)
    _kernels.matmul(input._packed if kind is BlockTensor else input, packed, out, bias)
    return out


def _is_plain(tensor: Any, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    return type(tensor) in _PLAIN and _torch.is_plain_cpu(tensor) and tensor.shape == shape and tensor.dtype is dtype


def _plan(first: Tensor, weight: BlockTensor) -> Any:
    """A function for calls like this one, which gives None for others. It runs with `__torch_function__` on."""
    kind: Any = type(first)
    shape, dtype, base = first.shape, first.dtype, weight._holder.packed
    outputs = weight._geometry.size[:1]
    size = (*shape[:-1], *outputs)
    if (run := _kernels.bind_linear(weight._packed, size, dtype)) is None:
        return None
    strides = row_major_strides(size)
    may_skip_dispatch, is_plain_cpu, empty = _torch.may_skip_dispatch, _torch.is_plain_cpu, _torch.empty_strided_cpu

    def plan(input: Any, weight: Any, bias: Any = None) -> Tensor | None:
        if type(input) is not kind or weight._holder.packed is not base or not may_skip_dispatch(input, weight, bias):
            return None
        if bias is not None and not (_is_plain(bias, outputs, dtype) and bias.is_contiguous()):
            return None
        if kind is BlockTensor:
            with _torch.without_torch_function():
                if not (input.is_cpu and input.shape == shape and input.dtype is dtype):
                    return None
                input = input._packed
        elif not (is_plain_cpu(input) and input.shape == shape and input.dtype is dtype and input.is_contiguous()):
            return None
        return run(input, empty(size, strides, dtype), bias)

    return plan


TABLE.shortcut(torch.nn.functional.linear, short_linear)
