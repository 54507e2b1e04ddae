"""The short way from a call of `F.linear` or `matmul` to the kernel, for the usual case in inference.

A small matmul takes less time than dispatching it. Each shortcut returns NotImplemented for anything unusual, which
then takes the long way and gets its checks and its error messages there.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._grid.strided import Geometry
from ..._kernels import cpu_backend, gpu_backend
from ..._kernels.plans import plan_by_name, plan_for, view_of
from ..._packed import Packed
from ..._tensor import BlockTensor
from ..._tensor.operands import parse
from ..._torch import is_plain_cpu, may_skip_dispatch
from ..table import Table

TABLE = Table()
_PLAIN = (Tensor, torch.nn.Parameter)


def _fits(input: Any, dtype: torch.dtype, size: tuple[int, ...], bias: Any) -> bool:
    """Whether these are plain CPU tensors for a weight of this dtype and size. The input may also be quantized."""
    return (
        (is_plain_cpu(input) if type(input) in _PLAIN else type(input) is BlockTensor and input.is_cpu)
        and input.dtype is dtype
        and len(size) == 2
        and input.ndim > 0
        and input.shape[-1] == size[1]
        and (bias is None or _is_plain_bias(bias, size[0], dtype))
    )


def _is_plain_bias(bias: Any, size: int, dtype: torch.dtype) -> bool:
    return (
        type(bias) in _PLAIN
        and is_plain_cpu(bias)
        and bias.shape == (size,)
        and bias.dtype is dtype
        and bias.is_contiguous()
    )


def _is_plain_beside(tensor: Any, codes: Tensor, dtype: torch.dtype) -> bool:
    return (
        type(tensor) in _PLAIN
        and tensor.dtype is dtype
        and tensor.device == codes.device
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg())
    )


def _fits_gpu(input: Any, codes: Tensor, dtype: torch.dtype, size: tuple[int, ...], bias: Any) -> bool:
    return (
        gpu_backend() is not None
        and _is_plain_beside(input, codes, dtype)
        and len(size) == 2
        and input.shape[-1:] == size[1:]
        and (bias is None or (_is_plain_beside(bias, codes, dtype) and bias.shape == size[:1] and bias.is_contiguous()))
    )


def _multiply_on_gpu(input: Any, base: Packed, view: Geometry, dtype: torch.dtype, bias: Any) -> Tensor | None:
    if not _fits_gpu(input, base.codes, dtype, view.size, bias):
        return None
    tensors = (base.codes, *base.parts.values())
    return gpu_backend().linear(input, plan_for(base, view), tensors, lambda: view_of(base, view), bias)


def _multiply(input: Any, weight: BlockTensor, view: Geometry, bias: Any) -> Any:
    """`F.linear` with this view of the weight's data."""
    base, dtype = weight._holder.packed, weight.dtype
    if not (type(base.codes) is Tensor and may_skip_dispatch(input, weight, bias)):
        return NotImplemented
    if base.codes.is_cuda:
        out = _multiply_on_gpu(input, base, view, dtype, bias)
        return NotImplemented if out is None else out
    backend = cpu_backend()
    if not (backend.instruction_set and _fits(input, dtype, view.size, bias)):
        return NotImplemented
    x, plan = input._packed if type(input) is BlockTensor else input, backend.linear_plan(base, view)
    out = backend.linear(x, input.shape, dtype, plan, (base.codes, *base.parts.values()), bias)
    return NotImplemented if out is None else out


def linear_in_graph(
    input: Tensor, codes: Tensor, parts: list[Tensor], description: str, bias: Tensor | None
) -> Tensor | None:
    """The same for the graph op, by the same plans. None stands for the long way."""
    weight, tensors = parse(description), (codes, *parts)
    if codes.is_cuda:
        if not _fits_gpu(input, codes, weight.dtype, weight.view.size, bias):
            return None
        base = partial(weight.packed, codes, parts)
        plan = plan_by_name(description, tensors, lambda: plan_for(base(), weight.view))
        return gpu_backend().linear(input, plan, tensors, lambda: view_of(base(), weight.view), bias)
    backend = cpu_backend()
    if not (backend.instruction_set and _fits(input, weight.dtype, weight.view.size, bias)):
        return None
    plan = plan_by_name(description, tensors, lambda: backend.linear_plan(weight.packed(codes, parts), weight.view))
    x = input._packed if type(input) is BlockTensor else input
    return backend.linear(x, input.shape, weight.dtype, plan, tensors, bias)


def _linear(input: Any, weight: Any, bias: Any = None, out: Any = None) -> Any:
    if type(weight) is not BlockTensor or out is not None:
        return NotImplemented
    return _multiply(input, weight, weight._known_geometry or weight._geometry, bias)


def _matmul(input: Any = None, other: Any = None, *more: Any, **options: Any) -> Any:
    if type(other) is not BlockTensor or type(input) not in _PLAIN or more or options:
        return NotImplemented
    return _multiply(input, other, other._geometry.transposed(), None)


TABLE.shortcut(F.linear, _linear)
for _function in (torch.matmul, Tensor.matmul, Tensor.__matmul__):
    TABLE.shortcut(_function, _matmul)
