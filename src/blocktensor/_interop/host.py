"""Tensors to and from flat host data: raw numbers, or bytes that are already prepared."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _kernels
from .._formats import Format, get_format, rule_for
from .._grid import counts
from .._packed import Layout, Packed
from .._tensor.core import BlockTensor, wrap
from .._tensor.layouts import layout_for, with_outer_grid
from .._tensor.parts import check_parts, check_shape
from . import tiles

_LAYOUTS = ("row_major", "tile")


@dataclass(frozen=True)
class TensorSpec:
    """Describes the tensor that flat numbers or bytes stand for, since they carry no shape, format or grid.

    Attributes:
        shape: The logical shape, without padding.
        dtype: A torch dtype for a dense tensor, or a format for a quantized one.
        layout: "row_major", or "tile" for 32 x 32 tiles of a block float format or a dense dtype.
        pad_value: The value that `from_vector` assumes for a tile's padding when it chooses block float scales.

    The other attributes match those of a `BlockTensor`, and default to the format's. `TensorSpec.of` fills them in.
    """

    shape: Sequence[int]
    dtype: torch.dtype | str | Format
    layout: str = "row_major"
    _: KW_ONLY
    pad_value: float = 0.0
    block_size: int | Sequence[int] | None = None
    phase: int | Sequence[int] | None = None
    scale_dtype: torch.dtype | None = None
    outer_block_size: int | Sequence[int] | None = None
    outer_phase: int | Sequence[int] | None = None
    has_outer_divisor: bool = False

    def __post_init__(self) -> None:
        op = "TensorSpec"
        object.__setattr__(self, "shape", check_shape(op, self.shape))
        _check_layout(op, self.layout)
        if isinstance(self.dtype, torch.dtype):
            if (self.block_size, self.phase, self.scale_dtype, self.outer_block_size) != (None,) * 4:
                raise ValueError(f"{op}: {self.dtype} has no blocks; drop block_size and its kin, or name a format")
            _check_dense(op, self.dtype)
        elif self.layout == "tile":
            tiles.check_grid(op, self._quantized_layout())
        else:
            self._quantized_layout()

    @classmethod
    def of(cls, tensor: Tensor, layout: str = "row_major") -> "TensorSpec":
        """Return the spec with which `from_buffer` reads the bytes of `to_buffer(tensor, layout)`."""
        if not isinstance(tensor, BlockTensor):
            return cls(tensor.shape, tensor.dtype, layout)
        return cls(
            tensor.shape,
            tensor.format,
            layout,
            block_size=tensor.block_size,
            phase=tensor.phase,
            scale_dtype=tensor._layout.scale_dtype,
            outer_block_size=tensor.outer_block_size,
            outer_phase=tensor.outer_phase,
            has_outer_divisor=tensor._layout.has_divisor,
        )

    @property
    def nbytes(self) -> int:
        """The length in bytes of a buffer with this spec, padding included."""
        if isinstance(self.dtype, torch.dtype):
            return (
                math.prod(tiles.padded_shape(self.shape) if self.layout == "tile" else self.shape) * self.dtype.itemsize
            )
        layout = self._quantized_layout()
        return (tiles.padded_layout(layout) if self.layout == "tile" else layout).nbytes

    def _quantized_layout(self) -> Layout:
        op = "TensorSpec"
        assert not isinstance(self.dtype, torch.dtype)
        fmt = get_format(op, self.dtype)
        layout = layout_for(op, fmt, self.shape, self.block_size, self.phase or ())
        layout = layout._replace(scale_dtype=self.scale_dtype or fmt.scale_dtype)
        if layout.scale_dtype not in fmt._scale_dtypes:
            raise ValueError(f"{op}: scale_dtype is {self.scale_dtype}; use one of {fmt._scale_dtypes} for {fmt.name}")
        if not layout.has_outer:
            return layout
        return with_outer_grid(op, layout, self.outer_block_size, self.outer_phase, self.has_outer_divisor)


def _check_layout(op: str, layout: str) -> None:
    if layout not in _LAYOUTS:
        raise ValueError(f"{op}: unknown layout {layout!r}; use 'row_major' or 'tile'")


def _check_dense(op: str, dtype: torch.dtype) -> None:
    if dtype.is_complex or dtype == torch.bool or (dtype.is_floating_point and dtype.itemsize == 1):
        raise TypeError(
            f"{op}: {dtype} is not supported; use a float dtype of 16 bits or more, an integer dtype or a format"
        )


def _check_spec(op: str, spec: TensorSpec) -> None:
    if not isinstance(spec, TensorSpec):
        raise TypeError(f"{op}: the spec is a {type(spec).__name__}; pass a TensorSpec")


def _numbers(op: str, values: Any) -> Tensor:
    """A flat copy of a list, an array, a buffer or a tensor."""
    if isinstance(values, Tensor):
        return to_vector(values)
    try:
        array = np.array(memoryview(values) if isinstance(values, bytes) else values, order="C")
    except ValueError:
        array = np.array(None)
    if array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"{op}: got a {type(values).__name__} of {array.dtype}; pass a list, an array or a buffer of real numbers"
        )
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False).reshape(-1))


def _converted(op: str, numbers: Tensor, dtype: torch.dtype) -> Tensor:
    if numbers.is_complex():
        raise TypeError(f"{op}: the values are {numbers.dtype}; pass real numbers")
    result = numbers.to(dtype)
    if not dtype.is_floating_point:
        wrong = result.double() != numbers.double()
        if wrong.any():
            raise ValueError(
                f"{op}: {dtype} cannot hold {numbers[int(wrong.nonzero()[0])].item()}; use a wider or a float dtype"
            )
    return result


def from_vector(values: Any, spec: TensorSpec) -> Tensor:
    """Make a tensor from its numbers, which are converted to the spec's dtype or quantized to its format.

    Args:
        values: A list, array, buffer or tensor of numbers in row-major order, without padding.
        spec: The shape, and the dtype or format, of the result.
    """
    op = "from_vector"
    _check_spec(op, spec)
    numbers = _numbers(op, values)
    if len(numbers) != math.prod(spec.shape):
        raise ValueError(
            f"{op}: got {len(numbers)} values, but shape {spec.shape} needs {math.prod(spec.shape)}; give no padding"
        )
    if isinstance(spec.dtype, torch.dtype):
        return _converted(op, numbers, spec.dtype).view(tuple(spec.shape))
    layout = encoded = spec._quantized_layout()
    numbers = _converted(op, numbers, torch.float32).view(layout.shape)
    if spec.layout == "tile":
        encoded = Layout.of(layout.format, (*layout.grid[:-1], tiles.padded_layout(layout).grid[-1]))
        numbers = F.pad(numbers, (0, encoded.shape[-1] - layout.shape[-1]), value=spec.pad_value)
    packed = Packed.empty(encoded, numbers.device)
    _kernels.quantize(numbers, packed, rule_for(layout.format, layout.scale_dtype))
    if encoded != layout:
        packed = packed.narrow(-1 % numbers.ndim, 0, layout.shape[-1]).clone()
    return wrap(packed, torch.float32, scalar=not spec.shape)


def to_vector(tensor: Tensor) -> Tensor:
    """Return the values of a dense or quantized tensor in row-major order, as a new flat dense tensor."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"to_vector: got a {type(tensor).__name__}; pass a tensor")
    if isinstance(tensor, BlockTensor):
        return tensor.detach().dequantize().reshape(-1)
    return tensor.detach().clone(memory_format=torch.contiguous_format).view(-1)


