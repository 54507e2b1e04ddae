"""Translating a write from the coordinates of a view to a selection of its base, which `blend` then carries out.

Each function returns the base, changed in place, or else a replacement on another grid, with the base untouched.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ... import _kernels
from ..._grid import Box, pieces, whole_box
from ..._grid.axis import Indices
from ..._grid.selection import Selection, ranged_dims, select_in_view
from ..._grid.strided import Geometry, Placement, place, row_major_strides
from ..._packed import Packed, places
from ..._packed.blocks import window
from ..._packed.views import view_packed
from . import blend

Values = Tensor | Packed
# For a box of the view: its new values, and where they apply, or None for everywhere.
Reader = Callable[[Box], tuple[Values, Tensor | None]]
# Folds the rows of a source into the given rows of the old values, in place, as `index_add_` does along dim 0.
Combine = Callable[[Tensor, Tensor, Tensor], object]

# Elements are addressed one by one if they are at most one in so many of the region that holds them.
_SPARSE = 32


def is_sparse(count: int, region: int) -> bool:
    """Whether a list of `count` points is cheaper than a mask over the `region` around them."""
    return count <= max(region // _SPARSE, pieces.size(pieces.INDEXED))


def write_view(base: Packed, view: Geometry, read: Reader, has_mask: bool, rule: str | None) -> Packed:
    """Write what `read` gives: dense values under a scale rule, or without one, quantized values bit for bit."""
    shape = base.layout.shape
    placement = place(shape, view)
    if placement.is_box:
        selection, reader = Selection.of_box(placement.box()), _box_reader(placement, read)
        if rule is None and not has_mask:
            return blend.store(base, selection, cast(Packed, reader(whole_box(selection.shape))[0]))
    else:
        selection = Selection.of_box(view.hull(shape))
        count, region = math.prod(view.size), math.prod(selection.shape)
        if not has_mask and count < region and is_sparse(count, region):
            return write_points(base, view, {}, (), read(whole_box(view.size))[0], rule)
        reader = _span_reader(shape, view, selection, read, base.device, has_mask or count < region)
    if rule is None:
        return blend.write_quantized(base, selection, cast(blend.PackedReader, reader))
    return blend.write_dense(base, selection, cast(blend.DenseReader, reader), rule)


def _box_reader(placement: Placement, read: Reader) -> Reader:
    """A reader for the compact tensor of a view that is a slice of its base, in any order of dims."""
    view_dims = [
        None,
        *(placement.run_of.index(d) if d in placement.run_of else None for d in range(len(placement.runs))),
    ]

    def strides(old: Sequence[int]) -> tuple[int, ...]:
        return tuple(0 if dim is None else old[dim] for dim in view_dims)

    def read_compact(box: Box) -> tuple[Values, Tensor | None]:
        values, mask = read([(0, 1) if dim is None else box[1 + dim] for dim in placement.run_of])
        shape = tuple(size for _, size in box)
        mask = None if mask is None else mask.as_strided(shape, strides(mask.stride()))
        if isinstance(values, Tensor):
            return values.as_strided(shape, strides(values.stride())), mask
        return view_packed(values, Geometry(shape, strides(row_major_strides(values.layout.shape)), 0)), mask

    return read_compact


def _short_pieces(view: Geometry) -> list[Box]:
    """Boxes of a view, each of which spans about a piece of its base in row-major order."""
    spans: dict[int, list[tuple[int, int]]] = {}
    reach = 1
    for dim in sorted(range(len(view.size)), key=lambda dim: view.stride[dim]):
        size, stride = view.size[dim], max(view.stride[dim], 1)
        step = min((pieces.size(pieces.COSTLY) - reach) // stride + 1, size)
        spans[dim] = [(start, min(step, size - start)) for start in range(0, size, step)]
        reach += (step - 1) * stride
    return list(itertools.product(*(spans[dim] for dim in range(len(view.size)))))


def _span_reader(
    shape: Sequence[int], view: Geometry, selection: Selection, read: Reader, device: torch.device, has_gaps: bool
) -> Reader:
    """A reader for a box of the base, for any view. It lays the view's values out as they lie in the base."""
    parts = [(box, view.cut(box)) for box in _short_pieces(view)]

    def read_compact(box: Box) -> tuple[Values, Tensor | None]:
        wanted = Geometry.row_major(shape).cut(list(selection.cut(box).ranges.values()))
        near = [pair for pair in parts if pair[1].offset <= wanted.last and wanted.offset <= pair[1].last]
        first = min([wanted.offset, *(part.offset for _, part in near)])
        length = max([wanted.last, *(part.last for _, part in near)]) + 1 - first
        # Where nothing is near, one element tells the types.
        sample = read(near[0][0] if near else [(0, 1)] * len(view.size))
        lines = [torch.zeros(length, dtype=plane.dtype, device=device) for plane in _planes(*sample)]
        for index, (view_box, part) in enumerate(near):
            for line, plane in zip(lines, _planes(*(read(view_box) if index else sample)), strict=True):
                line.as_strided(part.size, part.stride, part.offset - first).copy_(plane)
        mask, *planes = (line.as_strided(wanted.size, wanted.stride, wanted.offset - first)[None] for line in lines)
        values = planes[0] if isinstance(sample[0], Tensor) else blend.from_elements(sample[0], planes)
        return values, mask if has_gaps else None

    return read_compact


