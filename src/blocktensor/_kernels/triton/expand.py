"""Dequantizing, and gathering rows."""

import torch
import triton
from torch import Tensor

from ..._formats import dtype_name
from ..._packed import Packed
from .. import reference
from . import decode, launching, runs
from .operands import RUN, dense_matrix, is_aligned, kind_of, matrices, operand_of, run_kind, suits


def _dequantize_rows(packed: Packed, index: Tensor | None, out: Tensor) -> None:
    if is_aligned(out) and (kind := run_kind(packed)):
        across = min(triton.next_power_of_2(out.shape[1] // RUN), 32)
        programs = triton.cdiv(len(out), 128 // across) * triton.cdiv(out.shape[1], across * RUN)
        launching.launch(
            runs.dequantize_runs,
            programs,
            out.device,
            *(operand_of(packed), index, dense_matrix(out), len(out)),
            *(kind, dtype_name(out.dtype), 128 // across, across),
        )
        return
    (kind, lead), rows, columns = kind_of(packed.layout), 16, 128
    programs = triton.cdiv(len(out), rows) * triton.cdiv(lead + out.shape[1], columns)
    arguments = (operand_of(packed), lead, index, dense_matrix(out), len(out), kind, dtype_name(out.dtype))
    launching.launch(decode.dequantize, programs, out.device, *arguments, rows, columns)


def dequantize(packed: Packed, out: Tensor) -> None:
    if not suits(out):
        return reference.dequantize(packed, out)
    for matrix, target in matrices(packed, out):
        _dequantize_rows(matrix, None, target)


def gather(packed: Packed, index: Tensor, out: Tensor) -> None:
    if packed.layout.dim == 0 or not suits(out):
        return reference.gather(packed, index, out)
    # The kernel does not check the indices, so they go through torch's `index_select`, which does.
    _dequantize_rows(
        packed,
        torch.arange(packed.layout.shape[0], dtype=torch.int64, device=index.device).index_select(0, index),
        out,
    )
