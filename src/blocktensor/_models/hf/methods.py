"""Wrappers of the methods of `PreTrainedModel` that assume dense weights. They change nothing for a dense model.

A model can come by a quantized tensor without its knowledge, as when `quantize_model` is given one of its layers. So
these wrap the class, and look at the model's tensors on each call.
"""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from ..._tensor import BlockTensor
from ..weights import tensors_of
from .quantizer import BlockTensorQuantizer, attach


def _save_pretrained(stock: Callable[..., Any], model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = inspect.signature(stock).bind(*args, **kwargs).arguments.get("state_dict")
    if any(isinstance(each, BlockTensor) for each in (*tensors_of(model), *(given or {}).values())):
        attach(model)
    quantizer = getattr(model, "hf_quantizer", None)
    if not isinstance(quantizer, BlockTensorQuantizer):
        return stock(*args, **kwargs)
    quantizer.state_to_save = given  # transformers drops this argument if the model has a quantizer
    try:
        return stock(*args, **kwargs)
    finally:
        quantizer.state_to_save = None


def _get_memory_footprint(stock: Callable[..., int], model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    with_buffers = args[0] if args else kwargs.get("return_buffers", True)
    tensors = tensors_of(model) if with_buffers else model.parameters()
    saved = sum(each.numel() * each.element_size() - each.nbytes for each in tensors if isinstance(each, BlockTensor))
    return stock(*args, **kwargs) - saved


def install(module: ModuleType) -> None:
    wrappers = {"save_pretrained": _save_pretrained, "get_memory_footprint": _get_memory_footprint}
    for name, wrapper in wrappers.items():
        wrapt.wrap_function_wrapper(module.PreTrainedModel, name, wrapper)
