"""Watching the matmuls and lookups of some weights while a layer runs, whichever module calls them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ... import _torch
from ..weights import Weight
from .activations import PRODUCTS
from .curvature import Curvature

# The positions of the input and the weight among the arguments of each function.
_PLACES = {**dict.fromkeys((*PRODUCTS, F.embedding), (0, 1)), torch.addmm: (1, 2)}
_MOST_ROWS = 4096  # A taller matrix gets no output factor, which would cost much time and memory, and gain little.


def probe_for(tensor: Tensor) -> Tensor:
    """Zeros that take no memory. Added to `tensor`, they receive its gradient, whatever is later done to the sum."""
    return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape).requires_grad_()


class Use(NamedTuple):
    """One call that used a weight."""

    weight: Weight
    operand: Tensor  # the parameter, or a view of it such as one expert
    x: Tensor  # or the ids of a lookup
    ends: Tensor | None  # of each expert's rows, in a grouped matmul
    probe: Tensor | None  # on the result

    def add_to(self, curvatures: Sequence[Curvature], gradient: Tensor | None) -> None:
        """`curvatures` has one for each expert."""
        shape = self.weight.parameter.shape[-2:]
        rows, columns = reversed(shape) if self.weight.is_transposed else shape
        gradient = None if gradient is None else gradient.nan_to_num(0, 0, 0)  # float16 may overflow
        if not self.x.is_floating_point():
            if gradient is not None and not self.weight.is_transposed and self.operand.shape == shape:
                curvatures[0].add_lookup(self.x.flatten(), gradient.reshape(-1, columns), rows)
        elif self.x.shape[-1] == columns:
            # Errors that a tied head passes to other rows would harm the lookups of those rows.
            is_table = any(isinstance(module, nn.Embedding) for module, _ in self.weight.slots)
            has_outputs = self.weight.parameter.ndim == 2 and rows <= _MOST_ROWS and not is_table
            for expert, index in self._shares(len(curvatures)):
                x, own = self.x[index].reshape(-1, columns), None if gradient is None else gradient[index]
                fits = own is not None and own.numel() == len(x) * rows
                curvatures[expert].add_product(
                    x, own.reshape(-1, rows) if own is not None and fits else None, has_outputs
                )

    def _shares(self, experts: int) -> Iterator[tuple[int, Any]]:
        """Each expert, and the index of its tokens."""
        if self.ends is not None:
            yield from enumerate(itertools.starmap(slice, itertools.pairwise([0, *self.ends.tolist()])))
        elif self.operand.ndim == 3:
            if self.x.shape[-3:-2] == (experts,):
                yield from ((expert, (..., expert, slice(None), slice(None))) for expert in range(experts))
        elif experts > 1:
            base = _torch.base_of(self.operand)
            yield (self.operand.storage_offset() - base.storage_offset()) // base.stride(0), ...
        else:
            yield 0, ...


class Observer(TorchFunctionMode):
    """Collects the `uses` of some weights. If gradients are enabled, each result gets a probe."""

    def __init__(self, weights: Sequence[Weight] = ()) -> None:
        super().__init__()
        self._weights = {id(getattr(*slot)): weight for weight in weights for slot in weight.slots}
        self.uses: list[Use] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _PLACES or len(args) <= _PLACES[func][1]:
            return func(*args, **kwargs)
        x, operand = (args[place] for place in _PLACES[func])
        if func is F.linear and not kwargs and _is_slow(x):
            result = F.linear(*(arg if arg is None else arg.float() for arg in args)).to(x.dtype)
        else:
            result = func(*args, **kwargs)
        if weight := self._weights.get(id(operand)) or self._weights.get(id(_torch.base_of(operand))):
            ends = kwargs.get("offs", args[2] if func in _torch.GROUPED_PRODUCTS and len(args) > 2 else None)
            probe = probe_for(result) if torch.is_grad_enabled() else None
            self.uses.append(Use(weight, operand, x.detach().clone(), ends, probe))
            return result if probe is None else result + probe
        return result


def _is_slow(x: Tensor) -> bool:
    """Without instructions for it, a 16-bit matmul is many times slower than a float32 one."""
    return x.is_cpu and (x.dtype == torch.float16 or (x.dtype == torch.bfloat16 and not _torch.cpu_has("avx512_bf16")))
