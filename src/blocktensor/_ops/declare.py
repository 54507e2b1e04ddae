"""Declaring an op once, as a meta function and a kernel. Every other form of it is derived here."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._packed import Layout, Packed
from .._tensor.core import is_traced, wrap
from . import recipes


class Result(NamedTuple):
    """What a meta function has worked out, from integers alone."""

    shape: Sequence[int]
    dtype: torch.dtype
    layout: Layout | None = None  # None for a dense result
    order: Sequence[int] | None = None  # dims from the longest stride to the shortest; None is row-major
    args: tuple[Any, ...] | None = None  # for the kernel, in place of the op's own arguments
    device: torch.device | None = None  # None is that of the first tensor


def tensors_in(args: Sequence[Any]) -> Iterator[Tensor]:
    for arg in args:
        if isinstance(arg, Tensor):
            yield arg
        elif type(arg) in (list, tuple):
            yield from tensors_in(arg)


class Op:
    """`meta(*args)` checks the arguments and returns a `Result`. `kernel(*args, out=)` fills a tensor or a `Packed`.

    On the meta device only `meta` runs. Under tracing the op becomes one node of the graph. `trace(*args)` may make
    that node with a typed op of `library`, and return its outputs. If it is absent or returns None, the node is a
    `blocktensor::run`, which finds this op again by its `key`.
    """

    def __init__(
        self,
        name: str,
        meta: Callable[..., Result],
        kernel: Callable[..., None],
        trace: Callable[..., Any] | None = None,
        key: str = "",
    ) -> None:
        self.name, self.meta, self.kernel, self.trace, self.key = name, meta, kernel, trace, key or name

    def __call__(self, *args: Any) -> Any:
        result = self.meta(*args)
        if any(map(is_traced, tensors_in(args))):
            out = self._record(result, args)
        else:
            out = allocate(result, args)
            self.fill(result, args, out)
        return wrap(out, result.dtype, result.order, scalar=not result.shape) if isinstance(out, Packed) else out

    def _record(self, result: Result, args: Sequence[Any]) -> Tensor | Packed:
        outputs = self.trace(*args) if self.trace else None
        if outputs is None:
            tensors: list[Tensor] = []
            recipe = repr(recipes.encode(args, tensors))
            outputs = torch.ops.blocktensor.run(self.key, tensors, recipe)
        first, *parts = [outputs] if isinstance(outputs, Tensor) else outputs
        return (
            Packed(result.layout, first, dict(zip(result.layout.part_dtypes, parts, strict=True)))
            if result.layout
            else first
        )

    def fill(self, result: Result, args: Sequence[Any], out: Tensor | Packed) -> None:
        if out.device.type != "meta":
            self.kernel(*(args if result.args is None else result.args), out=out)


def allocate(result: Result, args: Sequence[Any]) -> Tensor | Packed:
    device = result.device or next(tensors_in(args)).device
    if result.layout is not None:
        return Packed.empty(result.layout, device)
    if result.order is None:
        return torch.empty(result.shape, dtype=result.dtype, device=device)
    return torch.empty_permuted(result.shape, list(result.order), dtype=result.dtype, device=device)
