"""Moving the weights of a mixture of experts between their three forms, without decoding them.

GGUF has a stack each for gate, up and down, as [experts, out, in]. A transformers model fuses gate and up into one
stack. Its files, for most families, have a tensor for each projection of each expert.
"""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from ..._tensor import BlockTensor
from ..._tensor.core import wrap
from ..derived import alike, derived, permuted
from ..entries import Entry
from ..errors import brief
from .families import Experts

GATE_UP, DOWN = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
_MAX_EXPERTS = 4096


def reading_once(count: int) -> Callable[[Entry], Entry]:
    """Makes entries that share a cache of the last `count` stacks read.

    The parts of a stack are written one after another, so each stack is read once, and few stay in memory.
    """
    read = lru_cache(maxsize=count)(lambda entry: entry.read())
    return lambda entry: replace(entry, read=partial(read, entry))


def _check_stack(name: str, entry: Entry, count: int, rank: int) -> None:
    if len(entry.shape) != rank or entry.shape[0] != count or count > _MAX_EXPERTS or not entry.numel:
        raise ValueError(f"{brief(name)} of shape {list(entry.shape)} is no stack of {count} experts")


def stacked(name: str, experts: Mapping[int, Entry], count: int) -> Entry:
    """One projection's stack, from each expert's matrix."""
    if len(experts) != count or max(experts) >= count or len({each.shape for each in experts.values()}) > 1:
        raise ValueError(f"{brief(name)} needs {count} experts of one shape, numbered from 0")
    stack = derived(lambda *each: torch.stack(each), *alike([experts[index] for index in range(count)]))
    _check_stack(name, stack, count, 3)
    return stack


def upright(form: Experts, entry: Entry) -> Entry:
    """A model's stack as [experts, out, in], or the reverse."""
    return permuted(entry, [0, 2, 1]) if form.are_interleaved and len(entry.shape) == 3 else entry


def split(form: Experts, name: str, entry: Entry, count: int) -> list[Entry]:
    """GGUF's stacks for one of a model's: gate and up, or down. It may be a stack of biases."""
    _check_stack(name, entry, count, 2 if name.endswith("_bias") else 3)
    entry = upright(form, entry)
    if DOWN in name:
        return [entry]
    half, odd = divmod(entry.shape[1], 2)
    if odd:
        raise ValueError(f"{brief(name)} has {entry.shape[1]} outputs, which do not split into gate and up")
    rows = (slice(0, None, 2), slice(1, None, 2)) if form.are_interleaved else (slice(half), slice(half, None))
    return [derived(partial(_rows, each), entry) for each in rows]


def _rows(rows: slice, stack: Tensor) -> Tensor:
    return stack[:, rows]


def fused(form: Experts, name: str, stacks: Sequence[Entry], count: int) -> Entry:
    """The inverse of `split`."""
    for each in stacks:
        _check_stack(name, each, count, 2 if name.endswith("_bias") else 3)
    if len(stacks) == 1:
        return upright(form, stacks[0])
    gate, up = stacks
    if gate.shape != up.shape:
        raise ValueError(f"the halves of {brief(name)} have the shapes {list(gate.shape)} and {list(up.shape)}")
    if gate.kind != up.kind and (gate.layout or up.layout):
        text = f"experts whose gate is {gate.kind} and whose up is {up.kind} are read as dense, as they share a tensor"
        warnings.warn(text, stacklevel=1)

    def join(*halves: Tensor) -> Tensor:
        return torch.stack(halves, 2).flatten(1, 2) if form.are_interleaved else torch.cat(halves, 1)

    return upright(form, derived(join, *alike(stacks)))


def apart(form: Experts, entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """A model's entries as the family's files have them."""
    if form.apart is None:
        return dict(entries)
    block, (gate, up, down) = form.apart
    cached, result = reading_once(2), {}  # the two stacks of a layer take turns
    for name, entry in entries.items():
        if not (match := re.fullmatch(rf"(.*\.)({GATE_UP}|{DOWN})", name)):
            result[name.replace(".mlp.", f".{block}.")] = entry
            continue
        leaves = (gate, up) if match[2] == GATE_UP else (down,)
        stack, size = cached(entry), entry.shape[1] // len(leaves)
        for place, leaf in enumerate(leaves):
            first = derived(partial(_matrix, 0, place * size, size), stack)  # all experts have one layout
            for index in range(entry.shape[0]):
                expert = stack.then(partial(_matrix, index, place * size, size))
                result[f"{match[1]}{block}.experts.{index}.{leaf}.weight"] = replace(first, read=expert.read)
    return result


def _matrix(expert: int, start: int, size: int, stack: Tensor) -> Tensor:
    matrix = stack[expert, start : start + size]
    return wrap(matrix._packed.clone(), matrix.dtype) if isinstance(matrix, BlockTensor) else matrix.clone()
