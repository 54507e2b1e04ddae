"""AdamW with quantized moments. The arithmetic is in `_kernels/reference/adamw.py`."""

import math
import numbers
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, cast, overload

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from .._kernels.adamw import Factors, Update, adamw
from .._tensor import BlockTensor
from .._tensor.core import check_dtype
from .moments import FORMATS, Part, store

if TYPE_CHECKING:
    from .moment_shards import Shard

_OP = "AdamW"
_VERSION = 1  # of the state dict. It covers the keys, the formats and the blocks.
_MOMENTS = ("exp_avg", "exp_avg_sq")
_REFUSED = {
    "amsgrad": "the running maximum of a stochastically rounded moment would drift upward",
    "capturable": "the step count is kept on the host",
    "differentiable": "quantized moments have no gradient",
}


def _is_dtensor(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # it is slow to import, and there is no DTensor before that
    return module is not None and isinstance(tensor, module.DTensor)


def _check_group(group: Mapping[str, Any]) -> None:
    betas = group["betas"]
    if not isinstance(betas, (tuple, list)) or len(betas) != 2:
        raise TypeError(f"{_OP}: betas is {betas!r}; pass two numbers")
    limits = [(name, group[name], math.inf) for name in ("lr", "eps", "weight_decay")]
    for name, value, limit in (*limits, ("betas[0]", betas[0], 1), ("betas[1]", betas[1], 1)):
        if not (isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1)):
            raise TypeError(f"{_OP}: {name} is {value!r}; pass a number")
        if not 0 <= float(value) < limit:
            raise ValueError(f"{_OP}: {name} is {value}; pass a number that is at least 0 and below {limit}")
    _check_options(group)


def _check_options(group: Mapping[str, Any]) -> None:
    """The checks that hold during a run too, when a scheduler may have rounded `lr` to just below zero."""
    if type(group["state_bits"]) is not int or group["state_bits"] not in FORMATS:
        raise ValueError(f"{_OP}: state_bits is {group['state_bits']!r}; use 8 or 4")
    for name, reason in _REFUSED.items():
        if group.get(name):
            raise ValueError(f"{_OP}: {name}=True is not supported, because {reason}; drop it, or use torch's AdamW")
    if group["state_version"] != _VERSION:
        raise ValueError(
            f"{_OP}: the state was stored in version {group['state_version']!r} but this release reads up to "
            f"{_VERSION}; upgrade blocktensor"
        )


def _factors(group: Mapping[str, Any], step: int) -> Factors:
    lr, (beta1, beta2) = float(group["lr"]), map(float, group["betas"])
    root = math.sqrt(1 - beta2**step)
    return Factors(
        beta1=beta1,
        gain1=beta1 - 1 if group["maximize"] else 1 - beta1,
        beta2=beta2,
        gain2=1 - beta2,
        decay=1 - lr * float(group["weight_decay"]),
        rate=lr * root / (1 - beta1**step),
        epsilon=float(group["eps"]) * root,
    )


class _Slot:
    """The moments of one parameter, and all that a step need not work out again."""

    def __init__(self, parameter: Tensor, bits: int, state: Mapping[str, Any]) -> None:
        """The moments are copies of those in `state`, or zero if it is empty."""
        check_dtype(_OP, "a parameter's dtype", parameter.dtype)
        self.shard: Shard | None = None
        local = parameter
        if _is_dtensor(parameter):
            from . import moment_shards

            placed = cast(moment_shards.DTensor, parameter.detach())
            self.shard, local = moment_shards.Shard(placed), placed.to_local()
        if isinstance(local, BlockTensor):
            raise TypeError(
                f"{_OP}: a parameter of shape {tuple(parameter.shape)} is quantized to {local.format.name}, so its "
                "updates would be rounded away; freeze it, or keep it dense"
            )
        self.bits, self.shape, self.device, self.has_elements = bits, local.shape, local.device, local.numel() > 0
        sources = [self._source(parameter, state, name) for name in _MOMENTS] if state else None
        self.storage = store(self.shard.part if self.shard else Part.whole(local.shape), bits, local, sources)
        self.first, self.second = (self.shard.placed(each) if self.shard else each for each in self.storage.tensors)

    def _source(self, parameter: Tensor, state: Mapping[str, Any], name: str) -> Tensor:
        moment = state.get(name)
        if not isinstance(moment, Tensor) or moment.shape != parameter.shape:
            found = f"has shape {tuple(moment.shape)}" if isinstance(moment, Tensor) else f"is {moment!r}"
            raise ValueError(
                f"{_OP}: the {name} of a parameter of shape {tuple(parameter.shape)} {found}; load the state of an "
                "AdamW on the same parameters"
            )
        if _is_dtensor(moment) and not self.shard:
            raise ValueError(f"{_OP}: {name} is a DTensor but its parameter is not; gather it with full_tensor()")
        local = self.shard.local(moment) if self.shard else moment
        if isinstance(local, BlockTensor) and local.format.bits != self.bits:
            raise ValueError(
                f"{_OP}: {name} has {local.format.bits} bits but its group has state_bits={self.bits}; keep the "
                "state_bits with which the state was made"
            )
        return local

    def fits(self, local: Tensor, bits: int, state: Mapping[str, Any]) -> bool:
        """False if the state or the parameter has been replaced or moved since this was made."""
        return (
            state.get("exp_avg") is self.first
            and state.get("exp_avg_sq") is self.second
            and self.storage.is_intact()
            and bits == self.bits
            and local.shape == self.shape
            and local.device == self.device
        )

    def state(self, old: Mapping[str, Any], position: int) -> dict[str, Any]:
        counters = {"step": int(old.get("step", 0)), "seed": int(old.get("seed", position))}
        if not (0 <= counters["step"] < 1 << 40 and 0 <= counters["seed"] < 1 << 23):
            raise ValueError(f"{_OP}: a parameter's state has {counters}, which is out of range; save the state again")
        return {**old, **counters, "exp_avg": self.first, "exp_avg_sq": self.second}


