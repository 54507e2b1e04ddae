"""Where the package wraps peft. Nothing changes for a model without quantized weights.

This is the only module that names private functions of peft, and tests/fit/test_peft*.py pin what they do.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..._tensor import BlockTensor
from ..hooks.wrapping import Stock, wrap
from . import experts, rewrites
from .slots import make_dense, quantized_slots

Wrapper = Callable[[Stock, Any, tuple[Any, ...], dict[str, Any]], Any]


def _copy_modules(stock: Stock, wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`modules_to_save` and a classifier's head are copies that get trained, so they have to be dense."""
    result = stock(*args, **kwargs)
    make_dense(quantized_slots(wrapper.modules_to_save))
    return result


def _inject(stock: Stock, tuner: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """peft has frozen the base model by the end of this, so whatever still needs a gradient is meant to learn."""
    result = stock(*args, **kwargs)
    make_dense({slot: weight for slot, weight in quantized_slots(tuner).items() if weight.requires_grad})
    return result


def _read_weight(stock: Callable[..., Tensor], _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """SHiRA and PaCA write their updates into what these getters return, in every forward pass."""
    weight = stock(*args, **kwargs)
    return weight.dequantize() if isinstance(weight, BlockTensor) else weight


def _get_state(stock: Stock, _: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """An adapter may include the base's embedding and head. They are saved dense, so that any program can load it."""
    state = stock(*args, **kwargs)
    state.update({key: each.detach().dequantize() for key, each in state.items() if isinstance(each, BlockTensor)})
    return state


def _before_load(stock: Stock, _: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """This wraps the last function that sees the model and the adapter's tensors before `load_state_dict` does."""
    state, *rest = stock(*args, **kwargs)
    return _without_rounding(args[0], state), *rest


def _without_rounding(model: nn.Module, state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """A quantized weight that already has the values to load stays as it is, and any other becomes dense."""
    targets = {
        name: weight
        for name, weight in model.named_parameters(remove_duplicate=False)
        if isinstance(weight, BlockTensor) and name in state and state[name].shape == weight.shape
    }
    if not targets:
        return state
    changed = {id(weight) for name, weight in targets.items() if not _has_values(weight, state[name])}
    make_dense({slot: weight for slot, weight in quantized_slots(model).items() if id(weight) in changed})
    return {**state, **{name: weight.detach() for name, weight in targets.items() if id(weight) not in changed}}


def _has_values(weight: BlockTensor, values: Tensor) -> bool:
    return not weight.is_meta and torch.equal(weight.dequantize(values.dtype), values.to(weight.device))


def _refuse_disk(stock: Stock, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """peft would copy the checkpoint with its tensors renamed, which parts a quantized weight from its codes."""
    offload_index = args[0] if args else kwargs["offload_index"]
    if offload_index and quantized_slots(model):
        raise ValueError(
            "PeftModel.from_pretrained: peft cannot load an adapter onto a quantized model that is offloaded to disk; "
            "load both without a device_map, and then call accelerate.dispatch_model or accelerate.disk_offload"
        )
    return stock(*args, **kwargs)


def _subclasses(kind: type) -> Iterator[type]:
    children: list[type] = kind.__subclasses__()
    for each in children:
        yield each
        yield from _subclasses(each)


def _wrap(owner: object, wrappers: Mapping[str, Wrapper]) -> None:
    """Wrap what a class defines itself, since what it inherits has been wrapped in its parent."""
    wrap(owner, {name: wrapper for name, wrapper in wrappers.items() if name in vars(owner)})


def _wrap_family(root: type, wrappers: Mapping[str, Wrapper]) -> None:
    """Wrap the methods in every subclass, including those that users define later."""

    def on_subclass(kind: type, **options: object) -> None:
        super(root, kind).__init_subclass__(**options)  # type: ignore[arg-type]
        _wrap(kind, wrappers)

    for kind in {root, *_subclasses(root)}:
        _wrap(kind, wrappers)
    root.__init_subclass__ = classmethod(on_subclass)  # type: ignore[assignment,method-assign]


def install(peft: ModuleType) -> None:
    merging = dict.fromkeys(["merge", "unmerge"], rewrites.merge_or_unmerge)
    reading = dict.fromkeys(["get_base_weight", "_get_weight_for_matmul"], _read_weight)
    unloading = dict.fromkeys(["unload", "merge_and_unload"], rewrites.unload)
    adapting = {"update_layer": rewrites.create_adapter, "_activate_lora": experts.activate_lora}
    _wrap_family(peft.tuners.tuners_utils.BaseTunerLayer, {**merging, **reading, **adapting})
    _wrap_family(peft.tuners.tuners_utils.BaseTuner, {**unloading, "inject_adapter": _inject})
    if hasattr(peft.tuners.lora.layer, "ParamWrapper"):
        experts.run_eagerly_if_quantized(peft.tuners.lora.layer.ParamWrapper)
    _wrap(peft.utils.other.ModulesToSaveWrapper, {"update": _copy_modules})
    _wrap(peft.PeftModel, {"_update_offload": _refuse_disk})
    _wrap(peft.utils.save_and_load, {"_find_mismatched_keys": _before_load})
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "peft":  # its modules import this function by name
            _wrap(module, {"get_peft_model_state_dict": _get_state})