def to_buffer(tensor: Tensor, layout: str = "row_major", pad_value: float = 0.0) -> Tensor:
    """Return the bytes of a dense or quantized tensor as a new flat uint8 tensor. No value changes.

    Args:
        tensor: The tensor to serialize.
        layout: "row_major" or "tile". docs/host-data.md specifies both.
        pad_value: The value that fills partial tiles. It is rounded under the existing scales.
    """
    op = "to_buffer"
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{op}: got a {type(tensor).__name__}; pass a tensor")
    _check_layout(op, layout)
    if not isinstance(tensor, BlockTensor):
        _check_dense(op, tensor.dtype)
        if layout == "row_major":
            return to_vector(tensor).view(torch.uint8)
        return tiles.from_dense(tensor.detach(), _converted(op, _numbers(op, [pad_value]), tensor.dtype))
    if layout == "tile":
        tiles.check_grid(op, tensor._layout)
        return tiles.from_packed(tensor._packed, pad_value)
    parts = [tensor.codes, *tensor._packed.parts.values()]
    return torch.cat(
        [part.contiguous().view(-1).view(torch.uint8) for part in parts if part.numel()] or [parts[0].reshape(0)]
    )


def from_buffer(data: Any, spec: TensorSpec) -> Tensor:
    """Make a tensor from a copy of bytes that are laid out as `to_buffer` writes them. No value changes.

    Args:
        data: A list of bytes, or a buffer, array or tensor whose memory has exactly `spec.nbytes` bytes.
        spec: The shape, format, grid and layout of the bytes.
    """
    op = "from_buffer"
    _check_spec(op, spec)
    if isinstance(data, BlockTensor):
        raise TypeError(f"{op}: got a BlockTensor; pass the bytes that to_buffer makes of it")
    numbers = _numbers(op, data)
    # A list has no item size, so each number is one byte. An array is read as raw memory.
    is_list = isinstance(data, (list, tuple)) or not len(numbers)
    stream = _converted(op, numbers, torch.uint8) if is_list else numbers.view(torch.uint8)
    if len(stream) != spec.nbytes:
        raise ValueError(
            f"{op}: got {len(stream)} bytes, but shape {spec.shape} in {spec.layout} layout needs {spec.nbytes}; "
            "check the spec"
        )
    if isinstance(spec.dtype, torch.dtype):
        items = _as(stream, spec.dtype)
        return tiles.to_dense(items, spec.shape) if spec.layout == "tile" else items.view(tuple(spec.shape))
    layout = spec._quantized_layout()
    if spec.layout == "tile":
        return wrap(tiles.to_packed(stream, layout), torch.float32, scalar=not spec.shape)
    dtypes = layout.part_dtypes
    sizes = [math.prod(counts(layout.grid_of(name))) * dtype.itemsize for name, dtype in dtypes.items()]
    codes, *rest = stream.split([len(stream) - sum(sizes), *sizes])
    parts = {name: _as(part.clone(), dtype) for (name, dtype), part in zip(dtypes.items(), rest, strict=True)}
    return wrap(check_parts(op, layout, codes, parts), torch.float32, scalar=not spec.shape)


def _as(stream: Tensor, dtype: torch.dtype) -> Tensor:
    return stream.view(dtype) if len(stream) else stream.new_empty(0, dtype=dtype)
