"""Quantizing one operand of a recipe, and keeping the result in a flat buffer of bytes.

A graph op takes only plain values, so an operand appears there as a description in JSON, and its data as bytes. The
size of those follows from symbolic sizes too, whereas a `BlockTensor` would have each number of tokens compiled anew.
Converted modules hold the descriptions, so pickles store them, and every released version must keep loading.
"""

import json
import math
import random
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _kernels
from .._formats import COVER, Format, check_rule, get_format
from .._grid import counts
from .._kernels.noise import Noise
from .._packed import Layout, Packed
from .._packed.bits import byte_count
from .._packed.layout import format_from_record
from .._tensor.layouts import layout_for
from .recipe import Operand, Recipe

VERSION = 1
DENSE = ""  # the description of an operand that is not quantized
_OP = "a converted layer"
_ALIGNMENT = 16
_ANY_SIZE = 1 << 30  # a block this large stands for a whole dim

# The descriptions of a recipe's operands, in the order of its fields.
Descriptions = tuple[tuple[str, str], ...]
ALL_DENSE: Descriptions = ((DENSE, DENSE),) * 3


def _describe(operand: Operand | None) -> str:
    if operand is None:
        return DENSE
    fmt = get_format(_OP, operand.format)
    layout = layout_for(_OP, fmt, (_ANY_SIZE, _ANY_SIZE), operand.block_size)
    clips_nothing = operand.rounding == "stochastic" and operand.scale_rule is None  # as in `quantize`
    fields = {
        "version": VERSION,
        "format": layout.record()[0],
        "block_size": [-1 if axis.block >= _ANY_SIZE else axis.block for axis in layout.grid],
        "rule": COVER if clips_nothing else check_rule(_OP, fmt, fmt.scale_dtype, operand.scale_rule),
        "rounding": operand.rounding,
        "rotation": operand.rotation,
    }
    return json.dumps(fields)


def describe(recipe: Recipe) -> Descriptions:
    pairs = (recipe.forward, recipe.grad_input, recipe.grad_weight)
    return tuple((_describe(first), _describe(second)) for first, second in pairs)


def is_stochastic(description: str) -> bool:
    """This does not parse the description, so that dynamo can trace it."""
    return '"rounding": "stochastic"' in description


class Quantizer(NamedTuple):
    """A description that has been read. It works on matrices whose last dim is the one that a matmul sums."""

    format: Format
    block_size: tuple[int, ...]
    rule: str
    is_stochastic: bool
    rotation: int

    def layout(self, rows: int, columns: int) -> Layout:
        return _layout(self.format, self.block_size, rows, columns)

    def capacity(self, rows: int, columns: int, cuts: int = 0) -> int:
        """Enough bytes for a matrix whose columns are cut `cuts` times, anywhere. The sizes may be symbolic."""
        layout, bits = self.layout(_ANY_SIZE, _ANY_SIZE), self.format.bits
        total = rows * (byte_count(columns, bits) + (cuts if bits % 8 else 0))
        for name, dtype in layout.part_dtypes.items():
            down, across = (axis.block for axis in layout.grid_of(name))
            total += (rows + down - 1) // down * ((columns + across - 1) // across + cuts) * dtype.itemsize
        return _aligned(total) + _ALIGNMENT * (cuts + 1) * (1 + len(layout.part_dtypes))

    def __call__(self, values: Tensor, seed: Tensor | None = None, out: Packed | None = None) -> Packed:
        if self.rotation:
            values = rotate(values, self.rotation)
        if out is None:
            out = Packed.empty(self.layout(*values.shape), values.device)
        noise = Noise.of(seed, values.shape) if self.is_stochastic and seed is not None else None
        _kernels.quantize(values, out, self.rule, noise=noise)
        return out


@lru_cache(maxsize=4096)
def _layout(fmt: Format, block_size: tuple[int, ...], rows: int, columns: int) -> Layout:
    return layout_for(_OP, fmt, (rows, columns), block_size)


@lru_cache(maxsize=256)
def parse(description: str) -> Quantizer:
    fields = json.loads(description)
    if fields["version"] != VERSION:
        raise ValueError(
            f"{_OP}: it has version {fields['version']!r}, but this release reads {VERSION}; upgrade blocktensor"
        )
    fmt, block_size = format_from_record(fields["format"]), tuple(fields["block_size"])
    return Quantizer(fmt, block_size, fields["rule"], is_stochastic(description), fields["rotation"])


@lru_cache(maxsize=64)
def _hadamard(size: int, device: torch.device) -> Tensor:
    """Sylvester's matrix, made orthogonal, with random signs on its rows that are the same in every process."""
    signs = random.Random(0).getrandbits(size)
    entries = [[(-1) ** ((i & j).bit_count() + (signs >> i & 1)) for j in range(size)] for i in range(size)]
    return torch.tensor(entries, dtype=torch.float32, device=device) / math.sqrt(size)


def rotate(values: Tensor, size: int) -> Tensor:
    """Transform each whole run of `size` columns, in float32. The rest stay as they are, so no padding is needed."""
    (rows, columns), matrix = values.shape, _hadamard(size, values.device)
    whole, values = columns // size * size, values.float()
    if values.stride(0) == 1:  # keep the order in memory, since transposing costs as much as the transform
        out, source = values.new_empty(columns, rows), values.t()
        torch.matmul(matrix.t(), source[:whole].reshape(-1, size, rows), out=out[:whole].view(-1, size, rows))
        out[whole:] = source[whole:]
        return out.t()
    head = (values[:, :whole].reshape(-1, size) @ matrix).view(rows, whole)
    return head if whole == columns else torch.cat([head, values[:, whole:]], 1)


def _aligned(size: int) -> int:
    return (size + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT


def _tensors_of(layout: Layout) -> Iterator[tuple[tuple[int, ...], torch.dtype]]:
    yield layout.codes_shape, torch.uint8
    for name, dtype in layout.part_dtypes.items():
        yield tuple(counts(layout.grid_of(name))), dtype


def size_of(layout: Layout) -> int:
    """The number of bytes that `carve` takes."""
    return sum(_aligned(math.prod(shape) * dtype.itemsize) for shape, dtype in _tensors_of(layout))


def carve(layout: Layout, buffer: Tensor) -> tuple[Packed, Tensor]:
    """The first bytes of a buffer seen as quantized data, and the bytes after them. A new buffer must hold zeros."""
    tensors, start = [], 0
    for shape, dtype in _tensors_of(layout):
        size = math.prod(shape) * dtype.itemsize
        tensors.append(buffer[start : start + size].view(dtype).view(shape))
        start += _aligned(size)
    return Packed(layout, tensors[0], dict(zip(layout.part_dtypes, tensors[1:], strict=True))), buffer[start:]
