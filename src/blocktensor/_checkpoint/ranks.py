"""Checkpoints with one file per rank.

Each file is in our own convention, and its header records which slices of the whole tensors it holds.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._grid import Box
from .._packed import Layout
from .._tensor import BlockTensor
from .._tensor.act_order import ActOrderTensor, sorted_form
from .._tensor.core import wrap
from .conventions import native
from .entries import Checkpoint, Entry, in_turn, untied
from .errors import bad_file, blaming, brief
from .files.fields import field, items
from .files.locate import numbered
from .files.mapping import Opener
from .safetensors import sink
from .safetensors.stored import Pool, as_bytes
from .target import Notes

Span = tuple[int, int]  # a start and a size
_COMPARED_BYTES = 1 << 20
_MIXED = "use the files of one run of shard"


class Cut(NamedTuple):
    dim: int
    spans: Sequence[Sequence[Span]]  # for each rank


class _Piece(NamedTuple):
    start: int
    dim: int
    size: int  # of the whole
    path: Path
    entry: Entry


def _piece_names(name: str, count: int) -> list[str]:
    """The stored names of a rank's pieces. Non-adjacent pieces stay apart, as concatenating could refine the grid."""
    return [name] if count == 1 else [f"{name}#{index}" for index in range(count)]


def write(checkpoint: Checkpoint, cuts: Mapping[str, Cut], count: int, folder: Path, progress: bool) -> None:
    entries, ties = untied(checkpoint.entries)
    targets = [native.Native(checkpoint, Notes()) for _ in range(count)]
    records: list[dict[str, Any]] = [{} for _ in range(count)]
    with ExitStack() as cleanup:
        sinks = [sink.Sink(folder, cleanup, sink.MEMORY_BUDGET // count) for _ in range(count)]
        for name, tensor in in_turn(entries, "sharding", progress):
            for rank, (target, file) in enumerate(zip(targets, sinks, strict=True)):
                if name not in cuts:
                    file.add(target.flatten(name, tensor))
                    continue
                dim, spans = cuts[name].dim, cuts[name].spans[rank]
                records[rank][name] = {"dim": dim, "size": tensor.shape[dim], "starts": [start for start, _ in spans]}
                for piece, span in zip(_piece_names(name, len(spans)), spans, strict=True):
                    file.add(target.flatten(piece, _narrow(tensor, dim, span)))
        for rank, (target, file) in enumerate(zip(targets, sinks, strict=True)):
            target.extra = {"shard": {"rank": rank, "ranks": count, "cuts": records[rank]}}
            file.write(folder / numbered("rank", rank, count), target.metadata(list(file.tensors), ties))


def _narrow(tensor: Tensor, dim: int, span: Span) -> Tensor:
    if isinstance(tensor, BlockTensor) and not isinstance(
        tensor, ActOrderTensor
    ):  # a view of size 1 would lose its phase
        return wrap(tensor._packed.narrow(dim, *span), tensor.dtype)
    return tensor.narrow(dim, *span)


def read(files: Sequence[Path], opener: Opener) -> tuple[dict[str, Entry], tuple[dict[str, Entry], ...]]:
    """The whole tensors, and each rank's share of them."""
    pieces: dict[str, list[_Piece]] = defaultdict(list)
    shares = []
    for rank, path in enumerate(files):
        pool = Pool([path], opener=opener)
        header = native.read_header(path, pool.metadata[path].get(native.KEY, "{}"))
        share, ties = untied(native.read(pool))
        with blaming(path, "its shard metadata"):
            shard = field(header, "shard", dict)
            if (field(shard, "rank", int), field(shard, "ranks", int)) != (rank, len(files)):
                raise ValueError(f"it is rank {brief(shard['rank'])} of {brief(shard['ranks'])}, unlike its name")
            cuts = field(shard, "cuts", dict)
            for name in cuts:
                own = _take_pieces(share, name, field(cuts, name, dict), path)
                pieces[name] += own
                share[name] = own[0].entry if len(own) == 1 else _joined(own)
        shares.append(share | {name: share[twin] for name, twin in ties.items() if twin in share})
        if shares[-1].keys() != shares[0].keys() or cuts.keys() != pieces.keys():
            raise bad_file(path, f"it holds other tensors than {files[0].name}", _MIXED)
    first, ties = untied(shares[0])
    whole = {
        name: _merged(name, pieces[name]) if name in pieces else _replicated(name, files, shares) for name in first
    }
    return whole | {name: whole[twin] for name, twin in ties.items()}, tuple(shares)


def _take_pieces(share: dict[str, Entry], name: str, cut: dict[str, Any], path: Path) -> list[_Piece]:
    dim, size, starts = field(cut, "dim", int), field(cut, "size", int), items(cut, "starts", int)
    entries = [share.pop(piece, None) for piece in _piece_names(name, len(starts))]
    if not entries or not all(entry and 0 <= dim < len(entry.shape) for entry in entries):
        raise ValueError(f"{brief(name)} lacks a piece with dim {brief(dim)}")
    return [_Piece(start, dim, size, path, entry) for start, entry in zip(starts, entries, strict=True) if entry]


def _with_size(shape: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])


def _stretched(layout: Layout | None, dim: int, size: int) -> Layout | None:
    if layout is None:
        return None
    return layout.regrid(lambda grid: [axis._replace(size=size) if d == dim else axis for d, axis in enumerate(grid)])


def _concatenate(pieces: Sequence[_Piece]) -> Tensor:
    return torch.cat([piece.entry.read() for piece in pieces], pieces[0].dim)


def _joined(pieces: Sequence[_Piece]) -> Entry:
    """The concatenation of the pieces. The entry's layout is right only if they are adjacent in the whole tensor."""
    first, dim = pieces[0].entry, pieces[0].dim
    size = sum(piece.entry.shape[dim] for piece in pieces)
    shape, read = _with_size(first.shape, dim, size), partial(_concatenate, pieces)
    layout, sorted_layout = (_stretched(each, dim, size) for each in (first.layout, first.sorted_layout))
    return Entry(shape, first.dtype, layout, read, sorted_layout=sorted_layout)


def _merged(name: str, pieces: Sequence[_Piece]) -> Entry:
    pieces = sorted((p for p in pieces if p.entry.shape[p.dim]), key=lambda p: p.start) or pieces[:1]
    dim, size, end = pieces[0].dim, pieces[0].size, 0
    for piece in pieces:
        if (piece.dim, piece.size, piece.start) != (dim, size, end):
            raise bad_file(piece.path, f"its piece of {brief(name)} does not follow the one before", _MIXED)
        end += piece.entry.shape[dim]
    whole = _joined(pieces)
    for piece in pieces:
        shape = _with_size(whole.shape, dim, piece.entry.shape[dim])
        box: Box = [(piece.start if d == dim else 0, length) for d, length in enumerate(shape)]
        layout = whole.layout and whole.layout.cut(box)._replace(start=0)
        if (piece.entry.shape, piece.entry.dtype, piece.entry.layout, end) != (shape, whole.dtype, layout, size):
            raise bad_file(piece.path, f"its piece of {brief(name)} does not fit the others", _MIXED)

    def checked(tensor: Tensor) -> Tensor:
        if isinstance(tensor, BlockTensor) and tensor._layout._replace(start=0) != whole.layout:
            raise bad_file(pieces[0].path, f"the ranks differ in the scales of a cut block of {brief(name)}", _MIXED)
        if whole.sorted_layout is not None and sorted_form(tensor) is None:
            raise bad_file(pieces[0].path, f"the ranks differ in the column order of {brief(name)}", _MIXED)
        return tensor

    return whole.then(checked)


def _replicated(name: str, files: Sequence[Path], shares: Sequence[Mapping[str, Entry]]) -> Entry:
    """The first rank's copy of a replicated tensor.

    Small dense ones are compared across ranks when they are read, which catches a mix of files from different models.
    """
    first = shares[0][name]

    def checked(tensor: Tensor) -> Tensor:
        for path, share in zip(files[1:], shares[1:], strict=True):
            if not torch.equal(as_bytes(tensor), as_bytes(share[name].read())):
                raise bad_file(path, f"its {brief(name)} differs from that of {files[0].name}", _MIXED)
        return tensor

    for path, share in zip(files, shares, strict=True):
        if (share[name].shape, share[name].dtype, share[name].layout) != (first.shape, first.dtype, first.layout):
            raise bad_file(path, f"its {brief(name)} differs from that of {files[0].name}", _MIXED)
    return first.then(checked) if first.layout is None and first.nbytes <= _COMPARED_BYTES else first
