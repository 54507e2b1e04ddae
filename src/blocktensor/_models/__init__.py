"""Whole models."""

import importlib
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
import wrapt
from torch import nn

from .._checkpoint.errors import raised_by
from .._checkpoint.reader import open_model
from .._tensor.core import check_dtype
from .lora import merge_into_dense, merge_lora
from .quantize.quantizer import quantize_model

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

__all__ = ["load_model", "merge_lora", "parallelize", "quantize_model"]


def load_model(path: str | os.PathLike[str], *, dtype: torch.dtype | None = None) -> Any:
    """A transformers model from a checkpoint in any convention, with its weights still quantized and frozen.

    `path` is a folder, a GGUF file or a hub name. `dtype` is that of the activations and the dense weights, and by
    default the checkpoint's. No code from the checkpoint runs.
    """
    if dtype is not None:
        check_dtype("load_model", "dtype", dtype)
    from .hf.loading import model_from

    with raised_by("load_model"):
        return model_from(open_model(path), dtype)


def parallelize(model: nn.Module, device_mesh: "DeviceMesh", *, plan: Mapping[str, str] | None = None) -> nn.Module:
    """Shard a model in place over a 1-D mesh for tensor parallelism, and return it.

    Every rank passes the same model, quantized or dense, and keeps only its shards. `plan` maps patterns of module
    names to transformers' styles, such as "colwise" and "rowwise"; the default is the model's own `tp_plan`.
    """
    from .parallel.apply import shard_model  # DTensor is slow to import

    if not isinstance(model, nn.Module):
        raise TypeError(f"parallelize: got a {type(model).__name__}; pass a torch.nn.Module")
    shard_model(model, device_mesh, plan)
    return model


def _register_quantizer(module: object) -> None:
    with suppress(ImportError):  # a transformers that is too old must still import
        importlib.import_module(f"{__name__}.hf.quantizer")


# Importing transformers or peft takes seconds, so we wait until someone does.
wrapt.register_post_import_hook(_register_quantizer, "transformers.quantizers.auto")
wrapt.register_post_import_hook(merge_into_dense, "peft.tuners.lora.layer")
