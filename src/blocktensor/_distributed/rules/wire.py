"""`rules(wire=)`: the mode that replaces the collectives with which DTensor completes a Partial sum."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ... import _torch
from ..._formats import Format
from ..._tensor.core import LOGICAL_DTYPES, has_values
from .. import link
from ..agreement import tensor_facts
from ..hooks import frames
from ..wire import sums

_FEWEST = 32  # elements; a shorter sum, such as a loss, would be rounded for nothing
_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class Wire(TorchFunctionMode):
    """Without a format it changes nothing."""

    def __init__(self, fmt: Format | None) -> None:
        super().__init__()
        self.fmt = fmt

    def takes(self, func: Any) -> bool:
        return self.fmt is not None and (func in _BACKWARD or _torch.functional_sum(func) is not None)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self.fmt is not None and func in _BACKWARD:
            return _torch.call_under_mode(self, func, types, args, kwargs or {})
        if self.fmt is not None and (kind := _torch.functional_sum(func)) and _is_partial_sum(*args[:2]):
            return _summed(kind, args[0], args[1], self.fmt, _torch.process_group(args[-1]))
        return func(*args, **(kwargs or {}))


def _is_partial_sum(terms: Tensor | None = None, reduction: str = "") -> bool:
    """A caller's own functional collectives, and traced ones, are left alone."""
    return (
        terms is not None
        and reduction in ("sum", "avg")
        and terms.dtype in LOGICAL_DTYPES
        and has_values(terms)
        and terms.numel() >= _FEWEST
        and frames.redistribution() is not None
    )


def _summed(kind: str, terms: Tensor, reduction: str, fmt: Format, group: Any) -> Tensor:
    factor = 1 / group.size() if reduction == "avg" else 1
    link.wait_for_turn(group)
    with torch.no_grad():
        # The copy also dequantizes a term, or waits for one that is still arriving.
        values = torch.empty(terms.shape, dtype=terms.dtype, device=terms.device).copy_(terms)
        if values.is_cpu:
            facts = tensor_facts(values) | {"the wire": fmt.name, "the wire's definition": fmt, "the collective": kind}
            link.agree("rules", facts, group)
        if kind == "all_reduce":
            sums.all_reduce(values, fmt, group, factor)
            return values
        out = values.new_empty((len(values) // group.size(), *values.shape[1:]))
        sums.reduce_scatter(out, values, fmt, group, factor)
        return out


# That of the innermost `rules()`, while it handles a call. A mode is off while it does so, which keeps the summaries of
# reductions exact. The plan's own redistributions turn this one on again.
innermost: ContextVar[Wire | None] = ContextVar("wire", default=None)


@contextmanager
def handling(wire: Wire) -> Iterator[None]:
    token = innermost.set(wire)
    try:
        yield
    finally:
        innermost.reset(token)
