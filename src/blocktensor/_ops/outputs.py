"""torch's rules for `out=`, in one place: device, casting, resizing and overlap."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _kernels, _torch
from .._errors import ArgumentTypeError, ArgumentValueError
from .._packed import Layout
from .._tensor.core import BlockTensor, is_traced, stride_order, wrap
from .._tensor.layouts import default_grid
from .._tensor.operands import operand
from .declare import Op, Result, tensors_in
from .table import Table
from .writes.apply import check_writable, write

TABLE = Table()


def _dequantize_meta(tensor: BlockTensor, dtype: torch.dtype) -> Result:
    return Result(tensor.shape, dtype, order=stride_order(tensor))


def _dequantize_kernel(tensor: BlockTensor, dtype: torch.dtype, out: Tensor) -> None:
    _kernels.dequantize(tensor._packed, out if out.ndim else out[None])


def _trace_dequantize(tensor: BlockTensor, dtype: torch.dtype) -> Tensor:
    return torch.ops.blocktensor.dequantize.packed(*operand(tensor), dtype)


DEQUANTIZE = TABLE.op("dequantize", _dequantize_meta, _dequantize_kernel, _trace_dequantize)


def reallocate(op: str, tensor: BlockTensor, shape: Sequence[int], layout: Layout | None = None) -> None:
    """Give `tensor` new memory of another shape, full of zeros."""
    if is_traced(tensor):
        raise ArgumentValueError(
            f"{op}: a compiled graph cannot resize a quantized tensor from {tuple(tensor.shape)} to {tuple(shape)}; "
            "give it the right shape beforehand"
        )
    if layout is None or layout.format != tensor.format:
        layout = Layout.of(tensor.format, default_grid(op, tensor.format, shape))
    fresh = wrap(_kernels.zeros(layout, tensor.device), tensor.dtype, scalar=not shape)
    fresh._holder.serial = tensor._holder.serial
    tensor._rebind(fresh)


def prepare(op: str, out: Tensor, result: Result, device: torch.device, casts: bool = False) -> None:
    """Check that `out` can take `result`, and resize it. `casts` allows any dtype of the same or a higher kind."""
    if not isinstance(out, Tensor):
        raise TypeError(f"{op}: out is a {type(out).__name__}; pass a tensor")
    if out.device != device:
        raise ArgumentValueError(f"{op}: out is on {out.device} but the result is on {device}; move one of them")
    if out.dtype != result.dtype and not (casts and torch.can_cast(result.dtype, out.dtype)):
        raise ArgumentTypeError(
            f"{op}: out has dtype {out.dtype} but the result has {result.dtype}; pass an out of that dtype"
        )
    if out.shape != tuple(result.shape):
        if out.numel():
            warnings.warn(
                f"{op}: An output with one or more elements was resized since it had shape {list(out.shape)}, which "
                f"does not match the required output shape {list(result.shape)}. Pass that shape, or an empty out.",
                stacklevel=2,
            )
        if isinstance(out, BlockTensor):
            reallocate(op, out, result.shape, result.layout)
        else:
            out.resize_(result.shape)
    check_writable(op, out)


def assign(op: str, out: Tensor, values: Tensor) -> None:
    """`out.copy_(values)` for equal shapes on one device, where either side may be quantized."""
    if isinstance(values, BlockTensor):
        if isinstance(out, BlockTensor) and values.format == out.format:
            return write(op, out, values)
        if not isinstance(out, BlockTensor) and out.dtype == values.dtype and not is_traced(values):
            check_writable(op, out)
            return _dequantize_kernel(values, out.dtype, out)
        values = DEQUANTIZE(values, values.dtype)
    if isinstance(out, BlockTensor):
        write(op, out, values.to(out.dtype))
    else:
        out.copy_(values)


def deliver(op: str, values: Tensor, out: Tensor, casts: bool = True) -> Tensor:
    """Put a finished result into `out`."""
    layout = values._layout if isinstance(values, BlockTensor) else None
    prepare(op, out, Result(values.shape, values.dtype, layout), values.device, casts)
    assign(op, out, values)
    return out


def shares_memory(a: Tensor, b: Tensor) -> bool:
    if isinstance(a, BlockTensor) or isinstance(b, BlockTensor):
        return isinstance(a, BlockTensor) and isinstance(b, BlockTensor) and a._holder is b._holder
    return a.untyped_storage() is b.untyped_storage()


def check_overlap(op: str, out: Tensor, source: Tensor, allow_same: bool = True) -> None:
    """Refuse what torch refuses: an input and an output without gaps that overlap, unless they are the same."""
    if not (out.numel() and source.numel() and shares_memory(out, source)):
        return
    spans = []
    for tensor in (out, source):
        if not tensor.permute(stride_order(tensor)).is_contiguous():
            return
        start = tensor.storage_offset() * tensor.element_size()
        spans.append((start, start + tensor.numel() * tensor.element_size()))
    same = spans[0] == spans[1] and out.stride() == source.stride()
    if max(spans)[0] < min(spans)[1] and not (same and allow_same):
        raise ArgumentValueError(
            f"{op}: some elements of the input tensor and the written-to tensor refer to a single memory location; "
            "clone() the input first"
        )


def run_into(op: Op, args: Sequence[Any], out: Tensor, casts: bool = False) -> Tensor:
    """The `out=` form of an op. Its kernel writes straight into a dense `out` that no input shares."""
    result, inputs = op.meta(*args), list(tensors_in(args))
    is_direct = (
        result.layout is None
        and isinstance(out, Tensor)
        and out.dtype == result.dtype
        and not _torch.is_wrapper(out)
        and not any(is_traced(tensor) or shares_memory(tensor, out) for tensor in inputs)
    )
    if not is_direct:
        return deliver(op.name, op(*args), out, casts)
    prepare(op.name, out, result, result.device or inputs[0].device)
    op.fill(result, args, out)
    return out


def run_for_caller(op: Op, args: Sequence[Any], out: Tensor) -> Tensor:
    """`run_into` for a call that does not pass through the dispatcher, and so has to tell autograd itself."""
    check_no_gradient(op.name, [*args, out])
    run_into(op, args, out, casts=True)
    mark_written(out)
    return out


def dequantize_into(tensor: BlockTensor, out: Tensor) -> None:
    run_for_caller(DEQUANTIZE, (tensor, out.dtype), out)


def check_no_gradient(op: str, args: Sequence[Any]) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(args)):
        raise ArgumentValueError(
            f"{op}: out= does not support automatic differentiation, but an argument requires grad; "
            "drop out=, or use torch.no_grad()"
        )


def mark_written(out: Tensor) -> None:
    """Make autograd refuse a backward pass that needs the old values."""
    if not out.is_inference():
        torch.autograd.graph.increment_version(out)
