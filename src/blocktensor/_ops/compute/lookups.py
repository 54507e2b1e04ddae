"""Reads with a dense result that need only some of the values, or only a piece of them at a time."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import _kernels, _torch
from ..._grid import pieces
from ..._grid.axis import Indices
from ..._grid.selection import Selection
from ..._packed import places
from ..._packed.blocks import window
from ..._tensor import BlockTensor
from ..._tensor.core import has_values
from ..._tensor.pieces import box_reader
from ..._torch import OpOverload
from ..registry import aten
from ..structural.takes import checked_positions
from ..table import Table

TABLE = Table()


def _is_large(*tensors: Tensor) -> bool:
    """Whether decoding these whole costs enough to avoid. Anything unusual is left to torch, with its own messages."""
    first = tensors[0]
    return first.numel() > pieces.size(pieces.INDEXED) and all(
        has_values(tensor) and tensor.layout == torch.strided and tensor.device == first.device for tensor in tensors
    )


def _values_at(tensor: BlockTensor, coordinates: list[Indices], out: Tensor) -> None:
    """Decode the elements at these broadcastable coordinates of `tensor`, straight from its base."""
    base, view = tensor._holder.packed, tensor._geometry
    positions = view.offset + sum(along * stride for along, stride in zip(coordinates, view.stride, strict=True))
    points = np.unravel_index(np.ravel(positions), base.layout.shape)
    values = out.new_empty(out.numel())
    _kernels.dequantize(places.read(base, Selection.of_points(base.layout.shape, dict(enumerate(points)))), values)
    out.copy_(values.view(out.shape))


@TABLE.handles("in pieces", aten.gather.default)
def _gather(func: OpOverload, tensor: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Any:
    if not (isinstance(tensor, BlockTensor) and _is_large(tensor, index) and -tensor.ndim <= dim < tensor.ndim):
        return NotImplemented
    dim %= tensor.ndim
    fits = index.ndim == tensor.ndim and all(n <= tensor.shape[d] or d == dim for d, n in enumerate(index.shape))
    if not fits or index.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    out = torch.empty(index.shape, dtype=tensor.dtype, device=tensor.device)
    for box in pieces.tiles(index.shape, cost=pieces.INDEXED):
        coordinates = list(np.ix_(*(np.arange(start, start + size) for start, size in box)))
        coordinates[dim] = checked_positions("gather", window(index, box), tensor.shape[dim], lowest=0)
        _values_at(tensor, coordinates, window(out, box))
    return out


@TABLE.handles("in pieces", aten.take.default)
def _take(func: OpOverload, tensor: Tensor, index: Tensor) -> Any:
    if not (isinstance(tensor, BlockTensor) and _is_large(tensor, index) and index.dtype == torch.int64):
        return NotImplemented
    out = torch.empty(index.shape, dtype=tensor.dtype, device=tensor.device)
    for box in pieces.tiles(index.shape, cost=pieces.INDEXED):
        positions = checked_positions("take", window(index, box), tensor.numel())
        _values_at(tensor, list(np.unravel_index(positions, tensor.shape)), window(out, box))
    return out


@TABLE.handles("in pieces", aten.masked_select.default)
def _masked_select(func: OpOverload, tensor: Tensor, mask: Tensor) -> Any:
    fits = mask.ndim <= tensor.ndim and all(
        n in (1, m) for n, m in zip(mask.shape[::-1], tensor.shape[::-1], strict=False)
    )
    if not (fits and mask.dtype == torch.bool and _is_large(tensor, mask)):
        return NotImplemented
    mask, read, done = mask.expand(tensor.shape), box_reader(tensor), 0
    out = torch.empty(int(mask.count_nonzero()), dtype=tensor.dtype, device=tensor.device)
    for box in pieces.tiles(tensor.shape, cost=pieces.COSTLY):
        if count := int((flags := window(mask, box)).count_nonzero()):
            out[done : done + count] = read(box).masked_select(flags)
            done += count
    return out


@TABLE.handles("in pieces", aten.equal.default, aten.allclose.default)
def _compare(func: OpOverload, a: Tensor, b: Tensor, *args: Any, **kwargs: Any) -> Any:
    if a.shape != b.shape:
        return False if _torch.op_name(func) == "equal" and a.device == b.device else NotImplemented
    if not _is_large(a, b):
        return NotImplemented
    read_a, read_b = box_reader(a), box_reader(b)
    return all(func(read_a(box), read_b(box), *args, **kwargs) for box in pieces.tiles(a.shape, cost=pieces.COSTLY))
