"""The optimizer's kernel, on the backend that suits the parameters."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from . import reference
from .reference.adamw import Factors, Moments, Update
from .reference.adamw import adamw as _reference_adamw
from .select import backend_for

__all__ = ["Factors", "Moments", "Update", "adamw"]

_PLAIN = (Tensor, nn.Parameter)


def adamw(updates: Sequence[Update], factors: Factors, measures: bool = False) -> None:
    """Update parameters and their moments in place. All are on one device, have elements, and have codes of one width.

    With `measures`, only the `peaks` are written. Those of the first and the last block of each row are then this
    rank's, and so are all others if there is a `column_index`.
    """
    run = _kernel(updates[0].parameter)
    direct = []
    for update in updates:
        if _is_direct(update.parameter) and _is_direct(update.gradient):
            direct.append(update)
            continue
        parameter = _direct(update.parameter)
        run([update._replace(parameter=parameter, gradient=_direct(update.gradient))], factors, measures)
        if parameter is not update.parameter and not measures:
            update.parameter.copy_(parameter)
    if direct:
        run(direct, factors, measures)


def _kernel(parameter: Tensor) -> Callable[[Sequence[Update], Factors, bool], None]:
    backend = backend_for(parameter)
    if backend is reference:
        return _reference_adamw
    if backend.instruction_set is None:
        from .triton.adamw import adamw as triton_adamw

        return triton_adamw
    from . import cpu, cpu_adamw

    assert isinstance(backend, cpu.Backend)
    return partial(cpu_adamw.adamw, backend)


def _is_direct(tensor: Tensor) -> bool:
    """Whether its memory holds its values in row-major order."""
    return type(tensor) in _PLAIN and tensor.is_contiguous() and not tensor.is_neg()


def _direct(tensor: Tensor) -> Tensor:
    if _is_direct(tensor):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
