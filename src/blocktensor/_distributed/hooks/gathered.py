"""The result of an all-gather, kept as a list of pieces until it is known along which dim they join.

torch stacks the shards along dim 0, and only then cuts them apart and joins them along the real dim. Column shards
have different phases, so that stack has no coarse grid.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ..._grid.strided import Geometry
from ..._ops.structural.pads import extend
from ..._ops.table import Table
from ..._packed import Packed
from ..._tensor import BlockTensor
from ..._tensor.core import Holder, serials
from . import frames

TABLE = Table()


def join(pieces: Sequence[Any], shape: Sequence[int], dim: int) -> BlockTensor:
    """Join pieces that were each padded to `shape`. The padding at the very end is added afterwards, on their grid."""
    total = [size * len(pieces) if d == dim else size for d, size in enumerate(shape)]
    *body, last = pieces[: 1 + max((index for index, piece in enumerate(pieces) if piece.numel()), default=0)]
    # Padding between the pieces, which torch's own shards never have, is part of the result.
    full = [size if d == dim else last.shape[d] for d, size in enumerate(shape)]
    if any(list(piece.shape) != full for piece in body):
        body, last = [extend(piece, shape) for piece in body], extend(last, shape)
    joined: Any = torch.cat([*body, last], dim)
    return extend(joined, total)


class Gathered(Holder):
    """Joins its pieces along dim 0 when its data is first asked for."""

    def __init__(self, pieces: Sequence[BlockTensor], shape: Sequence[int]) -> None:
        self.pieces, self.shape, self.serial = list(pieces), tuple(shape), next(serials)

    @cached_property
    def packed(self) -> Packed:  # type: ignore[override]
        pieces, self.pieces = self.pieces, []
        with _torch.without_torch_function():
            return join(pieces, self.shape, 0)._packed


def stack(pieces: Sequence[BlockTensor], shape: Sequence[int]) -> BlockTensor:
    whole = Geometry.row_major((shape[0] * len(pieces), *shape[1:]))
    first = pieces[0]
    tensor = _torch.make_wrapper(BlockTensor, *whole, torch.Size(whole.size).numel(), first.dtype, first.device)
    tensor._holder = Gathered(pieces, shape)
    return tensor


def _waiting(tensor: Any) -> Gathered | None:
    """The tensor's pieces, if they are not joined yet and no gradient has to flow through the join."""
    holder = getattr(tensor, "_holder", None)
    is_plain = isinstance(holder, Gathered) and holder.pieces and not (tensor.requires_grad and torch.is_grad_enabled())
    return holder if is_plain else None


def _cat(tensors: Sequence[Tensor], dim: int = 0, **other: Any) -> Any:
    holder = _waiting(tensors[0])
    if (
        holder is None
        or other
        or len(tensors) != len(holder.pieces)
        or not -len(holder.shape) <= dim < len(holder.shape)
    ):
        return NotImplemented
    piece = Geometry.row_major(holder.shape)
    for index, tensor in enumerate(tensors):
        if _waiting(tensor) is not holder or tensor._geometry != piece._replace(offset=index * (piece.last + 1)):  # type: ignore[attr-defined]
            return NotImplemented
    return join(holder.pieces, holder.shape, dim % len(holder.shape))


def _view(tensor: BlockTensor, *size: Any, **other: Any) -> Any:
    """Where the shards have one row, torch joins them with a view."""
    holder = _waiting(tensor)
    if holder is not None and len(size) == 1 and isinstance(size[0], list) and frames.called_by_distributed():
        for dim in range(1, len(holder.shape)):
            if size[0] == [n * len(holder.pieces) if d == dim else n for d, n in enumerate(holder.shape)]:
                return join(holder.pieces, holder.shape, dim)
    return NotImplemented


TABLE.shortcut(torch.cat, _cat)
TABLE.shortcut(Tensor.view, _view)
