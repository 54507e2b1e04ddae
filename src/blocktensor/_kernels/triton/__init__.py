"""The triton backend, for CUDA tensors. With TRITON_INTERPRET=1 it runs on CPU tensors too, slowly."""

import math

import torch
import triton
from torch import Tensor

from ..._formats import COVER, dtype_name
from ..._grid import Axis
from ..._packed import Packed
from ..._packed.blocks import reduce_blocks
from ..._packed.codec import block_offsets, decode_scale, outer_at_blocks, sorted_table
from .. import reference
from ..noise import Noise
from ..reference import amax, copy_codes, move_bits, move_records, take, write_tiles
from ..reference.rules import RULES, Blocks
from ..reference.stochastic import cover, divisors
from . import encode, launching
from .attend import attention
from .expand import dequantize, gather
from .multiply import matmul
from .operands import block_part, codes_of, dense_matrix, kind_of, matrices, suits
from .replay import linear

__all__ = [
    "amax",
    "attention",
    "copy_codes",
    "dequantize",
    "gather",
    "linear",
    "matmul",
    "move_bits",
    "move_records",
    "quantize",
    "take",
    "write_tiles",
]

instruction_set: str | None = None


class _Statistics(Blocks):
    """Lets the reference's rules choose scales from the extremes that a kernel has found, without seeing the values.

    Each block stands as a single value. The multiplier that a rule would apply is recorded for the encoding kernel.
    """

    factor: Tensor | None = None
    origin: Tensor | None = None

    def __init__(self, extremes: Tensor, target: Packed) -> None:
        high, low = (reduce_blocks(extremes[..., i], (target.layout.grid[0], Axis(0, 1)), torch.amax) for i in (0, 1))
        super().__init__(torch.maximum(high, low).view(torch.float32), target)
        self.amax, self.range = self.values, (-low.view(torch.float32), high.contiguous().view(torch.float32))
        least = reduce_blocks(extremes[..., 3], (target.layout.grid[0], Axis(0, 1)), torch.amin, 2**31 - 1)
        least = least.contiguous().view(torch.float32)
        self.ends = torch.where(low == 0, least, self.range[0]), torch.where(high == 0, -least, self.range[1])
        self.leads_negative = extremes[..., 2] == 1

    def spread(self, part: Tensor) -> Tensor:
        return part

    def times(self, multiplier: Tensor, origin: Tensor | None = None) -> Tensor:
        self.factor, self.origin = self.poison(multiplier), origin
        return super().times(multiplier)


def _published_factors(statistics: _Statistics, parts: dict[str, Tensor], rule: str) -> tuple[Tensor, Tensor | None]:
    """For each block, the factor and the zero point or offset with which a published rule finds its codes."""
    scale = parts["scale"].float()
    extra = next((part.float() for name, part in parts.items() if name != "scale"), None)
    factor = statistics.factor if statistics.factor is not None else scale.reciprocal() if rule == "offset" else scale
    return factor, extra if statistics.origin is None else statistics.origin


def _decoded_factors(target: Packed) -> tuple[Tensor, Tensor | None]:
    """For each block, the divisor and the zero point or offset as they decode, which stochastic rounding needs."""
    scale = decode_scale(target.parts["scale"], target.layout.scale_dtype)
    if "outer_scale" in target.parts:
        scale = scale * outer_at_blocks(target, "outer_scale")
    if "outer_divisor" in target.parts:
        scale = scale / outer_at_blocks(target, "outer_divisor")
    extra = target.parts.get("zero_point", block_offsets(target))
    if extra is not None and "outer_offset" in target.parts:
        extra = extra * outer_at_blocks(target, "outer_offset")
    return divisors(scale), None if extra is None else extra.float()


def quantize(
    values: Tensor, out: Packed, rule: str, importance: Tensor | None = None, noise: Noise | None = None
) -> None:
    *others, last = (min(axis.block, axis.size) for axis in out.layout.permute(out.layout.packed_last()).grid)
    spans_matrices = math.prod(others[:-1]) > 1 or (rule == "ggml_signed" and math.prod(others) > 1)
    has_kernel = rule in RULES or (rule == COVER and noise is not None)
    if not has_kernel or spans_matrices or not suits(values):
        return reference.quantize(values, out, rule, importance, noise)
    order, done = out.layout.packed_last(), 0
    if noise is not None:  # the index in the whole tensor at which each row starts, through all matrices
        firsts = noise.permute(order[:-1]).indices([values.shape[dim] for dim in order[:-1]]).flatten()
    for target, matrix in matrices(out, values):
        (rows, axis), dtype, device = target.layout.grid, dtype_name(values.dtype), values.device
        axis, width = axis.tight(), min(triton.next_power_of_2(last), 1024)
        extremes = torch.empty(rows.size, axis.blocks, 4, dtype=torch.int32, device=device)
        arguments = (dense_matrix(matrix), extremes, rows.size, *axis, axis.blocks, dtype, 1024 // width, width)
        launching.launch(encode.extremes, triton.cdiv(rows.size * axis.blocks, 1024 // width), device, *arguments)

        statistics = _Statistics(extremes, target)
        parts = cover(statistics) if rule == COVER else RULES[rule](statistics)[1]
        for name, part in parts.items():
            target.parts[name].copy_(part)
        factors = _published_factors(statistics, parts, rule) if noise is None else _decoded_factors(target)
        placed = noise and (noise.seed, firsts[done:], noise.strides[order[-1]])
        element, done = target.layout.format._element, done + rows.size
        entries, codes, midpoints = sorted_table(element, device) if element.table else (None, None, None)
        per_block = (None if each is None else block_part(each, target.layout.grid) for each in factors)
        programs = triton.cdiv(rows.size, 8) * triton.cdiv(target.codes.shape[1], 128)
        kind = kind_of(target.layout)[0]._replace(cell=1)
        launching.launch(
            encode.encode,
            programs,
            device,
            dense_matrix(matrix),
            *per_block,
            (codes, midpoints, entries) if element.table else None,
            placed,
            codes_of(target),
            rows.size,
            kind,
            rule,
            dtype,
            8,
            128,
        )
