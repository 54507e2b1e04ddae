"""Whole models."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from torch import nn

from .quantizer import quantize_model

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

__all__ = ["parallelize", "quantize_model"]


def parallelize(model: nn.Module, device_mesh: "DeviceMesh", *, plan: Mapping[str, str] | None = None) -> nn.Module:
    """Shard a model in place over a 1-D mesh for tensor parallelism, and return it.

    Every rank passes the same model, quantized or dense, and keeps only its shards. `plan` maps patterns of module
    names to transformers' styles, such as "colwise" and "rowwise"; the default is the model's own `tp_plan`.
    """
    from .parallel import shard_model  # DTensor is slow to import

    if not isinstance(model, nn.Module):
        raise TypeError(f"parallelize: got a {type(model).__name__}; pass a torch.nn.Module")
    shard_model(model, device_mesh, plan)
    return model
