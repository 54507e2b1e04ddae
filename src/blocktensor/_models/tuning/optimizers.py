"""A warning for an optimizer that is about to round its updates away."""

import warnings

import torch
from torch.optim import Optimizer

from ..._tensor import BlockTensor


def warn_of_quantized_parameters(optimizer: Optimizer, *arguments: object) -> None:
    """A hook that runs before the step of every optimizer."""
    if torch.compiler.is_compiling():
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if type(parameter) is torch.nn.Parameter or not parameter.requires_grad:
                continue
            local = parameter.detach().to_local() if hasattr(parameter, "to_local") else parameter
            if isinstance(local, BlockTensor):
                warnings.warn(
                    f"{type(optimizer).__name__}.step: a parameter of shape {tuple(parameter.shape)} is quantized to "
                    f"{local.format.name}, so its updates are rounded and small ones are lost; freeze it and train an "
                    "adapter, or keep it dense with quantize_model(skip=...)",
                    stacklevel=3,
                )
                return
