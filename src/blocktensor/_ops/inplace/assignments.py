"""In-place ops that set values instead of computing them: `copy_`, `fill_`, and edits such as `tril_`."""

from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ..._grid import Box, pieces
from ..._grid.strided import Geometry
from ..._packed.bits import raw
from ..._tensor import BlockTensor
from ..._tensor.core import has_values
from ..._tensor.pieces import PieceReader, box_reader
from ..._torch import OpOverload
from ..fallback import densify
from ..outputs import assign, check_overlap
from ..registry import aten
from ..structural.pads import extend
from ..structural.takes import checked_positions
from ..table import Table
from ..writes.apply import check_writable, write, write_computed, write_masked
from .scatters import constant_for, unexpanded

TABLE = Table()


@TABLE.handles("write", aten.copy_.default)
def _copy(func: OpOverload, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return _assign("copy_", target, source)


def _assign(op: str, target: Tensor, source: Tensor) -> Tensor:
    check_writable(op, target)
    check_overlap(op, target, source)
    source = source.to(target.device).expand(target.shape)
    if isinstance(target, BlockTensor) and isinstance(source, BlockTensor) and source.format == target.format:
        if source._holder is target._holder and source._geometry == target._geometry:
            return target
        if target._holder.unpadded is not None and _fills_padded_buffer(op, target, source):
            return target
    elif isinstance(target, BlockTensor) and target.numel() > pieces.PIECE and has_values(target):
        is_ready = type(source) is Tensor and source.is_contiguous() and target.is_contiguous()
        if not (is_ready and source.dtype == target.dtype != torch.float64):  # the kernel would copy it whole
            read = box_reader(source)
            write_computed(op, target, lambda box: read(box).to(target.dtype))
            return target
    assign(op, target, source)
    return target


def _fills_padded_buffer(op: str, target: BlockTensor, source: BlockTensor) -> bool:
    """FSDP copies a shard into the corner of a larger buffer of zeros. The buffer takes the shard's grid."""
    holder = target._holder
    shape = holder.packed.layout.shape
    if any(holder.unpadded or ()) or target._geometry[1:] != Geometry.row_major(shape)[1:] or not source.numel():
        return False
    holder.replace(op, extend(source, shape)._packed.clone())
    return True


@TABLE.handles("write", aten.fill_.Scalar, aten.fill_.Tensor, aten.zero_.default)
def _fill(func: OpOverload, target: Tensor, value: Any = 0) -> Any:
    if not isinstance(target, BlockTensor):
        return NotImplemented
    if (constant := constant_for(target, value)) is None:
        return NotImplemented
    # Filling is the one write that torch allows on an expanded tensor.
    _assign(
        _torch.op_name(func), unexpanded(target), constant.clone() if isinstance(constant, BlockTensor) else constant
    )
    return target


@TABLE.handles("write", aten.tril_.default, aten.triu_.default)
def _triangle(func: OpOverload, target: BlockTensor, diagonal: int = 0) -> BlockTensor:
    name = _torch.op_name(func)
    if target.ndim < 2 or target.numel() <= pieces.PIECE or not has_values(target):
        _write_changes(name, target, func(densify(target), diagonal))
        return target
    decode = PieceReader(target)

    def read(box: Box) -> tuple[Tensor, Tensor]:
        old = decode(box)
        edited = func(old.clone(), diagonal + box[-2][0] - box[-1][0])
        return edited, raw(edited) != raw(old)

    write_masked(name, target, read)
    return target


@TABLE.handles("write", aten.embedding_renorm_.default)
def _renormalize(func: OpOverload, table: BlockTensor, index: Tensor, *args: Any) -> BlockTensor:
    name = _torch.op_name(func)
    if table.ndim != 2 or index.dtype not in (torch.int32, torch.int64) or not has_values(table) or not index.numel():
        _write_changes(name, table, func(densify(table), index, *args))
        return table
    rows = torch.from_numpy(checked_positions(name, index, len(table))).to(table.device).unique()
    old = aten.embedding(table, rows)
    edited = func(old.clone(), torch.arange(len(rows), dtype=torch.int64, device=table.device), *args)
    changed = (raw(edited) != raw(old)).any(1)
    if changed.any():
        table.index_copy_(0, rows[changed], edited[changed])
    return table


def _write_changes(op: str, target: BlockTensor, edited: Tensor) -> None:
    """For ops that leave most elements as they are. Those must not be rounded again."""
    write(op, target, edited, raw(edited) != raw(densify(target)))
