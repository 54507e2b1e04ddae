"""The steps in which peft may write to a base weight: creating an adapter, merging it and unmerging it.

Each of peft's methods has its own code for them, and that code assumes a dense weight: `weight.data += delta` would
round most of a small adapter away. So each step runs on a dense copy, and the packed weight returns when it can.
"""

import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..._tensor import BlockTensor
from ..hooks.wrapping import Stock
from .offsets import add_offset, fold_offset, offset_of
from .slots import Slot, make_dense, quantized_slots


@dataclass
class PackedWeights:
    """What has been taken out of a base layer to make it dense. Pickles of merged models name this class."""

    base: nn.Module
    weights: dict[Slot, BlockTensor]
    offset: tuple[Tensor, Tensor] | None
    layers: list[Any] = field(default_factory=list)  # peft's layers that have merged into the dense weights
    is_in_use: bool = False  # by a call of merge or unmerge

    @classmethod
    def take(cls, layer: Any) -> "PackedWeights | None":
        """Make the weights that one of peft's layers adapts dense. None means that they already are."""
        base = layer.get_base_layer()
        weights = quantized_slots(base)
        if name := getattr(layer, "parameter_name", None):
            weights = {slot: weight for slot, weight in weights.items() if slot == Slot(base, name)}
        if not weights:
            return None
        make_dense(weights)
        return cls(base, weights, fold_offset(base))

    def put_back(self) -> None:
        for slot, weight in self.weights.items():
            dense = slot.get()  # the model may have been moved or cast since
            if (dense.device, dense.dtype) != (weight.device, weight.dtype):
                weight = nn.Parameter(weight.detach().to(dense.device, dense.dtype), weight.requires_grad)  # type: ignore[assignment]
            slot.set(weight)
        if self.offset is not None:
            down, up = (each.to(self.base.get_parameter("weight").device) for each in self.offset)
            add_offset(self.base, down, up)


def _innermost(layer: Any) -> Any:
    """Layers of several methods can be nested around one weight, and each sees only those within it."""
    name, found = getattr(layer, "parameter_name", None), layer
    while hasattr(layer := layer.base_layer, "base_layer"):
        found = layer if getattr(layer, "parameter_name", None) == name else found
    return found


def merge_or_unmerge(stock: Stock, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The weights are dense for as long as an adapter is merged.

    The packed ones wait on peft's layer, so that `merge_and_unload` frees them with it.
    """
    if not hasattr(layer, "base_layer"):
        return stock(*args, **kwargs)
    state = vars(_innermost(layer))
    packed: PackedWeights | None = state.get("_packed_weights")
    if packed is not None and packed.is_in_use:  # DoRA unmerges within a merge, and holds on to the dense weight
        return stock(*args, **kwargs)
    if (taken := PackedWeights.take(layer)) is not None and packed is None and not layer.merged:
        packed = state["_packed_weights"] = taken
    if packed is None:
        return stock(*args, **kwargs)
    packed.is_in_use = True
    try:
        return stock(*args, **kwargs)
    finally:
        packed.is_in_use = False
        packed.layers = [each for each in dict.fromkeys([*packed.layers, layer]) if each.merged]
        if not packed.layers:
            state.pop("_packed_weights").put_back()


def _is_plain_lora(config: object) -> bool:
    """These never read the weight's values, so the usual case needs no dense copy, even for a moment."""
    init = getattr(config, "init_lora_weights", None)
    return init in (True, False, "gaussian") and not any(getattr(config, name, None) for name in _READ_THE_WEIGHT)


_READ_THE_WEIGHT = ("use_dora", "kasa_config")


def create_adapter(stock: Stock, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What a method copies from the weight is dense, and what it writes to the weight is not rounded."""
    config = next((each for each in (*args, *kwargs.values()) if hasattr(each, "peft_type")), None)
    if _is_plain_lora(config) or not hasattr(layer, "base_layer") or (packed := PackedWeights.take(layer)) is None:
        return stock(*args, **kwargs)
    before = {slot: slot.get().detach().clone() for slot in packed.weights if not slot.get().is_meta}
    try:
        result = stock(*args, **kwargs)
    except BaseException:
        packed.put_back()
        raise
    changed = [(old, slot.get().detach()) for slot, old in before.items() if not torch.equal(old, slot.get())]
    factors = _moved_into_adapter(layer, args[0] if args else kwargs["adapter_name"], *changed[0]) if changed else None
    # LoRA's variants read the weight as they run, and would miss an offset. KaSA may put off its write until then.
    misses_offset = bool((factors or packed.offset) and getattr(layer, "lora_variant", None))
    if (changed and not factors) or misses_offset or getattr(config, "kasa_config", None):
        warnings.warn(
            "peft: this adapter changes the weights that it adapts, so they have become dense; to keep them packed, "
            "use LoRA with another init_lora_weights or without a variant such as DoRA",
            stacklevel=1,  # one place, so that Python shows it once and not for each layer
        )
        return result
    packed.put_back()
    if factors:
        add_offset(packed.base, *factors)
    return result


@torch.no_grad()
def _moved_into_adapter(layer: Any, adapter: str, old: Tensor, new: Tensor) -> tuple[Tensor, Tensor] | None:
    """The factors of the LoRA adapter, if their product is what the weight has lost."""
    if not hasattr(layer, "lora_A") or not isinstance(linear := dict(layer.lora_A).get(adapter), nn.Linear):
        return None
    dtype = torch.promote_types(old.dtype, torch.float32)
    down, up = linear.weight.to(dtype, copy=True), layer.lora_B[adapter].weight.to(dtype) * layer.scaling[adapter]
    if down.is_meta or old.ndim != 2:
        return None
    lost, product = old.to(dtype) - new.to(dtype), up @ down
    error = ((lost.T if layer.fan_in_fan_out else lost) - product).norm()
    rounding = max(torch.finfo(old.dtype).eps, 1e-5) * (old.norm(dtype=dtype) + product.norm())
    return (down, up) if error <= rounding else None


def unload(stock: Stock, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A model that leaves peft has only its own tensors. PiSSA's users save it as their residual model."""
    model = stock(*args, **kwargs)
    for module in model.modules():
        if offset_of(module) is not None:
            make_dense(quantized_slots(module))
            fold_offset(module)
    return model
