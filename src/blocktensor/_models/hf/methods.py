"""Wrappers of the methods of `PreTrainedModel` that assume dense weights. They change nothing for a dense model.

A model can come by a quantized tensor without its knowledge, as when `quantize_model` is given one of its layers. So
these wrap the class, and look at the model's tensors on each call.
"""

import inspect
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ..._checkpoint.conventions import native
from ..._checkpoint.entries import natural_order
from ..._checkpoint.errors import raised_by
from ..._checkpoint.safetensors.stored import Pool
from ..._tensor import BlockTensor
from ..hooks.wrapping import Stock, wrap
from ..weights import tensors_of
from . import internals
from .quantizer import BlockTensorQuantizer, attach, weights_dtype
from .resizing import resize


def _save_pretrained(stock: Stock, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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


def _get_memory_footprint(stock: Stock, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    with_buffers = args[0] if args else kwargs.get("return_buffers", True)
    tensors = tensors_of(model) if with_buffers else model.parameters()
    saved = sum(each.numel() * each.element_size() - each.nbytes for each in tensors if isinstance(each, BlockTensor))
    return stock(*args, **kwargs) - saved


def _cast(dtype: torch.dtype, stock: Stock, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """transformers refuses `half` and `float` for a model that was loaded quantized, but ours take any dtype."""
    is_ours = isinstance(getattr(model, "hf_quantizer", None), BlockTensorQuantizer)
    return model.to(dtype) if is_ours else stock(*args, **kwargs)


def _choose_dtype(stock: Stock, _: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """If the config names no dtype, transformers takes that of the first float tensor, which may be a scale."""
    given = inspect.signature(stock).bind(*args, **kwargs).arguments
    config, quantizer, files = given["config"], given.get("hf_quantizer"), given.get("checkpoint_files")
    if isinstance(quantizer, BlockTensorQuantizer) and quantizer.pre_quantized and files and config.dtype is None:
        with raised_by("from_pretrained"):
            config.dtype = weights_dtype(natural_order(native.read(Pool([Path(file) for file in files]))))
    return stock(*args, **kwargs)


def install(module: ModuleType) -> None:
    wrap(module.PreTrainedModel, {"save_pretrained": _save_pretrained, "get_memory_footprint": _get_memory_footprint})
    wrap(module.PreTrainedModel, dict.fromkeys(internals.RESIZERS, resize))
    wrap(module.PreTrainedModel, {"half": partial(_cast, torch.float16), "float": partial(_cast, torch.float32)})
    wrap(module, {internals.DTYPE_CHOICE: _choose_dtype})
