"""The cpu backend: hands buffers to the C++ extension, which runs on torch's threads."""

import math
import os
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from .. import _native, _torch
from .._formats import E8M0, INTEGER_SCALES, NIBBLES, SEARCH, Element, element_type, first_guess
from .._grid import pieces
from .._grid.strided import Geometry, row_major_strides
from .._packed import PARTS, Layout, Packed
from . import reference
from .noise import Noise
from .plans import Plan, plan_for, plan_for_new, view_of
from .reference.rules import MX_RULES, exponent_carry
from .reference.trials import moves

ISA_VARIABLE = "BLOCKTENSOR_ISA"
_DENSE = (torch.float32, torch.bfloat16, torch.float16)
_SCALE_KINDS = {
    torch.float32: _native.Number.float32,
    torch.bfloat16: _native.Number.bfloat16,
    torch.float16: _native.Number.float16,
    E8M0: _native.Number.e8m0,
    torch.float8_e4m3fn: _native.Number.e4m3,
    torch.uint8: _native.Number.exponent,
    **{dtype: _native.Number.int8 if low else _native.Number.uint8 for dtype, (low, _) in INTEGER_SCALES.items()},
} | {NIBBLES: _native.Number.low_nibble}
_BUFFERS = ("codes", *PARTS)
_MAX_LANES = 16  # as in kernels.h


def instruction_sets() -> list[str]:
    """The sets that this build has and this processor runs, narrowest first."""
    return _native.instruction_sets()


@cache
def default_instruction_set() -> str:
    available = instruction_sets()
    chosen = os.environ.get(ISA_VARIABLE) or available[-1]
    if chosen not in available:
        raise ValueError(f"{ISA_VARIABLE} is {chosen!r}, but this machine has {', '.join(available)}; use one of those")
    return chosen


@cache
def _element(element: Element) -> _native.Element:
    fields = (element.kind, element.bits, element.exponent_bits, element.bias, element.flip, element.unit)
    return _native.Element(*fields, element.nonfinite == "nan", element.values)


@cache
def _rule(rule: str, element: str, scale_dtype: torch.dtype) -> tuple[_native.Rule, int]:
    """The extension's rule and its constant, which is the carry of an MX rule, or the largest integer scale."""
    if rule in MX_RULES:
        return _native.Rule.power_of_two, exponent_carry(rule, element_type(element))
    return _native.Rule[rule], INTEGER_SCALES.get(scale_dtype, (0, 0))[1]


def _noise(noise: Noise | None) -> tuple[int, int, Sequence[int]] | None:
    return noise and (int(noise.seed), noise.first, noise.strides)


def _has_long_columns(values: Tensor) -> bool:
    """Whether these are transposed matrices, with enough rows for the extension to transpose them in vectors."""
    return values.ndim > 1 and values.stride(-2) == 1 and values.shape[-2] >= _MAX_LANES


def _addresses(packed: Packed) -> list[int]:
    return [packed.codes.data_ptr(), *map(Tensor.data_ptr, packed.parts.values())]


def _native_plan(plan: Plan, base: Packed, view: Geometry | None = None) -> _native.Plan:
    """The extension's side of a plan: the view with its packed dim last, checked once."""
    if plan.native is None:
        packed = base if view is None else view_of(base, view)
        rows = packed.permute(packed.layout.packed_last())
        layout = rows.layout
        operand = _native.Operand(
            _element(layout.format._element),
            _SCALE_KINDS[layout.scale_dtype],
            layout.grid,
            layout.outer_grid,
            layout.start,
            to_dlpack(rows.codes),
            *(to_dlpack(rows.parts[name]) if name in rows.parts else None for name in _BUFFERS[1:]),
        )
        plan.native = _native.Plan(operand, [_BUFFERS.index(name) for name in ("codes", *base.parts)], _addresses(base))
    return plan.native


def _operand(packed: Packed) -> _native.Operand:
    """Valid for as long as the caller holds `packed`."""
    return _native_plan(packed.plan or plan_for(packed), packed).bind(_addresses(packed))


def _readable(tensor: Tensor) -> Any:
    """A dense input in a type that the extension reads."""
    return to_dlpack(tensor.resolve_neg() if tensor.dtype in _DENSE else tensor.float())


