"""Weights whose groups are scattered over the columns, as GPTQ's act-order (`desc_act`) leaves them.

A grid describes such a weight only with a scale for each element, which is several times its packed size. So the
weight is stored with its columns sorted by group, next to that permutation, and a matmul permutes its input instead.
`_ops/act_order.py` has the ops that work on the sorted data. All other code sees an ordinary `BlockTensor` with a scale
for each element, which is built whenever it is read.

Pickles name `load_tensor` in this module, so it may not move.
"""

import copy
import hashlib
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
from torch import Tensor

from .. import _torch
from .._errors import ArgumentTypeError
from .._formats import Format
from .._grid import Axis
from .._grid.strided import Geometry
from .._packed import Layout, Packed
from .._packed.blocks import resample
from .._packed.views import view_layout
from .core import BlockTensor, Holder, attach, has_values, relabel, wrap

ORDER_DTYPE = torch.int32
_VERSION = 2  # of pickles
_OWN_ATTRIBUTES = ("_sorted", "_order", "_holder", "_known_geometry", "_sorted_form")


class Sorted(NamedTuple):
    """Whole rows of one matrix or of a stack. Column `j` of `weight` is column `order[..., j]` of the real weight."""

    weight: BlockTensor  # [out, in] or [experts, out, in]
    order: Tensor  # [in] or [experts, in]
    is_transposed: bool = False  # whether the real weight is [..., in, out]

    @property
    def layout(self) -> Layout:
        """The layout of the sorted data, with the dims of the real weight."""
        *batch, rows, columns = range(self.weight.ndim)
        return self.weight._layout.permute([*batch, columns, rows]) if self.is_transposed else self.weight._layout

    def tensor(self) -> "ActOrderTensor":
        """The real weight. It shares the data, but autograd does not know it as a view."""
        weight = wrap(self.weight._packed, self.weight.dtype)
        return from_sorted(_at(weight, _swapped(weight._geometry)) if self.is_transposed else weight, self.order)


def refuse_write(op: str) -> NoReturn:
    raise ArgumentTypeError(
        f"{op}: an act-order weight is stored with sorted columns, so only copy_ into whole rows can change it; "
        "write to the result of dequantize() or quantize()"
    )


def unsorted_layout(layout: Layout) -> Layout:
    """The layout that holds the columns of `layout` in any order."""
    return layout.regrid(
        lambda grid: [Axis(axis.size, 1) if dim == layout.dim else axis for dim, axis in enumerate(grid)]
    )._replace(start=0)


def inverse(order: Tensor) -> Tensor:
    return order.argsort(-1)


def take_columns(values: Tensor, order: Tensor) -> Tensor:
    """Permute the last dim of a dense tensor. A matrix of orders has a row for each matrix of `values`."""
    index = order.long()
    return values.gather(-1, (index if index.ndim == 1 else index[:, None]).expand(values.shape))


def check_order(op: str, order: Tensor, shape: tuple[int, ...]) -> None:
    """Check an order from a file against the shape of the sorted weight."""
    if len(shape) not in (2, 3) or (order.dtype, order.shape) != (ORDER_DTYPE, (*shape[:-2], shape[-1])):
        raise ValueError(f"{op}: its column order does not fit the shape {list(shape)}; save the tensor again")
    if has_values(order) and not bool(
        (order.sort().values == torch.arange(shape[-1], dtype=ORDER_DTYPE, device=order.device)).all()
    ):
        raise ValueError(f"{op}: its column order is not a permutation; save the tensor again")


def _unsorted(packed: Packed, order: Tensor) -> Packed:
    layout, places = unsorted_layout(packed.layout), inverse(order)
    parts = {
        name: take_columns(resample(part, packed.layout.grid_of(name), layout.grid_of(name)), places)
        for name, part in packed.parts.items()
    }
    return Packed.from_codes(layout, take_columns(packed.unpack(), places), parts)


