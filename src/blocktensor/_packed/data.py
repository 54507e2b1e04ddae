"""Quantized data as the kernels see it: the plain tensors that a `Layout` describes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._grid import Box, counts, pieces
from . import bits
from .layout import Layout
from .memory import prefer_huge_pages


@dataclass(eq=False, slots=True)
class Packed:
    """Codes and the other parts, all of the layout's rank and with any strides. Bytes along a row are adjacent."""

    layout: Layout
    codes: Tensor
    parts: dict[str, Tensor]
    # Its entry in the cache of `_kernels/plans.py`, once looked up. It depends on nothing that can change.
    plan: Any = field(default=None, repr=False)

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
