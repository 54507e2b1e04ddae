"""Running sample inputs through a model layer by layer, to collect the Hessian of each weight's inputs for GPTQ.

A layer must be calibrated on the outputs of the quantized layers before it, but only the model's own `forward` knows
how its layers connect. So each sample runs that `forward` in a coroutine (a greenlet), which a pre-hook suspends before
each layer that is still to be quantized. The layer runs once on the suspended inputs to collect its Hessians, is
quantized, and runs again when the coroutines resume. Any module works, and only one layer's Hessians exist at a time.
"""

import contextvars
import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ... import _torch
from ..weights import Weight, is_pretrained_model
from .activations import PRODUCTS
from .gptq import Hessian

# Each sample is a tensor, or a tuple, list or dict of the model's arguments. A lone tensor or dict is one sample.
Samples = Iterable[object]

# The positions of the input and the weight among the arguments of each matmul function.
_PLACES = {**dict.fromkeys(PRODUCTS, (0, 1)), torch.addmm: (1, 2)}


class _Observer(TorchFunctionMode):
    """Intercepts the matmuls of some weights, and accumulates a Hessian for each matrix or expert."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        super().__init__()
        parameters = [weight.parameter for weight in weights]
        self.hessians = {id(p): [Hessian() for _ in range(len(p) if p.ndim == 3 else 1)] for p in parameters}
        self._last: tuple[Tensor, Tensor] | None = None  # the last input and its xᵀx, which q, k and v share

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _PLACES and len(args) > _PLACES[func][1]:
            x, weight = (args[place] for place in _PLACES[func])
            if hessians := self.hessians.get(id(weight)) or self.hessians.get(id(_torch.base_of(weight))):
                self._observe(
                    hessians,
                    x,
                    weight,
                    kwargs.get("offs", args[2] if func in _torch.GROUPED_PRODUCTS and len(args) > 2 else None),
                )
            if (
                func is F.linear
                and not kwargs
                and x.is_cpu
                and x.dtype.itemsize == 2
                and not _torch.cpu_has("avx512_bf16")
            ):
                # Without AVX512-BF16, a 16-bit matmul is many times slower than a float32 one.
                return F.linear(
                    x.float(), weight.float(), *(arg if arg is None else arg.float() for arg in args[2:])
                ).to(x.dtype)
        return func(*args, **kwargs)

    def _observe(self, hessians: list[Hessian], x: Tensor, weight: Tensor, ends: Tensor | None) -> None:
        if ends is not None:
            shares: Iterable[tuple[Hessian, Tensor]] = zip(
                hessians, (x[a:b] for a, b in itertools.pairwise([0, *ends.tolist()])), strict=True
            )
        elif weight.ndim == 3:
            shares = zip(hessians, x.unbind(-3), strict=True) if x.shape[-3:-2] == (len(hessians),) else ()
        else:
            base = _torch.base_of(weight)
            expert = (weight.storage_offset() - base.storage_offset()) // base.stride(0) if len(hessians) > 1 else 0
            shares = [(hessians[expert], x)]
        for own, inputs in shares:
            if self._last is None or self._last[0] is not inputs:
                rows = inputs.reshape(-1, inputs.shape[-1]).float()
                self._last = (inputs, rows.t() @ rows)
            if own.total is None or own.total.shape == self._last[1].shape:
                own.total = self._last[1].clone() if own.total is None else own.total.add_(self._last[1])
                own.count += inputs.numel() // inputs.shape[-1]


def _layers(module: nn.Module, owners: set[nn.Module], is_item: bool = False) -> Iterator[nn.Module]:
    """The units to calibrate one at a time: the items of the innermost `ModuleList`s, and `owners` outside those."""
    inner = [each for name, each in module.named_modules() if name and "expert" not in name]
    has_stack = any(isinstance(each, nn.ModuleList) for each in inner) or isinstance(
        module, (nn.ModuleList, nn.ModuleDict)
    )
    if module in owners or (is_item and not has_stack and not owners.isdisjoint(module.modules())):
        yield module
    else:
        for child in module.children():
            yield from _layers(child, owners, isinstance(module, nn.ModuleList))


def _calls(op: str, model: Any, samples: Samples) -> list[tuple[Sequence[Any], dict[str, Any]]]:
    if not isinstance(samples, Iterable):
        raise TypeError(
            f"{op}: calibration is a {type(samples).__name__}; pass a list of inputs, or a text file's path"
        )
    # Each layer runs twice, so a KV cache would be filled twice.
    fixed = (
        {"use_cache": False}
        if is_pretrained_model(model) and hasattr(model.config.get_text_config(), "use_cache")
        else {}
    )
    calls: list[tuple[Sequence[Any], dict[str, Any]]] = [
        ((), {**sample, **fixed})
        if isinstance(sample, Mapping)
        else (sample if isinstance(sample, (tuple, list)) else (sample,), fixed)
        for sample in ([samples] if isinstance(samples, (Tensor, Mapping)) else samples)
    ]
    if not calls or any(isinstance(arg, str) for args, _ in calls for arg in args):
        raise ValueError(f"{op}: calibration holds no inputs; pass tensors such as token ids, or a text file's path")
    return calls


def in_order_of_use(
    op: str, model: nn.Module, weights: Sequence[Weight], samples: Samples | None
) -> Generator[tuple[Weight, list[Hessian] | None], None, None]:
    """Yield each weight with its Hessians, or with None if it is an embedding or no matmul was seen to use it.

    The caller must replace each weight before it asks for the next, so that later layers see its quantization error.
    """
    if samples is None:
        yield from ((weight, None) for weight in weights)
        return
    from greenlet import getcurrent, greenlet  # Only calibration needs it, so the package imports without it.

    calls = _calls(op, model, samples)
    tables = [w for w in weights if any(isinstance(module, nn.Embedding) for module, _ in w.slots)]
    pending = {id(weight): weight for weight in weights if not any(weight is table for table in tables)}
    coordinator = getcurrent()

    def due(layer: nn.Module) -> list[Weight]:
        inside = set(layer.modules())
        return [weight for weight in pending.values() if any(module in inside for module, _ in weight.slots)]

    def wait(layer: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        if getcurrent() is not coordinator and due(layer):
            coordinator.switch((layer, args, kwargs))

    def run(call: tuple[Sequence[Any], dict[str, Any]]) -> None:
        model(*call[0], **call[1])

    with ExitStack() as cleanup:
        cleanup.enter_context(torch.no_grad())
        for module in model.modules():
            cleanup.callback(setattr, module, "training", module.training)
        model.eval()
        for layer in _layers(model, {module for weight in pending.values() for module, _ in weight.slots}):
            cleanup.enter_context(layer.register_forward_pre_hook(wait, with_kwargs=True, prepend=True))
        runners = [greenlet(run) for _ in calls]
        for runner in runners:
            runner.gr_context = contextvars.copy_context()
            cleanup.callback(runner.throw)
        # Bad samples fail here, before any weight has changed.
        stops = [runner.switch(call) for runner, call in zip(runners, calls, strict=True)]
        yield from ((table, None) for table in tables)
        while pending and any(stops):
            layer = next(filter(None, stops))[0]
            arrived = [index for index, stop in enumerate(stops) if stop and stop[0] is layer]
            with _Observer(own := due(layer)) as observer:
                for _, args, kwargs in (stops[index] for index in arrived):
                    layer(*(arg.clone() if type(arg) is Tensor else arg for arg in args), **kwargs)
            for weight in own:
                del pending[id(weight)]
                yield weight, _checked(op, weight, observer.hessians.pop(id(weight.parameter)))
            for index in arrived if pending else ():
                stops[index] = runners[index].switch()
        yield from ((weight, None) for weight in pending.values())


def _checked(op: str, weight: Weight, hessians: list[Hessian]) -> list[Hessian] | None:
    depth = weight.parameter.shape[-2 if weight.is_transposed else -1]
    totals = [each.total for each in hessians if each.total is not None]
    if not all(bool(total.isfinite().all()) for total in totals):
        raise ValueError(
            f"{op}: the inputs of {weight.names[0]} hold NaN or Inf; check the samples and the earlier weights, or use "
            "a float32 model, which `blocktensor convert --dtype float32` makes of a checkpoint"
        )
    return hessians if totals and all(len(total) == depth for total in totals) else None
