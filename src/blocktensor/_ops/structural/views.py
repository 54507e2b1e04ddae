"""Views. torch works out the new size, strides and offset, and the view shares its base's holder."""

from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ..._errors import ArgumentTypeError
from ..._tensor import BlockTensor
from ..._torch import OpOverload
from ..outputs import reallocate
from ..registry import aten, overloads, require, warn_if_larger_than_dense
from ..table import Table

TABLE = Table()

_CUTS_AND_PERMUTATIONS = (
    *(getattr(aten, name).default for name in ("alias", "detach", "expand", "lift_fresh", "permute", "t", "unsqueeze")),
    *(aten.select.int, aten.split.Tensor, aten.split_with_sizes.default, aten.transpose.int, aten.unbind.int),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
    *(aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default),
)
_REGRIDDING = ("_reshape_alias", "_unsafe_view", "as_strided", "diagonal", "unfold", "view")
_IN_PLACE = (
    *(getattr(aten, name).default for name in ("as_strided_", "t_", "transpose_", "unsqueeze_")),
    *(aten.squeeze_.default, aten.squeeze_.dim, aten.squeeze_.dims),
)


def _adopt(plain: Tensor, base: BlockTensor) -> BlockTensor:
    tensor = _torch.retype(BlockTensor, plain)
    tensor._holder = base._holder
    return tensor


@TABLE.handles("view", *_CUTS_AND_PERMUTATIONS)
def view(func: OpOverload, base: BlockTensor, *args: Any, **kwargs: Any) -> Any:
    with _torch.without_dispatch():
        result = func(base, *args, **kwargs)
        return _adopt(result, base) if isinstance(result, Tensor) else [_adopt(piece, base) for piece in result]


@TABLE.handles("view", *(getattr(aten, name).default for name in _REGRIDDING))
def _regridding_view(func: OpOverload, base: BlockTensor, *args: Any, **kwargs: Any) -> BlockTensor:
    result = view(func, base, *args, **kwargs)
    warn_if_larger_than_dense(_torch.op_name(func), result, [base])
    return result


@TABLE.handles("view", aten.slice.Tensor)
def _slice(func: OpOverload, base: BlockTensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    if step != 1:
        return _regridding_view(func, base, dim, start, end, step)
    with _torch.without_dispatch():
        return _adopt(func(base, dim, start, end), base)


@TABLE.handles("view", aten.view.dtype)
def _view_dtype(func: OpOverload, base: BlockTensor, dtype: torch.dtype) -> BlockTensor:
    if dtype != base.dtype:
        raise ArgumentTypeError(
            f"view: a quantized tensor has no {base.dtype} memory to read as {dtype}; use .codes, or dequantize() first"
        )
    return view(aten.alias.default, base)


@TABLE.handles("view", *_IN_PLACE)
def _restride(func: OpOverload, tensor: BlockTensor, *args: Any, **kwargs: Any) -> BlockTensor:
    with _torch.without_dispatch():
        func(tensor, *args, **kwargs)
    tensor._forget_geometry()
    return tensor


@TABLE.handles("view", aten.resize_.default, aten.resize_as_.default)
def _resize(func: OpOverload, tensor: Tensor, size: Any, memory_format: torch.memory_format | None = None) -> Tensor:
    size = tuple(size.shape if isinstance(size, Tensor) else size)
    if not isinstance(tensor, BlockTensor):
        return tensor.resize_(size, memory_format=memory_format)
    wanted = torch.empty(size, dtype=tensor.dtype, device="meta", memory_format=memory_format)
    if tensor.numel() == 0:
        reallocate("resize_", tensor, size)
    elif tensor.shape != size or memory_format is not None:
        room = torch.Size(tensor._holder.packed.layout.shape).numel() - tensor.storage_offset()
        require(wanted.numel() <= room, "resize_", f"a quantized tensor cannot grow to {size} in place; use cat or pad")
        _restride(aten.as_strided_.default, tensor, size, wanted.stride())
    return tensor


def _register_copying_forms() -> None:
    """`slice_copy` and its kin: the view, and then a copy of it."""
    for op in (
        *_CUTS_AND_PERMUTATIONS,
        aten.slice.Tensor,
        aten.narrow.default,
        *(overloads(name)[0] for name in _REGRIDDING),
    ):
        for twin in overloads(f"{_torch.op_name(op)}_copy"):
            if [spec.type for spec in _torch.arguments(twin)] == [spec.type for spec in _torch.arguments(op)]:
                TABLE.handles("lossless copy", twin)(lambda func, *args, op=op, **kwargs: _copies(op(*args, **kwargs)))


def _copies(views: Any) -> Any:
    return (
        views.clone(memory_format=torch.contiguous_format) if isinstance(views, Tensor) else list(map(_copies, views))
    )


_register_copying_forms()
VIEWS = {op: TABLE.handlers[op].function for op in (*_CUTS_AND_PERMUTATIONS, aten.slice.Tensor)}