class _Unsorted(Holder):
    """Stands in for the holder. Its data is a temporary copy, so it refuses writes, all of which take the lock."""

    def __init__(self, inner: Holder, order: Tensor) -> None:
        self._inner, self._order, self.serial = inner, order, inner.serial

    @property
    def packed(self) -> Packed:  # type: ignore[override]
        return _unsorted(self._inner.packed, self._order)

    @property
    def lock(self) -> NoReturn:
        refuse_write("write")


class ActOrderTensor(BlockTensor):
    """A `BlockTensor` whose base is stored with sorted columns. Its views share that base, as any views do."""

    _sorted: BlockTensor  # has the size, strides, offset and dtype of this tensor, but lies in the sorted base
    _order: Tensor  # of the whole base

    _call_op: ClassVar[Callable[..., Any]]  # set by `blocktensor._install`

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with _torch.without_torch_function():
            return ActOrderTensor._call_op(func, types, args, kwargs or {})

    @cached_property
    def _holder(self) -> Holder:  # type: ignore[override]
        return _Unsorted(self._sorted._holder, self._order)

    @cached_property
    def _sorted_form(self) -> Sorted | None:
        if self._sorted.ndim not in (2, 3):
            return None
        view, shape = self._geometry, self._sorted._holder.packed.layout.shape
        if (order := _order_of_rows(view, shape, self._order)) is not None:
            return Sorted(self._sorted, order)
        if (order := _order_of_rows(_swapped(view), shape, self._order)) is not None:
            return Sorted(_at(self._sorted, _swapped(view)), order, is_transposed=True)
        return None

    @property
    def _layout(self) -> Layout:
        return view_layout(unsorted_layout(self._sorted._holder.packed.layout), self._geometry)

    @property
    def _packed(self) -> Packed:
        return self._plain()._packed

    def _plain(self) -> BlockTensor:
        """A copy with a scale for each element. Only the rows or the experts that this view touches are unsorted."""
        packed, order, view = self._sorted._holder.packed, self._order, self._geometry
        shape, offset = packed.layout.shape, view.offset
        if 0 not in view.size:
            box = [*view.hull(shape)[:-1], (0, shape[-1])]
            packed, offset = packed.cut(box), offset - Geometry.row_major(shape).cut(box).offset
            order = order if order.ndim == 1 else order.narrow(0, *box[0])
        rank = self._sorted.ndim
        return attach(Holder(_unsorted(packed, order)), view.size[:rank], view.stride[:rank], offset, self.dtype)

    def _rebind(self, source: BlockTensor) -> None:
        for name in _OWN_ATTRIBUTES:
            vars(self).pop(name, None)
        if isinstance(source, ActOrderTensor):
            _torch.set_data(self, source)
            self._sorted, self._order = source._sorted, source._order
        else:
            self.__class__ = BlockTensor  # type: ignore[assignment]
            self._rebind(source)

    def _forget_geometry(self) -> None:
        super()._forget_geometry()
        vars(self).pop("_sorted_form", None)
        adopt(self, self)

    @property
    def format(self) -> Format:
        return self._sorted.format

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        form = self._sorted_form
        return self._layout.nbytes if form is None else form.weight.nbytes + form.order.nbytes

    def data_ptr(self) -> int:
        return self._sorted.data_ptr()

    def share_memory_(self) -> BlockTensor:
        self._sorted.share_memory_()
        self._order.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self._sorted.is_shared()

    def __repr__(self) -> str:  # type: ignore[override]
        return re.sub(r"nbytes=\d+", f"act_order=True, nbytes={self.nbytes}", super().__repr__())

    def __reduce_ex__(self, protocol: object = None) -> tuple[Any, ...]:
        attributes = {name: value for name, value in vars(self).items() if name not in _OWN_ATTRIBUTES}
        return load_tensor, (_VERSION, self._sorted, self._order, self.requires_grad, attributes)

    def __deepcopy__(self, memo: dict[int, Any]) -> BlockTensor:
        if not self.is_leaf:
            return super().__deepcopy__(memo)  # which raises
        duplicate = memo[id(self)] = load_tensor(*copy.deepcopy(self.__reduce_ex__()[1], memo))
        if self.grad is not None and not _torch.is_parameter(self):
            duplicate.grad = copy.deepcopy(self.grad, memo)
        return duplicate

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["_sorted", "_order"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Any], context: Any, size: Any, stride: Any) -> BlockTensor:
        return from_sorted(inner["_sorted"], inner["_order"])

    def _stable_hash_for_caching(self) -> str:
        key = (self._sorted._stable_hash_for_caching(), self._order.stride(), self.requires_grad)
        return hashlib.sha256(repr(key).encode()).hexdigest()


