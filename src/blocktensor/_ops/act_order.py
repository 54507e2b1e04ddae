"""The ops that keep an act-order weight at its packed size: views, copies, concatenation, `dequantize` and matmuls.

Each handler returns NotImplemented for what it cannot do on the sorted data. That call, and every other op, runs on the
exact copy with a scale for each element.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _torch
from .._grid.refine import refines
from .._packed import Layout, Packed
from .._packed.bits import raw
from .._packed.blocks import resample
from .._tensor import BlockTensor
from .._tensor.act_order import (
    ORDER_DTYPE,
    ActOrderTensor,
    Sorted,
    adopt,
    inverse,
    refuse_write,
    sorted_form,
    take_columns,
)
from .._tensor.core import has_values, wrap
from .._torch import OpOverload
from . import dispatch
from .fallback import map_quantized
from .functions import call_function, check_not_temporary
from .registry import aten, warn_if_larger_than_dense, written_tensors
from .table import INSTALLED, Table

TABLE = Table()


def call_op(func: OpOverload, types: Sequence[type], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    is_ours = all(issubclass(kind, (BlockTensor, *_torch.TRACING_TYPES)) for kind in types)
    kind = INSTALLED.handlers[func].kind if func in INSTALLED.handlers else None
    if kind == "view" and func is not aten.view.dtype and not written_tensors(func, args, kwargs):
        return _view(func, *args, **kwargs)
    handler = _HANDLERS.get(func.name()) if is_ours else None
    if handler is not None and (result := handler(func, *args, **kwargs)) is not NotImplemented:
        return result
    if not is_ours or kind in ("view", "dense") or func.namespace == "c10d":
        return dispatch.call_op(func, types, args, kwargs)  # these read no values, or may write without saying so
    if kind is None and func.namespace == "aten" and _torch.is_composite(func):  # arrives whole under inference_mode
        return _torch.decomposition(func)(*args, **kwargs)
    if targets := [each for each in written_tensors(func, args, kwargs) if isinstance(each, ActOrderTensor)]:
        check_not_temporary(targets)
        refuse_write(_torch.op_name(func))
    result = func(*map_quantized(_plain, args), **map_quantized(_plain, kwargs))
    if kind == "lossless copy":
        warn_if_larger_than_dense(_torch.op_name(func), result, args)
    return result


def _plain(tensor: BlockTensor) -> BlockTensor:
    return tensor._plain() if isinstance(tensor, ActOrderTensor) else tensor


def _dense(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if isinstance(tensor, BlockTensor) else tensor


def _view(func: OpOverload, base: ActOrderTensor, *args: Any, **kwargs: Any) -> Any:
    with _torch.without_dispatch():
        result = func(base, *args, **kwargs)
        views = [_torch.retype(ActOrderTensor, each) for each in ([result] if isinstance(result, Tensor) else result)]
    views = [adopt(view, base) for view in views]
    return views[0] if isinstance(result, Tensor) else views


def _copy(func: OpOverload, tensor: Tensor, **options: Any) -> Any:
    form, wanted = sorted_form(tensor), options.get("memory_format")
    if form is None or (form.is_transposed and wanted not in (None, torch.preserve_format)):
        return NotImplemented
    if not isinstance(weight := func(form.weight, **options), BlockTensor):
        return NotImplemented
    order = form.order.to(weight.device, memory_format=torch.contiguous_format, copy=True)
    return Sorted(weight, order, form.is_transposed).tensor()


def _dequantize(func: OpOverload, tensor: Tensor, *dtype: torch.dtype) -> Any:
    if (form := sorted_form(tensor)) is None:
        return NotImplemented
    values = take_columns(func(form.weight, *dtype), inverse(form.order))
    return values.mT if form.is_transposed else values


def _same_order(a: Tensor, b: Tensor) -> bool:
    return a is b or (has_values(a) and a.device == b.device and torch.equal(a, b))


def _copy_into(func: OpOverload, target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    """The target keeps its order, unless it is a whole base and the source has another."""
    if (form := sorted_form(target)) is None:
        return NotImplemented
    check_not_temporary([target])
    source = source.to(target.device).expand(target.shape)
    theirs, is_whole = sorted_form(source), form.weight.shape == form.weight._holder.packed.layout.shape
    if theirs is not None and theirs.is_transposed == form.is_transposed:
        if _same_order(form.order, theirs.order):
            form.weight.copy_(theirs.weight)
            return target
        if is_whole:
            form.weight.copy_(theirs.weight)
            form.order.copy_(theirs.order)
            return target
    rows = source.mT if form.is_transposed else source
    if form.order.ndim == 1:
        rows = rows.index_select(1, form.order)
    else:
        rows = torch.stack([each.index_select(1, order) for each, order in zip(rows, form.order, strict=True)])
    form.weight.copy_(_coarsened(rows, form.weight._layout) if isinstance(rows, BlockTensor) else rows)
    return target


def _coarsened(tensor: BlockTensor, like: Layout) -> BlockTensor:
    """The tensor on the grids of `like`, if its scales allow that.

    They do when an act-order weight comes back with a scale for each element, as it does from a collective.
    """
    packed, old = tensor._packed, tensor._layout
    if old.format != like.format or not has_values(tensor):
        return tensor
    new = old._replace(grid=like.grid, outer_grid=like.outer_grid)
    parts = {name: resample(part, old.grid_of(name), new.grid_of(name)) for name, part in packed.parts.items()}
    for name, part in packed.parts.items():
        fine, coarse = old.grid_of(name), new.grid_of(name)
        if not all(map(refines, fine, coarse)) or not torch.equal(raw(resample(parts[name], coarse, fine)), raw(part)):
            return tensor
    return wrap(Packed(new, packed.codes, parts), tensor.dtype)


def _rows_of(tensor: Tensor) -> Sorted | None:
    """As `sorted_form`, without transposes. An ordinary quantized tensor counts as one that is sorted already."""
    if type(tensor) is BlockTensor and tensor.ndim in (2, 3) and tensor._layout.dim == tensor.ndim - 1:
        order = torch.arange(tensor.shape[-1], dtype=ORDER_DTYPE, device=tensor.device)
        return Sorted(tensor, order.expand(*tensor.shape[:-2], -1))
    form = sorted_form(tensor)
    return None if form is None or form.is_transposed else form


def _cat(func: OpOverload, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    """Rows with one order, such as those of q, k and v, or experts with any orders."""
    forms = [form for tensor in tensors if (form := _rows_of(tensor)) is not None]
    if len(forms) < len(tensors) or len({(form.weight.ndim, form.weight.shape[-1]) for form in forms}) > 1:
        return NotImplemented
    rank, order = forms[0].weight.ndim, forms[0].order
    if rank == 3 and dim in (0, -3):
        order = torch.cat([form.order for form in forms])
    elif dim in (-2, rank - 2) and all(_same_order(order, form.order) for form in forms[1:]):
        order = order.clone(memory_format=torch.contiguous_format)
    else:
        return NotImplemented
    weight = func([form.weight for form in forms], dim)
    return Sorted(weight, order).tensor() if isinstance(weight, BlockTensor) else NotImplemented


def _stack(func: OpOverload, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    if dim not in (0, -3) or any(tensor.ndim != 2 for tensor in tensors):
        return NotImplemented
    return _cat(aten.cat.default, [tensor.unsqueeze(0) for tensor in tensors])


def _index(func: OpOverload, tensor: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """A choice of rows, or of experts."""
    form = sorted_form(tensor)
    if form is None or len(indices) != 1 or indices[0] is None or indices[0].ndim != 1:
        return NotImplemented
    if form.order.ndim == 2:
        return Sorted(func(form.weight, indices), form.order[indices[0]], form.is_transposed).tensor()
    return NotImplemented if form.is_transposed else Sorted(func(form.weight, indices), form.order.clone()).tensor()


def _product(func: OpOverload, *operands: Tensor, **options: Any) -> Any:
    """If the columns are contracted, the other operand is permuted. Otherwise, as in backward, the result is."""
    *bias, a, b = operands
    rank = 3 if func is aten.bmm.default else 2
    if (a.ndim, b.ndim) != (rank, rank) or a.shape[-1] != b.shape[-2] or a.shape[:-2] != b.shape[:-2]:
        return NotImplemented
    if (form := sorted_form(b)) is None:
        return _product(func, b.mT, a.mT).mT.contiguous() if sorted_form(a) and not bias else NotImplemented
    if form.is_transposed:
        return func(*bias, take_columns(_dense(a), form.order), form.weight.mT, **options)
    return NotImplemented if bias else take_columns(func(a, form.weight), inverse(form.order))


def _grouped_mm(func: OpOverload, a: Tensor, b: Tensor, offs: Tensor | None = None, *more: Any, **options: Any) -> Any:
    form = sorted_form(b)
    if form is None or offs is None or any(each is not None for each in (*more, *options.values())):
        return NotImplemented
    if (a.ndim, b.ndim) != (2, 3) or a.shape[1] != b.shape[1] or offs.shape != b.shape[:1] or not len(b):
        return NotImplemented
    rows = torch.arange(len(a), dtype=offs.dtype, device=offs.device)
    experts = torch.searchsorted(offs, rows, right=True).clamp(max=len(b) - 1)
    if form.is_transposed:
        return func(_dense(a).gather(1, form.order[experts].long()), form.weight.mT, offs)
    return func(a, form.weight, offs).gather(1, inverse(form.order)[experts])


def _linear(input: Any, weight: Any, bias: Any = None, out: Any = None) -> Any:
    """The short way, which reaches that of the sorted weight."""
    form = sorted_form(weight)
    if form is None or form.is_transposed or out is not None or not _torch.in_plain_eager_mode():
        return NotImplemented
    is_plain = type(input) in (Tensor, BlockTensor) and input.layout is torch.strided and not input.is_nested
    if not is_plain or input.shape[-1:] != form.order.shape or (weight.requires_grad and torch.is_grad_enabled()):
        return NotImplemented
    return call_function(F.linear, (take_columns(_dense(input), form.order), form.weight, bias), {})


# By name, since our own op is not defined yet.
_HANDLERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("aten::clone", "aten::_to_copy", "aten::empty_like"), _copy),
    **dict.fromkeys(("aten::dequantize.self", "blocktensor::dequantize"), _dequantize),
    **dict.fromkeys(("aten::mm", "aten::addmm", "aten::bmm"), _product),
    "aten::copy_": _copy_into,
    "aten::cat": _cat,
    "aten::stack": _stack,
    "aten::index.Tensor": _index,
    "aten::_grouped_mm": _grouped_mm,
}
TABLE.shortcut(F.linear, _linear)
