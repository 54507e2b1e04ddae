"""Padding: with zeros, or with the tensor's own values."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from ... import _kernels
from ..._grid import refine
from ..._grid.axis import Indices
from ..._packed import Packed
from ..._packed.codec import decode, encode_under
from ..._tensor import BlockTensor
from ..._tensor.core import has_values
from ..._torch import OpOverload
from ..declare import Result
from ..registry import Call, aten, require
from ..table import Table
from .takes import take_kernel, take_meta

TABLE = Table()


def _by_dim(rank: int, padding: Sequence[int]) -> dict[int, tuple[int, int]]:
    """torch lists (before, after) from the last dim backwards."""
    return {rank - 1 - i // 2: (int(padding[i]), int(padding[i + 1])) for i in range(0, len(padding), 2)}


def _reflect(op: str, size: int, before: int, after: int) -> Indices:
    require(
        max(before, after) < size,
        op,
        f"padding ({before}, {after}) does not fit a dim of size {size}; pad by less than that",
    )
    return size - 1 - np.abs(size - 1 - np.abs(np.arange(-before, size + after)))


def _replicate(op: str, size: int, before: int, after: int) -> Indices:
    return np.arange(-before, size + after).clip(0, size - 1)


def _edge_pad_meta(
    op: str, source: Callable[..., Indices], dims: int, tensor: BlockTensor, padding: Sequence[int]
) -> Result:
    require(len(padding) == 2 * dims, op, f"padding is {list(padding)}; give {2 * dims} numbers")
    require(
        tensor.ndim in (dims + 1, dims + 2) and 0 not in tensor.shape[-dims - 1 :],
        op,
        f"the input has shape {tuple(tensor.shape)}; use {dims + 1} or {dims + 2} dims, with only the batch empty",
    )
    positions: list[Indices | None] = [None] * tensor.ndim
    for dim, (before, after) in _by_dim(tensor.ndim, padding).items():
        size = int(tensor.shape[dim])
        require(
            before + size + after > 0,
            op,
            f"padding ({before}, {after}) leaves nothing of a dim of size {size}; cut less",
        )
        positions[dim] = source(op, size, before, after)
    return take_meta(tensor, positions)


for _mode, _source in (("reflection", _reflect), ("replication", _replicate)):
    for _dims in (1, 2, 3):
        _name = f"{_mode}_pad{_dims}d"
        _op = TABLE.op(_name, partial(_edge_pad_meta, _name, _source, _dims), take_kernel)
        TABLE.handles("lossless copy", getattr(aten, _name).default)(lambda func, *args, op=_op: Call(op, args))


def _zero_pad_meta(tensor: BlockTensor, dim: int, before: int, after: int, extends: tuple[bool, bool]) -> Result:
    layout = tensor._layout.regrid(
        lambda grid: [refine.pad(axis, before, after, extends) if d == dim else axis for d, axis in enumerate(grid)]
    )
    if dim == layout.dim:
        layout = layout._replace(start=0)
    return Result(layout.shape, tensor.dtype, layout, args=(tensor, dim, before))


def _zero_pad_kernel(tensor: BlockTensor, dim: int, before: int, out: Packed) -> None:
    _kernels.fill_with_zeros(out)
    source, size = tensor._packed, tensor.shape[dim]
    if tensor.numel() == 0:
        return
    middle = out.narrow(dim, before, size)
    _kernels.copy_codes(source, middle)
    for name, part in source.parts.items():
        old, new = source.layout.grid_of(name), middle.layout.grid_of(name)
        _kernels.take(part, dim, old[dim].block_of(new[dim].starts()), middle.parts[name])
    # Zeros that share a block with values need the code that stands for zero there.
    first, covered = out.layout.grid[dim].cover(before, size)
    for start, end in ((first, before), (before + size, first + covered)):
        if start < end:
            filler = out.narrow(dim, start, end - start)
            filler.store(_zero_codes(filler))


def _zero_codes(packed: Packed) -> torch.Tensor:
    return encode_under(torch.zeros(packed.layout.shape, dtype=torch.float32, device=packed.device), packed)


_ZERO_PAD = TABLE.op("constant_pad_nd", _zero_pad_meta, _zero_pad_kernel)


def _holds_zero(tensor: BlockTensor, dim: int, position: int) -> bool:
    """Whether some code decodes to zero in every block at this position."""
    if tensor.numel() == 0:
        return True
    if not has_values(tensor):
        return False
    edge = tensor._packed.narrow(dim, position, 1)
    return bool((decode(edge, _zero_codes(edge)) == 0).all())


@TABLE.handles("lossless copy", aten.constant_pad_nd.default)
def _constant_pad(func: OpOverload, tensor: Any, padding: Sequence[int], value: Any = 0) -> Any:
    if value != 0:
        return NotImplemented
    fits = len(padding) % 2 == 0 and len(padding) <= 2 * tensor.ndim
    require(fits, "pad", f"padding is {list(padding)}; give a pair for each of at most {tensor.ndim} dims")
    growth = {}
    for dim, (before, after) in _by_dim(tensor.ndim, padding).items():
        kept = tensor.shape[dim] + min(before, 0) + min(after, 0)
        require(
            kept >= 0,
            "pad",
            f"padding ({before}, {after}) cuts more than a dim of size {tensor.shape[dim]} has; cut less",
        )
        tensor = tensor.narrow(dim, max(-before, 0), kept)
        if max(before, after) > 0:
            growth[dim] = (max(before, 0), max(after, 0))
    for dim, (before, after) in growth.items():
        last = tensor.shape[dim] - 1
        extends = (not before or _holds_zero(tensor, dim, 0), not after or _holds_zero(tensor, dim, last))
        tensor = _ZERO_PAD(tensor, dim, before, after, extends)
    return tensor if growth else tensor.clone(memory_format=torch.contiguous_format)


def circular_pad(tensor: BlockTensor, padding: Sequence[int]) -> Any:
    """torch builds this from writes into a dense tensor, so it has to be caught before it is taken apart."""
    dims = len(padding) // 2
    if len(padding) % 2 or not 1 <= dims <= 3 or tensor.ndim not in (dims + 1, dims + 2):
        return NotImplemented
    widths = _by_dim(tensor.ndim, padding)
    if any(
        max(pair) > tensor.shape[dim] + min(*pair, 0) or tensor.shape[dim] + sum(pair) < 0
        for dim, pair in widths.items()
    ):
        return NotImplemented
    for dim, (before, after) in widths.items():
        # Negative padding cuts first, and what is left wraps around.
        start, kept = max(-before, 0), tensor.shape[dim] + min(before, 0) + min(after, 0)
        positions = (
            torch.arange(-max(before, 0), kept + max(after, 0), dtype=torch.int64, device=tensor.device) % max(kept, 1)
            + start
        )
        tensor = tensor.index_select(dim, positions)  # type: ignore[assignment]
    return tensor


def extend(tensor: BlockTensor, shape: Sequence[int]) -> BlockTensor:
    """Grow each dim at its end, on the same grid. The new values are zeros where a code for zero exists."""
    for dim, size in enumerate(shape):
        if size > tensor.shape[dim]:
            tensor = _ZERO_PAD(tensor, dim, 0, size - tensor.shape[dim], (True, True))
    return tensor
