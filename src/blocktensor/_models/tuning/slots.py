"""Swapping a module's quantized parameters for dense ones, and back."""

from typing import NamedTuple

from torch import Tensor, nn

from ... import _torch
from ..._tensor import BlockTensor


class Slot(NamedTuple):
    """The place of a parameter."""

    module: nn.Module
    name: str

    def get(self) -> Tensor:
        return getattr(self.module, self.name)

    def set(self, tensor: Tensor) -> None:
        """Unlike `setattr`, this takes any tensor, and `init_empty_weights` does not move it to the meta device."""
        vars(self.module).pop(self.name, None)  # peft leaves plain attributes in a merged MultiheadAttention
        _torch.own_parameters(self.module)[self.name] = tensor


def quantized_slots(module: nn.Module) -> dict[Slot, BlockTensor]:
    """The quantized parameters of a module and of its descendants. A tied one appears in each of its places."""
    return {
        Slot(each, name): parameter
        for each in module.modules()
        for name, parameter in each.named_parameters(recurse=False, remove_duplicate=False)
        if isinstance(parameter, BlockTensor)
    }


def make_dense(weights: dict[Slot, BlockTensor]) -> None:
    """Put a dense parameter of the same values in each place. Ties among these places are kept."""
    dense: dict[int, nn.Parameter] = {}
    for slot, weight in weights.items():
        if id(weight) not in dense:
            dense[id(weight)] = nn.Parameter(weight.detach().dequantize().contiguous(), weight.requires_grad)
        slot.set(dense[id(weight)])
