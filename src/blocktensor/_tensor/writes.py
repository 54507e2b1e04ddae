"""Writing into a quantized tensor or a view of one.

Whole blocks are encoded in place. Anything else is worked out aside, by `blend`, and stored only once it is complete.
"""

import math
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from .. import _kernels, _torch
from .._errors import ArgumentValueError, GridWarning
from .._formats import rule_for
from .._grid import Grid, counts, whole_grid
from .._grid.strided import Geometry, place
from .._kernels import Layout, Packed
from .._kernels.packed import Box
from . import blend
from .core import BlockTensor, has_values, is_traced
from .declare import Op, Result
from .derive import view_packed
from .pieces import boxes


def check_writable(op: str, target: Tensor) -> None:
    if _torch.has_internal_overlap(target):
        raise ArgumentValueError(
            f"{op}: more than one element of the written-to tensor refers to a single memory location "
            f"(strides {target.stride()}); clone() it first"
        )


def write(op: str, target: BlockTensor, values: Tensor, mask: Tensor | None = None, rule: str | None = None) -> None:
    """Store `values`, which have the target's shape, where `mask` is set.

    Dense values are rounded to the format. Quantized values must have the target's format, and arrive bit for bit.
    """
    check_writable(op, target)
    if target.numel() == 0:
        return
    holder = target._holder
    holder.unpadded = None
    if is_traced(target) or is_traced(values):
        # A graph can change the tensors in the holder, but not the holder itself.
        written = _WRITTEN(op, target, values, mask, rule)._holder.packed
        for old, new in zip(holder.packed.tensors(), written.tensors(), strict=True):
            old.copy_(new)
    else:
        before = holder.packed.layout
        after = _write(holder.packed, target._geometry, values, mask, rule)
        if holder.was_refined and isinstance(values, BlockTensor) and has_values(values):
            after = blend.heal(after, target._geometry, values._layout)
        if _is_finer(after.layout, before):
            # Before the holder changes, so that a warning turned into an error leaves the tensor as it was.
            warnings.warn(f"{op}: {_describe_change(before, after.layout)}", GridWarning, stacklevel=2)
            holder.was_refined = True
        holder.packed = after


def write_computed(op: str, target: BlockTensor, compute: Callable[[Box], Tensor]) -> None:
    """Round into `target` what `compute` gives for boxes of it. A box is computed before it is written."""
    check_writable(op, target)
    blocks = _whole_blocks(target._holder.packed, target._geometry)
    if blocks is None or (blocks.layout.has_outer and math.prod(counts(blocks.layout.outer_grid)) > 1):
        return write(op, target, compute([(0, size) for size in target.shape]))
    layout, target._holder.unpadded = blocks.layout, None
    pieces = list(boxes(layout.grid, layout.packed_last()))
    staged = blocks
    if layout.has_outer:
        # The old outer scale stays in place until the end, because `compute` may read the target.
        staged = Packed(layout, blocks.codes, {n: p if n == "scale" else p.clone() for n, p in blocks.parts.items()})
        maxima = [_kernels.block_amax(piece, whole_grid(piece.shape)) for piece in map(compute, pieces)]
        _kernels.set_outer_scale(staged, torch.stack(maxima).amax(0))
    for box in pieces:
        _kernels.encode(compute(box), staged.cut(box), rule_for(layout.format, layout.scale_dtype))
    for name, part in staged.parts.items():
        if part is not blocks.parts[name]:
            blocks.parts[name].copy_(part)


def _is_finer(new: Layout, old: Layout) -> bool:
    pairs = zip(new.grid + new.outer_grid, old.grid + old.outer_grid, strict=True)
    return any(a.block < b.block and a.blocks > b.blocks for a, b in pairs)


def _describe_change(before: Layout, after: Layout) -> str:
    name, old, new = "block size", before.grid, after.grid
    if old == new:
        name, old, new = "outer block size", before.outer_grid, after.outer_grid
    return (
        f"the values do not fit the scales that they share with others, so the {name} goes from "
        f"{tuple(axis.block for axis in old)} to {tuple(axis.block for axis in new)} and the size from {before.nbytes} "
        f"to {after.nbytes} bytes; write whole blocks, or quantize() again to return to a regular grid"
    )


def _covers(grid: Grid, box: Box) -> bool:
    return all(axis.cover(*span) == span for axis, span in zip(grid, box, strict=True))


def _whole_blocks(base: Packed, view: Geometry) -> Packed | None:
    """The view's data in the base's own memory, if the view shares no scale with the rest."""
    layout = base.layout
    placement = place(layout.shape, view)
    if not placement.is_box or layout.dim not in placement.run_of:
        return None
    box = placement.box()
    if _covers(layout.grid, box) and (not layout.has_outer or _covers(layout.outer_grid, box)):
        return view_packed(base, view)
    return None


def _same_blocks(a: Layout, b: Layout) -> bool:
    grids = zip(a.grid + a.outer_grid, b.grid + b.outer_grid, strict=True)
    return a.part_dtypes == b.part_dtypes and all(x.tight() == y.tight() for x, y in grids)


def _write(base: Packed, view: Geometry, values: Tensor, mask: Tensor | None, rule: str | None) -> Packed:
    """Returns `base`, changed in place, or else a replacement on another grid, with `base` untouched."""
    layout = base.layout
    blocks = _whole_blocks(base, view) if mask is None else None
    if not isinstance(values, BlockTensor):
        rule = rule or rule_for(layout.format, layout.scale_dtype)
        values = values.reshape(view.size)
        if blocks is not None:
            _kernels.quantize(values, blocks, rule)
        elif not base.codes.is_meta:
            return blend.dense(base, view, values, mask, rule)
        return base
    source = values._packed
    if source.codes.untyped_storage() is base.codes.untyped_storage():
        source = source.clone()
    if blocks is not None:
        fits, is_whole = _same_blocks(source.layout, blocks.layout), math.prod(view.size) == math.prod(layout.shape)
        if is_whole and not (fits and source.layout.grid == blocks.layout.grid):
            return _adopt(layout.shape, view, source)
        if fits:
            blocks.copy_(source)
            return base
    return base if base.codes.is_meta else blend.quantized(base, view, source, mask)


def _adopt(shape: tuple[int, ...], view: Geometry, source: Packed) -> Packed:
    """A copy of `source` in the place of a whole base, of which `view` permutes the dims."""
    run_of, strides = place(shape, view).run_of, Geometry.row_major(view.size).stride
    inverse = tuple(strides[run_of.index(dim)] if dim in run_of else 0 for dim in range(len(shape)))
    return view_packed(source, Geometry(shape, inverse, 0)).clone()


def _written_meta(op: str, target: BlockTensor, values: Tensor, mask: Tensor | None, rule: str | None) -> Result:
    layout = target._holder.packed.layout
    return Result(layout.shape, target.dtype, layout)


def _written_kernel(
    op: str, target: BlockTensor, values: Tensor, mask: Tensor | None, rule: str | None, out: Packed
) -> None:
    out.copy_(target._holder.packed)
    after = _write(out, target._geometry, values, mask, rule)
    if after is not out:
        raise ArgumentValueError(
            f"{op}: this write has to change the tensor's grid, which a compiled graph cannot do; "
            "write whole blocks on the same grid, or move the write out of the compiled function"
        )


_WRITTEN = Op("written", _written_meta, _written_kernel)
