"""Quantized data as the kernels see it: a layout of integers, and the plain tensors that it describes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._formats import Format, dtype_name, dtype_named
from .._grid import Axis, Box, Grid, counts, pieces, whole_grid
from .._grid.axis import cut_grid
from . import bits
from .memory import prefer_huge_pages

OUTER_PARTS = ("outer_scale", "outer_divisor")


class Layout(NamedTuple):
    """All that there is to know about quantized data but its values. The rank is at least 1."""

    format: Format
    grid: Grid
    outer_grid: Grid  # a single block in formats without an outer scale
    scale_dtype: torch.dtype
    has_divisor: bool
    dim: int  # codes are packed along this dim
    start: int  # places before the first code of each row; fewer than fill whole bytes

    @classmethod
    def of(cls, fmt: Format, grid: Grid) -> "Layout":
        """The layout of freshly quantized data."""
        return cls(fmt, grid, whole_grid([axis.size for axis in grid]), fmt.scale_dtype, False, len(grid) - 1, 0)

    @classmethod
    def from_record(cls, record: Sequence[Any]) -> "Layout":
        (name, element, block_size, default_scale, rule), grid, outer_grid, scale_dtype, *rest = record
        fmt = Format(name, element, block_size, dtype_named(default_scale), rule)
        grids = (tuple(Axis(*axis) for axis in axes) for axes in (grid, outer_grid))
        return cls(fmt, next(grids), next(grids), dtype_named(scale_dtype), *rest)

    def record(self) -> tuple[Any, ...]:
        """The layout as nested tuples of strings and numbers. Pickles hold these, so their form must not change."""
        fmt = self.format
        return (
            (fmt.name, fmt.element, fmt.block_size, dtype_name(fmt.scale_dtype), fmt.scale_rule),
            tuple(map(tuple, self.grid)),
            tuple(map(tuple, self.outer_grid)),
            dtype_name(self.scale_dtype),
            self.has_divisor,
            self.dim,
            self.start,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.grid)

    @property
    def codes_shape(self) -> tuple[int, ...]:
        shape = list(self.shape)
        shape[self.dim] = bits.byte_count(self.start + shape[self.dim], self.format.bits)
        return tuple(shape)

    @property
    def part_dtypes(self) -> dict[str, torch.dtype]:
        """The parts other than the codes. 8-bit floats are kept as bytes: pickle and inductor cannot handle them."""
        dtypes = {"scale": torch.uint8 if self.scale_dtype.itemsize == 1 else self.scale_dtype}
        match self.format._extra_part:
            case "zero_point":
                dtypes["zero_point"] = torch.int8 if self.format._element.min < 0 else torch.uint8
            case "offset":
                dtypes["offset"] = self.scale_dtype
            case "outer_scale":
                dtypes.update(dict.fromkeys(OUTER_PARTS[: 1 + self.has_divisor], torch.float32))
        return dtypes

    @property
    def has_outer(self) -> bool:
        return self.format._extra_part == "outer_scale"

    @property
    def nbytes(self) -> int:
        parts = sum(math.prod(counts(self.grid_of(name))) * dtype.itemsize for name, dtype in self.part_dtypes.items())
        return math.prod(self._replace(start=0).codes_shape) + parts

    def grid_of(self, part: str) -> Grid:
        return self.outer_grid if part in OUTER_PARTS else self.grid

    def regrid(self, change: Callable[[Grid], Sequence[Axis]]) -> "Layout":
        """Apply one rule to both grids."""
        grid = tuple(change(self.grid))
        outer = tuple(change(self.outer_grid)) if self.has_outer else whole_grid([axis.size for axis in grid])
        return self._replace(grid=grid, outer_grid=outer)

    def cut(self, box: Box) -> "Layout":
        start = (self.start + box[self.dim][0]) % bits.group_size(self.format.bits) if box[self.dim][1] else 0
        return self.regrid(lambda grid: cut_grid(grid, box))._replace(start=start)

    def permute(self, order: Sequence[int]) -> "Layout":
        return self.regrid(lambda grid: [grid[dim] for dim in order])._replace(dim=list(order).index(self.dim))

    def packed_last(self) -> list[int]:
        """The permutation that moves the packed dim to the end."""
        return [*(dim for dim in range(len(self.grid)) if dim != self.dim), self.dim]


@dataclass(eq=False, slots=True)
class Packed:
    """Codes and the other parts, all of the layout's rank and with any strides. Bytes along a row are adjacent."""

    layout: Layout
    codes: Tensor
    parts: dict[str, Tensor]
    # A backend's checked handle on these buffers, kept because small products are dominated by set-up.
    handle: Any = field(default=None, repr=False)
    # Views of these buffers by geometry, kept because each `w.t()` and `experts[i]` is a new tensor.
    views: dict[Any, "Packed"] = field(default_factory=dict, repr=False)

    @staticmethod
    def blank_codes(layout: Layout, device: torch.device) -> Tensor:
        """Uninitialized codes, except that bits which belong to no code are zero."""
        codes = torch.empty_permuted(layout.codes_shape, layout.packed_last(), dtype=torch.uint8, device=device)
        prefer_huge_pages(codes)
        if layout.start:
            codes.narrow(layout.dim, 0, bits.byte_count(layout.start, layout.format.bits)).zero_()
        if (layout.start + layout.shape[layout.dim]) * layout.format.bits % 8:
            codes.select(layout.dim, -1).zero_()
        return codes

    @classmethod
    def empty(cls, layout: Layout, device: torch.device) -> "Packed":
        """Uninitialized data, as in `blank_codes`."""
        order, codes = layout.packed_last(), cls.blank_codes(layout, device)
        parts = {
            name: prefer_huge_pages(
                torch.empty_permuted(counts(layout.grid_of(name)), order, dtype=dtype, device=device)
            )
            for name, dtype in layout.part_dtypes.items()
        }
        return cls(layout, codes, parts)

    @classmethod
    def from_codes(cls, layout: Layout, codes: Tensor, parts: dict[str, Tensor]) -> "Packed":
        """Pack codes that are given one per byte."""
        rows = bits.pack(codes.movedim(layout.dim, -1), layout.format.bits, layout.start)
        return cls(layout, rows.movedim(-1, layout.dim), parts)

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def tensors(self) -> list[Tensor]:
        """The codes, and then the parts in the layout's order."""
        return [self.codes, *self.parts.values()]

    def unpack(self) -> Tensor:
        """The codes, one per byte."""
        layout = self.layout
        rows = bits.unpack(
            self.codes.movedim(layout.dim, -1), layout.format.bits, layout.start, layout.shape[layout.dim]
        )
        return rows.movedim(-1, layout.dim)

    def store(self, codes: Tensor) -> None:
        """Overwrite the codes with these, given one per byte."""
        self.store_packed(Packed.from_codes(self.layout, codes, {}))

    def store_packed(self, source: "Packed") -> None:
        """Overwrite the codes with those of `source`, which has the same shape."""
        layout = self.layout
        if (layout.dim, layout.start) == (source.layout.dim, source.layout.start) or self.codes.numel() < pieces.PIECE:
            return self._store_repacked(source)
        for box in pieces.tiles(layout.shape, layout.packed_last()):
            self.cut(box)._store_repacked(source.cut(box))

    def _store_repacked(self, source: "Packed") -> None:
        layout = self.layout
        new = source.repack(layout.dim, layout.start).codes.movedim(layout.dim, -1)
        bits.store(self.codes.movedim(layout.dim, -1), new, layout.format.bits, layout.start, layout.shape[layout.dim])

    def repack(self, dim: int, start: int = 0) -> "Packed":
        """The same data with codes packed along `dim`. They are copied only if they have to move."""
        if (dim, start) == (self.layout.dim, self.layout.start):
            return self
        layout = self.layout._replace(dim=dim, start=start)
        if dim != self.layout.dim or 0 in layout.shape:
            return Packed.from_codes(layout, self.unpack(), self.parts)
        by = (start - self.layout.start) * layout.format.bits
        rows = bits.shift(self.codes.movedim(dim, -1), by, layout.codes_shape[dim])
        return Packed(layout, rows.movedim(-1, dim), self.parts)

    def copy_(self, source: "Packed") -> None:
        """Take the bits of `source`, which has the same shape, blocks and part types."""
        self.store_packed(source)
        for name, part in self.parts.items():
            part.copy_(source.parts[name])

    def clone(self, layout: Layout | None = None) -> "Packed":
        """A compact copy, with the packing of `layout` if one is given."""
        copy = Packed.empty(layout or self.layout, self.device)
        copy.copy_(self)
        return copy

    def cut(self, box: Box) -> "Packed":
        """A view of a box."""
        layout = self.layout.cut(box)
        corner = [start for start, _ in box]
        first = self.layout.start + corner[layout.dim] - layout.start
        corner[layout.dim] = first * layout.format.bits // 8 if box[layout.dim][1] else 0
        parts = {}
        for name, part in self.parts.items():
            firsts = [axis.cut(*span)[1] for axis, span in zip(self.layout.grid_of(name), box, strict=True)]
            parts[name] = _window(part, firsts, counts(layout.grid_of(name)))
        return Packed(layout, _window(self.codes, corner, layout.codes_shape), parts)

    def narrow(self, dim: int, start: int, size: int) -> "Packed":
        return self.cut([(start, size) if d == dim else (0, n) for d, n in enumerate(self.layout.shape)])

    def select(self, index: int) -> "Packed":
        """A view of one entry along the first dim, which is not the packed one."""
        one = self.narrow(0, index, 1)
        layout = one.layout.regrid(lambda grid: grid[1:])._replace(dim=one.layout.dim - 1)
        return Packed(layout, one.codes[0], {name: part[0] for name, part in one.parts.items()})

    def permute(self, order: Sequence[int]) -> "Packed":
        order = list(order)
        if order == sorted(order):
            return self
        parts = {name: part.permute(order) for name, part in self.parts.items()}
        return Packed(self.layout.permute(order), self.codes.permute(order), parts)


def _window(tensor: Tensor, corner: Sequence[int], shape: Sequence[int]) -> Tensor:
    strides = tensor.stride()
    offset = sum(index * stride for index, stride in zip(corner, strides, strict=True))
    return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)
