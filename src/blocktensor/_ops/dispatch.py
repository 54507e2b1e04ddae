"""Routes each aten op: to its handler, to the handler of its functional twin, or to the dense fallback."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from torch import Tensor

from .. import _torch
from .._tensor import BlockTensor
from .._torch import OpOverload
from .compute.pointwise import is_pointwise, pointwise
from .declare import tensors_in
from .fallback import dense_fallback
from .functions import check_not_temporary
from .outputs import check_overlap, deliver, mark_written, run_into
from .registry import (
    Call,
    functional_twin,
    require,
    warn_if_larger_than_dense,
    written_tensors,
)
from .structural.views import VIEWS
from .table import INSTALLED, Handler

_OURS = (BlockTensor, *_torch.TRACING_TYPES)


@cache
def handler_for(func: OpOverload) -> Handler | None:
    """None stands for the dense fallback."""
    if func in INSTALLED.handlers:
        return INSTALLED.handlers[func]
    if func.namespace in INSTALLED.namespaces:
        return INSTALLED.namespaces[func.namespace](func)
    twin = functional_twin(func)
    if (
        twin in INSTALLED.handlers
        and INSTALLED.handlers[twin].kind in ("lossless copy", "kernel", "in pieces")
        and _torch.return_count(func)
    ):
        return Handler(INSTALLED.handlers[twin].kind, partial(_into, twin))
    if _torch.is_composite(func):  # arrives whole under inference_mode
        return Handler("dense", lambda func, *args, **kwargs: _torch.decomposition(func)(*args, **kwargs))
    return Handler("in pieces", pointwise) if is_pointwise(func) else None


@cache
def _writes(func: OpOverload) -> bool:
    return any(spec.is_written for spec in _torch.arguments(func))


@cache
def _writes_lists(func: OpOverload) -> bool:
    """Ops such as `_foreach_mul_` count new versions in their kernels, which our handlers replace, and not above."""
    return any(spec.is_written and spec.type.startswith("List") for spec in _torch.arguments(func))


def call_op(func: OpOverload, types: Sequence[type], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if func in VIEWS:  # one argument is a tensor, and time counts
        return VIEWS[func](func, *args, **kwargs)
    for kind in types:
        if not issubclass(kind, _OURS) and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:  # type: ignore[attr-defined]
            return NotImplemented  # such as DTensor, which unwraps first
    if not _writes(func):
        return _run(func, args, kwargs)
    targets = written_tensors(func, args, kwargs)
    check_not_temporary(targets)
    result = _run(func, args, kwargs)
    if _writes_lists(func):
        for target in targets:
            mark_written(target)
    return result


def _run(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    handler = handler_for(func)
    if handler is None:
        return dense_fallback(func, args, kwargs)
    result = handler.function(func, *args, **kwargs)
    if result is NotImplemented:
        return dense_fallback(func, args, kwargs)
    if type(result) is Call:
        result = result.op(*result.args)
    if handler.kind == "lossless copy":
        warn_if_larger_than_dense(_torch.op_name(func), result, args)
    return result


def _into(twin: OpOverload, func: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """The `out=` or in-place form `func` of an op whose functional form `twin` has a handler."""
    name, targets = _torch.op_name(func), written_tensors(func, args, kwargs)
    out_names = [spec.name for spec in _torch.arguments(func) if spec.is_out]
    kwargs = {key: value for key, value in kwargs.items() if key not in out_names}
    inputs = list(tensors_in([*args, *kwargs.values()]))
    if not any(isinstance(tensor, BlockTensor) for tensor in inputs):
        return NotImplemented
    result = INSTALLED.handlers[twin].function(twin, *args, **kwargs)
    if result is NotImplemented:
        return result
    # Ops differ in what another dtype of `out` means, so that case is left to torch.
    if isinstance(result, Call):
        planned, (target,) = result.op.meta(*result.args), targets
        if planned.dtype != target.dtype:
            return NotImplemented
        require(
            bool(out_names) or target.shape == planned.shape,
            name,
            f"the result has shape {tuple(planned.shape)}; use the functional form",
        )
        for tensor in inputs if planned.layout is not None else ():
            check_overlap(name, target, tensor, allow_same=False)
        return run_into(result.op, result.args, target)
    results = result if isinstance(result, tuple) else (result,)
    if any(values.dtype != target.dtype for values, target in zip(results, targets, strict=True)):
        return NotImplemented
    delivered = tuple(deliver(name, values, target) for values, target in zip(results, targets, strict=True))
    return delivered if isinstance(result, tuple) else delivered[0]
