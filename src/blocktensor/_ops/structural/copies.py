"""Copies, moves between devices, and tensors made in another's likeness."""

from typing import Any

import torch
from torch import Tensor

from ... import _kernels, _torch
from ..._packed import Packed
from ..._tensor import BlockTensor
from ..._tensor.core import LOGICAL_DTYPES, stride_order
from ..._torch import OpOverload
from ..declare import Result
from ..outputs import DEQUANTIZE
from ..registry import Call, aten, overloads
from ..table import Handler, Table

TABLE = Table()


def _copy_meta(tensor: BlockTensor, dtype: torch.dtype, device: torch.device, order: list[int]) -> Result:
    return Result(tensor.shape, dtype, tensor._layout, order, (tensor,), device)


def _copy_kernel(tensor: BlockTensor, out: Packed) -> None:
    out.copy_(tensor._packed)


def _blank_kernel(tensor: BlockTensor, out: Packed) -> None:
    # Not left uninitialized: a write into part of a block would keep its junk scale.
    _kernels.fill_with_zeros(out)


_COPY = TABLE.op("copy", _copy_meta, _copy_kernel)
_BLANK = TABLE.op("empty_like", _copy_meta, _blank_kernel)


@TABLE.handles("lossless copy", aten.clone.default, aten._to_copy.default, aten.empty_like.default)
def _copy(
    func: OpOverload,
    tensor: BlockTensor,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | None = None,
    memory_format: torch.memory_format | None = None,
    **ignored: Any,
) -> Any:
    if dtype not in (None, *LOGICAL_DTYPES) or layout not in (None, torch.strided):
        return NotImplemented
    like: Tensor = tensor
    if memory_format not in (None, torch.preserve_format):
        like = torch.empty([2] * tensor.ndim, dtype=tensor.dtype, device="meta", memory_format=memory_format)
    op = _BLANK if func is aten.empty_like.default else _COPY
    return Call(op, (tensor, dtype or tensor.dtype, device or tensor.device, stride_order(like)))


@TABLE.handles("kernel", aten.dequantize.self)
def _dequantize(func: OpOverload, tensor: BlockTensor, dtype: torch.dtype | None = None) -> Call:
    return Call(DEQUANTIZE, (tensor, dtype or tensor.dtype))


def _handler_in_our_namespace(func: OpOverload) -> Handler | None:
    return Handler("kernel", _dequantize) if func is torch.ops.blocktensor.dequantize.default else None


TABLE.namespaces["blocktensor"] = _handler_in_our_namespace

_LIKE = ("full_like", "ones_like", "rand_like", "randint_like", "randn_like", "zeros_like")
_NEW = ("new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros")


@TABLE.handles(
    "dense",
    *(op for name in _LIKE + _NEW for op in overloads(name) if not any(spec.is_out for spec in _torch.arguments(op))),
    aten.is_same_size.default,
)
def _needs_no_values(func: OpOverload, *args: Any, **kwargs: Any) -> Any:
    tensor = args[0]
    if not isinstance(tensor, BlockTensor):
        return NotImplemented
    shape, order = ((), ()) if _torch.op_name(func) in _NEW else (tensor.shape, stride_order(tensor))
    return func(torch.empty_permuted(shape, order, dtype=tensor.dtype, device=tensor.device), *args[1:], **kwargs)
