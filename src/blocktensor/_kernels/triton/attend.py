"""How attention is cut into programs."""

from typing import Any

import torch
import triton
from torch import Tensor

from ..._formats import dtype_name
from ..._packed import Packed
from .. import reference
from . import flash, launching
from .operands import LONGEST, RUN, Kind, dense_matrix, kind_of, operand_of, run_kind, suits

_WIDEST = 256  # of a head: wider tiles do not fit in shared memory
_PROGRAMS = 512  # so many fill a large GPU
_LEAST_SPAN = 128
_MOST_SPANS = 64


def _width(size: int) -> int:
    return max(triton.next_power_of_2(size), RUN)


def _states(states: Tensor | Packed) -> tuple[tuple[Any, ...], str, Kind | None] | None:
    """The argument for keys or values, how the kernel reads it, and its kind. None if it cannot."""
    if isinstance(states, Tensor):
        return (((*dense_matrix(states), states.shape[3]),), "dense", None) if suits(states) else None
    if states.layout.dim != 3:
        return None
    size = states.layout.shape[3]
    if kind := run_kind(states):
        return operand_of(states), "runs" if size == _width(size) else "padded runs", kind
    kind, lead = kind_of(states.layout)
    return operand_of(states), "tiles", kind._replace(cell=1) if lead else kind


def attention(
    query: Tensor,
    keys: Tensor | Packed,
    values: Tensor | Packed,
    out: Tensor,
    scoring: reference.Scoring,
    log_sum: Tensor | None,
) -> None:
    (batch, heads, length, size), value_size = query.shape, out.shape[3]
    _, groups, total, _ = keys.layout.shape if isinstance(keys, Packed) else keys.shape
    key_states, value_states, mask = _states(keys), _states(values), scoring.mask
    is_too_large = max(size, value_size) > _WIDEST or max(total, heads * length) > LONGEST
    if is_too_large or not (key_states and value_states and suits(query, out)):
        return reference.attention(query, keys, values, out, scoring, log_sum)

    # Without a diagonal or a window, the kernel gets ones that hide nothing.
    diagonal = total if scoring.diagonal is None else scoring.diagonal
    window = length + diagonal if scoring.window is None else min(scoring.window, length + diagonal)
    widths, count = (_width(size), _width(value_size)), length * heads // groups
    is_heavy = max(widths) * query.itemsize > 256
    rows, tokens = 16 if count <= 16 else 32 if is_heavy else 64, 32 if is_heavy else 64
    programs = batch * groups * triton.cdiv(count, rows)
    splits = max(min(_PROGRAMS // programs, total // _LEAST_SPAN, _MOST_SPANS), 1)
    span = triton.cdiv(total, splits * tokens) * tokens
    splits = triton.cdiv(total, span)
    parts, sums = out[None], None if log_sum is None else log_sum[None]
    if splits > 1:
        parts = out.new_empty(splits, *out.shape, dtype=torch.float32)
        sums = parts.new_empty(parts.shape[:4])
    launching.launch(
        flash.attend,
        programs * splits,
        out.device,
        dense_matrix(query),
        key_states[0],
        value_states[0],
        dense_matrix(parts),
        None if sums is None else (sums, sums.stride(0)),
        None if mask is None else dense_matrix(mask),
        scoring.sinks,
        *(groups, heads // groups, length, total, splits, span),
        *(float(scoring.scale), scoring.softcap and float(scoring.softcap), diagonal, window),
        (size, value_size),
        *key_states[1:],
        *value_states[1:],
        *(dtype_name(query.dtype), dtype_name(parts.dtype), rows, tokens, *widths),
    )
    if splits > 1:
        arguments = (parts, sums, dense_matrix(out), log_sum, splits, heads, length, value_size, dtype_name(out.dtype))
        launching.launch(flash.merge, batch * heads * length, out.device, *arguments, _MOST_SPANS, widths[1])
