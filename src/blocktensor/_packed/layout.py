"""The layout of quantized data, and its one serialized form.

Pickles, traced graphs and the headers of collectives hold `Layout.record()`. Our safetensors convention stores the same
record under JSON keys. All of them read it back through `Layout.from_record`, which validates it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .._formats import INTEGER_SCALES, NIBBLES, Format, dtype_name, dtype_named
from .._grid import Axis, Box, Grid, counts, make_grid, whole_grid
from .._grid.axis import cut_grid
from . import bits

OUTER_PARTS = ("outer_scale", "outer_divisor", "outer_offset")
PARTS = ("scale", "zero_point", "offset", *OUTER_PARTS)

# Each has the fields of its class in order, with dtypes by name. A format may end before its outer block.
FormatRecord = tuple[str | tuple[int, ...] | None, ...]
GridRecord = tuple[tuple[int, int, int], ...]
LayoutRecord = tuple[FormatRecord, GridRecord, GridRecord, str, bool, int, int]


def format_from_record(record: Sequence[Any]) -> Format:
    name, element, block_size, scale_dtype, *rest = record
    return Format(name, element, block_size, dtype_named(scale_dtype), *rest)


def _default_outer_grid(fmt: Format, grid: Grid) -> Grid:
    """The format's outer blocks, each made of whole blocks of `grid`."""
    shape = [axis.size for axis in grid]
    if fmt.outer_block_size is None:
        return whole_grid(shape)
    wanted = (*[1] * len(grid), *fmt.outer_block_size)[-len(grid) :]
    return tuple(
        whole if size == -1 else axis._replace(block=max(size // axis.block, 1) * axis.block)
        for axis, whole, size in zip(grid, whole_grid(shape), wanted, strict=True)
    )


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
        return cls(fmt, grid, _default_outer_grid(fmt, grid), fmt.scale_dtype, False, len(grid) - 1, 0)

    def record(self) -> LayoutRecord:
        """The layout as nested plain tuples of strings and numbers. Stored files hold these, so the form is fixed."""
        fmt = self.format
        outer_block = () if fmt.outer_block_size is None else (fmt.outer_block_size,)
        return (
            (fmt.name, fmt.element, fmt.block_size, dtype_name(fmt.scale_dtype), fmt.scale_rule, *outer_block),
            tuple((size, block, phase) for size, block, phase in self.grid),
            tuple((size, block, phase) for size, block, phase in self.outer_grid),
            dtype_name(self.scale_dtype),
            self.has_divisor,
            self.dim,
            self.start,
        )

    @classmethod
    def from_record(cls, record: Sequence[Any], op: str = "Layout") -> "Layout":
        """The inverse of `record`. Lists may replace tuples, as they do after a round trip through JSON.

        A record may come from a file, and kernels trust a layout, so a malformed one raises ValueError or TypeError.
        """
        fmt, grid, outer_grid, scale_dtype, has_divisor, dim, start = record
        grid, outer_grid = (tuple(Axis(*axis) for axis in axes) for axes in (grid, outer_grid))
        layout = cls(format_from_record(fmt), grid, outer_grid, dtype_named(scale_dtype), has_divisor, dim, start)
        for each in (grid, outer_grid):
            if make_grid(op, layout.shape, [axis.block for axis in each], [axis.phase for axis in each]) != each:
                raise ValueError("its grids differ in shape")
        numbers = (*layout.shape, dim, start)
        if not all(type(number) is int and number >= 0 for number in numbers) or type(has_divisor) is not bool:
            raise ValueError("a size is no natural number")
        if dim >= len(grid) or start >= bits.group_size(layout.format.bits):
            raise ValueError("its packing is out of range")
        if not layout.has_outer and (has_divisor or outer_grid != whole_grid(layout.shape)):
            raise ValueError("it has an outer grid but no outer scale")
        if has_divisor and layout.has_integer_scales:
            raise ValueError(f"{layout.format.name} takes no outer divisor")
        if layout.scale_dtype not in layout.format._scale_dtypes:
            raise ValueError(f"{layout.format.name} takes no scale of dtype {layout.scale_dtype}")
        return layout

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
        """The parts other than the codes. All small scales are kept as uint8, which pickle and inductor can handle."""
        dtypes = {"scale": torch.uint8 if self.scale_dtype.itemsize == 1 else self.scale_dtype}
        match self.format._extra_part:
            case "zero_point":
                dtypes["zero_point"] = torch.int8 if self.format._element.min < 0 else torch.uint8
            case "offset" if self.scale_dtype != NIBBLES:
                dtypes["offset"] = dtypes["scale"]
        if self.has_integer_scales:
            dtypes.update(dict.fromkeys(["outer_scale", *["outer_offset"] * self.has_offset], torch.float16))
        elif self.has_outer:
            dtypes.update(dict.fromkeys(["outer_scale", *["outer_divisor"] * self.has_divisor], torch.float32))
        return dtypes

    @property
    def has_integer_scales(self) -> bool:
        return self.scale_dtype in INTEGER_SCALES

    @property
    def has_offset(self) -> bool:
        return self.format._extra_part == "offset"

    @property
    def has_outer(self) -> bool:
        return self.format._has_outer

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
