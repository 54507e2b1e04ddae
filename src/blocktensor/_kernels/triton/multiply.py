"""Which kernel multiplies, and with which tiles."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ..._formats import dtype_name
from ..._packed import Packed
from .. import reference
from . import decode, launching, nibbles, products
from .expand import dequantize
from .operands import LONGEST, RUN, Kind, Types, dense_matrix, is_aligned, kind_of, operand_of, run_kind, suits

_SMALL_BATCH = 4
_LARGE_BATCH = 128
_PANEL = 1 << 26  # the most weights that are dense at one time


class Tiling(NamedTuple):
    kernel: Any
    rows: int  # of the activations, for one program
    outputs: int
    constants: tuple[int, ...]
    warps: int


class Launch(NamedTuple):
    compiled: Any
    programs: int
    arguments: tuple[Any, ...]


def run_tiling(kind: Kind, m: int, n: int, k: int, dtype: torch.dtype) -> Tiling | None:
    """The kernel for a weight of whole runs, or None if dequantizing first is faster."""
    is_nibbles = kind.bits == 4 and kind.element in ("int", "float") and (kind.has_ptx or decode.IS_INTERPRETED)
    if is_nibbles and m <= 8 and dtype != torch.float32:
        return Tiling(nibbles.nibble_gemv, 8, 16, (triton.next_power_of_2(triton.cdiv(m, 2)), 1, 4, 2, 1), 4)
    if m <= (_SMALL_BATCH if dtype == torch.float32 else 1):
        runs = min(max(triton.next_power_of_2(k // RUN), 32), 128)
        return Tiling(products.gemv, 1, 4, (4, runs, 1), runs // 32)
    if m > _LARGE_BATCH or dtype == torch.float32:
        return None
    rows = min(max(triton.next_power_of_2(m), 16), 64)
    return Tiling(products.gemm, rows, 64, (rows, 64, 4, 3, k % (4 * RUN) == 0), 4)


def _by_panels(x: Tensor, weight: Packed, out: Tensor, bias: Tensor | None, alpha: float, beta: float) -> None:
    """With many rows of activations, decoding each weight once and calling the dense kernel wins."""
    n, k = weight.layout.shape
    step = min(max(_PANEL // k // 256, 1) * 256, n)
    buffer = x.new_empty(step, k) if weight.layout.dim else x.new_empty(k, step).t()
    for start in range(0, n, step):
        count = min(step, n - start)
        dequantize(weight.narrow(0, start, count), panel := buffer[:count])
        target = out.narrow(1, start, count)
        if bias is None:
            target.addmm_(x, panel.t(), beta=0, alpha=alpha)
        else:
            torch.addmm(bias.narrow(1, start, count), x, panel.t(), beta=beta, alpha=alpha, out=target)


def multiply(x: Tensor, weight: Packed, out: Tensor, bias: Tensor | None, alpha: float, beta: float) -> Launch | None:
    """`matmul` for matrices. Returns the launch if a compiled kernel for whole runs did it."""
    (n, k), is_transposed = weight.layout.shape, weight.layout.dim == 0
    m, matrix = len(x), weight.permute(weight.layout.packed_last())
    kind = None if is_transposed or x.dtype != out.dtype else run_kind(matrix)
    leading: tuple[Any, ...]
    if kind and (tiling := run_tiling(kind, m, n, k, x.dtype)):
        x = x if is_aligned(x) else x.clone(memory_format=torch.contiguous_format)
        leading, lead = (operand_of(matrix),), 0
    elif m > _SMALL_BATCH * (1 if kind else 4) and x.dtype == out.dtype and (bias is None or bias.dtype == out.dtype):
        _by_panels(x, weight, out, bias, alpha, beta)
        return None
    else:
        kind, lead = kind_of(matrix.layout)
        tile = (16 if m <= 16 else 64, 64, 64) if m > _SMALL_BATCH else (1, 128, 32) if is_transposed else (1, 8, 512)
        leading, tiling = (operand_of(matrix), lead), Tiling(products.matmul, *tile[:2], (is_transposed, *tile), 4)
    programs = triton.cdiv(m, tiling.rows) * triton.cdiv(n + lead * is_transposed, tiling.outputs)
    types = Types(*(dtype_name(each.dtype) for each in (x, out, out if bias is None else bias)))
    dense = (dense_matrix(x), dense_matrix(out), None if bias is None else dense_matrix(bias))
    arguments = (*leading, *dense, m, n, k, float(alpha), float(beta), kind, types, *tiling.constants)
    compiled = launching.launch(tiling.kernel, programs, out.device, *arguments, warps=tiling.warps)
    return Launch(compiled, programs, arguments) if compiled and tiling.kernel is not products.matmul else None


def matmul(x: Tensor | Packed, weight: Packed, out: Tensor, bias: Tensor | None, alpha: float, beta: float) -> None:
    n, k = weight.layout.shape
    if not (k and suits(out) and k <= LONGEST):
        return reference.matmul(x, weight, out, bias, alpha, beta)
    if isinstance(x, Packed):
        dequantize(x, x := out.new_empty(x.layout.shape))
    flat = out if out.ndim == 2 else out.view(-1, n)
    bias = None if bias is None else bias.expand(out.shape).reshape(flat.shape)
    multiply(x.reshape(-1, k).resolve_neg(), weight, flat, bias, alpha, beta)