def _swapped(view: Geometry) -> Geometry:
    size, stride, offset = view
    return Geometry((*size[:-2], size[-1], size[-2]), (*stride[:-2], stride[-1], stride[-2]), offset)


def _at(tensor: BlockTensor, view: Geometry) -> BlockTensor:
    return attach(tensor._holder, *view, tensor.dtype)


def _order_of_rows(view: Geometry, shape: tuple[int, ...], order: Tensor) -> Tensor | None:
    """The order of a view of rank 2 or 3, if each of its matrices consists of whole rows of one matrix of the base."""
    *steps, _ = (stride if size > 1 else 0 for size, stride in zip(view.size, view.stride, strict=True))
    columns, matrix = shape[-1], shape[-2] * shape[-1]
    if (view.size[-1], view.stride[-1]) != (columns, 1) or any(each % columns for each in (*steps, view.offset)):
        return None
    if order.ndim == 1:
        return order if len(steps) == 1 else order.expand(view.size[0], columns)
    if 0 in view.size or view.offset % matrix + (view.size[-2] - 1) * steps[-1] >= matrix:
        return None
    first = view.offset // matrix
    if len(steps) == 1:
        return order[first]
    if steps[0] % matrix:
        return None
    return (
        order[first :: steps[0] // matrix][: view.size[0]] if steps[0] else order[first].expand(view.size[0], columns)
    )


def sorted_form(tensor: object) -> Sorted | None:
    """The sorted data of an act-order tensor. It is None for a view that cuts its rows, and for any other tensor."""
    return tensor._sorted_form if isinstance(tensor, ActOrderTensor) else None


def from_sorted(alias: BlockTensor, order: Tensor) -> ActOrderTensor:
    """The act-order tensor that lies where `alias` does in its base. That base is packed along its last dim."""
    extent = torch.Size(alias._holder.packed.layout.shape).numel()
    size, stride, offset = alias._geometry
    rank = alias.ndim
    tensor = _torch.make_wrapper(ActOrderTensor, size[:rank], stride[:rank], offset, extent, alias.dtype, alias.device)
    tensor._sorted, tensor._order = alias, order
    return tensor


def adopt(view: ActOrderTensor, base: ActOrderTensor) -> ActOrderTensor:
    """Give `view`, which torch has made from the sizes and strides of `base`, the data of `base`."""
    (size, stride, offset), rank = view._geometry, view.ndim
    view._sorted, view._order = (
        attach(base._sorted._holder, size[:rank], stride[:rank], offset, view.dtype),
        base._order,
    )
    return view


def relabel_any(tensor: BlockTensor, dtype: torch.dtype) -> BlockTensor:
    """As `relabel`, for a tensor that may be act-order."""
    if isinstance(tensor, ActOrderTensor):
        return from_sorted(relabel(tensor._sorted, dtype), tensor._order)
    return relabel(tensor, dtype)


def load_tensor(version: object, *fields: Any) -> ActOrderTensor:
    op = "loading a BlockTensor"
    if version != _VERSION:
        raise ValueError(f"{op}: it was stored in version {version!r}, which this release lacks; upgrade blocktensor")
    alias, order, requires_grad, attributes = fields
    if (
        type(alias) is not BlockTensor
        or type(order) is not Tensor
        or (layout := alias._holder.packed.layout).dim != len(layout.grid) - 1
        or any(hasattr(ActOrderTensor, name) or name in _OWN_ATTRIBUTES for name in attributes)
    ):
        raise ValueError(f"{op}: its sorted data or its attributes are damaged; save the tensor again")
    check_order(op, order, layout.shape)
    tensor = from_sorted(alias, order)
    vars(tensor).update(attributes)
    tensor.requires_grad_(bool(requires_grad))
    return tensor
