"""Converting to and from torchao's MX, NVFP4 and FP8 tensors, with no rounding."""

import math
from typing import Any

import torch
from torch import Tensor

from .._formats import formats
from .._grid import make_grid
from .._grid.refine import refines
from .._packed import bits
from .._packed.blocks import resample
from .._packed.codec import decode_scale
from .._tensor.core import BlockTensor
from .._tensor.parts import from_parts

MX_ELEMENTS: dict[str, Any] = {
    "mxfp8_e4m3": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
    "mxfp6_e2m3": "fp6_e2m3",
    "mxfp6_e3m2": "fp6_e3m2",
    "mxfp4": torch.float4_e2m1fn_x2,
}
_REMEDY = "quantize() it again on a regular grid, which rounds"


def _classes(op: str) -> tuple[Any, Any, Any]:
    try:
        from torchao.prototype.mx_formats.mx_tensor import MXTensor
        from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
        from torchao.quantization import Float8Tensor
    except ImportError as error:
        raise ImportError(f"{op}: torchao cannot be imported ({error}); install torchao 0.18") from error
    return MXTensor, NVFP4Tensor, Float8Tensor


def unswizzle(scale: Tensor, rows: int, columns: int) -> Tensor:
    """A [rows, columns] matrix from cuBLAS's layout of padded 128 x 4 tiles."""
    tile_rows, tile_columns = -(-rows // 128), -(-columns // 4)
    tiles = bits.raw(scale).reshape(tile_rows, tile_columns, 32, 4, 4).permute(0, 3, 2, 1, 4)
    return tiles.reshape(tile_rows * 128, tile_columns * 4)[:rows, :columns].view(scale.dtype)


def from_torchao(tensor: Tensor) -> BlockTensor:
    """Convert torchao's `MXTensor`, `NVFP4Tensor` or `Float8Tensor` without changing a value.

    The result shares memory with `tensor` where the layouts agree. Settings for quantizing activations are dropped.
    """
    mx, nvfp4, float8 = _classes("from_torchao")
    if not isinstance(tensor, (mx, nvfp4, float8)):
        raise TypeError(
            f"from_torchao: got a {type(tensor).__name__}; pass an MXTensor, an NVFP4Tensor or a Float8Tensor"
        )
    source: Any = tensor
    codes, scale, shape = source.qdata, source.scale, list(source.shape)
    is_transposed = codes.ndim > 1 and codes.stride(-2) < codes.stride(-1)
    if is_transposed:
        codes, scale, shape[-2:] = codes.mT, scale.mT if scale.ndim > 1 else scale, shape[:-3:-1]

    parts: dict[str, Any] = {}
    if isinstance(source, float8):
        if codes.dtype != torch.float8_e4m3fn:
            raise ValueError(f"from_torchao: the Float8Tensor holds {codes.dtype}, not float8_e4m3fn; dequantize() it")
        per_dim = (1,) * (len(shape) - scale.ndim) + tuple(scale.shape)
        block_size: Any = [max(size // max(count, 1), 1) for size, count in zip(shape, per_dim, strict=True)]
        name = "fp8" if per_dim[-1] == 1 else "fp8_block"
    else:
        block_size = source.block_size
        if source.is_swizzled_scales:
            scale = unswizzle(scale, math.prod(shape[:-1]), shape[-1] // block_size).unflatten(0, shape[:-1])
        name = "nvfp4" if isinstance(source, nvfp4) else {v: k for k, v in MX_ELEMENTS.items()}[source.elem_dtype]
        if formats()[name].bits == 6:  # torchao keeps one code per byte
            codes = bits.pack(codes, 6)
        if name == "nvfp4" and (outer := source.per_tensor_scale) is not None:
            parts = {"outer_scale": outer.float(), "outer_block_size": (1, -1, -1) if outer.numel() > 1 else None}
            parts["outer_scale"] = parts["outer_scale"].squeeze()
    result = from_parts(codes, scale, name, shape=shape, dtype=source.dtype, block_size=block_size, **parts)
    return result.mT.detach() if is_transposed else result  # type: ignore[return-value]


def to_torchao(tensor: BlockTensor) -> Tensor:
    """Convert an MX float, NVFP4 or FP8 tensor to torchao's class for it, without changing a value.

    The result shares memory with `tensor` where the layouts agree. A grid that torchao cannot hold raises an error.
    """
    if not isinstance(tensor, BlockTensor):
        raise TypeError(f"to_torchao: got a {type(tensor).__name__}; pass a BlockTensor")
    mx, nvfp4, float8 = _classes("to_torchao")
    name = tensor.format.name
    if name not in (*MX_ELEMENTS, "nvfp4", "fp8", "fp8_block"):
        raise ValueError(
            f"to_torchao: torchao has no tensor for {name}; quantize() to an MX float format, nvfp4 or fp8 first"
        )
    grid = [axis.tight() for axis in tensor._layout.grid]
    if tensor.ndim < 2 or tensor.numel() == 0 or any(axis.phase or axis.size % axis.block for axis in grid):
        raise ValueError(
            f"to_torchao: torchao needs 2 or more dims of whole blocks; shape {tuple(tensor.shape)} has block size "
            f"{tensor.block_size} and phase {tensor.phase}; cut at block edges, or {_REMEDY}"
        )
    if name in ("fp8", "fp8_block"):
        codes, scale = (
            tensor._packed.codes.view(torch.float8_e4m3fn),
            decode_scale(tensor._packed.parts["scale"], tensor._layout.scale_dtype),
        )
        return float8(codes, scale, [axis.block for axis in grid], dtype=tensor.dtype)

    is_transposed = (tensor.ndim == 2 or name == "nvfp4") and grid[-2].block > 1 and grid[-1].block == 1
    rows: Any = tensor.mT if is_transposed else tensor
    block = grid[-2 if is_transposed else -1].block
    if math.prod(axis.block for axis in grid) != block or block % 2:
        raise ValueError(
            f"to_torchao: torchao needs blocks of even length along one of the last dims, "
            f"not {tensor.block_size}; {_REMEDY}"
        )
    codes, scale = (
        (rows._packed.unpack() if tensor.format.bits == 6 else rows.codes).contiguous(),
        rows.scale.contiguous(),
    )
    if is_transposed:
        codes, scale = codes.mT, scale.mT
    if name == "nvfp4":
        return nvfp4(codes, scale, block, tensor.dtype, _per_tensor_scale(tensor))
    from torchao.quantization.quantize_.common import KernelPreference

    element = MX_ELEMENTS[name]
    codes = codes.view(element) if tensor.format.bits == 8 else codes
    return mx(codes, scale, element, block, tensor.dtype, KernelPreference.EMULATED, None, False)


def _per_tensor_scale(tensor: BlockTensor) -> Tensor:
    outer, divisor, layout = tensor.outer_scale, tensor.outer_divisor, tensor._layout
    assert outer is not None
    if divisor is not None and not bool((divisor == 1).all()):
        raise ValueError(
            f"to_torchao: torchao cannot divide by an outer scale, and multiplying rounds differently; {_REMEDY}"
        )
    if outer.numel() == 1 or bool((bits.raw(outer) == bits.raw(outer).flatten()[0]).all()):
        return outer.flatten()[0]
    per_expert = make_grid("to_torchao", layout.shape, (-1, -1))
    if tensor.ndim == 3 and all(map(refines, per_expert, layout.outer_grid)):
        return resample(outer, layout.outer_grid, per_expert)
    raise ValueError(
        f"to_torchao: torchao has one outer scale per matrix, but the outer block size is {tensor.outer_block_size}; "
        f"convert the pieces one by one, or {_REMEDY}"
    )
