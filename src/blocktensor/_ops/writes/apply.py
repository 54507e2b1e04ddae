"""Writing into a quantized tensor or a view of one.

Whole blocks are encoded in place. Anything else is worked out aside, by `placing` and `blend`, and stored only once it
is complete. Time and memory follow the elements written, unless the grid changes, which copies the whole tensor.
"""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _kernels, _torch
from ..._errors import ArgumentValueError, GridWarning
from ..._formats import rule_for
from ..._grid import Box, Grid, counts, pieces, whole_grid
from ..._grid.axis import Indices
from ..._grid.refine import refines
from ..._grid.strided import Geometry, place
from ..._kernels import Noise
from ..._kernels.reference.stochastic import encode_stochastic
from ..._packed import OUTER_PARTS, Layout, Packed
from ..._packed.blocks import window
from ..._packed.views import view_packed
from ..._packed.widen import common_types, widen
from ..._tensor.core import BlockTensor, has_values, is_traced
from ..declare import Result
from ..table import Table
from . import placing, regrid

TABLE = Table()


def check_writable(op: str, target: Tensor) -> None:
    if _torch.has_internal_overlap(target):
        raise ArgumentValueError(
            f"{op}: more than one element of the written-to tensor refers to a single memory location "
            f"(strides {target.stride()}); clone() it first"
        )


def _update(op: str, target: BlockTensor, change: Callable[[Packed], Packed]) -> None:
    """Run `change`, which alters the data in place or returns a replacement, while no other thread writes to it."""
    check_writable(op, target)
    holder = target._holder
    with holder.lock:
        holder.unpadded, before = None, holder.packed
        after = change(before)
        if after is before:
            return
        holder.check_replaceable(op)
        if _is_finer(after.layout, before.layout):
            # Before the holder changes, so that a warning turned into an error leaves the tensor as it was.
            warnings.warn(f"{op}: {_describe_change(before.layout, after.layout)}", GridWarning, stacklevel=3)
            holder.was_refined = True
        holder.packed = after


def write(
    op: str,
    target: BlockTensor,
    values: Tensor,
    mask: Tensor | None = None,
    rule: str | None = None,
    noise: Noise | None = None,
) -> None:
    """Store `values`, which have the target's shape, where `mask` is set.

    Dense values are rounded to the format. Quantized values must have the target's format, and arrive bit for bit.
    `noise`, which goes with no mask, makes the rounding stochastic.
    """
    if target.numel() == 0:
        return
    holder, view = target._holder, target._geometry
    if is_traced(target) or is_traced(values):
        check_writable(op, target)
        holder.unpadded = None
        # A graph can overwrite the holder's tensors, but cannot give the holder a new layout.
        written = _WRITTEN(op, target, values, mask, rule, *noise or ())._holder.packed
        for old, new in zip(holder.packed.tensors(), written.tensors(), strict=True):
            old.copy_(new)
        return

    def change(base: Packed) -> Packed:
        # A single value that is broadcast has no grid worth taking over.
        keeps_grid = isinstance(values, BlockTensor) and (holder.is_shared or not any(values.stride()))
        after = _write(base, view, values, mask, rule, keeps_grid and target.numel() > 1, noise)
        if holder.was_refined and isinstance(values, BlockTensor) and has_values(values) and not holder.is_shared:
            return regrid.heal(after, view, values._layout)
        return after

    _update(op, target, change)


def write_computed(op: str, target: BlockTensor, compute: Callable[[Box], Tensor]) -> None:
    """Round into `target` what `compute` gives for boxes of it. A box is computed before it is written."""

    def change(base: Packed) -> Packed:
        blocks = _whole_blocks(base, target._geometry)
        if blocks is None or not can_stream(blocks.layout):
            return placing.write_view(base, target._geometry, lambda box: (compute(box), None), False, _own_rule(base))
        stream(blocks, compute, _own_rule(base))
        return base

    _update(op, target, change)


def write_masked(
    op: str, target: BlockTensor, read: Callable[[Box], tuple[Tensor, Tensor]], source: Tensor | None = None
) -> None:
    """Store the values that `read` gives for each box of `target`, where the mask that it gives is set.

    If they are taken from a quantized `source`, they must be quantized too, and arrive bit for bit.
    """

    def change(base: Packed) -> Packed:
        if not isinstance(source, BlockTensor):
            return placing.write_view(base, target._geometry, read, True, _own_rule(base))
        wide = _widened(base, source._layout)

        def read_packed(box: Box) -> tuple[Packed, Tensor]:
            values, mask = read(box)
            assert isinstance(values, BlockTensor)
            return widen(values._packed, wide.layout), mask

        return placing.write_view(wide, target._geometry, read_packed, True, None)

    _update(op, target, change)


def write_at(
    op: str,
    target: BlockTensor,
    index: Mapping[int, Indices],
    index_shape: Sequence[int],
    source: Tensor,
    combine: placing.Combine | None = None,
) -> None:
    """`target[index] = source`, for checked indices. The source has their dims, and then the target's other dims."""

    def change(base: Packed) -> Packed:
        if not isinstance(source, BlockTensor):
            return placing.write_points(base, target._geometry, index, index_shape, source, _own_rule(base), combine)
        wide = _widened(base, source._layout)
        return placing.write_points(
            wide, target._geometry, index, index_shape, widen(source._packed, wide.layout), None
        )

    _update(op, target, change)