def _is_writable(out: Tensor) -> bool:
    return out.dtype in _DENSE and not out.is_neg()


def _staging(out: Tensor) -> Tensor:
    """`out` if the extension can write it, or else a buffer to copy from."""
    return (
        out
        if _is_writable(out)
        else out.new_empty(out.shape, dtype=out.dtype if out.dtype in _DENSE else torch.float32)
    )


def _are_rows(states: Tensor | Packed) -> bool:
    """Whether the extension can read these keys or values a token at a time, without a copy."""
    return states.layout.dim == 3 if isinstance(states, Packed) else _is_writable(states)


def _states(states: Tensor | Packed) -> tuple[_native.Operand | None, Any]:
    return (_operand(states), None) if isinstance(states, Packed) else (None, to_dlpack(states))


def _rows(tensor: Tensor) -> Any:
    return _readable(tensor if tensor.stride(-1) == 1 else tensor.contiguous())


def _scoring(scoring: reference.Scoring) -> tuple[Any, ...]:
    scale, softcap, mask, diagonal, window, sinks = scoring
    buffer = None if mask is None else to_dlpack(mask.resolve_neg())
    return scale, softcap or 0.0, buffer, diagonal, window or 0, None if sinks is None else _readable(sinks)


# With matrix units, torch multiplies bfloat16 many times faster than vector code can, once there are enough rows.
TILE_ROWS = 64 if _torch.cpu_has("amx_bf16") else math.inf
_PANEL = 1 << 21


def _suits_tiles(x: Tensor, out: Tensor) -> bool:
    return x.dtype == out.dtype == torch.bfloat16 and x.numel() >= TILE_ROWS * x.shape[-1] > 0


