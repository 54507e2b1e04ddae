"""In-place writes at chosen places: by index, as `index_put_` and `scatter_`, or by mask, as `masked_fill_`.

Only the places that the op names are written, so all other elements keep their bits. A call is first restated as
`Places`, which costs time and memory only for what it touches. Calls that this cannot express, among them all those
that torch would refuse, run torch's own op on the dequantized tensor.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import _torch
from ..._grid import Box, pieces
from ..._grid.axis import Indices
from ..._packed import Packed
from ..._packed.bits import raw
from ..._packed.blocks import spread, window
from ..._tensor import BlockTensor
from ..._tensor.core import has_values
from ..._torch import OpOverload
from ..declare import Result, tensors_in
from ..fallback import densify
from ..outputs import DEQUANTIZE
from ..registry import aten, bind, overloads
from ..structural.takes import checked_positions, integer_indices, take_flat
from ..table import Table
from ..writes.apply import check_writable, write, write_at, write_masked
from ..writes.placing import Combine, is_sparse, loose_dims

TABLE = Table()

_INDEX_DTYPES = (torch.int32, torch.int64)
_VALUE_ARGUMENTS = ("source", "src", "value", "values")
_REDUCTIONS = {"add": "sum", "multiply": "prod"} | {name: name for name in ("sum", "prod", "mean", "amax", "amin")}
Arguments = dict[str, Any]


class Places(NamedTuple):
    """`target[index] = source`, or with `combine`, a reduction of the source into those places."""

    index: dict[int, Tensor]  # type: ignore[assignment]  # by dim of the target; they broadcast together
    source: Tensor  # has the dims of the indices, and then the target's other dims
    combine: Combine | None = None
    wraps: bool = False  # whether negative indices count from the end


def _reducer(reduction: str, include_self: bool = True) -> Combine:
    def combine(values: Tensor, rows: Tensor, source: Tensor) -> None:
        index = rows.view(-1, *[1] * (source.ndim - 1)).expand(source.shape)
        values.scatter_reduce_(0, index, source, _REDUCTIONS[reduction], include_self=include_self)

    return combine


def _adder(alpha: float = 1) -> Combine:
    return lambda values, rows, source: values.index_add_(0, rows, source, alpha=alpha)


def constant_for(target: BlockTensor, value: Any) -> Tensor | None:
    """A number or a 0-d tensor as a 0-d tensor that can be written into `target`."""
    if isinstance(value, Tensor) and value.ndim:
        return None
    if isinstance(value, BlockTensor) and value.format == target.format:
        return value
    return torch.empty((), dtype=target.dtype, device=target.device).fill_(densify(value))


def _is_dim(dim: int, target: Tensor) -> bool:
    return -target.ndim <= dim < target.ndim


def _along_dim(name: str, target: BlockTensor, named: Arguments) -> Places | None:
    """`index_copy_`, `index_add_`, `index_reduce_` and `index_fill_`."""
    index, dim = named["index"], named["dim"]
    dtypes = _INDEX_DTYPES if name in ("index_add_", "index_reduce_") else (torch.int64,)
    if not _is_dim(dim, target) or index.ndim > 1 or index.dtype not in dtypes:
        return None
    dim, index = dim % target.ndim, index.reshape(-1)
    shape = (len(index), *target.shape[:dim], *target.shape[dim + 1 :])
    if name == "index_fill_":
        value = constant_for(target, named["value"])
        return None if value is None else Places({dim: index}, value.expand(shape), wraps=True)
    source = named["source"]
    if source.ndim != target.ndim or source.dtype != target.dtype or (source := source.movedim(dim, 0)).shape != shape:
        return None
    if name == "index_reduce_":
        is_known = named["reduce"] in ("prod", "mean", "amax", "amin")
        return Places({dim: index}, source, _reducer(named["reduce"], named["include_self"])) if is_known else None
    return Places({dim: index}, source, _adder(named["alpha"]) if name == "index_add_" else None)


def _scattered(name: str, target: BlockTensor, named: Arguments) -> Places | None:
    """`scatter_`, `scatter_add_` and `scatter_reduce_`."""
    index, dim, reduction = named["index"], named["dim"], "add" if name == "scatter_add_" else named.get("reduce")
    source = named["src"] if "src" in named else constant_for(target, named["value"])
    if source is None or not _is_dim(dim, target) or index.ndim != target.ndim or index.dtype not in _INDEX_DTYPES:
        return None
    dim, source = dim % target.ndim, source if "src" in named else source.expand(index.shape)
    is_sound = (
        source.dtype == target.dtype
        and source.ndim == target.ndim
        and all(size <= source.shape[d] and (d == dim or size <= target.shape[d]) for d, size in enumerate(index.shape))
        and (
            reduction is None
            or (reduction in _REDUCTIONS and (reduction in ("add", "multiply")) != (name == "scatter_reduce_"))
        )
    )
    if not is_sound:
        return None
    coordinates = {
        d: torch.arange(size, dtype=torch.int64, device=index.device).view(-1, *[1] * (index.ndim - 1 - d))
        for d, size in enumerate(index.shape)
    }
    combine = _reducer(reduction, named.get("include_self", True)) if reduction else None
    return Places(coordinates | {dim: index}, window(source, [(0, size) for size in index.shape]), combine)


def _put(name: str, target: BlockTensor, named: Arguments) -> Places | None:
    index, source = named["index"], named["source"]
    if index.dtype != torch.int64 or index.numel() != source.numel() or source.dtype != target.dtype:
        return None
    # The first coordinate is left as it comes, so that it is out of range if the flat index is.
    flat, coordinates = index.reshape(source.shape), {}
    for dim in range(target.ndim - 1, 0, -1):
        coordinates[dim], flat = flat % target.shape[dim], flat // target.shape[dim]
    return Places(coordinates | {0: flat}, source, _adder() if named["accumulate"] else None, wraps=True)


def _indexed(name: str, target: BlockTensor, named: Arguments) -> Places | None:
    """`index_put_`, which is what `target[...] = values` calls."""
    index, values = integer_indices(target, named["indices"]), named["values"]
    if not index or values.dtype != target.dtype:
        return None
    dims, others = list(index), [size for dim, size in enumerate(target.shape) if dim not in index]
    # As in NumPy, the index's dims take the place of the indexed ones if those are adjacent, and come first otherwise.
    first = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    try:
        lead = _index_shape(index)
        shape = (*others[:first], *lead, *others[first:])
        if np.broadcast_shapes(tuple(map(int, values.shape)), shape) != shape:
            return None
    except ValueError:
        return None
    source = values.expand(shape).movedim(list(range(first, first + len(lead))), list(range(len(lead))))
    return Places(index, source, _adder() if named["accumulate"] else None, wraps=True)


def _index_shape(index: dict[int, Tensor]) -> tuple[int, ...]:
    return np.broadcast_shapes(*(tuple(map(int, along.shape)) for along in index.values()))


_RESTATE: dict[str, Callable[[str, BlockTensor, Arguments], Places | None]] = {
    **dict.fromkeys(("index_add_", "index_copy_", "index_fill_", "index_reduce_"), _along_dim),
    **dict.fromkeys(("scatter_", "scatter_add_", "scatter_reduce_"), _scattered),
    **dict.fromkeys(("index_put_", "_index_put_impl_"), _indexed),
    "put_": _put,
}


def _moves_bits(target: BlockTensor, source: Any) -> bool:
    return isinstance(source, BlockTensor) and source.format == target.format


def _write_places(name: str, target: BlockTensor, places: Places) -> bool:
    """Returns False, with nothing written, if there are so many points that a mask over the target costs less."""
    view, shape = target._geometry, _index_shape(places.index)
    loose = loose_dims(target._holder.packed.layout.shape, view, list(places.index))
    if not is_sparse(math.prod(shape) * math.prod(view.size[dim] for dim in loose), target.numel()):
        return False
    index = {
        dim: checked_positions(name, along, target.shape[dim], None if places.wraps else 0)
        for dim, along in places.index.items()
    }
    source = places.source if _moves_bits(target, places.source) and not places.combine else _densified(places.source)
    if not shape:
        shape, source, index = (1,), source[None], {dim: along[None] for dim, along in index.items()}
    if not places.combine and len(index) == len(shape) == 1 and _is_range(*index.values()):
        ((dim, along),) = index.items()
        write(name, target.narrow(dim, int(along[0]), len(along)), source.movedim(0, dim))  # type: ignore[arg-type]
    else:
        write_at(name, target, index, shape, source, places.combine)
    return True


def _densified(source: Tensor) -> Tensor:
    """`densify`, without decoding a broadcast value more than once."""
    if not isinstance(source, BlockTensor):
        return source
    return densify(unexpanded(source)).expand(source.shape)


def unexpanded(tensor: Tensor) -> Tensor:
    return tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())]


def _is_range(positions: Indices) -> bool:
    return len(positions) == 1 or bool(np.all(np.diff(positions) == 1))


def _expanded_mask(target: Tensor, mask: Tensor) -> Tensor | None:
    fits = mask.ndim <= target.ndim and all(
        n in (1, m) for n, m in zip(mask.shape[::-1], target.shape[::-1], strict=False)
    )
    return mask.expand(target.shape) if fits and mask.dtype == torch.bool else None


def _fill_under_mask(name: str, target: BlockTensor, mask: Tensor, value: Tensor) -> None:
    # Along a dim where the mask is broadcast, whole ranges are written.
    dims = [dim for dim, stride in enumerate(mask.stride()) if stride] or [0]
    flags = mask[tuple(slice(None) if dim in dims else 0 for dim in range(mask.ndim))]
    if not (count := int(flags.count_nonzero())):
        return
    if is_sparse(count, target.numel()):
        source = value.expand(count, *(size for dim, size in enumerate(target.shape) if dim not in dims))
        if _write_places(name, target, Places(dict(zip(dims, flags.nonzero().unbind(1), strict=True)), source)):
            return
    write(name, target, value.expand(target.shape), mask)


def _scatter_under_mask(name: str, target: BlockTensor, mask: Tensor, source: Tensor, count: int) -> None:
    """Write the first `count` values of a vector, in order, where the mask is set."""
    if is_sparse(count, target.numel()):
        points = dict(enumerate(mask.nonzero().unbind(1)))
        if count == 0 or _write_places(name, target, Places(points, source[:count])):
            return
    source = source if _moves_bits(target, source) else _densified(source)
    per_row = torch.zeros(*mask.shape[:-1], 1, dtype=torch.int64, device=mask.device)
    for box in pieces.tiles(mask.shape, cost=pieces.COSTLY):
        window(per_row, box[:-1]).add_(window(mask, box).sum(-1, keepdim=True))
    before_row = per_row.flatten().cumsum(0).view(per_row.shape) - per_row

    def read(box: Box) -> tuple[Tensor, Tensor]:
        flags, before = window(mask, box), window(before_row, box[:-1]).clone()
        for left in window(mask, [*box[:-1], (0, box[-1][0])]).split(box[-1][1], -1):
            before += left.count_nonzero() if before.numel() == 1 else left.sum(-1, keepdim=True)
        at = (before + flags.cumsum(-1) - 1).clamp_(min=0)
        return (take_flat(source, at) if isinstance(source, BlockTensor) else source[at]), flags

    write_masked(name, target, read, source)


def _write_under_mask(name: str, target: BlockTensor, named: Arguments) -> bool:
    """`masked_fill_`, `masked_scatter_`, and `target[mask] = values`. Returns False for any other call."""
    value, (mask, *more) = named[_value_name(named)], named.get("indices") or [named.get("mask")]
    if mask is None or more:
        return False
    if "indices" in named:
        if mask.shape != target.shape or named["accumulate"] or value.ndim > 1 or value.dtype != target.dtype:
            return False
        value = value.reshape(()) if value.numel() == 1 else value
    if (mask := _expanded_mask(target, mask)) is None:
        return False
    if name != "masked_scatter_" and (constant := constant_for(target, value)) is not None:
        _fill_under_mask(name, target, mask, constant)
        return True
    count = int(mask.count_nonzero())
    is_enough = value.numel() >= count if name == "masked_scatter_" else value.numel() == count
    if name == "masked_fill_" or value.dtype != target.dtype or not is_enough:
        return False
    _scatter_under_mask(name, target, mask, value.reshape(-1), count)
    return True


def _value_name(named: Arguments) -> str:
    return next(name for name in _VALUE_ARGUMENTS if name in named)


def _is_dispatched(op: OpOverload) -> bool:
    return "name" not in op.name().lower() and "hacked" not in op.name()


@TABLE.handles(
    "write",
    *(op for name in (*_RESTATE, "masked_fill_", "masked_scatter_") for op in overloads(name) if _is_dispatched(op)),
)
def _scatter(func: OpOverload, *args: Any, **kwargs: Any) -> Any:
    name, named, target = _torch.op_name(func), bind(func, args, kwargs), args[0]
    if not isinstance(target, BlockTensor):
        return NotImplemented
    check_writable(name, target)
    tensors = list(tensors_in(list(named.values())))
    is_plain = target.ndim > 0 and all(tensor.numel() and tensor.layout == torch.strided for tensor in tensors)
    is_eager = is_plain and all(has_values(tensor) and tensor.device == target.device for tensor in tensors)
    if is_eager and ("mask" in named or "indices" in named) and _write_under_mask(name, target, named):
        return target
    places = _RESTATE[name](name, target, named) if is_plain and name in _RESTATE else None
    if places is not None and not places.source.numel():
        places = None
    if not (is_eager and places is not None and _write_places(name, target, places)):
        _write_through_dense(func, target, named, places)
    return target


def _write_through_dense(func: OpOverload, target: BlockTensor, named: Arguments, places: Places | None) -> None:
    """Run torch's own op, and store the places that it has written. Under tracing this is the only way."""
    name, value_name = _torch.op_name(func), _value_name(named)
    value = named[value_name]
    rest = {key: densify(item) for key, item in named.items() if key != "self"}
    result = func(DEQUANTIZE(target, target.dtype), **rest)
    # To learn which places the op writes, run it again with NaN as its source: NaN survives every reduction.
    marker = torch.full_like(value, math.nan, dtype=target.dtype) if isinstance(value, Tensor) else math.nan
    written = func(torch.zeros_like(result), **{**rest, value_name: marker}).isnan()

    is_copy = name not in ("index_add_", "scatter_add_") and not named.get("accumulate") and not named.get("reduce")
    if _moves_bits(target, value) and is_copy and value.numel() and target.numel():
        if value.numel() == 1:
            result = value.reshape(()).expand(target.shape)
        elif "indices" in named:
            result = _SPREAD(value, target.shape, named["indices"])
        elif places is not None:
            # `index_put_` wants the index's dims in the place of a single indexed dim.
            source = places.source.movedim(0, *places.index) if name == "index_copy_" else places.source
            result = _SPREAD(source, target.shape, [places.index.get(dim) for dim in range(max(places.index) + 1)])
        elif name == "masked_scatter_":
            result = take_flat(value.reshape(-1), (written.flatten().cumsum(0) - 1).clamp(min=0).view(target.shape))
    write(name, target, result, written)


def _spread_meta(source: BlockTensor, shape: Sequence[int], indices: Sequence[Tensor | None]) -> Result:
    unit = pieces.unit_grid(tuple(map(int, shape)))
    layout = source._layout.regrid(lambda _: unit)._replace(dim=len(shape) - 1, start=0)
    return Result(shape, source.dtype, layout, args=(source, indices))


def _spread_kernel(source: BlockTensor, indices: Sequence[Tensor | None], out: Packed) -> None:
    def put(values: Tensor) -> Tensor:
        values = values.expand(packed.layout.shape).reshape(source.shape)
        return aten.index_put_(values.new_zeros(out.layout.shape), list(indices), values)

    packed = source._packed
    out.store(put(packed.unpack()))
    for name, part in packed.parts.items():
        raw(out.parts[name]).copy_(put(spread(raw(part), packed.layout.grid_of(name))))


# Quantized values at their places in a tensor that has a scale per element.
_SPREAD = TABLE.op("index_put", _spread_meta, _spread_kernel)
