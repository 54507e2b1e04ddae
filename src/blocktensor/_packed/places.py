"""Reading and storing the codes and scales of chosen elements, at a cost that does not depend on the rest."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from .._grid import Axis, Grid, pieces
from .._grid.axis import Indices, whole_box
from .._grid.selection import Selection
from . import bits
from .blocks import resample, resample_into, select
from .data import Packed
from .layout import Layout


def as_index(coordinates: Sequence[Indices], device: torch.device) -> tuple[Tensor, ...]:
    return tuple(torch.from_numpy(np.ascontiguousarray(along)).to(device) for along in coordinates)


def _fetch_codes(layout: Layout, position: Tensor, bytes_at: Callable[[Tensor], Tensor], trailing: int) -> Tensor:
    """The codes at positions along the packed dim. What `bytes_at` gives has `trailing` more dims than they have."""
    width = layout.format.bits
    if width == 8:
        return bytes_at(position)
    first_bit = (position + layout.start) * width
    byte, shift = first_bit >> 3, (first_bit & 7).to(torch.uint8)[(..., *[None] * trailing)]
    codes = bytes_at(byte) >> shift
    if 8 % width:  # a code may go on in the next byte
        codes |= bytes_at((byte + 1).clamp(max=layout.codes_shape[layout.dim] - 1)) << 1 << (7 - shift)
    return codes.bitwise_and_((1 << width) - 1)


def codes_at(packed: Packed, coordinates: Sequence[Indices]) -> Tensor:
    """`packed.unpack()[coordinates]`, for coordinates in leading dims that include the packed one."""
    dim, index = packed.layout.dim, as_index(coordinates, packed.device)

    def bytes_at(byte: Tensor) -> Tensor:
        return packed.codes[(*index[:dim], byte, *index[dim + 1 :])]

    return _fetch_codes(packed.layout, index[dim], bytes_at, packed.codes.ndim - len(index))


def codes_along(packed: Packed, positions: Tensor) -> Tensor:
    """`packed.unpack()` at these positions along the packed dim."""
    dim = packed.layout.dim

    def bytes_at(byte: Tensor) -> Tensor:
        return select(packed.codes, dim, byte)

    return _fetch_codes(packed.layout, positions.long(), bytes_at, packed.codes.ndim - 1 - dim)


def _store_codes_at(packed: Packed, coordinates: Sequence[Indices], codes: Tensor) -> None:
    """The inverse of `codes_at`, for a vector of points."""
    layout, width = packed.layout, packed.layout.format.bits
    first_bit = (coordinates[layout.dim] + layout.start) * width
    # Neighbours share bytes, so each round takes only the codes that start at one bit of their byte.
    for shift in np.unique(first_bit & 7).tolist():
        rows = np.flatnonzero(first_bit & 7 == shift)
        *index, chosen = as_index([*(along[rows] for along in coordinates), rows], packed.device)
        byte, new, mask = torch.from_numpy(first_bit[rows] >> 3).to(packed.device), codes[chosen], (1 << width) - 1
        fields = [(byte, new << shift, mask << shift & 0xFF)]
        if shift + width > 8:
            fields.append((byte + 1, new >> (8 - shift), mask >> (8 - shift)))
        for index[layout.dim], field, field_mask in fields:
            packed.codes[tuple(index)] = packed.codes[tuple(index)] & (0xFF ^ field_mask) | field


def _points_first(base: Packed, selection: Selection) -> Packed:
    """A view of `base` that is cut to the ranges, with the dims of the points in front."""
    box = [selection.ranges.get(dim, span) for dim, span in enumerate(whole_box(base.layout.shape))]
    return base.cut(box).permute([*selection.points, *selection.ranges])


def _blocks_at(selection: Selection, grid: Grid, rows: Axis, device: torch.device) -> tuple[Tensor, ...]:
    """Indexes a part of `_points_first`, whose grid is `grid`, at the first point of each block of `rows`."""
    pairs = zip(grid, selection.points.values(), strict=False)
    return as_index([axis.block_of(along[rows.starts()]) for axis, along in pairs], device)


def compact_layout(base: Layout, selection: Selection) -> Layout:
    """The layout of what `read` returns."""
    layout = base.regrid(lambda grid: selection.compact_grid(grid, base.grid))
    if base.dim in selection.points:
        return layout._replace(dim=0, start=0)
    start = (base.start + selection.ranges[base.dim][0]) % bits.group_size(base.format.bits)
    return layout._replace(dim=1 + list(selection.ranges).index(base.dim), start=start)


def read(base: Packed, selection: Selection) -> Packed:
    """The compact tensor of a selection that has elements. Without points it is a view of `base`."""
    layout = compact_layout(base.layout, selection)
    if selection.points:
        out = Packed.empty(layout, base.device)
        read_into(base, selection, out)
        return out
    cut = _points_first(base, selection)
    return Packed(layout, cut.codes[None], {name: part[None] for name, part in cut.parts.items()})


def read_into(base: Packed, selection: Selection, out: Packed) -> None:
    """As `read` for a selection with points. Each block of `out` must lie in one block of `base`."""
    for box in pieces.tiles(selection.shape, cost=_cost(selection)):
        piece, target = selection.cut(box), out.cut(box)
        source = _points_first(base, piece)
        for name, part in source.parts.items():
            old, new = source.layout.grid_of(name), target.layout.grid_of(name)
            rows = part[_blocks_at(piece, old, new[0], base.device)]
            target.parts[name].copy_(resample(rows, (new[0], *old[len(piece.points) :]), new))
        if base.layout.dim in piece.points:
            target.store(codes_at(source, list(piece.points.values())))
        else:
            target.store_packed(_whole_bytes(source, piece)[0])


def _whole_bytes(source: Packed, selection: Selection) -> tuple[Packed, tuple[Tensor, ...]]:
    """A copy of the codes at the points, if the packed dim is a ranged one, and the index that put it together."""
    leading = len(selection.points)
    index = as_index(list(selection.points.values()), source.device)
    layout = source.layout.regrid(lambda grid: (selection.rows, *grid[leading:]))
    return Packed(layout._replace(dim=layout.dim - leading + 1), source.codes[index], {}), index


def _cost(selection: Selection) -> int:
    return pieces.INDEXED if np.prod(selection.shape[1:]) < pieces.INDEXED else 1


def store(base: Packed, selection: Selection, source: Packed) -> None:
    """Put a compact tensor in its place. Each block of `base` takes the scales of any of its selected elements."""
    if not selection.points:
        target = read(base, selection)
        target.store_packed(source)
        for name, part in source.parts.items():
            resample_into(part, source.layout.grid_of(name), target.layout.grid_of(name), target.parts[name])
        return
    for box in pieces.tiles(selection.shape, cost=_cost(selection)):
        piece, values = selection.cut(box), source.cut(box)
        target, each_row = _points_first(base, piece), Axis(piece.rows.size, 1)
        for name, part in values.parts.items():
            grid = target.layout.grid_of(name)
            rows = resample(part, values.layout.grid_of(name), (each_row, *grid[len(piece.points) :]))
            target.parts[name][_blocks_at(piece, grid, each_row, base.device)] = rows
        if base.layout.dim in piece.points:
            _store_codes_at(target, list(piece.points.values()), values.unpack())
        else:
            codes, index = _whole_bytes(target, piece)
            codes.store_packed(values)
            target.codes[index] = codes.codes
