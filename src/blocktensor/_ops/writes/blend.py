"""Working out a write that shares blocks with elements which must not change.

The result is a compact tensor of the selection, built aside, so that a write that fails changes nothing. Dense values
are rounded block by block:

- A block that is written whole gets a fresh scale.
- Part of a block keeps the block's scale if the values are in its range.
- Otherwise the values get a fresh scale. If the rest of the block is zero, it follows them to that scale. If not, the
  block is split, and the tensor's grid has to be refined.

The outer scale is treated as a large block, except that zeros do not follow it.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import _kernels
from ..._formats import SEARCH, rule_for_part
from ..._grid import Axis, Box, Grid, counts, pieces, whole_box, whole_grid
from ..._grid.axis import Indices, cut_grid
from ..._grid.selection import Selection
from ..._packed import OUTER_PARTS, Packed, places
from ..._packed.bits import raw
from ..._packed.blocks import block_window, reduce_blocks, resample, spread
from ..._packed.codec import decode, encode_under, outer_is_nested
from .regrid import with_room_for
from .zero_blocks import ZeroBlocks

# For a box of the compact tensor: its new values, and where they apply, or None for everywhere.
# Only a selection without points may have a mask.
DenseReader = Callable[[Box], tuple[Tensor, Tensor | None]]
PackedReader = Callable[[Box], tuple[Packed, Tensor | None]]


def write_quantized(base: Packed, selection: Selection, read: PackedReader) -> Packed:
    """Store codes and scales, of the part types of `base`. Returns `base`, or a finer copy with `base` untouched."""
    old = places.read(base, selection)
    staged = old.clone()
    for box in pieces.tiles(selection.shape, cost=pieces.COSTLY):
        new, mask = read(box)
        if mask is None or mask.any():
            staged = _stage(staged, box, new if mask is None else _mix(mask, new, old.cut(box)))
    return store(base, selection, staged, old)


def store(base: Packed, selection: Selection, new: Packed, old: Packed | None = None) -> Packed:
    """Store a whole compact tensor. Returns `base`, or a finer copy with `base` untouched."""
    result = with_room_for(base, selection, new, old or places.read(base, selection))
    places.store(result, selection, new)
    return result


def _stage(staged: Packed, box: Box, new: Packed) -> Packed:
    return store(staged, Selection.of_box(box), _as_compact(new))


def _as_compact(packed: Packed) -> Packed:
    return places.read(packed, Selection.of_box(whole_box(packed.layout.shape)))


def per_element(packed: Packed) -> list[Tensor]:
    """The codes and each part as integers, with an entry for every element."""
    parts = [spread(raw(part), packed.layout.grid_of(name)) for name, part in packed.parts.items()]
    return [packed.unpack(), *(part.expand(packed.layout.shape) for part in parts)]


def from_elements(like: Packed, planes: list[Tensor]) -> Packed:
    """The inverse of `per_element`, with the format and part types of `like`."""
    codes, *parts = planes
    layout = like.layout.regrid(lambda _: pieces.unit_grid(codes.shape))._replace(dim=codes.ndim - 1, start=0)
    named = {name: part.view(old.dtype) for (name, old), part in zip(like.parts.items(), parts, strict=True)}
    return Packed.from_codes(layout, codes, named)


def _mix(mask: Tensor, new: Packed, old: Packed) -> Packed:
    pairs = zip(per_element(new), per_element(old), strict=True)
    return from_elements(old, [torch.where(mask, a, b) for a, b in pairs])


def write_dense(base: Packed, selection: Selection, read: DenseReader, rule: str) -> Packed:
    """Round values into a selection whose points are `grouped`. Returns `base`, or a finer copy."""
    rounding = _Rounding(base, selection, read, rule)
    for blocks in rounding.groups:
        rounding.round(blocks)
    result = with_room_for(base, selection, rounding.staged, rounding.old) if rounding.may_split else base
    for followers in rounding.followers:
        followers.clear(base.layout.grid, result)
    places.store(result, selection, rounding.staged)
    return result


class _Piece(NamedTuple):
    box: Box
    selection: Selection
    old: Packed
    values: Tensor  # float32, and zero where the mask is not set, which leaves each rule's choice to the new values
    mask: Tensor | None  # None also where it is set everywhere

    def count_flags(self, grid: Grid, flags: Tensor) -> Tensor:
        """How many distinct elements of each block have their flag set."""
        if self.selection.is_padding is not None:
            is_real = torch.from_numpy(~self.selection.is_padding).to(flags.device)
            flags = flags & is_real.view(-1, *[1] * (flags.ndim - 1))
        return reduce_blocks(flags.int(), grid, torch.sum)

    def count_written(self, grid: Grid) -> Tensor:
        if self.mask is not None:
            return self.count_flags(grid, self.mask)
        return torch.from_numpy(self.selection.selected_counts(grid)).to(self.values.device)

    def fits(self) -> Tensor:
        """Whether the new values of each block are in the range of its old scale."""
        grid, scales, element = self.old.layout.grid, _per_block(self.old), self.old.layout.format._element
        ends = [
            decode(scales, self.values.new_full(counts(grid), element.values.index(end), dtype=torch.uint8))
            for end in (element.min, element.max)
        ]
        low, high = (
            reduce_blocks(
                self.values if self.mask is None else self.values.where(self.mask, neutral), grid, of, neutral
            )
            for of, neutral in ((torch.amin, math.inf), (torch.amax, -math.inf))
        )
        is_empty = low > high
        return is_empty | (
            (low >= torch.minimum(*ends)) & (high <= torch.maximum(*ends)) & low.isfinite() & high.isfinite()
        )


def _per_block(packed: Packed) -> Packed:
    """The scales of `packed`, as those of a tensor with one element for each block. Its codes are not to be used."""
    layout = packed.layout
    parts = {name: resample(part, layout.grid_of(name), layout.grid) for name, part in packed.parts.items()}
    return Packed(layout.regrid(lambda _: pieces.unit_grid(counts(layout.grid)))._replace(start=0), packed.codes, parts)


class _Rounding:
    """The state of one dense write, which goes through the compact tensor in groups of whole blocks.

    A group is a single piece, unless it is one block that is larger than a piece. Such a block is read more than once.
    """

    def __init__(self, base: Packed, selection: Selection, read: DenseReader, rule: str) -> None:
        self.base, self.selection, self.read, self.rule = base, selection, read, rule
        old = places.read(base, selection)
        # The parts are our own, because blocks of zeros that follow the write count as having had its scale.
        self.old = Packed(old.layout, old.codes, {name: part.clone() for name, part in old.parts.items()})
        self.staged = self.old.clone()
        self.groups = _groups(base.layout.grid, selection, old.layout.grid)
        self.followers: list[ZeroBlocks] = []
        self.may_split = self.has_mask = False
        self._last: _Piece | None = None
        self.outer: dict[str, Tensor] = {}
        # Per outer block: whether it has the old scale still, and whether its unwritten elements need the old one.
        self.keeps_outer = self.splits_outer = torch.ones((), dtype=torch.bool, device=base.device)
        if old.layout.has_outer:
            self._choose_outer_scales()

    def _pieces(self, group: Box) -> Iterator[_Piece]:
        shape = [size for _, size in group]
        # A search judges a scale by all the values of its block at once.
        is_whole = self.rule == SEARCH or math.prod(shape) <= pieces.size(pieces.COSTLY)
        for tile in [whole_box(shape)] if is_whole else pieces.tiles(shape, cost=pieces.COSTLY):
            box = [(outer[0] + inner[0], inner[1]) for outer, inner in zip(group, tile, strict=True)]
            if self._last is None or self._last.box != box:
                values, mask = self.read(box)
                self.has_mask = mask is not None
                mask = None if mask is None or mask.all() else mask
                values = values.float() if mask is None else torch.where(mask, values.float(), 0)
                self._last = _Piece(box, self.selection.cut(box), self.old.cut(box), values.contiguous(), mask)
            yield self._last

    def _choose_outer_scales(self) -> None:
        """Keep each outer scale that is shared with other elements and large enough."""
        layout, device = self.old.layout, self.old.device
        grid, is_nested = layout.outer_grid, outer_is_nested(self.base)
        amax = torch.zeros(counts(grid), dtype=torch.float32, device=device)
        beyond = torch.zeros_like(amax)  # the largest magnitude that is out of the range of its block
        written = torch.zeros(counts(grid), dtype=torch.int64, device=device)
        for piece in itertools.chain.from_iterable(map(self._pieces, self.groups)):
            cut, values = piece.old.layout.outer_grid, piece.values
            # Other programs choose tighter outer factors for integer scales than we do. What fits needs no new ones.
            outside = (
                values.where(~spread(piece.fits(), piece.old.layout.grid), 0) if layout.has_integer_scales else None
            )
            largest = _kernels.block_amax(values, cut)
            for total, new in (
                (amax, largest),
                (beyond, largest if outside is None else _kernels.block_amax(outside, cut)),
            ):
                so_far = block_window(total, grid, piece.box)
                so_far.copy_(torch.maximum(so_far, new))
            block_window(written, grid, piece.box).add_(piece.count_written(cut))

        # Several rows of the compact tensor may lie in one outer block.
        ids = self.selection.block_ids(self.base.layout.outer_grid)[grid[0].starts()]
        (rows,) = places.as_index([np.unique(ids, return_inverse=True)[1]], device)
        written = torch.zeros_like(written).index_add_(0, rows, written)[rows]
        rows_everywhere = rows.view(-1, *[1] * (amax.ndim - 1)).expand(amax.shape)
        amax, beyond = (
            torch.zeros_like(each).scatter_reduce_(0, rows_everywhere, each, "amax")[rows] for each in (amax, beyond)
        )

        shared = written < torch.from_numpy(self.selection.block_sizes(self.base.layout.outer_grid, grid)).to(device)
        old = {name: part for name, part in self.old.parts.items() if name in OUTER_PARTS}
        reaches = [reach * old[name].float() for name, reach in _kernels.outer_reach(layout.format).items()]
        reach = torch.stack(reaches).amin(0) / old.get("outer_divisor", 1)
        if layout.has_integer_scales:  # signed ones work under an outer scale of either sign
            reach = reach.clamp(min=0) if layout.has_offset else reach.abs()
        self.keeps_outer = shared & ((beyond <= reach) | (written == 0)) & is_nested
        self.splits_outer = (shared & ~self.keeps_outer) | (not is_nested)
        self.may_split = bool(self.splits_outer.any())
        fresh = Packed(layout, self.old.codes, {name: torch.empty_like(part) for name, part in old.items()})
        # The encoder needs a single outer scale in each block, so where the grids do not nest, all get the same.
        _kernels.set_outer_scale(fresh, amax if is_nested else amax.amax(), self.rule)
        self.outer = {name: torch.where(self.keeps_outer, part, fresh.parts[name]) for name, part in old.items()}

    def _in_box(self, per_outer_block: Tensor, box: Box) -> Tensor:
        return block_window(per_outer_block, self.old.layout.outer_grid, box)

    def round(self, group: Box) -> None:
        """Decide the scales of a group of blocks, and stage its new codes."""
        old, selection = self.old.cut(group), self.selection.cut(group)
        grid = old.layout.grid
        sizes = torch.from_numpy(selection.block_sizes(self.base.layout.grid, grid)).to(old.device)
        written = sum((piece.count_written(piece.old.layout.grid) for piece in self._pieces(group)), start=0 * sizes)
        if not written.any():
            return
        shared = may_keep = (written < sizes) & (written > 0)
        if self.outer:
            keeps_outer = resample(self._in_box(self.keeps_outer, group), old.layout.outer_grid, grid)
            may_keep = shared & keeps_outer
        keeps = may_keep
        for piece in self._pieces(group) if may_keep.any() else ():
            keeps = keeps & piece.fits()
        splits, keeps = shared & ~keeps, keeps | (written == 0)

        encode = None if keeps.all() else self._encoder(group, self._is_complete(written, sizes), ~keeps)
        follows = may_keep & splits
        if encode and follows.any():
            fresh = encode(next(self._pieces(group)))
            follows = self._find_followers(group, fresh, follows, sizes)
        is_split = bool((splits & ~follows).any() or (self.outer and self._in_box(self.splits_outer, group).any()))
        self.may_split |= is_split
        for piece in self._pieces(group):
            self._stage(piece, encode(piece) if encode else piece.old, keeps, follows, is_split)
        for name in [name for name in old.parts if name not in OUTER_PARTS] if follows.any() else ():
            old.parts[name].copy_(torch.where(follows, fresh.parts[name], old.parts[name]))

    def _is_complete(self, written: Tensor, sizes: Tensor) -> Tensor:
        """Which blocks reach the encoder without filler. A mask and a list of points must agree on that."""
        grid = self.base.layout.grid
        if not self.has_mask and not self.selection.points:
            return torch.ones_like(written, dtype=torch.bool)
        if self.has_mask or any(grid[dim].block > 1 for dim in self.selection.points):  # points pad short blocks
            return written == math.prod(min(axis.block, axis.size) for axis in grid)
        return written == sizes

    def _encoder(self, group: Box, is_complete: Tensor, is_fresh: Tensor) -> Callable[[_Piece], Packed]:
        """Rounds a piece of the group with fresh scales. The filler of incomplete blocks must not sway the rule."""
        for_part = rule_for_part(self.old.layout.format, self.rule)
        if for_part == self.rule or not (is_fresh & ~is_complete).any():
            return self._encoder_for(group, self.rule)
        if not (is_fresh & is_complete).any():
            return self._encoder_for(group, for_part)
        encoders = [self._encoder_for(group, rule) for rule in (self.rule, for_part)]
        return lambda piece: _by_block(is_complete, *(encode(piece) for encode in encoders))

    def _encoder_for(self, group: Box, rule: str) -> Callable[[_Piece], Packed]:
        # Every rule but the search depends only on a block's two extremes, and on which of them comes first. With those
        # in front of it, any piece of a large block is rounded as it would be as part of the whole.
        extremes = torch.zeros(0, dtype=torch.float32, device=self.old.device)
        if next(self._pieces(group)).box != list(group):
            for piece in self._pieces(group):
                extremes = _extremes(torch.cat([extremes, _extremes(piece.values.flatten())]))

        def encode(piece: _Piece) -> Packed:
            outer = {name: self._in_box(part, piece.box) for name, part in self.outer.items()}
            layout, values = piece.old.layout, piece.values
            if len(extremes):
                values = torch.cat([extremes, values.flatten()])
                layout = layout.regrid(lambda _: whole_grid(values.shape))._replace(dim=0, start=0)
            fresh = Packed.empty(layout, values.device)
            for name, part in outer.items():
                fresh.parts[name].copy_(part.flatten()[0] if len(extremes) else part)
            _kernels.encode(values, fresh, rule)
            if not len(extremes):
                return fresh
            parts = {name: part.expand(piece.old.parts[name].shape) for name, part in fresh.parts.items()}
            return Packed.from_codes(piece.old.layout, fresh.unpack()[len(extremes) :].view(piece.values.shape), parts)

        return encode

    def _find_followers(self, group: Box, fresh: Packed, candidates: Tensor, sizes: Tensor) -> Tensor:
        """Which of the candidate blocks have only zeros beside the written elements."""
        grid, selection = self.old.cut(group).layout.grid, self.selection.cut(group)
        scales = _per_block(fresh)
        codes = encode_under(torch.zeros(counts(grid), dtype=torch.float32, device=fresh.device), scales)
        zeros, zero = Packed.from_codes(scales.layout, codes, scales.parts), raw(decode(scales, codes))

        others = torch.zeros_like(sizes)  # selected elements that are not that zero at present
        for piece in self._pieces(group):
            cut = piece.old.layout.grid
            differs = raw(decode(piece.old, piece.old.unpack())) != spread(zero, cut)
            others += piece.count_flags(cut, differs)
            if piece.mask is not None:
                candidates = candidates & (piece.count_flags(cut, differs & ~piece.mask) == 0)

        # Blocks that reach beyond the selection have to be read there, and to be cleared there afterwards.
        reach_out = candidates & (torch.from_numpy(selection.selected_counts(grid)).to(sizes.device) < sizes)
        if reach_out.any():
            at = np.nonzero(reach_out.cpu().numpy())
            blocks = [np.broadcast_to(b, reach_out.shape)[at] for b in selection.blocks_in(self.base.layout.grid, grid)]
            found = ZeroBlocks(blocks, _entries(zeros, at))
            follows = found.hold_only_zeros(self.base, others[reach_out].cpu().numpy())
            candidates[reach_out] = torch.from_numpy(follows).to(candidates.device)
            if follows.any():
                at = tuple(along[follows] for along in at)
                self.followers.append(ZeroBlocks([along[follows] for along in blocks], _entries(zeros, at)))
        return candidates

    def _stage(self, piece: _Piece, fresh: Packed, keeps: Tensor, follows: Tensor, is_split: bool) -> None:
        old, grid, new = piece.old, piece.old.layout.grid, fresh
        if keeps.any():
            codes = encode_under(piece.values, old)
            if not keeps.all():
                codes = torch.where(spread(keeps, grid), codes, fresh.unpack())
            parts = fresh.parts | {
                name: torch.where(keeps, part, fresh.parts[name])
                for name, part in old.parts.items()
                if name not in OUTER_PARTS
            }
            new = Packed.from_codes(old.layout, codes, parts)
        # The fresh codes hold zeros already wherever the mask is not set.
        mask = piece.mask | spread(follows, grid) if piece.mask is not None and follows.any() else piece.mask
        if is_split and self.has_mask:  # the block may go on in another piece, under another mask
            self.staged = _stage(self.staged, piece.box, new if mask is None else _mix(mask, new, old))
            return
        if mask is not None:
            new = Packed.from_codes(old.layout, torch.where(mask, new.unpack(), old.unpack()), new.parts)
        places.store(self.staged, Selection.of_box(piece.box), _as_compact(new))


def _by_block(choice: Tensor, chosen: Packed, other: Packed) -> Packed:
    """Each block from one of two tensors that share their outer parts."""
    codes = torch.where(spread(choice, chosen.layout.grid), chosen.unpack(), other.unpack())
    parts = {
        name: part if name in OUTER_PARTS else torch.where(choice, part, other.parts[name])
        for name, part in chosen.parts.items()
    }
    return Packed.from_codes(chosen.layout, codes, parts)


def _extremes(values: Tensor) -> Tensor:
    """The least and the greatest of a vector, in the order in which they first occur."""
    return values[torch.stack([values.argmin(), values.argmax()]).sort().values]


def _entries(packed: Packed, at: tuple[Indices, ...]) -> Packed:
    return places.read(packed, Selection.of_points(packed.layout.shape, dict(enumerate(at))))


def _groups(grid: Grid, selection: Selection, compact: Grid) -> list[Box]:
    """Boxes of whole blocks. In a large write, blocks that a range cuts are set apart, as they take longer."""
    if math.prod(selection.shape) <= pieces.size(pieces.COSTLY):
        return [whole_box(selection.shape)]
    along_ranges = (_cut_and_whole(grid[dim], *span) for dim, span in selection.ranges.items())
    return [
        [(outer[0] + inner[0], inner[1]) for outer, inner in zip(region, box, strict=True)]
        for region in itertools.product([(0, selection.rows.size)], *along_ranges)
        for box in pieces.boxes(cut_grid(compact, region), range(len(compact)), pieces.COSTLY)
    ]


def _cut_and_whole(axis: Axis, start: int, size: int) -> list[tuple[int, int]]:
    """A range as up to three, counted from its start: a cut block, whole blocks, and another cut block."""
    cut, (first, covered) = axis.cut(start, size)[0], axis.cover(start, size)
    head, tail = int(cut.start_of(np.array(1))), int(cut.start_of(np.array(cut.blocks - 1)))
    edges = sorted({0, head if first < start else 0, tail if first + covered > start + size else 0, size})
    return [(begin, end - begin) for begin, end in itertools.pairwise(edges)]
