"""From a caller's arguments to the layout of a new tensor."""

from collections.abc import Sequence
from functools import lru_cache

from .._formats import Format
from .._grid import Grid, make_grid
from .._packed import Layout


def default_grid(op: str, fmt: Format, shape: Sequence[int]) -> Grid:
    """The format's own grid. Of a block with more dims than the tensor, the last ones apply."""
    shape = tuple(map(int, shape)) or (1,)
    return make_grid(op, shape, fmt.block_size and fmt.block_size[-len(shape) :])


@lru_cache(maxsize=1024)
def _default_layout(op: str, fmt: Format, shape: tuple[int, ...]) -> Layout:
    return Layout.of(fmt, default_grid(op, fmt, shape))


def layout_for(
    op: str, fmt: Format, shape: Sequence[int], block_size: int | Sequence[int] | None, phase: int | Sequence[int] = ()
) -> Layout:
    if block_size is None and phase == ():
        return _default_layout(op, fmt, tuple(map(int, shape)))
    if block_size is None:
        block_size = [axis.block for axis in default_grid(op, fmt, shape)]
    return Layout.of(fmt, make_grid(op, tuple(map(int, shape)) or (1,), block_size, phase))


def with_outer_grid(
    op: str, layout: Layout, block_size: int | Sequence[int] | None, phase: int | Sequence[int] | None, divides: bool
) -> Layout:
    """`layout` with a caller's description of the outer scale. The default block is the one that it has."""
    if divides and layout.has_integer_scales:
        raise ValueError(f"{op}: {layout.format.name} has no outer_divisor; drop it")
    if block_size is None and layout.format.outer_block_size is not None:
        block_size = [axis.block for axis in layout.outer_grid]
        phase = [axis.phase for axis in layout.outer_grid] if phase is None else phase
    outer_grid = make_grid(op, layout.shape, block_size, phase or (), prefix="outer_")
    return layout._replace(outer_grid=outer_grid, has_divisor=divides)
