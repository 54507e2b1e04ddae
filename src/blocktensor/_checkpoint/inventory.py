"""What a checkpoint holds, from its headers alone, as plain data."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TypedDict

from .._formats import dtype_name
from .entries import Checkpoint, Entry, untied


class Size(TypedDict):
    weights: int
    bytes: int
    bits_per_weight: float | None  # None if there are no weights


class Total(Size):
    tensors: int


class TensorFacts(Size):
    name: str
    format: str  # the dtype, for a dense tensor
    shape: list[int]
    dtype: str
    block_size: list[int] | None
    phase: list[int] | None
    loads_as_dense: bool  # for a GGUF type that has no format here
    act_order: bool  # if so, `block_size` and `phase` are those of the columns sorted by group
    tied_to: str | None


class Inventory(TypedDict):
    """The JSON of `blocktensor inspect --json`."""

    convention: str
    files: list[str]
    ranks: int | None
    total: Total
    formats: dict[str, Total]
    tensors: list[TensorFacts]


def _format(entry: Entry) -> str:
    return entry.kind if entry.stored is None else entry.stored.type.name


def _size(entries: Sequence[Entry]) -> Size:
    weights, nbytes = sum(entry.numel for entry in entries), sum(entry.nbytes for entry in entries)
    return {"weights": weights, "bytes": nbytes, "bits_per_weight": 8 * nbytes / weights if weights else None}


def inventory(checkpoint: Checkpoint) -> Inventory:
    """Tied tensors count once in the totals."""
    unique, ties = untied(checkpoint.entries)
    by_format = defaultdict(list)
    for entry in unique.values():
        by_format[_format(entry)].append(entry)
    tensors: list[TensorFacts] = []
    for name, entry in checkpoint.entries.items():
        layout = entry.sorted_layout or entry.layout
        grid = layout.grid[: len(entry.shape)] if layout else None
        tensors.append(
            {
                "name": name,
                "format": _format(entry),
                "shape": list(entry.shape),
                "dtype": dtype_name(entry.dtype),
                "block_size": None if grid is None else [axis.block for axis in grid],
                "phase": None if grid is None else [axis.phase for axis in grid],
                **_size([entry]),
                "loads_as_dense": entry.stored is not None,
                "act_order": entry.sorted_layout is not None,
                "tied_to": ties.get(name),
            }
        )
    return {
        "convention": checkpoint.convention,
        "files": [file.name for file in checkpoint.files],
        "ranks": len(checkpoint.ranks) or None,
        "total": {"tensors": len(unique), **_size(list(unique.values()))},
        "formats": {name: {"tensors": len(entries), **_size(entries)} for name, entries in by_format.items()},
        "tensors": tensors,
    }
