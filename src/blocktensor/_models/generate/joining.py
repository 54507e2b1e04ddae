"""Fusing linear layers that take the same input, such as q, k and v, into one matmul for inference."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._tensor import BlockTensor
from ..._weights.fusion import FUSED_GROUPS
from ..quantize.activations import rounder_of


class _Joined:
    """A fused group of layers.

    The first one called runs the matmul, and the others reuse it if their input is the same.
    """

    def __init__(self, members: list[nn.Linear], weight: Tensor) -> None:
        self.sizes = [member.out_features for member in members]
        self.weight, self.rounder = weight, rounder_of(members[0])
        self.bias = None if members[0].bias is None else torch.cat([member.bias for member in members])
        self.input: Tensor | None = None
        self.shares: dict[int, Tensor] = {}

    def product(self, input: Tensor) -> Tensor:
        return F.linear(self.rounder.round(input) if self.rounder else input, self.weight, self.bias)

    def forward(self, index: int, input: Tensor) -> Tensor:
        if input is not self.input or index not in self.shares:
            self.input, self.shares = input, dict(enumerate(self.product(input).split_with_sizes(self.sizes, -1)))
        share = self.shares.pop(index)
        if not self.shares:
            self.input = None
        return share


def product_of(*layers: nn.Linear) -> Callable[[Tensor], Tensor]:
    """A function from the input of one layer, or of a whole fused group, to their concatenated outputs."""
    if joined := vars(layers[0]).get("_joined"):
        return joined.product
    if len(layers) == 1:
        return _Joined([*layers], layers[0].weight).product
    return lambda input: torch.cat([layer(input) for layer in layers], -1)


def is_joined_forward(function: object) -> bool:
    """Whether it is the `forward` that `join_projections` gives to a layer."""
    return isinstance(function, partial) and isinstance(getattr(function.func, "__self__", None), _Joined)


@torch.no_grad()
def join_projections(model: nn.Module) -> None:
    """Fuse q, k and v, and gate and up, with the lossless `cat`. Their weights become views of the result."""
    for parent in model.modules():
        for names in FUSED_GROUPS:
            members = [getattr(parent, name, None) for name in names]
            layers = [each for each in members if type(each) is nn.Linear and isinstance(each.weight, BlockTensor)]
            kinds = {(each.in_features, each.bias is None, each.weight.dtype, each.weight.format) for each in layers}  # type: ignore[attr-defined]
            if len(layers) < len(names) or len(kinds) > 1 or getattr(parent, "is_cross_attention", False):
                continue
            weight = torch.cat([layer.weight for layer in layers])
            if weight.nbytes > 1.01 * sum(layer.weight.nbytes for layer in layers):  # the grids did not match
                continue
            joined = vars(layers[0])["_joined"] = _Joined(layers, weight)
            for index, (layer, view) in enumerate(zip(layers, weight.split(joined.sizes), strict=True)):
                layer.weight = nn.Parameter(view, requires_grad=False)
                layer.forward = partial(joined.forward, index)  # type: ignore[method-assign]
                if (rounder := rounder_of(layer)) and rounder.handle:
                    rounder.handle.remove()
