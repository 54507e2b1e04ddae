"""Quantize, dequantize, multiply, attend to and gather packed data. Each kernel fills an output that it is given."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._formats import rule_for
from .._grid import Grid, counts, pieces, whole_grid
from .._grid.axis import Indices, cut_grid
from .._packed import Layout, Packed
from .._packed.blocks import block_window, reduce_blocks, window
from .._packed.codec import outer_is_nested
from . import reference
from .noise import Noise
from .plans import view_of
from .reference import BitRun, Scoring
from .reference.rules import outer_divisor, outer_factors, outer_reach
from .select import backend, backend_for, backend_info, cpu_backend, gpu_backend

__all__ = [
    "BitRun",
    "Noise",
    "Scoring",
    "attention",
    "backend",
    "backend_info",
    "block_amax",
    "copy_codes",
    "cpu_backend",
    "dequantize",
    "encode",
    "fill_with_zeros",
    "gather",
    "gpu_backend",
    "matmul",
    "move_bits",
    "move_records",
    "outer_divisor",
    "outer_reach",
    "quantize",
    "quantize_small",
    "set_outer_scale",
    "take",
    "view_of",
    "zeros",
]


def _has_values(tensor: Tensor) -> bool:
    return tensor.numel() > 0 and not tensor.is_meta


def _would_be_copied(dense: Tensor) -> bool:
    """Whether this is a large tensor of which a CPU kernel would make a float32 copy, so that pieces serve better."""
    is_large = dense.numel() > pieces.PIECE and dense.is_cpu
    return is_large and (dense.dtype == torch.float64 or cpu_backend() is reference)


def block_amax(values: Tensor, grid: Grid) -> Tensor:
    """The largest magnitude in each block as float32, or NaN."""
    if all(axis.blocks == 1 for axis in grid):
        return backend_for(values).amax(values).reshape([1] * len(grid))
    if values.numel() <= pieces.PIECE:
        return reduce_blocks(values.abs(), grid, torch.amax).float()
    amax = torch.zeros(counts(grid), dtype=torch.float32, device=values.device)
    for box in pieces.boxes(grid, range(len(grid))):
        block_window(amax, grid, box).copy_(reduce_blocks(window(values, box).abs(), cut_grid(grid, box), torch.amax))
    return amax


def set_outer_scale(out: Packed, amax: Tensor, rule: str | None = None) -> None:
    """Choose the outer scales for these largest magnitudes: one per outer block, or one for all."""
    for name, factor in outer_factors(amax, out.layout.format, rule).items():
        out.parts[name].copy_(factor)
    if out.layout.has_divisor:
        out.parts["outer_divisor"].fill_(1)


def encode(
    values: Tensor, out: Packed, rule: str, importance: Tensor | None = None, noise: Noise | None = None
) -> None:
    """Round `values` into `out` with fresh block scales, under the outer scale that `out` already has.

    `importance` weights the errors of a search along the last dim, and may have any scale. With `noise`, rounding is
    stochastic.
    """
    if not _has_values(values):
        return
    kernel, layout = backend_for(values).quantize, out.layout
    if importance is not None:
        importance = importance.double() / importance.amax().clamp(min=torch.finfo(importance.dtype).tiny)
        importance = importance.float().contiguous()
    if _would_be_copied(values) or (values.is_cpu and values.numel() > pieces.PIECE and values.stride(layout.dim) != 1):
        for box in pieces.boxes(layout.grid, layout.packed_last()):
            weights = None if importance is None else window(importance, box[-1:])
            kernel(window(values, box), out.cut(box), rule, weights, noise and noise.cut(box))
    else:
        kernel(values, out, rule, importance, noise)


def quantize(
    values: Tensor, out: Packed, rule: str, importance: Tensor | None = None, noise: Noise | None = None
) -> None:
    """Round `values` into `out` with fresh scales."""
    if out.layout.has_outer and _has_values(values):
        grid = out.layout.outer_grid if outer_is_nested(out) else whole_grid(values.shape)
        set_outer_scale(out, block_amax(values, grid), rule)
    encode(values, out, rule, importance, noise)


def fill_with_zeros(out: Packed) -> None:
    """Store what quantizing zeros gives."""
    layout, device = out.layout, out.device
    one = Packed.empty(layout.regrid(lambda grid: whole_grid([1] * len(grid)))._replace(start=0), device)
    zero = torch.zeros(one.layout.shape, dtype=torch.float32, device=device)
    quantize(zero, one, rule_for(layout.format, layout.scale_dtype))
    row = [size if dim == layout.dim else 1 for dim, size in enumerate(layout.shape)]
    out.codes.copy_(Packed.from_codes(layout, one.unpack().expand(row), {}).codes)
    for name, part in out.parts.items():
        part.copy_(one.parts[name])


def zeros(layout: Layout, device: torch.device) -> Packed:
    out = Packed.empty(layout, device)
    fill_with_zeros(out)
    return out


def dequantize(packed: Packed, out: Tensor) -> None:
    if not _has_values(out):
        return
    if _would_be_copied(out):
        for box in pieces.tiles(out.shape, packed.layout.packed_last()):
            backend_for(out).dequantize(packed.cut(box), window(out, box))
    else:
        backend_for(out).dequantize(packed, out)


def matmul(
    x: Tensor | Packed, weight: Packed, out: Tensor, bias: Tensor | None = None, alpha: float = 1, beta: float = 1
) -> None:
    """`out[M, N] = alpha * x[M, K] @ weight[N, K].T + beta * bias`. As in torch, a bias under `beta=0` is not read."""
    if _has_values(out):
        backend_for(out).matmul(x, weight, out, bias if beta else None, alpha, beta)


def attention(
    query: Tensor,
    keys: Tensor | Packed,
    values: Tensor | Packed,
    out: Tensor,
    scoring: Scoring,
    log_sum: Tensor | None = None,
) -> None:
    """Fused attention over at least one key. `Backend.attention` has the contract."""
    if _has_values(out):
        backend_for(out).attention(query, keys, values, out, scoring, log_sum)


def quantize_small(values: Tensor, layout: Layout, rule: str, noise: Noise | None = None) -> Packed | None:
    """Allocate and quantize with little set-up, as activations need. Returns None for any but the usual case."""
    backend = cpu_backend()
    return backend.quantize_small(values, layout, rule, noise) if backend.instruction_set else None


def gather(packed: Packed, index: Tensor, out: Tensor) -> None:
    """Decode the rows of a matrix that a 1-D `index` names."""
    if _has_values(out):
        backend_for(out).gather(packed, index, out)


def copy_codes(source: Packed, out: Packed) -> None:
    if _has_values(out.codes):
        backend_for(out.codes).copy_codes(source, out)


def take(part: Tensor, dim: int, index: Indices, out: Tensor) -> None:
    """Fill `out` with the entries of a part at `index` along one dim."""
    if _has_values(out):
        backend_for(out).take(part, dim, torch.from_numpy(index).to(out.device), out)


def move_records(records: Tensor, scales: Tensor, codes: Tensor, half: int, to_records: bool) -> None:
    """Between rows of bytes that hold scales and then codes, and the two apart. All three are contiguous matrices.

    With `half`, each run of so many code bytes in a record holds nibbles `j` and `j + half` in its byte `j`.
    """
    backend_for(records).move_records(records, scales, codes, half, to_records)


def move_bits(records: Tensor, stream: Tensor, bits: int, runs: Sequence[BitRun], to_records: bool) -> None:
    """Between rows of bytes in which numbers are scattered as `runs` say, and rows of those numbers as a bit stream.

    Both are contiguous matrices. The bits of the records that are written must be zero beforehand.
    """
    backend_for(records).move_bits(records, stream, bits, runs, to_records)
