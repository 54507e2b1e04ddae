"""The text of `print(q)`: the values as torch prints a dense tensor's, and then the format and the grid.

torch shows only the corners of a large tensor, so only those elements are decoded. They are fetched from the base
tensor by their coordinates, because reading a strided view in the usual way may copy all of it.
"""

import math

import numpy as np
import torch
from torch import Tensor

from .. import _torch
from .._formats import dtype_name
from .._grid import pieces
from .._grid.axis import Indices
from .._grid.strided import Geometry
from .._packed import Layout, Packed
from .._packed.codec import decode
from .._packed.places import as_index, codes_at
from .._packed.views import view_layout

_PREFIX = "BlockTensor("


def describe(tensor: Tensor, base: Packed, view: Geometry) -> str:
    """The `repr` of a quantized tensor that lies at `view` in `base`."""
    # A `print` in a compiled function is a graph break, after which dynamo would try to compile the code below.
    run = torch.compiler.disable(_describe) if _torch.may_be_compiling() else _describe
    return run(tensor, base, view)


def summarize(tensor: Tensor, layout: Layout) -> str:
    """One line without the values, for error messages."""
    return f"{_PREFIX}{', '.join(_fields(tensor, layout))})"


def _describe(tensor: Tensor, base: Packed, view: Geometry) -> str:
    with _torch.unobserved():
        fields = _fields(tensor, view_layout(base.layout, view)) + _autograd_fields(tensor)
        text = _torch.close_repr(_PREFIX + _values(tensor, base, view), fields, len(_PREFIX))
    return f"Parameter containing:\n{text}" if _torch.is_parameter(tensor) else text


def _fields(tensor: Tensor, layout: Layout) -> list[str]:
    fields = [f"format={layout.format.name}", f"shape={tuple(tensor.shape)}", f"dtype={dtype_name(tensor.dtype)}"]
    grids = {"": layout.grid}
    if any(axis.blocks > 1 for axis in layout.outer_grid):
        grids["outer_"] = layout.outer_grid
    for prefix, grid in grids.items():
        axes = grid[: tensor.ndim]  # a 0-d tensor is stored as a vector
        fields.append(f"{prefix}block_size={tuple(axis.block for axis in axes)}")
        if any(axis.phase for axis in axes):
            fields.append(f"{prefix}phase={tuple(axis.phase for axis in axes)}")
    fields.append(f"nbytes={layout.nbytes}")
    return fields if tensor.is_cpu else [*fields, f"device='{tensor.device}'"]


def _autograd_fields(tensor: Tensor) -> list[str]:
    try:
        node = tensor.grad_fn
    except RuntimeError:  # a view that was made under no_grad, and whose base has been written to since
        return ["grad_fn=<Invalid>"]
    if node is not None:
        return [f"grad_fn=<{node.name().rpartition('::')[2]}>"]
    return ["requires_grad=True"] if tensor.requires_grad else []


def _values(tensor: Tensor, base: Packed, view: Geometry) -> str:
    if base.codes.is_meta or isinstance(base.codes, _torch.TRACING_TYPES):
        return "..."
    if 0 in view.size:
        return "[]"
    threshold, edge = _torch.print_limits()
    is_elided = math.prod(view.size) > threshold
    positions = np.array(view.offset, dtype=np.int64)
    for size, stride in zip(view.size, view.stride, strict=True):
        positions = np.add.outer(positions, stride * (_edges(size, edge) if is_elided else np.arange(size)))
    values = _decode_at(base, positions.ravel()).to(tensor.dtype).cpu().reshape(positions.shape[: tensor.ndim])
    return _torch.format_values(values, len(_PREFIX), is_elided)


def _edges(size: int, edge: int) -> Indices:
    """The indices that torch shows along a dim. Where it prints "...", a repeat of index 0 stands for the rest."""
    if size <= 2 * edge:
        return np.arange(size)
    return np.concatenate([np.arange(edge), [0], np.arange(size - edge, size)])


def _decode_at(base: Packed, positions: Indices) -> Tensor:
    """The float32 values at these row-major positions."""
    coordinates, parts = np.unravel_index(positions, base.layout.shape), {}
    for name, part in base.parts.items():
        blocks = [axis.block_of(along) for axis, along in zip(base.layout.grid_of(name), coordinates, strict=True)]
        parts[name] = part[as_index(blocks, base.device)]
    # The chosen elements form a vector in which each has a block of its own.
    layout = base.layout.regrid(lambda _: pieces.unit_grid(positions.shape))._replace(dim=0, start=0)
    codes = codes_at(base, coordinates)
    return decode(Packed.from_codes(layout, codes, parts), codes)
