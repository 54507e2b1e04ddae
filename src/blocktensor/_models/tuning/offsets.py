"""A frozen low-rank term beside a packed weight, for the ways to initialize LoRA that also change the weight.

PiSSA, OLoRA and their relatives move a part of the weight `W` into the adapter, and leave `W - B @ A` in the layer.
That residual is not on the format's grid, and rounding it would move the logits. So the layer keeps `W` packed, holds a
frozen copy of `B` and `A`, and subtracts their product from its output.

Pickled models name `subtract_offset` in this module.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import _torch

_DOWN, _UP = "offset_down", "offset_up"  # buffers of the shapes [rank, in] and [out, rank]


def subtract_offset(module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    down, up = module.get_buffer(_DOWN), module.get_buffer(_UP)
    return (output - F.linear(F.linear(args[0].to(down.dtype), down), up)).to(output.dtype)


def offset_of(module: nn.Module) -> tuple[Tensor, Tensor] | None:
    """The factors `(down, up)` of a linear layer's offset."""
    return (module.get_buffer(_DOWN), module.get_buffer(_UP)) if _DOWN in dir(module) else None


def add_offset(module: nn.Module, down: Tensor, up: Tensor) -> None:
    """Make a linear layer compute as if `up @ down` had been subtracted from its weight."""
    if (old := offset_of(module)) is None:
        module.register_forward_hook(subtract_offset, prepend=True)
    else:
        down, up = torch.cat([old[0], down]), torch.cat([old[1], up], 1)
    module.register_buffer(_DOWN, down)
    module.register_buffer(_UP, up)


@torch.no_grad()
def fold_offset(module: nn.Module) -> tuple[Tensor, Tensor] | None:
    """Subtract the offset from the layer's weight, which has to be dense by now. Returns the factors it has removed."""
    if (factors := offset_of(module)) is not None:
        product = factors[1] @ factors[0]
        module.get_parameter("weight").sub_(product if isinstance(module, nn.Linear) else product.T)
        _torch.remove_forward_hook(module, subtract_offset)
        delattr(module, _DOWN)
        delattr(module, _UP)
    return factors
