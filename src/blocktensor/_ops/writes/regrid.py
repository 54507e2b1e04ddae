"""Changing a tensor's grid for a write: finer where written and kept elements of a block need different scales."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..._grid import Axis, Grid, pieces
from ..._grid.axis import Indices, cut_grid
from ..._grid.refine import common, refines, with_edges
from ..._grid.selection import Selection
from ..._grid.strided import Geometry, place
from ..._packed import OUTER_PARTS, Layout, Packed
from ..._packed.bits import raw
from ..._packed.blocks import block_window, resample, resample_into
from ..._packed.places import as_index


def _levels(layout: Layout) -> dict[str, list[str]]:
    """The name of each grid of a layout, with the parts that lie on it."""
    inner, outer = ([name for name in layout.part_dtypes if (name in OUTER_PARTS) == flag] for flag in (False, True))
    return {"grid": inner, "outer_grid": outer} if outer else {"grid": inner}


def _with_grid(layout: Layout, level: str, grid: Grid) -> Layout:
    return layout._replace(grid=grid) if level == "grid" else layout._replace(outer_grid=grid)


def regridded(base: Packed, layout: Layout) -> Packed:
    """A copy on other grids. The codes are copied too: a tensor built on the same parts keeps its old values whole."""
    out = Packed.empty(layout, base.device)
    out.store_packed(base)
    for name, part in base.parts.items():
        resample_into(part, base.layout.grid_of(name), layout.grid_of(name), out.parts[name])
    return out


def with_room_for(base: Packed, selection: Selection, new: Packed, old: Packed) -> Packed:
    """`base` if it can store `new` in the place of `old`, and otherwise a copy on the coarsest grid that can.

    Both are compact tensors of the selection.
    """
    layout = base.layout
    for level, names in _levels(layout).items():
        axes = list(getattr(layout, level))
        for place_in_compact, (dim, (start, _)) in enumerate(selection.ranges.items(), 1):
            edges = _edges_in_range(axes[dim], start, place_in_compact, new, old, names)
            axes[dim] = with_edges(axes[dim], edges)
        for dim, edges in _edges_at_points(tuple(axes), selection, new, old, names):
            axes[dim] = with_edges(axes[dim], edges)
        layout = _with_grid(layout, level, tuple(axes))
    return base if layout == base.layout else regridded(base, layout)


def _rows_that_differ(a: Packed, b: Packed, names: Sequence[str]) -> Tensor:
    """For each row of two compact tensors, whether they differ anywhere in these parts, which share a grid."""
    grids = [each.layout.grid_of(names[0]) for each in (a, b)]
    shared = (Axis(a.layout.shape[0], 1), *map(common, list(zip(*grids, strict=True))[1:]))
    differs = torch.zeros(a.layout.shape[0], dtype=torch.bool, device=a.device)
    for box in pieces.boxes(shared, range(len(shared)), pieces.COSTLY):
        for name in names:
            left, right = (
                resample(block_window(raw(each.parts[name]), grid, box), cut_grid(grid, box), cut_grid(shared, box))
                for each, grid in zip((a, b), grids, strict=True)
            )
            differs.narrow(0, *box[0]).logical_or_(_any_in_row(left != right))
    return differs


def _any_in_row(flags: Tensor) -> Tensor:
    return flags.unsqueeze(-1).flatten(1).any(1)


def _edges_in_range(axis: Axis, start: int, dim: int, new: Packed, old: Packed, names: Sequence[str]) -> Indices:
    """Where scales change along a ranged dim, which is `dim` of the compact tensors and `axis` from `start` on."""
    size, along = new.layout.shape[dim], new.layout.grid_of(names[0])[dim]
    ends = [
        edge
        for edge, face in ((start, 0), (start + size, size - 1))
        if 0 < edge < axis.size
        and (edge + axis.phase) % axis.block
        and _rows_that_differ(new.narrow(dim, face, 1), old.narrow(dim, face, 1), names).any()
    ]
    edges = np.array(ends, dtype=np.int64)
    for name in () if refines(axis.cut(start, size)[0], along) else names:
        part = raw(new.parts[name]).movedim(dim, 0)
        edges = np.union1d(edges, start + along.edges()[_any_in_row(part[1:] != part[:-1]).cpu().numpy()])
    return edges


def _edges_at_points(
    grid: Grid, selection: Selection, new: Packed, old: Packed, names: Sequence[str]
) -> Iterator[tuple[int, Indices]]:
    """Where the scales of a point differ from those of a neighbour in its block, whether that is written or not."""
    dims = [dim for dim in selection.points if grid[dim].block > 1]
    if not dims:
        return
    sizes = [grid[dim].size for dim in selection.points]
    keys = np.ravel_multi_index(tuple(selection.points.values()), sizes)
    order, units = np.argsort(keys), dict(zip(selection.points, Geometry.row_major(sizes).stride, strict=True))
    changes = _rows_that_differ(new, old, names).cpu().numpy()
    rows = new.layout.grid_of(names[0])[0]
    for dim in dims:
        axis, along = grid[dim], selection.points[dim]
        for step in (-1, 1):
            shares = (
                (axis.block_of(along + step) == axis.block_of(along)) & (along + step < axis.size) & (along >= -step)
            )
            wanted = keys + step * units[dim]
            neighbour = order[np.searchsorted(keys, wanted, sorter=order).clip(max=len(keys) - 1)]
            is_written = shares & (keys[neighbour] == wanted)
            differs = shares & ~is_written & changes
            here, there = as_index(
                [rows.block_of(np.flatnonzero(is_written)), rows.block_of(neighbour[is_written])], new.device
            )
            for name in names if step == 1 else ():
                part = raw(new.parts[name])
                differs[is_written] |= _any_in_row(part[here] != part[there]).cpu().numpy()
            yield dim, np.unique(along[differs] + (step == 1))


def heal(base: Packed, view: Geometry, written: Layout) -> Packed:
    """`base` on the grid of the piece just written, continued over the whole, if that changes no value.

    A tensor that is loaded piece by piece is refined while a block is half written, and so returns to its own grid.
    """
    placement = place(base.layout.shape, view)
    if not placement.is_box:
        return base
    layout = base.layout
    for level, names in _levels(layout).items():
        fine, piece = getattr(layout, level), getattr(written, level)
        axes = list(fine)
        for dim, (start, _) in enumerate(placement.box()):
            if dim in placement.run_of:
                axis = piece[placement.run_of.index(dim)]
                axes[dim] = Axis(fine[dim].size, axis.block, (axis.phase - start) % axis.block)
        coarse = tuple(axes)
        is_coarser = fine != coarse and all(map(refines, fine, coarse))
        if is_coarser and all(_is_uniform(raw(base.parts[name]), fine, coarse) for name in names):
            layout = _with_grid(layout, level, coarse)
    return base if layout == base.layout else regridded(base, layout)


def _is_uniform(part: Tensor, fine: Grid, coarse: Grid) -> bool:
    """Whether a part on the `fine` grid has a single value in each block of the `coarse` one."""
    for box in pieces.boxes(fine, range(len(fine))):
        # Each piece is compared with the first entries of the coarse blocks, which may lie in an earlier piece.
        cover = [axis.cover(*span)[0] for axis, span in zip(coarse, box, strict=True)]
        reach = [(first, start + size - first) for first, (start, size) in zip(cover, box, strict=True)]
        firsts = resample(block_window(part, fine, reach), cut_grid(fine, reach), cut_grid(coarse, reach))
        if not torch.equal(resample(firsts, cut_grid(coarse, box), cut_grid(fine, box)), block_window(part, fine, box)):
            return False
    return True
