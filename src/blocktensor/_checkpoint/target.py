"""`Target`, the interface between the writer and a writable convention, and helpers that those conventions share."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._formats import Format
from .._grid import Grid, make_grid
from .._grid.refine import refines
from .._packed import Layout, Packed
from .._packed.blocks import resample
from .._packed.codec import decode_scale
from .._tensor import BlockTensor
from .._weights.mixes import BUDGET_FORMATS
from .entries import Checkpoint, Entry


class Group(NamedTuple):
    """Weights that a loader makes one layer of, so that they need one format."""

    names: list[str]
    title: str  # for messages
    shares_outer_scale: bool


class Notes:
    """What a user should know about a conversion, with the tensors that it concerns."""

    def __init__(self) -> None:
        self._names: dict[str, dict[str, None]] = defaultdict(dict)

    def add(self, text: str, name: str = "") -> None:
        self._names[text][name] = None

    def lines(self) -> list[str]:
        lines = []
        for text, (first, *others) in self._names.items():
            lines.append(text + f": {first}" * bool(first) + f" and {len(others)} more" * bool(others))
        return lines


class Target:
    """A convention that can be written. The default methods describe one that can hold any tensor."""

    name: str
    needs_config = False
    keeps_ties = False
    budget_formats: Sequence[str] = BUDGET_FORMATS  # a budget in bits chooses among those that fit a weight

    def __init__(self, source: Checkpoint, notes: Notes) -> None:
        self.source, self.notes = source, notes

    def objection(self, entry: Entry) -> str | None:
        """Why the convention cannot hold the format or the grid of a quantized entry, or None if it can."""
        return None

    def dense_reason(self, name: str, entry: Entry, is_fresh: bool) -> str | None:
        """Why this weight must be stored dense whatever its format, or None.

        `is_fresh` means that it is about to be quantized, rather than quantized in the source.
        """
        return None

    def fallback(self, entry: Entry) -> tuple[Format, str] | None:
        """A similar format and the reason for it, if a weight that is about to be quantized does not fit its own."""
        return None

    @staticmethod
    def stored_bytes(entry: Entry) -> int:
        return entry.nbytes

    def groups(self, entries: Mapping[str, Entry]) -> list[Group]:
        """A group comes before any that is a part of it."""
        return []

    def scheme(self, entry: Entry) -> object:
        """A key that is equal for entries which the convention treats as one format."""
        return entry.layout is None

    def outer_scale(self, entry: Entry) -> float | None:
        """The single outer scale that the convention would store."""
        return None

    def own_form(self, layout: Layout) -> Layout:
        """The layout to quantize to, with scales that the convention's loaders need not round again."""
        return layout

    def prepare(self, entries: Mapping[str, Entry]) -> None:
        """Called once the formats are final, before `keeps` and `flatten`."""

    def keeps(self, scale_name: str, weight: Entry | None) -> bool:
        """Whether the convention stores this activation scale. `weight` is the weight of the same module."""
        return True

    # For safetensors files.

    def flatten(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        return {name: tensor}

    def metadata(self, names: Sequence[str], ties: Mapping[str, str]) -> dict[str, str]:
        """The header metadata for a file with these flattened tensors.

        It must have one key only, because safetensors writes several in a random order.
        """
        return {"format": "pt"}

    def settings(self, entries: Mapping[str, Entry]) -> dict[str, Any] | None:
        """The `quantization_config` of config.json."""
        return None


def is_ragged(shape: Sequence[int], block_size: Sequence[int]) -> bool:
    return any(size % block for size, block in zip(reversed(shape), reversed(block_size), strict=False))


def first_fitting(layout: Layout, block_sizes: Iterable[tuple[int, ...]]) -> tuple[int, ...] | None:
    """The first of these regular grids whose every block has a single scale in `layout`."""
    return next((size for size in block_sizes if all(map(refines, _grid(layout, size), layout.grid))), None)


def _grid(layout: Layout, block_size: Sequence[int]) -> Grid:
    return make_grid("save", layout.shape, block_size)


def describe(layout: Layout) -> str:
    phase = tuple(axis.phase for axis in layout.grid)
    blocks = " x ".join(str(axis.block) for axis in layout.grid)
    return f"{layout.format.name} in blocks of {blocks}" + f" with phase {phase}" * any(phase)


def on_grid(tensor: BlockTensor, part: str, block_size: Sequence[int]) -> Tensor:
    """A part such as the scale, repeated to fit a grid that `first_fitting` has chosen."""
    packed = tensor._packed
    return resample(packed.parts[part], packed.layout.grid_of(part), _grid(packed.layout, block_size))


def float_scales(tensor: BlockTensor, block_size: Sequence[int]) -> Tensor:
    scale = on_grid(tensor, "scale", block_size)
    return scale if scale.is_floating_point() else decode_scale(scale, tensor._layout.scale_dtype)


def outer_parts(packed: Packed) -> tuple[Tensor, Tensor]:
    """The outer scale's multiplier and divisor."""
    multiplier = packed.parts["outer_scale"]
    return multiplier, packed.parts.get("outer_divisor", torch.ones_like(multiplier))


def is_uniform(values: Tensor) -> bool:
    """Whether each row holds one value."""
    return bool((values == values[..., :1]).all())
