"""Writes that share blocks with elements which must not change.

They work on a region of whole blocks around the view, with a code and a set of scales for every element. Where two
elements of a block end up with different scales, the grid is refined between them.
"""

import math

import numpy as np
import torch
from torch import Tensor

from .. import _kernels
from .._formats import element_type
from .._grid import Axis, Grid
from .._grid.refine import refines, with_edges
from .._grid.strided import Geometry, place
from .._kernels import Layout, Packed
from .._kernels.bits import raw
from .._kernels.blocks import reduce_blocks, resample, spread
from .._kernels.codec import decode, encode_under, outer_is_nested
from .._kernels.packed import OUTER_PARTS
from .._kernels.widen import common_types, widen


class _Region:
    """The blocks of a base that a view touches, or more."""

    def __init__(self, base: Packed, view: Geometry) -> None:
        shape = base.layout.shape
        placement = place(shape, view)
        if placement.is_box:
            touched = placement.box()
        else:
            slab = math.prod(shape[1:])
            touched = [(view.offset // slab, view.last // slab - view.offset // slab + 1), *((0, n) for n in shape[1:])]
        self.base = base
        self.box = [axis.cover(*span) for axis, span in zip(base.layout.grid, touched, strict=True)]
        self.old = base.cut(self.box)
        self.shape = self.old.layout.shape
        if placement.is_box:
            units = Geometry.row_major(self.shape).stride
            strides = tuple(0 if dim is None else units[dim] for dim in placement.run_of)
            offset = sum(
                (inner[0] - outer[0]) * unit for inner, outer, unit in zip(touched, self.box, units, strict=True)
            )
            self.view = Geometry(view.size, strides, offset)
        else:
            self.view = view._replace(offset=view.offset - self.box[0][0] * slab)

    def scatter(self, values: Tensor) -> Tensor:
        """Values of the view, in their places among zeros."""
        placed = values.new_zeros(self.shape)
        placed.as_strided(*self.view).copy_(values)
        return placed

    def mask(self, chosen: Tensor | None) -> Tensor:
        everywhere = torch.ones((), dtype=torch.bool, device=self.base.device)
        return self.scatter(everywhere if chosen is None else chosen.reshape(self.view.size))

    def any_in_block(self, flags: Tensor) -> Tensor:
        grid = self.old.layout.grid
        return spread(reduce_blocks(flags.to(torch.uint8), grid, torch.amax), grid).bool()

    def commit(self, mask: Tensor, codes: Tensor, parts: dict[str, Tensor]) -> Packed:
        """Store a code and raw parts for each element under `mask`."""
        old, layout = self.old, self.base.layout
        codes = torch.where(mask, codes, old.unpack())
        parts = {name: torch.where(mask, parts[name], kept) for name, kept in _per_element(old).items()}
        inner = [part for name, part in parts.items() if name not in OUTER_PARTS]
        layout = layout._replace(grid=self._refine(layout.grid, inner))
        if layout.has_outer:
            outer = {name: part for name, part in parts.items() if name in OUTER_PARTS}
            # Outer blocks reach beyond the region, where the old values stay.
            changed = any(bool((outer[name] != _per_element(old)[name]).any()) for name in outer)
            layout = layout._replace(outer_grid=self._refine(layout.outer_grid, list(outer.values()), borders=changed))
        result = self.base if layout == self.base.layout else _regridded(self.base, layout)
        region = result.cut(self.box)
        region.store(codes)
        for name, part in parts.items():
            for dim, axis in enumerate(region.layout.grid_of(name)):
                part = part.index_select(dim, torch.from_numpy(axis.starts()).to(part.device))
            raw(region.parts[name]).copy_(part)
        return result

    def _refine(self, grid: Grid, parts: list[Tensor], borders: bool = False) -> Grid:
        axes = []
        for dim, (axis, (start, size)) in enumerate(zip(grid, self.box, strict=True)):
            edges = np.array(
                [edge for edge in (start, start + size) if borders and 0 < edge < axis.size], dtype=np.int64
            )
            for part in parts:
                differs = (part.narrow(dim, 1, size - 1) != part.narrow(dim, 0, size - 1)).movedim(dim, 0)
                found = differs.unsqueeze(-1).flatten(1).any(1).nonzero().flatten()
                edges = np.union1d(edges, found.cpu().numpy() + start + 1)
            axes.append(with_edges(axis, edges))
        return tuple(axes)


def _per_element(packed: Packed) -> dict[str, Tensor]:
    return {name: spread(raw(part), packed.layout.grid_of(name)) for name, part in packed.parts.items()}


def _regridded(base: Packed, layout: Layout) -> Packed:
    """A copy on a finer grid. The codes are copied too: a tensor built on the same parts keeps its old values whole."""
    parts = {name: resample(part, base.layout.grid_of(name), layout.grid_of(name)) for name, part in base.parts.items()}
    return Packed(layout, base.codes, parts).clone()


def quantized(base: Packed, view: Geometry, source: Packed, chosen: Tensor | None) -> Packed:
    """Put the codes and scales of `source` into a view of `base`, at the `chosen` places or at all."""
    types = common_types([base.layout, source.layout])
    if types.part_dtypes != base.layout.part_dtypes:
        base = widen(base, types).clone()
    source, region = widen(source, types), _Region(base, view)
    parts = {name: region.scatter(part) for name, part in _per_element(source).items()}
    return region.commit(region.mask(chosen), region.scatter(source.unpack()), parts)


def dense(base: Packed, view: Geometry, values: Tensor, chosen: Tensor | None, rule: str) -> Packed:
    """Round `values` into a view of `base`, at the `chosen` places or at all."""
    region = _Region(base, view)
    old = region.old
    mask = region.mask(chosen)
    values = torch.where(mask, region.scatter(values.float()), 0)

    # Zeros in the place of the other elements leave every rule's choice to the new values.
    fresh = old.clone()
    keeps_outer = _choose_outer_scales(region, fresh, values, mask)
    _kernels.encode(values, fresh, rule)

    shared = region.any_in_block(~mask)
    keeps = shared & keeps_outer & ~region.any_in_block(mask & ~_in_range(values, old))
    # Zeros can follow the block to its new scale, which spares a refinement.
    before, after = decode(old, old.unpack()), decode(fresh, fresh.unpack())
    follows = (
        region.any_in_block(mask) & keeps_outer & ~keeps & ~region.any_in_block(~mask & (raw(before) != raw(after)))
    )

    kept_parts = _per_element(old)
    parts = {name: torch.where(keeps, kept_parts[name], part) for name, part in _per_element(fresh).items()}
    return region.commit(mask | follows, torch.where(keeps, encode_under(values, old), fresh.unpack()), parts)


def _in_range(values: Tensor, packed: Packed) -> Tensor:
    element = packed.layout.format._element
    ends = [
        decode(packed, torch.full_like(values, element.values.index(end), dtype=torch.uint8))
        for end in (element.min, element.max)
    ]
    return (values >= torch.minimum(*ends)) & (values <= torch.maximum(*ends)) & values.isfinite()


def _choose_outer_scales(region: _Region, fresh: Packed, values: Tensor, mask: Tensor) -> Tensor:
    """Keep each outer scale that is shared with other elements and large enough. Returns where, per element."""
    layout = fresh.layout
    if not layout.has_outer:
        return mask.new_ones(())
    if not outer_is_nested(fresh):
        _kernels.set_outer_scale(fresh, values.abs().amax())
        return mask.new_zeros(())
    grid, amax = layout.outer_grid, _kernels.block_amax(values, layout.outer_grid)
    old = {name: part.clone() for name, part in fresh.parts.items() if name in OUTER_PARTS}
    shared = reduce_blocks((~mask).to(torch.uint8), grid, torch.amax).bool()
    for dim, (axis, span) in enumerate(zip(region.base.layout.outer_grid, region.box, strict=True)):
        start, size = axis.cover(*span)
        if start < span[0]:
            shared.select(dim, 0).fill_(True)
        if start + size > sum(span):
            shared.select(dim, -1).fill_(True)
    largest = layout.format._element.max * (element_type("e4m3").max * old["outer_scale"] / old.get("outer_divisor", 1))
    keeps = shared & (amax <= largest)
    _kernels.set_outer_scale(fresh, amax)
    for name, part in old.items():
        fresh.parts[name].copy_(torch.where(keeps, part, fresh.parts[name]))
    return spread(keeps, grid).bool()


def heal(base: Packed, view: Geometry, written: Layout) -> Packed:
    """`base` on the grid of the piece just written, continued over the whole, if that changes no value.

    A tensor that is loaded piece by piece is refined while a block is half written, and so returns to its own grid.
    """
    placement = place(base.layout.shape, view)
    if not placement.is_box:
        return base

    def continued(field: str) -> Grid:
        axes, piece = list(getattr(base.layout, field)), getattr(written, field)
        for dim, (start, _) in enumerate(placement.box()):
            if dim in placement.run_of:
                axis = piece[placement.run_of.index(dim)]
                axes[dim] = Axis(axes[dim].size, axis.block, (axis.phase - start) % axis.block)
        return tuple(axes)

    for field in ("grid", "outer_grid")[: 1 + base.layout.has_outer]:
        fine, coarse = getattr(base.layout, field), continued(field)
        if fine == coarse or not all(map(refines, fine, coarse)):
            continue
        names = [name for name in base.parts if (name in OUTER_PARTS) == (field == "outer_grid")]
        merged = {name: resample(base.parts[name], fine, coarse) for name in names}
        if all(torch.equal(raw(resample(merged[name], coarse, fine)), raw(base.parts[name])) for name in names):
            layout = base.layout._replace(**{field: coarse})  # type: ignore[arg-type]
            base = Packed(layout, base.codes, base.parts | merged).clone()
    return base
