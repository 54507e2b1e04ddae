"""The triton backend, for CUDA tensors. With TRITON_INTERPRET=1 it runs on CPU tensors too, slowly."""

import math

import torch
import triton
from torch import Tensor

from ..._formats import dtype_name
from ..._grid import Axis
from ..._packed import Packed
from ..._packed.blocks import reduce_blocks
from ..._packed.codec import sorted_table
from .. import reference
from ..reference import amax, copy_codes, move_bits, move_records, take, write_tiles
from ..reference.rules import RULES, Blocks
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


def quantize(values: Tensor, out: Packed, rule: str, importance: Tensor | None = None) -> None:
    *others, last = (min(axis.block, axis.size) for axis in out.layout.permute(out.layout.packed_last()).grid)
    spans_matrices = math.prod(others[:-1]) > 1 or (rule == "ggml_signed" and math.prod(others) > 1)
    if rule not in RULES or spans_matrices or not suits(values):
        return reference.quantize(values, out, rule, importance)
    for target, matrix in matrices(out, values):
        (rows, axis), dtype, device = target.layout.grid, dtype_name(values.dtype), values.device
        axis, width = axis.tight(), min(triton.next_power_of_2(last), 1024)
        extremes = torch.empty(rows.size, axis.blocks, 4, dtype=torch.int32, device=device)
        arguments = (dense_matrix(matrix), extremes, rows.size, *axis, axis.blocks, dtype, 1024 // width, width)
        launching.launch(encode.extremes, triton.cdiv(rows.size * axis.blocks, 1024 // width), device, *arguments)

        statistics = _Statistics(extremes, target)
        parts = RULES[rule](statistics)[1]
        for name, part in parts.items():
            target.parts[name].copy_(part)
        scale, extra = (
            parts["scale"].float(),
            next((part.float() for name, part in parts.items() if name != "scale"), None),
        )
        factor = (
            statistics.factor if statistics.factor is not None else scale.reciprocal() if rule == "offset" else scale
        )
        extra, element = extra if statistics.origin is None else statistics.origin, target.layout.format._element
        per_block = (None if each is None else block_part(each, target.layout.grid) for each in (factor, extra))
        programs = triton.cdiv(rows.size, 8) * triton.cdiv(target.codes.shape[1], 128)
        kind = kind_of(target.layout)[0]._replace(cell=1)
        launching.launch(
            encode.encode,
            programs,
            device,
            dense_matrix(matrix),
            *per_block,
            sorted_table(element, device)[1:] if element.table else None,
            codes_of(target),
            rows.size,
            kind,
            rule,
            dtype,
            8,
            128,
        )
