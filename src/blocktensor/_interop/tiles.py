"""Tenstorrent's tile layout: 32 x 32 tiles of four 16 x 16 faces. docs/host-data.md specifies it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _kernels
from .._grid import Axis
from .._kernels.reference import in_tile_order
from .._kernels.select import backend_for
from .._packed import Layout, Packed
from .._packed.bits import raw
from .._packed.codec import encode_under
from .._packed.memory import prefer_huge_pages

TILE, FACE = 32, 16
_FACE_ROWS = TILE * TILE // FACE


def _as_matrix(shape: Sequence[int]) -> tuple[int, ...]:
    return (1,) * (2 - len(shape)) + tuple(shape)


def padded_shape(shape: Sequence[int]) -> tuple[int, ...]:
    shape = _as_matrix(shape)
    return (*shape[:-2], *(size + -size % TILE for size in shape[-2:]))


def padded_layout(layout: Layout) -> Layout:
    *leading, width = padded_shape(layout.shape)
    return Layout.of(layout.format, (*(Axis(size, 1) for size in leading), Axis(width, FACE)))


def check_grid(op: str, layout: Layout) -> None:
    if layout.format._element.kind != "magnitude":
        raise ValueError(f"{op}: {layout.format.name} has no tile layout; use 'row_major', or bfp8, bfp4 or bfp2")
    wanted = [1] * (len(layout.grid) - 1) + [FACE]
    if 0 not in layout.shape and any(
        axis.tight() != Axis(axis.size, n).tight() for axis, n in zip(layout.grid, wanted, strict=True)
    ):
        raise ValueError(
            f"{op}: tiles need blocks of {FACE} that start with each row, but the block size is "
            f"{tuple(axis.block for axis in layout.grid)} and the phase {tuple(axis.phase for axis in layout.grid)}; "
            f"cut at multiples of {FACE}, use 'row_major', or quantize() again, which rounds"
        )


def _pairs(stream: Tensor, parts: Sequence[Tensor], width: int) -> list[tuple[Tensor, Tensor]]:
    """For each part, a view of its padded rows of bytes and the matching view of the tiles.

    A tile stores its parts one after another.
    """
    if len(stream) == 0:
        return []
    sizes = [_FACE_ROWS * part.shape[-1] * FACE // width for part in parts]
    places = stream.view(-1, sum(sizes)).split(sizes, 1)
    return [(part.view(-1, part.shape[-1]), place) for part, place in zip(parts, places, strict=True)]


def _interleave(parts: Sequence[Tensor], width: int) -> Tensor:
    stream = prefer_huge_pages(parts[0].new_empty(sum(part.numel() for part in parts)))
    for rows, tiles in _pairs(stream, [part.contiguous() for part in parts], width):
        backend_for(stream).write_tiles(rows, tiles)
    return stream


def _separate(stream: Tensor, parts: Sequence[Tensor], width: int) -> None:
    for pair in _pairs(stream, parts, width):
        rows, tiles = in_tile_order(*pair)
        rows.copy_(tiles)


def _corner(shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(map(slice, _as_matrix(shape)))


def from_dense(tensor: Tensor, pad_value: Tensor) -> Tensor:
    shape, values = padded_shape(tensor.shape), raw(tensor.reshape(_as_matrix(tensor.shape)))
    if 0 in shape:
        return tensor.new_empty(0, dtype=torch.uint8)
    if values.shape != shape:
        values, inside = raw(pad_value).to(tensor.device).expand(shape).clone(), values
        values[_corner(tensor.shape)] = inside
    return _interleave([values.contiguous().view(torch.uint8)], shape[-1])


def to_dense(items: Tensor, shape: Sequence[int]) -> Tensor:
    padded = items.new_empty(padded_shape(shape))
    if len(items):
        _separate(items.view(torch.uint8), [padded.view(torch.uint8)], padded.shape[-1])
    return padded[_corner(shape)].reshape(tuple(shape)).contiguous()


def from_packed(packed: Packed, pad_value: float) -> Tensor:
    layout, shape = padded_layout(packed.layout), _as_matrix(packed.layout.shape)
    if len(packed.layout.shape) == 1:
        packed = _with_rank(packed, layout.cut([(0, size) for size in shape])._replace(start=packed.layout.start))
    if shape == layout.shape:
        padded = packed.repack(layout.dim)
    else:
        padded = Packed.empty(layout, packed.device)
        _kernels.encode(
            torch.full(layout.shape[-1:], pad_value, dtype=torch.float32, device=packed.device).expand(layout.shape),
            padded,
            "max_exponent",
        )
        padded.cut([(0, size) for size in shape]).copy_(packed)
        _fill_shared_blocks(padded, shape, pad_value)
    return _interleave([padded.parts["scale"], padded.codes], layout.shape[-1])


def _with_rank(packed: Packed, layout: Layout) -> Packed:
    """Reshape a vector to a matrix of one row, or back."""
    scale = packed.parts["scale"].reshape(*layout.shape[:-1], layout.grid[-1].blocks)
    return Packed(layout, packed.codes.reshape(layout.codes_shape), {"scale": scale})


def _fill_shared_blocks(padded: Packed, shape: Sequence[int], pad_value: float) -> None:
    """Encode the padding that shares a block with real values.

    It uses their exponent, and saturates if it is too large.
    """
    filler = padded.cut([*((0, size) for size in shape[:-1]), (shape[-1], -shape[-1] % FACE)])
    if 0 not in filler.layout.shape:
        largest = ((filler.parts["scale"].int() << 23) | 0x7FFFFF).view(torch.float32)
        values = torch.full(filler.layout.shape, pad_value, dtype=torch.float32, device=padded.device)
        filler.store(encode_under(torch.fmin(values.abs(), largest).copysign(values), filler))


def to_packed(stream: Tensor, layout: Layout) -> Packed:
    padded = Packed.empty(padded_layout(layout), stream.device)
    _separate(stream, [padded.parts["scale"], padded.codes], padded.layout.shape[-1])
    if padded.layout != layout:
        padded = padded.cut([(0, size) for size in _as_matrix(layout.shape)]).clone()
    return _with_rank(padded, layout)
