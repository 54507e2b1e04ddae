"""Ops defined by users."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .declare import Op, Result, tensors_in
from .outputs import run_for_caller
from .table import INSTALLED


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, compute: Callable[[], Tensor], *inputs: Tensor) -> Tensor:
        ctx.op_name = name
        return compute()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise RuntimeError(
            f"{ctx.op_name}: ops from define_op have no gradient; wrap the op in a torch.autograd.Function"
        )


def define_op(
    name: str, meta: Callable[..., tuple[Sequence[int], torch.dtype] | Tensor], kernel: Callable[..., object]
) -> Callable[..., Tensor]:
    """Make an op from a meta function and a kernel. The op has no gradient.

    Args:
        name: The op's name in error messages and graphs.
        meta: Called as `meta(*args, **kwargs)`. It checks the arguments without reading values, and returns the
            result's `(shape, dtype)`, or a tensor that has them.
        kernel: Called as `kernel(*args, out=..., **kwargs)`. It fills `out`, a dense tensor of that shape and dtype.

    Returns:
        A function that takes the same arguments and an optional `out`, dense or quantized, under torch's rules for
        resizing and casting. On the meta device it runs `meta` alone.
    """
    if not isinstance(name, str) or not callable(meta) or not callable(kernel):
        raise TypeError(f"define_op: got {(name, meta, kernel)!r}; pass a name and two functions")

    def plan(args: Sequence[Any], keys: Sequence[str], values: Sequence[Any]) -> Result:
        answer = meta(*args, **dict(zip(keys, values, strict=True)))
        if isinstance(answer, Tensor):
            return Result(answer.shape, answer.dtype)
        if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], torch.dtype)):
            raise TypeError(f"{name}: its meta function returned {answer!r}; return (shape, dtype)")
        return Result(tuple(answer[0]), answer[1])

    def fill(args: Sequence[Any], keys: Sequence[str], values: Sequence[Any], out: Tensor) -> None:
        kernel(*args, out=out, **dict(zip(keys, values, strict=True)))

    # A graph finds an op by its key, so two ops may not share one. Ops of one name count in order of definition.
    keys = itertools.chain([f"user:{name}"], (f"user:{name}#{count}" for count in itertools.count(2)))
    key = next(key for key in keys if key not in INSTALLED.ops)
    op = INSTALLED.ops[key] = Op(name, plan, fill, key=key)

    def run(*args: Any, out: Tensor | None = None, **kwargs: Any) -> Tensor:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(run)(*args, out=out, **kwargs)
        packed = (args, tuple(kwargs), tuple(kwargs.values()))
        inputs = list(tensors_in(packed))
        if not inputs:
            raise TypeError(f"{name}: got no tensor, so it has no device; pass at least one")
        return _NoGradient.apply(name, lambda: op(*packed), *inputs) if out is None else run_for_caller(op, packed, out)

    run.__name__ = run.__qualname__ = name
    return run
