"""A list of kernel calls on fixed buffers, which the C++ extension runs without coming back to Python.

Each matmul streams its weights through the processor's caches and evicts all else, so a torch call between two matmuls
costs several times what it usually does. A small model then spends half of a token's time outside its matmuls.

Every buffer is a matrix with `rows` rows, one for each token, and a run covers a range of them. What the extension
cannot do is a Python function in the same list, which splits it into several calls.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from .. import _native, _torch
from .._formats import SEARCH, rule_for
from .._packed import Layout, Packed
from .cpu import _addresses, _native_plan, _rule
from .plans import plan_for


class Gate(NamedTuple):
    """`x * sigmoid(factor * x + cubic * x**3) * (y + shift)`, with x at most `limit`, and y within it on both sides."""

    factor: float = 1.0
    cubic: float = 0.0
    shift: float = 0.0
    limit: float = math.inf


def can_quantize(layout: Layout) -> bool:
    """Whether `Program.quantize` takes activations of this layout."""
    is_searched = rule_for(layout.format, layout.scale_dtype) == SEARCH
    return layout.grid[0].block == 1 and not layout.has_outer and not is_searched


def _floats(vector: Tensor | None) -> object:
    """A copy, so that nothing that happens to a model's parameter can free the memory."""
    return None if vector is None else to_dlpack(vector.detach().to(torch.float32, copy=True).contiguous())


class Program:
    def __init__(self, instruction_set: str, rows: int) -> None:
        self.instruction_set, self.rows = instruction_set, rows
        self._parts: list[_native.Program | Callable[[slice], object]] = []
        self._owners: list[object] = []  # what the steps point to
        self._tensors: list[Tensor] = []  # those that the steps know by their addresses
        self._addresses: list[int] = []

    @property
    def is_native(self) -> bool:
        """Whether it runs in one call."""
        return len(self._parts) == 1 and isinstance(self._parts[0], _native.Program)

    def has_moved(self) -> bool:
        """Whether a weight's memory has been replaced in place, as `share_memory_` does. It must not run then."""
        return [*map(Tensor.data_ptr, self._tensors)] != self._addresses

    def run(self, first: int, count: int, position: int) -> None:
        """Run the steps on `count` rows from `first`, whose first token has this position in the sequence."""
        for part in self._parts:
            if isinstance(part, _native.Program):
                part.run(first, count, position, torch.get_num_threads())
            else:
                part(slice(first, first + count))

    @property
    def _current(self) -> _native.Program:
        if not (self._parts and isinstance(last := self._parts[-1], _native.Program)):
            self._parts.append(last := _native.Program(self.instruction_set, _torch.parallel_for_address(), self.rows))
        return last

    def _bound(self, packed: Packed) -> tuple[_native.Plan, list[int]]:
        plan, addresses = _native_plan(plan_for(packed), packed), _addresses(packed)
        self._owners.append(plan)
        self._tensors += packed.tensors()
        self._addresses += addresses
        return plan, addresses

    def call(self, function: Callable[[slice], object]) -> None:
        """A step in Python, which gets the rows of the run."""
        self._parts.append(function)

    def add(self, x: Tensor, y: Tensor | None, out: Tensor, factor: float = 1) -> None:
        """`x + factor * y`. Without `y`, this converts `x` to the dtype of `out`."""
        self._current.add(to_dlpack(x), None if y is None else to_dlpack(y), to_dlpack(out), factor)

    def gather(self, table: Packed, ids: Tensor, out: Tensor) -> None:
        """The table must be packed along its rows."""
        self._current.gather(*self._bound(table), to_dlpack(ids), to_dlpack(out))

    def norm(self, x: Tensor, weight: Tensor, epsilon: float, out: Tensor) -> None:
        """RMS norm of each run of as many columns as the weight has."""
        self._current.norm(to_dlpack(x), _floats(weight), to_dlpack(out), epsilon)

    def rotate(self, x: Tensor, angles: Tensor, heads: int, head_size: int, out: Tensor) -> None:
        """RoPE on the first heads of each row, and a copy of the rest. `angles` holds cosines, and then sines."""
        self._current.rotate(to_dlpack(x), to_dlpack(angles), to_dlpack(out), heads, head_size)

    def gate(self, x: Tensor, y: Tensor, gate: Gate, out: Tensor) -> None:
        self._current.gate(to_dlpack(x), to_dlpack(y), to_dlpack(out), *gate)

    def quantize(self, x: Tensor, out: Packed) -> None:
        fmt = out.layout.format
        rule = _rule(rule_for(fmt, fmt.scale_dtype), fmt.element, fmt.scale_dtype)
        self._current.quantize(to_dlpack(x), *self._bound(out), *rule)

    def linear(self, x: Tensor, quantized: Packed | None, weight: Packed, bias: Tensor | None, out: Tensor) -> None:
        """`F.linear` on `x`, or on what an earlier step has quantized it to."""
        plan, addresses = (None, []) if quantized is None else self._bound(quantized)
        is_transposed = weight.layout.dim == 0
        self._current.linear(
            to_dlpack(x), plan, addresses, *self._bound(weight), is_transposed, _floats(bias), to_dlpack(out)
        )

    def attend(
        self,
        cache: _native.CacheLayer,
        states: Sequence[Tensor],
        out: Tensor,
        heads: int,
        scale: float,
        softcap: float | None,
        window: int | None,
        sinks: Tensor | None,
    ) -> None:
        """`states` are the queries, keys and values, in float32. The cache must have room for them at each run."""
        self._owners.append(cache)
        query, key, value = map(to_dlpack, states)
        self._current.attend(
            cache, query, key, value, to_dlpack(out), heads, scale, softcap or 0, window or 0, _floats(sinks)
        )

    def experts(
        self,
        x: Tensor,
        logits: Tensor,
        top_k: int,
        among_chosen: bool,
        experts: "Sequence[Program]",
        expert_x: Tensor,
        expert_out: Tensor,
        out: Tensor,
    ) -> None:
        """Add a mixture of experts to `out`. Each is a native program from `expert_x` to `expert_out`.

        A token's weights are a softmax over the `top_k` logits that it chooses, or else over all of its logits.
        """
        for expert in experts:
            self._owners += expert._owners
            self._tensors += expert._tensors
            self._addresses += expert._addresses
        programs = [expert._current for expert in experts]
        buffers = to_dlpack(expert_x), to_dlpack(expert_out), to_dlpack(out)
        self._current.experts(to_dlpack(x), to_dlpack(logits), top_k, among_chosen, programs, *buffers)
