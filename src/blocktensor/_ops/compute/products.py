"""Matmuls and embeddings, on the kernels that decode the weight as they go."""

import itertools
from typing import Any, cast

import torch
from torch import Tensor

from ... import _kernels, _torch
from ..._errors import ArgumentTypeError
from ..._grid import pieces
from ..._grid.strided import Geometry
from ..._packed import Packed
from ..._tensor import BlockTensor
from ..._tensor.core import relabel
from ..._tensor.operands import operand
from ..._torch import OpOverload
from ..declare import Result
from ..outputs import DEQUANTIZE, deliver
from ..registry import Call, aten, require, require_same_device
from ..structural.takes import checked_positions
from ..table import Table

TABLE = Table()

# Below this many elements per matrix, a batch is decoded piece by piece: a kernel call for each would cost more.
_SMALL_MATRIX = 1 << 14


def _check_operands(op: str, *tensors: Tensor | None) -> None:
    require_same_device(op, *tensors)
    dtypes = {tensor.dtype for tensor in tensors if tensor is not None}
    if len(dtypes) > 1:
        raise ArgumentTypeError(
            f"{op}: the operands must have the same dtype, but have {' and '.join(sorted(map(str, dtypes)))}; "
            "convert one with .to(dtype), which does not round a quantized tensor"
        )


def _product_meta(
    op: str, ranks: tuple[int, int], a: Tensor, b: Tensor, bias: Tensor | None, alpha: float, beta: float
) -> Result:
    _check_operands(op, a, b, bias)
    shapes = f"shapes {tuple(a.shape)} and {tuple(b.shape)} cannot be multiplied"
    require((a.ndim, b.ndim) == ranks, op, f"{shapes}; pass tensors of {ranks[0]} and {ranks[1]} dims, or use matmul")
    fits = a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[max(b.ndim - 2, 0)]
    require(fits, op, f"{shapes}; their inner sizes and batch sizes must match")
    shape = (*a.shape[:-1], *b.shape[1:][-1:])
    if bias is not None:
        fits = bias.ndim <= len(shape) and all(
            n == m or n == 1 for n, m in zip(bias.shape[::-1], shape[::-1], strict=False)
        )
        require(fits, op, f"the input has shape {tuple(bias.shape)}; it must broadcast to {shape}")
    return Result(shape, a.dtype, args=(a, b, bias, alpha, beta))


def _unrounded(tensor: Tensor) -> Tensor:
    """Dense values for a matmul, which uses them in float32 and not rounded to a 16-bit logical dtype."""
    return (
        DEQUANTIZE(tensor, torch.promote_types(tensor.dtype, torch.float32))
        if isinstance(tensor, BlockTensor)
        else tensor
    )


def _is_the_weight(a: BlockTensor, b: BlockTensor) -> bool:
    """Whether `a`, and not `b`, should take the role of the weight in the kernel.

    The kernel is fastest with int8 activations. If that does not decide, the smaller operand is the activations.
    """
    a_suits, b_suits = (each.format.element in ("int8", "fixed8") for each in (a, b))
    return a.numel() > b.numel() if a_suits == b_suits else b_suits


def _activations(a: Tensor) -> Any:
    return a._packed if isinstance(a, BlockTensor) else a


def _weight(b: Any, index: int = 0) -> Packed:
    """`b.mT` or `b[index].mT` of a quantized tensor, without the cost of making those views."""
    size, stride, offset = b._geometry
    return _kernels.view_of(b._holder.packed, Geometry(size[:-3:-1], stride[:-3:-1], offset + index * stride[0]))


def _product_kernel(a: Tensor, b: Tensor, bias: Tensor | None, alpha: float, beta: float, out: Tensor) -> None:
    if bias is not None:
        bias = _unrounded(bias).expand(out.shape)
    if b.ndim == 1:
        b, out, bias = b[:, None], out[..., None], None if bias is None else bias[..., None]
    if a.ndim == 1:
        a, out = a[None], out[None]
    if not isinstance(b, BlockTensor) or (isinstance(a, BlockTensor) and _is_the_weight(a, b)):
        a, b, out, bias = b.mT, a.mT, out.mT, None if bias is None else bias.mT
    if a.ndim == 2:
        _kernels.matmul(_activations(a), _weight(b), out, bias, alpha, beta)
    elif (size := b.shape[1] * b.shape[2]) >= _SMALL_MATRIX or len(b) == 1:
        for i in range(len(b)):
            _kernels.matmul(_activations(a[i]), _weight(b, i), out[i], None if bias is None else bias[i], alpha, beta)
    else:
        step = pieces.size(max(size, 1))
        for batch in (slice(start, start + step) for start in range(0, len(b), step)):
            right = _unrounded(b[batch])
            result = torch.bmm(_unrounded(a[batch]).to(right.dtype), right) * alpha
            out[batch] = result if bias is None or not beta else result + bias[batch].to(right.dtype) * beta


def _trace_product(
    op: str, ranks: tuple[int, int], a: Tensor, b: Tensor, bias: Tensor | None, alpha: float, beta: float
) -> Tensor | None:
    """What `F.linear` decomposes into is put together again."""
    has_plain_bias = bias is None or (bias.shape == b.shape[1:] and not isinstance(bias, BlockTensor))
    if not (isinstance(b, BlockTensor) and ranks == (2, 2) and alpha == beta == 1 and has_plain_bias):
        return None
    weight = operand(b, b._geometry.transposed())
    if not isinstance(a, BlockTensor):
        return torch.ops.blocktensor.linear.default(a, *weight, bias)
    return None if _is_the_weight(a, b) else torch.ops.blocktensor.linear.quantized(*operand(a), *weight, bias)