class AdamW(Optimizer):
    """`torch.optim.AdamW` with both moments stored as BlockTensors of 8 or 4 bits.

    The moments, and bfloat16 parameters, are rounded stochastically. The noise depends only on a parameter's position
    in the optimizer, the step and the element's index, so that replicas stay equal and a resumed run repeats exactly.

    Args:
        params: Parameters or parameter groups, dense or DTensors, on any device.
        lr: The learning rate. Like `betas`, `eps`, `weight_decay` and `maximize`, it means what it does in torch.
        amsgrad: Must be False, like `capturable` and `differentiable`.
        state_bits: 8 or 4. Each group may have its own.
        foreach: Ignored, like `fused`, because the update is always fused.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        state_bits: int = 8,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "maximize": maximize}
        defaults |= {"state_bits": state_bits, "state_version": _VERSION}
        _check_group(defaults | {"amsgrad": amsgrad, "capturable": capturable, "differentiable": differentiable})
        self._slots: dict[int, _Slot] = {}  # by the parameter's id, which is quicker to hash
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of parameters, as in torch."""
        if isinstance(param_group, dict):
            _check_group(self.defaults | param_group)
        super().add_param_group(param_group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` and unpickling end here. Nothing changes unless the whole state is sound."""
        groups, states, slots = state["param_groups"], defaultdict(dict, state["state"]), {}
        for group, ours in zip(groups, vars(self).get("param_groups", groups), strict=True):
            # torch's own AdamW saves a state without our settings.
            group |= {
                name: ours[name] for name in state.get("defaults") or self.defaults if name in ours.keys() - group
            }
            _check_options(group)
        members = [(parameter, group["state_bits"]) for group in groups for parameter in group["params"]]
        with torch.no_grad():
            for position, (parameter, bits) in enumerate(members):
                if old := states.get(parameter):
                    slots[id(parameter)] = slot = _Slot(parameter, bits, old)
                    states[parameter] = slot.state(old, position)
        super().__setstate__(state | {"state": states, "_slots": slots})

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient, and return what `closure` returns."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        (torch.compiler.disable(self._update) if torch.compiler.is_compiling() else self._update)()
        return loss

    @torch.no_grad()
    def _update(self) -> None:
        # All parameters are checked before any of them changes.
        batches: dict[tuple[int, int, torch.device], list[Update]] = defaultdict(list)
        states: dict[int, dict[str, Any]] = {}
        written, shared = [], []
        position = -1
        for number, group in enumerate(self.param_groups):
            _check_options(group)
            bits = group["state_bits"]
            for parameter in group["params"]:
                position += 1
                if (gradient := parameter.grad) is None or id(parameter) in states:  # a list may name it twice
                    continue
                state, slot = self.state[parameter], self._slots.get(id(parameter))
                local = parameter.to_local() if slot and slot.shard else parameter
                if slot is None or not slot.fits(local, bits, state):
                    slot = _Slot(parameter, bits, state)
                    state.update(slot.state(state, position))
                    self._slots[id(parameter)] = slot
                    local = parameter.to_local() if slot.shard else parameter
                peaks = None
                if slot.shard:
                    gradient = slot.shard.local(gradient)
                    written.append(local)
                    if (peaks := slot.shard.new_peaks()) is not None:
                        shared.append((slot.shard, peaks))
                if slot.has_elements:
                    if (
                        gradient.layout != torch.strided
                        or gradient.shape != slot.shape
                        or gradient.device != slot.device
                    ):
                        raise _bad_gradient(gradient, local)
                    step = int(state["step"]) + 1
                    update = Update(local, gradient, slot.storage.moments, state["seed"] << 40 | step, peaks)
                    batches[number, step, slot.device].append(update)
                states[id(parameter)] = state
                written.append(parameter)

        work = [(updates, _factors(self.param_groups[number], step)) for (number, step, _), updates in batches.items()]
        if shared:
            from .moment_shards import share_peaks

            for updates, factors in work:
                if cut := [update for update in updates if update.peaks is not None]:
                    adamw(cut, factors, measures=True)
            share_peaks(shared)
        for updates, factors in work:
            adamw(updates, factors)
        for state in states.values():
            state["step"] += 1
        torch.autograd.graph.increment_version(written)


def _bad_gradient(gradient: Tensor, parameter: Tensor) -> Exception:
    if gradient.layout != torch.strided:
        return TypeError(f"{_OP}: a gradient has the layout {gradient.layout}; make it dense, or use SparseAdam for it")
    return ValueError(
        f"{_OP}: a parameter of shape {tuple(parameter.shape)} on {parameter.device} has a gradient of shape "
        f"{tuple(gradient.shape)} on {gradient.device}; call zero_grad() after changing a parameter"
    )