def _own_rule(base: Packed) -> str:
    return rule_for(base.layout.format, base.layout.scale_dtype)


def can_stream(layout: Layout) -> bool:
    """Whether pieces can hold whole blocks, and whole outer blocks too if there are several."""
    grid = layout.outer_grid if _has_outer_blocks(layout) else layout.grid
    return math.prod(min(axis.block, axis.size) for axis in grid) <= pieces.PIECE and all(
        map(refines, layout.grid, grid)
    )


def _has_outer_blocks(layout: Layout) -> bool:
    return math.prod(counts(layout.outer_grid)) != 1


def stream(blocks: Packed, compute: Callable[[Box], Tensor], rule: str, noise: Noise | None = None) -> None:
    """Encode whole blocks in place, a piece at a time."""
    layout = blocks.layout
    if _has_outer_blocks(layout):
        for box in pieces.boxes(layout.outer_grid, layout.packed_last()):
            _kernels.quantize(compute(box), blocks.cut(box), rule, None, noise and noise.cut(box))
        return
    boxes = list(pieces.boxes(layout.grid, layout.packed_last()))
    staged = blocks
    if layout.has_outer:
        # The old outer scale stays in place until the end, because `compute` may read the target.
        staged = Packed(
            layout, blocks.codes, {n: p.clone() if n in OUTER_PARTS else p for n, p in blocks.parts.items()}
        )
        maxima = [_kernels.block_amax(piece, whole_grid(piece.shape)) for piece in map(compute, boxes)]
        _kernels.set_outer_scale(staged, torch.stack(maxima).amax(0), rule)
    for box in boxes:
        _kernels.encode(compute(box), staged.cut(box), rule, None, noise and noise.cut(box))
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


def _widened(base: Packed, source: Layout) -> Packed:
    """`base`, or a copy with part types that can hold those of `source` too."""
    types = common_types([base.layout, source])
    return base if types.part_dtypes == base.layout.part_dtypes else widen(base, types).clone()


def _write(
    base: Packed,
    view: Geometry,
    values: Tensor,
    mask: Tensor | None,
    rule: str | None,
    keeps_grid: bool = False,
    noise: Noise | None = None,
) -> Packed:
    """Returns `base`, changed in place, or else a replacement on another grid, with `base` untouched.

    Quantized values that cover the whole base bring their own grid, unless it `keeps_grid` where it can.
    """
    blocks = _whole_blocks(base, view) if mask is None else None

    def mask_in(box: Box) -> Tensor | None:
        return None if mask is None else window(mask.reshape(view.size), box)

    if not isinstance(values, BlockTensor):
        rule, dense = rule or _own_rule(base), values.reshape(view.size)
        if blocks is not None:
            _kernels.quantize(dense, blocks, rule, None, noise)
        elif not base.codes.is_meta:
            base = placing.write_view(
                base, view, lambda box: (window(dense, box), mask_in(box)), mask is not None, rule
            )
            return base if noise is None else _redraw(base, view, dense, noise)
        return base
    source = values._packed
    if source.codes.untyped_storage() is base.codes.untyped_storage():
        source = source.clone()
    if blocks is not None:
        fits = _same_blocks(source.layout, blocks.layout)
        is_whole = math.prod(view.size) == math.prod(base.layout.shape)
        if is_whole and not keeps_grid and not (fits and source.layout.grid == blocks.layout.grid):
            return _adopt(base.layout.shape, view, source)
        if fits:
            blocks.copy_(source)
            return base
    if base.codes.is_meta:
        return base
    base = _widened(base, source.layout)
    wide = widen(source, base.layout)
    return placing.write_view(base, view, lambda box: (wide.cut(box), mask_in(box)), mask is not None, None)


def _redraw(base: Packed, view: Geometry, values: Tensor, noise: Noise) -> Packed:
    """Round `values` again, stochastically, under the scales that writing them to nearest has settled."""
    written = view_packed(base, view).clone()
    for box in pieces.tiles(view.size, cost=pieces.INDEXED):
        piece = written.cut(box)
        piece.store(encode_stochastic(window(values, box).float(), piece, noise.cut(box)))
    return placing.write_view(base, view, lambda box: (written.cut(box), None), False, None)


def _adopt(shape: tuple[int, ...], view: Geometry, source: Packed) -> Packed:
    """A copy of `source` in the place of a whole base, of which `view` permutes the dims."""
    run_of, strides = place(shape, view).run_of, Geometry.row_major(view.size).stride
    inverse = tuple(strides[run_of.index(dim)] if dim in run_of else 0 for dim in range(len(shape)))
    return view_packed(source, Geometry(shape, inverse, 0)).clone()


def _written_meta(
    op: str, target: BlockTensor, values: Tensor, mask: Tensor | None, rule: str | None, *noise: Any
) -> Result:
    layout = target._holder.packed.layout
    return Result(layout.shape, target.dtype, layout)


def _written_kernel(
    op: str, target: BlockTensor, values: Tensor, mask: Tensor | None, rule: str | None, *noise: Any, out: Packed
) -> None:
    out.copy_(target._holder.packed)
    after = _write(out, target._geometry, values, mask, rule, noise=Noise(*noise) if noise else None)
    if after is not out:
        raise ArgumentValueError(
            f"{op}: this write has to change the tensor's grid, which a compiled graph cannot do; "
            "write whole blocks on the same grid, or move the write out of the compiled function"
        )


_WRITTEN = TABLE.op("written", _written_meta, _written_kernel)
