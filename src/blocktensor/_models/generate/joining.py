"""Fusing linear layers that take the same input, such as q, k and v, into one matmul for inference."""

import itertools
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._packed.memory import release_freed_memory
from ..._tensor import BlockTensor
from ..._weights.fusion import FUSED_GROUPS
from ..quantize.activations import rounder_of


class _Run(NamedTuple):
    """The parameters of consecutive layers, concatenated."""

    weight: Tensor
    bias: Tensor | None


class _Joined:
    """A fused group of layers.

    The first one called runs the matmuls, and the others reuse the result if their input is the same. There is one
    matmul for each of `runs`, and they share the input, which is thus quantized only once.
    """

    def __init__(self, members: list[nn.Linear], runs: list[_Run]) -> None:
        self.sizes = [member.out_features for member in members]
        self.runs, self.rounder = runs, rounder_of(members[0])
        self.input: Tensor | None = None
        self.shares: dict[int, Tensor] = {}

    def product(self, input: Tensor) -> Tensor:
        input = self.rounder.round(input) if self.rounder else input
        if len(self.runs) == 1:
            return F.linear(input, *self.runs[0])
        return torch.cat([F.linear(input, *run) for run in self.runs], -1)

    def forward(self, index: int, input: Tensor) -> Tensor:
        if input is not self.input or index not in self.shares:
            self.input, self.shares = input, dict(enumerate(self.product(input).split_with_sizes(self.sizes, -1)))
        share = self.shares.pop(index)
        if not self.shares:
            self.input = None
        return share


def runs_of(*layers: nn.Linear) -> list[tuple[nn.Linear, _Run]]:
    """The matmuls that give the outputs of one layer, or of a whole fused group. Each comes with one of its layers."""
    if joined := vars(layers[0]).get("_joined"):
        return [(layers[0], run) for run in joined.runs]
    return [(layer, _Run(layer.weight, layer.bias)) for layer in layers]


def is_joined_forward(function: object) -> bool:
    """Whether it is the `forward` that `join_projections` gives to a layer."""
    return isinstance(function, partial) and isinstance(getattr(function.func, "__self__", None), _Joined)


def _concatenated(layers: list[nn.Linear]) -> list[_Run]:
    """One run for layers of one format, unless concatenating them would refine their grids and so cost memory."""
    if len(layers) > 1:
        weight = torch.cat([layer.weight for layer in layers])
        if weight.nbytes <= 1.01 * sum(layer.weight.nbytes for layer in layers):
            for layer, view in zip(layers, weight.split([layer.out_features for layer in layers]), strict=True):
                layer.weight = nn.Parameter(view, requires_grad=False)
            return [_Run(weight, None if layers[0].bias is None else torch.cat([layer.bias for layer in layers]))]
    return [_Run(layer.weight, layer.bias) for layer in layers]


@torch.no_grad()
def join_projections(model: nn.Module) -> None:
    """Fuse q, k and v, and gate and up, with the lossless `cat`. Their weights become views of the result.

    Only neighbours of one format are concatenated. In Q4_K_M, for example, v often has more bits than q and k.
    """
    for parent in model.modules():
        for names in FUSED_GROUPS:
            members = [getattr(parent, name, None) for name in names]
            layers = [each for each in members if type(each) is nn.Linear and isinstance(each.weight, BlockTensor)]
            kinds = {(each.in_features, each.bias is None, each.weight.dtype) for each in layers}
            if len(layers) < len(names) or len(kinds) > 1 or getattr(parent, "is_cross_attention", False):
                continue
            neighbours = itertools.groupby(layers, key=lambda layer: layer.weight.format)  # type: ignore[attr-defined]
            runs = [run for _, alike in neighbours for run in _concatenated(list(alike))]
            release_freed_memory()
            if len(runs) == len(layers) and rounder_of(layers[0]) is None:  # there is no work to share
                continue
            joined = vars(layers[0])["_joined"] = _Joined(layers, runs)
            for index, layer in enumerate(layers):
                layer.forward = partial(joined.forward, index)  # type: ignore[method-assign]
                if (rounder := rounder_of(layer)) and rounder.handle:
                    rounder.handle.remove()
