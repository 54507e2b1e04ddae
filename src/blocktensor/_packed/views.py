"""The packed data of a strided view, from that of its base."""

import math
from collections.abc import Sequence
from functools import lru_cache

from torch import Tensor

from .._grid import counts, pieces
from .._grid.axis import cut_grid, elements_of
from .._grid.strided import Geometry, Placement, place, source_blocks, view_grid
from .bits import group_size
from .blocks import window
from .data import Packed
from .layout import Layout
from .places import as_index, codes_at

_UNPACKED_PER_CODE = 8  # unpacking so many adjacent codes takes about as long as fetching one by its coordinates


@lru_cache(maxsize=4096)
def view_layout(base: Layout, view: Geometry) -> Layout:
    """The layout of `view_packed`'s result, from integers alone."""
    if view == Geometry.row_major(base.shape):
        return base
    layout = base.regrid(lambda grid: view_grid(grid, view))._replace(dim=len(view.size) - 1, start=0)
    if 0 in view.size:
        return layout
    placement = place(base.shape, view)
    if placement.is_box:
        if base.dim in placement.run_of:
            return layout._replace(dim=placement.run_of.index(base.dim), start=base.cut(placement.box()).start)
    elif (dim := _streamed_dim(base, view)) is not None:
        return layout._replace(dim=dim, start=view.offset % group_size(base.format.bits))
    return layout


def _streamed_dim(base: Layout, view: Geometry) -> int | None:
    """The view's packed dim, if a view that is no plain slice, such as a reshape, can share the base's codes.

    That needs rows without padding, so that the codes are one bit stream, and view rows that all start at the same bit
    of a byte.
    """
    group = group_size(base.format.bits)
    if base.dim != len(base.grid) - 1 or base.start or base.shape[-1] % group:
        return None
    strides = {dim: stride for dim, stride in enumerate(view.stride) if view.size[dim] > 1}
    for dim in strides:
        if strides[dim] == 1 and all(stride % group == 0 for other, stride in strides.items() if other != dim):
            return dim
    return None


def view_packed(base: Packed, view: Geometry) -> Packed:
    """Shares memory with the base where strides can describe the result, and copies otherwise."""
    if view == Geometry.row_major(base.layout.shape):
        return base
    layout = view_layout(base.layout, view)
    if 0 in view.size:
        return Packed.empty(layout, base.device)
    placement = place(base.layout.shape, view)
    if placement.is_box:
        return _box(base, placement, layout)
    parts = {name: _sample(base, name, view, layout) for name in base.parts}
    if _streamed_dim(base.layout, view) is not None:
        bits, stream = layout.format.bits, base.codes.contiguous()
        strides = [1 if dim == layout.dim else stride * bits // 8 for dim, stride in enumerate(view.stride)]
        offset = stream.storage_offset() + (view.offset - layout.start) * bits // 8
        return Packed(layout, stream.as_strided(layout.codes_shape, strides, offset), parts)
    codes = Packed.blank_codes(layout, base.device)
    for box in pieces.tiles(view.size, cost=pieces.COSTLY):
        Packed(layout, codes, {}).cut(box).store(_codes_of(base, view.cut(box)))
    return Packed(layout, codes, parts)


def _codes_of(base: Packed, view: Geometry) -> Tensor:
    """The codes of any view, one per byte."""
    shape = base.layout.shape
    hull = view.hull(shape)
    if math.prod(size for _, size in hull) <= _UNPACKED_PER_CODE * math.prod(view.size):
        codes = base.cut(hull).unpack().contiguous()
        offset = codes.storage_offset() + view.offset - Geometry.row_major(shape).cut(hull).offset
        return codes.as_strided(view.size, view.stride, offset)
    coordinates = source_blocks(pieces.unit_grid(shape), place(shape, view), pieces.unit_grid(view.size))
    return codes_at(base, coordinates).expand(view.size)


def _box(base: Packed, placement: Placement, layout: Layout) -> Packed:
    def arrange(tensor: Tensor, shape: Sequence[int]) -> Tensor:
        return tensor.as_strided(shape, [0 if dim is None else tensor.stride(dim) for dim in placement.run_of])

    box = base.cut(placement.box())
    parts = {name: arrange(part, counts(layout.grid_of(name))) for name, part in box.parts.items()}
    if base.layout.dim in placement.run_of:
        return Packed(layout, arrange(box.codes, layout.codes_shape), parts)
    return Packed.from_codes(layout, arrange(box.unpack(), layout.shape), parts)


def _sample(base: Packed, name: str, view: Geometry, layout: Layout) -> Tensor:
    part, grid = base.parts[name], layout.grid_of(name)
    is_reshape = view == Geometry.row_major(view.size) and math.prod(view.size) == math.prod(base.layout.shape)
    if is_reshape and math.prod(counts(grid)) == part.numel():
        return part.reshape(counts(grid))
    out = part.new_empty(counts(grid))
    for blocks in pieces.tiles(out.shape, cost=pieces.COSTLY):
        box = elements_of(grid, blocks)
        index = source_blocks(base.layout.grid_of(name), place(base.layout.shape, view.cut(box)), cut_grid(grid, box))
        window(out, blocks).copy_(part[as_index(index, part.device)])
    return out
