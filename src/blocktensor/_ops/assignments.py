"""In-place ops that set values instead of computing them: `copy_`, `fill_` and writes at chosen places."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._grid.strided import Geometry
from .._kernels import Packed
from .._kernels.bits import raw
from .._kernels.blocks import spread
from .._tensor import BlockTensor
from .._tensor.core import has_values
from .._tensor.declare import Op, Result
from .._tensor.outputs import DEQUANTIZE, assign, check_overlap
from .._tensor.pieces import PIECE, unit_grid, window
from .._tensor.writes import check_writable, write, write_computed
from .._torch import OpOverload
from .fallback import densify
from .pads import extend
from .registry import aten, bind, handles, overloads


@handles("write", aten.copy_.default)
def _copy(func: OpOverload, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return _assign("copy_", target, source)


def _assign(op: str, target: Tensor, source: Tensor) -> Tensor:
    check_writable(op, target)
    check_overlap(op, target, source)
    source = source.to(target.device).expand(target.shape)
    if isinstance(target, BlockTensor) and isinstance(source, BlockTensor):
        if source._holder is target._holder and source._geometry == target._geometry:
            return target
        if (
            target._holder.unpadded is not None
            and source.format == target.format
            and _fills_padded_buffer(target, source)
        ):
            return target
    elif isinstance(target, BlockTensor) and target.numel() > PIECE and has_values(target):
        write_computed(op, target, lambda box: window(source, box).to(target.dtype))
        return target
    assign(op, target, source)
    return target


def _fills_padded_buffer(target: BlockTensor, source: BlockTensor) -> bool:
    """FSDP copies a shard into the corner of a larger buffer of zeros. The buffer takes the shard's grid."""
    holder = target._holder
    shape = holder.packed.layout.shape
    if any(holder.unpadded or ()) or target._geometry[1:] != Geometry.row_major(shape)[1:] or not source.numel():
        return False
    holder.packed, holder.unpadded = extend(source, shape)._packed.clone(), None
    return True


@handles("write", aten.fill_.Scalar, aten.fill_.Tensor, aten.zero_.default)
def _fill(func: OpOverload, target: Tensor, value: Any = 0) -> Any:
    if not isinstance(target, BlockTensor):
        return NotImplemented
    # Filling is the one write that torch allows on an expanded tensor.
    distinct = target[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in target.stride())]
    _assign(_torch.op_name(func), distinct, torch.empty((), dtype=target.dtype, device=target.device).fill_(value))
    return target


def _spread_meta(source: BlockTensor, shape: Sequence[int], indices: Sequence[Tensor | None]) -> Result:
    layout = source._layout.regrid(lambda _: unit_grid(tuple(map(int, shape))))._replace(dim=len(shape) - 1, start=0)
    return Result(shape, source.dtype, layout, args=(source, indices))


def _spread_kernel(source: BlockTensor, indices: Sequence[Tensor | None], out: Packed) -> None:
    def put(values: Tensor) -> Tensor:
        values = values.expand(packed.layout.shape).reshape(source.shape)
        return aten.index_put_(values.new_zeros(out.layout.shape), list(indices), values)

    packed = source._packed
    out.store(put(packed.unpack()))
    for name, part in packed.parts.items():
        out.parts[name].copy_(put(spread(part, packed.layout.grid_of(name))))


# Quantized values at their places in a tensor that has a scale per element.
_SPREAD = Op("index_put", _spread_meta, _spread_kernel)

_SCATTERS = (
    *("_index_put_impl_", "index_add_", "index_copy_", "index_fill_", "index_put_", "index_reduce_"),
    *("masked_fill_", "masked_scatter_", "put_", "scatter_", "scatter_add_", "scatter_reduce_"),
)
_VALUE_ARGUMENTS = ("source", "src", "value", "values")


def _is_dispatched(op: OpOverload) -> bool:
    return "name" not in op.name().lower() and "hacked" not in op.name()


@handles("write", *(op for name in _SCATTERS for op in overloads(name) if _is_dispatched(op)))
def _scatter(func: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Only the places that the op names are written, so all other elements keep their bits."""
    name, named, target = _torch.op_name(func), bind(func, args, kwargs), args[0]
    if not isinstance(target, BlockTensor):
        return NotImplemented
    value_name = next(name for name in _VALUE_ARGUMENTS if name in named)
    value = named[value_name]
    rest = {key: densify(item) for key, item in named.items() if key != "self"}
    result = func(DEQUANTIZE(target, target.dtype), **rest)
    # NaN goes through every kind of scatter and reduction, so it marks the places written.
    marker = torch.full_like(value, math.nan, dtype=target.dtype) if isinstance(value, Tensor) else math.nan
    written = func(torch.zeros_like(result), **{**rest, value_name: marker}).isnan()

    moves_bits = (
        isinstance(value, BlockTensor) and value.format == target.format and target.ndim and not named.get("accumulate")
    )
    if moves_bits and "indices" in named:
        result = _SPREAD(value, target.shape, named["indices"])
    elif moves_bits and name == "index_copy_":
        result = _SPREAD(value, target.shape, [None] * (named["dim"] % target.ndim) + [named["index"]])
    write(name, target, result, written)
    return target


@handles("write", aten.tril_.default, aten.triu_.default, aten.embedding_renorm_.default)
def _edit(func: OpOverload, target: BlockTensor, *args: Any) -> Any:
    write_changes(_torch.op_name(func), target, func(densify(target), *args))
    return target


def write_changes(op: str, target: BlockTensor, edited: Tensor) -> None:
    """For ops that leave most elements as they are. Those must not be rounded again."""
    write(op, target, edited, raw(edited) != raw(densify(target)))
