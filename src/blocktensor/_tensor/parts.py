"""Building a tensor from bytes that are already quantized."""

import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _torch
from .._formats import INTEGER_SCALES, NIBBLES, Format, get_format
from .._grid import counts
from .._packed import OUTER_PARTS, Layout, Packed
from .._packed.codec import integer_parts
from .core import BlockTensor, check_dtype, wrap
from .layouts import layout_for, with_outer_grid


def from_parts(
    codes: Tensor,
    scale: Tensor,
    format: str | Format,
    *,
    shape: Sequence[int],
    dtype: torch.dtype = torch.float32,
    block_size: int | Sequence[int] | None = None,
    phase: int | Sequence[int] = (),
    zero_point: Tensor | None = None,
    offset: Tensor | None = None,
    outer_scale: Tensor | float | None = None,
    outer_divisor: Tensor | float | None = None,
    outer_block_size: int | Sequence[int] | None = None,
    outer_phase: int | Sequence[int] | None = None,
    outer_offset: Tensor | float | None = None,
) -> BlockTensor:
    """Wrap existing codes and scales as a tensor, without changing them. It shares their memory where it can.

    Any of the tensors may also be passed flat.

    Args:
        codes: A tensor of any one-byte dtype, packed along the last dim as docs/formats.md specifies.
        scale: One scale for each block. Scales of one byte may be passed as uint8. Integer scales, and the offsets
            that go with them, are int8 or uint8 with one number in each byte.
        format: A name from `formats()`, or a `Format`.
        shape: The logical shape.
        dtype: The logical dtype.
        block_size: The block, as for `quantize`. The default is the format's.
        phase: How far into its first block each dim starts. The default is 0.
        zero_point: One zero point for each block, if the format has them.
        offset: One offset for each block, if the format has them.
        outer_scale: The factor on the block scales, if the format has one. The default is 1.
        outer_divisor: A divisor of the block scales, for files that store the outer scale that way.
        outer_block_size: The block of the outer scale. The default is the format's.
        outer_phase: The phase of the outer scale's grid.
        outer_offset: The factor on integer block offsets, if the format has one. The default is 1.
    """
    op, fmt = "from_parts", get_format("from_parts", format)
    check_dtype(op, "dtype", dtype)
    sizes = check_shape(op, shape)
    for name, part in (("codes", codes), ("scale", scale)):
        _check_plain(op, name, part)
    is_bytes = scale.dtype == torch.uint8 or (scale.dtype == torch.int8 and fmt.scale_dtype in INTEGER_SCALES)
    scale_dtype = fmt.scale_dtype if is_bytes and fmt.scale_dtype.itemsize == 1 else scale.dtype
    if scale.element_size() == 1:
        scale = scale.view(torch.uint8)
    layout = layout_for(op, fmt, sizes, block_size, phase)._replace(scale_dtype=scale_dtype)

    given = {
        "scale": scale,
        "zero_point": zero_point,
        "offset": offset,
        "outer_scale": outer_scale,
        "outer_divisor": outer_divisor,
        "outer_offset": outer_offset,
    }
    if layout.has_outer:
        layout = with_outer_grid(op, layout, outer_block_size, outer_phase, outer_divisor is not None)
        for name, part_dtype in layout.part_dtypes.items():
            value = 1.0 if given[name] is None else given[name]
            if name in OUTER_PARTS and isinstance(value, Tensor) and value.ndim == 0:
                given[name] = value.expand(counts(layout.outer_grid)).to(codes.device, copy=True).contiguous()
            elif name in OUTER_PARTS and isinstance(value, (int, float)):
                given[name] = torch.full(counts(layout.outer_grid), value, dtype=part_dtype, device=codes.device)
    parts = {name: _check_plain(op, name, part) for name, part in given.items() if part is not None}
    if scale_dtype == fmt.scale_dtype == NIBBLES:
        parts["scale"] = _sharing_bytes(op, fmt, scale, parts.pop("offset", None))
    if codes.element_size() == 1 and codes.dtype != torch.bool:
        codes = codes.view(torch.uint8)
    return wrap(check_parts(op, layout, codes, parts), dtype, scalar=not sizes)


def _sharing_bytes(op: str, fmt: Format, scale: Tensor, offset: Tensor | None) -> Tensor:
    """Scales and offsets of four bits, with those of each block in one byte."""
    if offset is None or (offset.dtype, offset.numel(), offset.device) != (torch.uint8, scale.numel(), scale.device):
        raise ValueError(f"{op}: {fmt.name} needs offset, as uint8 with one number for each scale; pass it")
    offset = offset.reshape(scale.shape)
    if type(scale) is Tensor and not scale.is_meta and bool(((scale | offset) > 15).any()):
        raise ValueError(f"{op}: scale or offset is above 15, and {fmt.name} has four bits for each; unpack them first")
    return integer_parts(NIBBLES, scale, offset)["scale"]


def check_shape(op: str, shape: Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(f"{op}: shape is {shape!r}; pass a tuple of integers") from None
    if any(size < 0 for size in sizes):
        raise ValueError(f"{op}: shape is {sizes}; sizes cannot be negative")
    return sizes


def _check_plain(op: str, name: str, part: object) -> Tensor:
    if (
        not isinstance(part, Tensor)
        or part.layout != torch.strided
        or (_torch.is_wrapper(part) and not isinstance(part, _torch.TRACING_TYPES))
    ):
        raise TypeError(f"{op}: {name} is a {type(part).__name__}; pass a plain dense torch.Tensor")
    return part


def check_parts(op: str, layout: Layout, codes: Tensor, parts: dict[str, Tensor]) -> Packed:
    """Check tensors from outside against a layout."""
    fmt, dtypes = layout.format, layout.part_dtypes
    if layout.scale_dtype not in fmt._scale_dtypes:
        known = ", ".join(map(str, fmt._scale_dtypes))
        raise TypeError(f"{op}: scale has dtype {layout.scale_dtype}, but {fmt.name} takes {known}; convert it")
    for name in parts.keys() ^ dtypes.keys():
        raise ValueError(
            f"{op}: {fmt.name} " + (f"has no {name}; drop it" if name in parts else f"needs {name}; pass it")
        )

    def fit(name: str, part: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        if _check_plain(op, name, part).dtype != dtype:
            raise TypeError(f"{op}: {name} has dtype {part.dtype}, but {fmt.name} takes {dtype}; convert it")
        if part.device != codes.device:
            raise ValueError(f"{op}: {name} is on {part.device} but codes is on {codes.device}; move one of them")
        same_but_for_ones = [size for size in part.shape if size != 1] == [size for size in shape if size != 1]
        if not (same_but_for_ones or (part.ndim == 1 and part.numel() == math.prod(shape))):
            raise ValueError(
                f"{op}: {name} has shape {tuple(part.shape)}, but {fmt.name} of shape {layout.shape} with block size "
                f"{tuple(axis.block for axis in layout.grid_of(name))} needs {shape}; check shape, block_size and phase"
            )
        part = part.detach().reshape(shape)
        has_gaps = name == "codes" and shape[layout.dim] > 1 and part.stride(layout.dim) != 1
        if has_gaps or _torch.has_internal_overlap(part):
            return part.movedim(layout.dim, -1).contiguous().movedim(-1, layout.dim)
        return part

    checked = {name: fit(name, parts[name], dtype, counts(layout.grid_of(name))) for name, dtype in dtypes.items()}
    return Packed(layout, fit("codes", codes, torch.uint8, layout.codes_shape), checked)