_PRODUCT = TABLE.op("product", _product_meta, _product_kernel, _trace_product)
_RANKS = {"mm": (2, 2), "bmm": (3, 3), "mv": (2, 1), "dot": (1, 1), "vdot": (1, 1)}
_RANKS_WITH_BIAS = {"addmm": (2, 2), "baddbmm": (3, 3), "addmv": (2, 1)}


@TABLE.handles("kernel", *(getattr(aten, name).default for name in _RANKS | _RANKS_WITH_BIAS))
def _product(func: OpOverload, *operands: Tensor, alpha: float = 1, beta: float = 1) -> Any:
    name, (bias, a, b) = _torch.op_name(func), (None, *operands)[-3:]
    if not (isinstance(a, BlockTensor) or isinstance(b, BlockTensor)) or any(
        t.layout != torch.strided for t in operands
    ):
        return NotImplemented
    return Call(_PRODUCT, (name, _RANKS.get(name) or _RANKS_WITH_BIAS[name], a, b, bias, alpha, beta))


@TABLE.handles("kernel", aten.linear.out)
def _linear_into(func: OpOverload, input: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Tensor) -> Any:
    """torch decomposes the functional form into matmuls, but not this one."""
    if out.dtype != input.dtype:
        return NotImplemented
    return deliver("linear", _torch.decomposition(aten.linear.default)(input, weight, bias), out)


def linear_under_autocast(input: Any, weight: Any, bias: Any = None, out: Any = None) -> Any:
    """Autocast would copy a frozen weight on every call, only to change its label."""
    if out is None and isinstance(weight, BlockTensor) and not weight.requires_grad and weight.dtype != torch.float64:
        if weight.is_inference() and torch.is_grad_enabled():  # autograd may not save it, so it needs the copy
            return NotImplemented
        device = weight.device.type
        if (
            torch.amp.is_autocast_available(device)
            and torch.is_autocast_enabled(device)
            and _torch.in_plain_eager_mode()
        ):
            alias = relabel(weight, torch.get_autocast_dtype(device))
            if torch.is_grad_enabled():
                # Backward reads the weight again, so it must see the weight's version counter, which `detach` shares.
                relabelled, alias = alias, cast(BlockTensor, weight.detach())
                alias._rebind(relabelled)
            return torch.nn.functional.linear(input, alias, bias)
    return NotImplemented


def _grouped_meta(a: Tensor, b: Tensor, ends: Tensor) -> Result:
    op = "_grouped_mm"
    _check_operands(op, a, b)
    require(
        a.shape[1] == b.shape[1],
        op,
        f"shapes {tuple(a.shape)} and {tuple(b.shape)} cannot be multiplied; inner sizes must match",
    )
    require(
        ends.shape == b.shape[:1] and ends.dtype == torch.int32,
        op,
        f"offs has shape {tuple(ends.shape)} and {ends.dtype}; give an int32 per group",
    )
    return Result((a.shape[0], b.shape[2]), a.dtype)


def _grouped_kernel(a: Tensor, b: Tensor, ends: Tensor, out: Tensor) -> None:
    edges = [0, *ends.tolist()]
    require(
        edges == sorted(edges) and edges[-1] <= len(a),
        "_grouped_mm",
        f"offs are {edges[1:]}; they must rise from 0 to at most {len(a)}",
    )
    for group, (start, end) in enumerate(itertools.pairwise(edges)):
        if start < end and isinstance(b, BlockTensor):
            _kernels.matmul(_activations(a[start:end]), _weight(b, group), out[start:end])
        elif start < end:
            _product_kernel(a[start:end], b[group], None, 1, 1, out[start:end])
    out[edges[-1] :] = 0


def _trace_grouped(a: Tensor, b: Tensor, ends: Tensor) -> Tensor | None:
    if isinstance(a, BlockTensor) or not isinstance(b, BlockTensor):
        return None
    return torch.ops.blocktensor.grouped_mm.default(a, *operand(b), ends)


_GROUPED = TABLE.op("grouped_mm", _grouped_meta, _grouped_kernel, _trace_grouped)


@TABLE.handles("kernel", aten._grouped_mm.default)
def _grouped_mm(
    func: OpOverload, a: Tensor, b: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    if (
        bias is not None
        or out_dtype not in (None, a.dtype)
        or (a.ndim, b.ndim, offs is None) not in ((2, 3, False), (3, 3, True))
    ):
        return NotImplemented
    return _product(aten.bmm.default, a, b) if offs is None else Call(_GROUPED, (a, b, offs))


def _embedding_meta(table: BlockTensor, index: Tensor) -> Result:
    require(table.ndim == 2, "embedding", f"the weight has shape {tuple(table.shape)}; it must be 2-D")
    require_same_device("embedding", table, index)
    if index.dtype not in (torch.int32, torch.int64):
        raise ArgumentTypeError(f"embedding: the indices have dtype {index.dtype}; use int32 or int64")
    return Result((*index.shape, table.shape[1]), table.dtype)


def _embedding_kernel(table: BlockTensor, index: Tensor, out: Tensor) -> None:
    index = index.reshape(-1)
    if index.is_cpu:
        checked_positions("embedding", index, len(table), lowest=0)
    rows = out.contiguous()
    _kernels.gather(table._packed, index, rows.view(len(index), table.shape[1]))
    if rows is not out:
        out.copy_(rows)


def _trace_embedding(table: BlockTensor, index: Tensor) -> Tensor:
    return torch.ops.blocktensor.embedding.default(index, *operand(table))


_EMBEDDING = TABLE.op("embedding", _embedding_meta, _embedding_kernel, _trace_embedding)


@TABLE.handles("kernel", aten.embedding.default)
def _embedding(func: OpOverload, table: Tensor, index: Tensor, *for_backward: Any) -> Call:
    return Call(_EMBEDDING, (table, index))