class Backend:
    """The kernels for one instruction set."""

    def __init__(self, instruction_set: str) -> None:
        self.instruction_set: str | None = instruction_set
        self._kernels = _native.Kernels(instruction_set, _torch.parallel_for_address())

    def amax(self, values: Tensor) -> Tensor:
        if not values.is_contiguous():
            values = values.permute(sorted(range(values.ndim), key=values.stride, reverse=True))
        if not values.is_contiguous() or values.dtype not in _DENSE:
            return reference.amax(values)
        return values.new_full(
            (), self._kernels.amax(_readable(values.view(-1)), torch.get_num_threads()), dtype=torch.float32
        )

    def quantize(self, values: Tensor, out: Packed, rule: str, importance: Tensor | None, noise: Noise | None) -> None:
        layout = out.layout
        order, trials = layout.packed_last(), moves(layout.format, layout.scale_dtype, rule)
        first_rule = first_guess(layout.format, layout.scale_dtype) if trials else rule
        # Two cases are left to the reference. The extension walks the packed dim, whereas importance, and the
        # tie-break of ggml's signed scale, follow the logical order.
        is_reordered = layout.dim != values.ndim - 1
        several_dims = (
            is_reordered
            and math.prod(min(axis.block, axis.size) for axis in layout.grid) > layout.grid[layout.dim].block
        )
        if (first_rule == "ggml_signed" and several_dims) or (is_reordered and importance is not None):
            return reference.quantize(values, out, rule, importance, noise)
        if is_reordered:
            values, noise = values.permute(order), noise and noise.permute(order)
        if values.stride(-1) != 1 and not (values.dtype in _DENSE and _has_long_columns(values)):
            values = values.contiguous()
        weights = None if importance is None else to_dlpack(importance)
        native_rule, constant = _rule(first_rule, layout.format.element, layout.scale_dtype)
        self._kernels.quantize(
            _readable(values),
            _operand(out),
            native_rule,
            constant,
            trials,
            weights,
            _noise(noise),
            torch.get_num_threads(),
        )

    def quantize_small(self, values: Tensor, layout: Layout, rule: str, noise: Noise | None) -> Packed | None:
        fmt, grid = layout.format, layout.grid
        is_usual = (
            0 < values.numel() <= pieces.PIECE
            and values.dtype in _DENSE
            and _torch.is_plain_cpu(values)
            and values.is_contiguous()
            and layout.dim == values.ndim - 1
            and layout.start == grid[-1].size * fmt.bits % 8 == 0  # so no bit has to be cleared
            and rule != SEARCH
            and not layout.has_outer
        )
        if not is_usual:
            return None
        plan = plan_for_new(layout)
        codes, *parts = [
            _torch.empty_strided_cpu(size, strides, dtype) for size, strides, _, dtype in plan.windows or ()
        ]
        out = Packed(layout, codes, dict(zip(plan.names, parts, strict=False)), plan)
        operand, (native_rule, constant) = (
            _native_plan(plan, out).bind(_addresses(out)),
            _rule(rule, fmt.element, fmt.scale_dtype),
        )
        self._kernels.quantize(
            to_dlpack(values), operand, native_rule, constant, (), None, _noise(noise), torch.get_num_threads()
        )
        return out

    def linear_plan(self, base: Packed, view: Geometry) -> Plan:
        """The plan for a matrix view of a weight. Its `native` stays None if `linear` cannot use it."""
        plan = plan_for(base, view)
        if plan.native is None and plan.windows is not None and base.codes.is_cpu and 0 not in view.size:
            _native_plan(plan, base, view)
        return plan

    def linear(
        self,
        x: Tensor | Packed,
        shape: Sequence[int],
        dtype: torch.dtype,
        plan: Plan,
        weight: Sequence[Tensor],
        bias: Tensor | None,
    ) -> Tensor | None:
        """`F.linear` from bare addresses, or None if that cannot serve. `weight` holds the tensors of the base.

        The caller has checked the shapes, and that dense tensors are plain ones of this dtype, with a contiguous bias.
        """
        n, rows = plan.geometry.size[0], shape[0] if len(shape) == 2 else math.prod(shape[:-1])
        if plan.native is None or not 0 < rows < TILE_ROWS or dtype is torch.float64:
            return None
        if not isinstance(x, Packed):
            x = x.contiguous()
            address, operand = x.data_ptr(), None
        elif x.layout.dim == len(shape) - 1:
            address, operand = 0, _operand(x)
        else:
            return None
        if len(shape) == 2:
            out = _torch.empty_strided_cpu((rows, n), (n, 1), dtype)
        else:
            out = _torch.empty_strided_cpu(size := (*shape[:-1], n), row_major_strides(size), dtype)
        self._kernels.linear(
            plan.native,
            [*map(Tensor.data_ptr, weight)],
            plan.layout.dim == 0,
            _SCALE_KINDS[dtype],
            rows,
            address,
            operand,
            out.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            torch.get_num_threads(),
        )
        return out

    def dequantize(self, packed: Packed, out: Tensor) -> None:
        if packed.layout.dim != out.ndim - 1:
            out = out.movedim(packed.layout.dim, -1)
        target = _staging(out)
        self._kernels.dequantize(_operand(packed), to_dlpack(target), torch.get_num_threads())
        if target is not out:
            out.copy_(target)

    def matmul(
        self, x: Tensor | Packed, weight: Packed, out: Tensor, bias: Tensor | None, alpha: float, beta: float
    ) -> None:
        if out.dtype not in _DENSE:
            return reference.matmul(x, weight, out, bias, alpha, beta)
        if isinstance(x, Packed) and x.layout.dim != out.ndim - 1:
            dense = torch.empty(x.layout.shape, dtype=torch.float32, device=out.device)
            self.dequantize(x, dense)
            x = dense
        elif isinstance(x, Tensor) and _suits_tiles(x, out):
            return self._matmul_by_torch(x, weight, out, bias, alpha, beta)
        target = _staging(out)
        multiply: Any = self._kernels.matmul_quantized if isinstance(x, Packed) else self._kernels.matmul
        multiply(
            _operand(x) if isinstance(x, Packed) else _readable(x),
            _operand(weight),
            weight.layout.dim == 0,
            to_dlpack(target),
            None if bias is None else _readable(bias),
            float(alpha),
            float(beta),
            torch.get_num_threads(),
        )
        if target is not out:
            out.copy_(target)

    def _matmul_by_torch(
        self, x: Tensor, weight: Packed, out: Tensor, bias: Tensor | None, alpha: float, beta: float
    ) -> None:
        """Dequantize a panel of the weight at a time, and let torch multiply it."""
        (rows, depth), x, flat = weight.layout.shape, x.flatten(0, -2), out.flatten(0, -2)
        step = max(_PANEL // depth // 64, 1) * 64
        memory = x.new_empty(min(step, rows) * depth)
        for start in range(0, rows, step):
            count = min(step, rows - start)
            panel = (
                memory[: count * depth].view(count, depth)
                if weight.layout.dim
                else memory[: count * depth].view(depth, count).t()
            )
            self.dequantize(weight.narrow(0, start, count), panel)
            addend = (
                x.new_zeros(())
                if bias is None
                else bias.expand(out.shape).flatten(0, -2)[:, start : start + count].to(x.dtype)
            )
            flat[:, start : start + count] = torch.addmm(addend, x, panel.t(), alpha=alpha, beta=beta)

    def attention(
        self,
        query: Tensor,
        keys: Tensor | Packed,
        values: Tensor | Packed,
        out: Tensor,
        scoring: reference.Scoring,
        log_sum: Tensor | None,
    ) -> None:
        mask = scoring.mask
        takes_mask = mask is None or mask.dtype == torch.bool or _is_writable(mask)
        if not (takes_mask and _is_writable(out) and _are_rows(keys) and _are_rows(values)):
            return reference.attention(query, keys, values, out, scoring, log_sum)
        self._kernels.attention(
            _readable(query),
            *_states(keys),
            *_states(values),
            to_dlpack(out),
            None if log_sum is None else to_dlpack(log_sum),
            _scoring(scoring),
            torch.get_num_threads(),
        )

    def append(self, layer: _native.CacheLayer, position: int, keys: Tensor, values: Tensor) -> None:
        """Write tokens into a layer of a KV cache."""
        self._kernels.append(layer, position, _rows(keys), _rows(values), torch.get_num_threads())

    def attend_cached(
        self,
        layer: _native.CacheLayer,
        position: int,
        count: int,
        query: Tensor,
        value_size: int,
        scoring: reference.Scoring,
    ) -> Tensor:
        """Attention over `count` tokens of a layer. The heads of a token are adjacent, as a model wants them next."""
        batch, heads, length, _ = query.shape
        out = query.new_empty(batch, length, heads, value_size).transpose(1, 2)
        self._kernels.attend_cached(
            layer, position, count, _rows(query), to_dlpack(out), _scoring(scoring), torch.get_num_threads()
        )
        return out

    def gather(self, packed: Packed, index: Tensor, out: Tensor) -> None:
        if packed.layout.dim == 0:
            return reference.gather(packed, index, out)
        target = _staging(out)
        self._kernels.gather(
            _operand(packed), to_dlpack(index.long().contiguous()), to_dlpack(target), torch.get_num_threads()
        )
        if target is not out:
            out.copy_(target)

    def copy_codes(self, source: Packed, out: Packed) -> None:
        if source.layout.dim != out.layout.dim or source.layout.start == out.layout.start:
            return reference.copy_codes(source, out)
        self._kernels.copy_codes(_operand(source), _operand(out), torch.get_num_threads())

    def take(self, part: Tensor, dim: int, index: Tensor, out: Tensor) -> None:
        if part.ndim != 2 or part.stride(dim) != 1 or out.stride(dim) != 1:
            return reference.take(part, dim, index, out)
        buffers = (part.movedim(dim, 1), index, out.movedim(dim, 1))
        self._kernels.take_columns(*map(to_dlpack, buffers), torch.get_num_threads())  # type: ignore[call-arg]

    def write_tiles(self, rows: Tensor, tiles: Tensor) -> None:
        self._kernels.write_tiles(to_dlpack(rows), to_dlpack(tiles), torch.get_num_threads())

    def move_records(self, records: Tensor, scales: Tensor, codes: Tensor, half: int, to_records: bool) -> None:
        buffers = to_dlpack(records), to_dlpack(scales), to_dlpack(codes)
        self._kernels.move_records(*buffers, half, to_records, torch.get_num_threads())

    def move_bits(
        self, records: Tensor, stream: Tensor, bits: int, runs: Sequence[reference.BitRun], to_records: bool
    ) -> None:
        self._kernels.move_bits(to_dlpack(records), to_dlpack(stream), bits, runs, to_records, torch.get_num_threads())