def _planes(values: Tensor | Packed, mask: Tensor | None) -> list[Tensor]:
    mask = torch.ones((), dtype=torch.bool, device=values.device) if mask is None else mask
    return [mask, *([values] if isinstance(values, Tensor) else blend.per_element(values))]


def loose_dims(base: tuple[int, ...], view: Geometry, indexed: Sequence[int]) -> list[int]:
    """The dims of a view that have no index, but have to be addressed point by point all the same."""
    ranged = ranged_dims(base, view)
    return [dim for dim in range(len(view.size)) if dim not in indexed and dim not in ranged]


def write_points(
    base: Packed,
    view: Geometry,
    index: Mapping[int, Indices],
    index_shape: Sequence[int],
    source: Tensor | Packed,
    rule: str | None,
    combine: Combine | None = None,
) -> Packed:
    """`view[index] = source`. The source has the dims of the index, and then the view's other dims.

    Without `combine`, the last value for a place wins. `rule` is as for `write_view`.
    """
    others = [dim for dim in range(len(view.size)) if dim not in index]
    loose, rank = loose_dims(base.layout.shape, view, list(index)), len(index_shape)
    source = source.permute(
        [*range(rank), *(rank + others.index(dim) for dim in sorted(others, key=lambda d: d not in loose))]
    )
    lead = (*index_shape, *(view.size[dim] for dim in loose))
    points = {dim: along.reshape(*along.shape, *[1] * len(loose)) for dim, along in index.items()}
    points |= dict(zip(loose, np.indices(lead[rank:], sparse=True), strict=True))
    points = {dim: np.broadcast_to(along, lead).ravel() for dim, along in points.items()}

    positions = sum(along * view.stride[dim] for dim, along in points.items())
    _, from_end, inverse = np.unique(np.flip(positions), return_index=True, return_inverse=True)
    last, inverse = len(inverse) - 1 - from_end, inverse[::-1]
    distinct = select_in_view(base.layout.shape, view, {dim: along[last] for dim, along in points.items()})

    if isinstance(source, Packed):
        rows = Selection.of_points(source.layout.shape, dict(enumerate(np.unravel_index(last, lead))))
        return blend.store(base, distinct, places.read(source, rows))

    def source_rows(rows: Indices, spans: Box) -> Tensor:
        return window(source, [*whole_box(lead), *spans])[places.as_index(np.unravel_index(rows, lead), base.device)]

    selection, origin = distinct.grouped(base.layout.grid)

    def read(box: Box) -> tuple[Tensor, None]:
        (first, count), *spans = box
        rows = origin[first : first + count]
        if combine is None:
            return source_rows(last[rows], spans), None
        piece = selection.cut(box)
        values = torch.empty(piece.shape, dtype=source.dtype, device=base.device)
        _kernels.dequantize(places.read(base, piece), values)
        # A point may be padded to several rows. It is computed in the first of them.
        found, firsts, repeats = np.unique(rows, return_index=True, return_inverse=True)
        members = np.flatnonzero(np.isin(inverse, found))
        targets, spread = places.as_index(
            [firsts[np.searchsorted(found, inverse[members])], firsts[repeats]], base.device
        )
        combine(values, targets, source_rows(members, spans))
        return values[spread], None

    assert rule is not None
    return blend.write_dense(base, selection, read, rule)
