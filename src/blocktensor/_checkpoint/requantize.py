"""Entries that are rounded to a format when they are read."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _kernels
from .._formats import PUBLISHED, SEARCH, Format, check_rule
from .._grid import make_grid, whole_grid
from .._packed import Layout, Packed
from .._tensor import BlockTensor
from .._tensor.core import wrap
from .._tensor.layouts import layout_for
from .entries import Entry
from .errors import CheckpointError, brief
from .target import Target

# Where a search does not give the least KL divergence. docs/choosing-a-format.md has the measurements.
_BEST_PUBLISHED = ("fp8_block", "bfp4", "bfp2", "uint8")


class Rounding(NamedTuple):
    format: Format
    block_size: int | Sequence[int] | None = None
    scale_rule: str | None = None  # None is the one that measures best

    @property
    def rule(self) -> str:
        return self.scale_rule or (PUBLISHED if self.format.name in _BEST_PUBLISHED else SEARCH)


def rounded(
    target: Target, entries: Mapping[str, Entry], weights: Mapping[str, bool], rounding: Rounding
) -> dict[str, Entry]:
    """New entries, in the target's own form, for those of `weights` that it quantizes.

    `weights` says of each whether it is stored [..., in, out].
    """
    fresh, dense = {}, {}
    for name, is_transposed in weights.items():
        fresh[name] = _entry(target, entries[name], is_transposed, rounding, None)
        if reason := target.dense_reason(name, fresh[name], is_fresh=True):
            dense[name] = reason
        elif reason := target.objection(fresh[name]):
            raise CheckpointError(f"{brief(name)} cannot go to {target.name}: {reason}; choose another format")
    for group in target.groups(entries):
        members = [name for name in group if name in fresh and name not in dense]
        if len(members) < len(group):
            dense |= dict.fromkeys(members, "vLLM joins it to a weight that is not quantized with it")
        else:
            amax = cache(partial(_largest, [entries[name] for name in group]))
            fresh |= {name: _entry(target, entries[name], weights[name], rounding, amax) for name in group}
    for name, reason in dense.items():
        target.notes.add(f"not quantized, as {reason}", name)
    twins: dict[Entry, Entry] = {}
    return {name: twins.setdefault(entries[name], entry) for name, entry in fresh.items() if name not in dense}


def _values(entry: Entry) -> Tensor:
    return entry.read() if entry.layout is None else entry.read().dequantize(torch.float32)


def _largest(entries: Sequence[Entry]) -> Tensor:
    return torch.stack([_amax(_values(entry)) for entry in entries if entry.numel]).amax()


def _amax(values: Tensor) -> Tensor:
    return _kernels.block_amax(values, whole_grid(values.shape)).reshape(())


def _entry(
    target: Target, source: Entry, is_transposed: bool, rounding: Rounding, amax: Callable[[], Tensor] | None
) -> Entry:
    """As `quantize_model` rounds: blocks run along the contracted dim, and each expert is a matrix of its own."""
    order = list(range(len(source.shape)))
    if is_transposed:
        order[-2:] = order[:-3:-1]
    shape = [source.shape[dim] for dim in order]
    matrix = layout_for("quantize", rounding.format, shape[-2:], rounding.block_size)
    layout = Layout.of(rounding.format, make_grid("quantize", shape or [1], [axis.block for axis in matrix.grid]))
    if layout.has_outer:
        layout = layout._replace(outer_grid=make_grid("quantize", layout.shape, [-1] * len(matrix.grid)))
    layout = target.own_form(layout)
    rule = check_rule("quantize", rounding.format, layout.scale_dtype, rounding.rule)

    def read() -> BlockTensor:
        values, out = _values(source).permute(order).reshape(layout.shape), Packed.empty(layout, torch.device("cpu"))
        if layout.has_divisor and values.numel():
            largest = _amax(values) if amax is None else amax()
            out.parts["outer_scale"].fill_(1)
            out.parts["outer_divisor"].copy_(_kernels.outer_divisor(largest, layout.format))
            _kernels.encode(values, out, rule)
        elif len(shape) > 2:
            for index in range(shape[0]):
                _kernels.quantize(values[index : index + 1], out.narrow(0, index, 1), rule)
        else:
            _kernels.quantize(values, out, rule)
        return wrap(out, source.dtype, scalar=not shape)

    return Entry(tuple(shape), source.dtype, layout, read).permuted(order)
