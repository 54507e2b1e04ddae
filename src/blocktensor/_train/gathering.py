"""FSDP2's all-gather of a converted layer's weight, in quantized form.

Each rank quantizes its rows of the master weight on the grid of the whole, so the result is what one process would
get, even where a shard cuts through blocks. Every rank can work out every shard's layout, so no header travels.
"""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from .._distributed.placements import from_shard
from .._grid import Box
from .._ops.quantization import quantize
from .._packed import Layout
from .._tensor import BlockTensor
from .gathered import Copies, GatheredWeight
from .layers import Experts, Linear
from .operands import DENSE, Quantizer, carve, parse, size_of


class _Copy:
    """One quantized copy of a matrix. `dim` is the dim of that copy along which the stored matrix has its rows."""

    def __init__(self, quantizer: Quantizer, shape: Sequence[int], dim: int) -> None:
        self.quantizer, self.dim = quantizer, dim
        self.layout = quantizer.layout(shape[dim - 2], shape[-1 - dim])

    def orient(self, matrix: Tensor) -> Tensor:
        return matrix.t() if self.dim else matrix

    def boxes(self, ranks: int) -> list[Box]:
        """The shard of each rank that has one."""
        shape = self.layout.shape
        size = shape[self.dim]
        step = math.ceil(size / ranks)
        spans = [(start, min(step, size - start)) for start in range(0, size, step)]
        return [[span if dim == self.dim else (0, shape[dim]) for dim in range(2)] for span in spans]


def _mirrors(first: Layout, second: Layout) -> bool:
    return first.permute((1, 0))._replace(dim=1) == second


class Gatherer:
    """The two hooks for one parameter."""

    def __init__(self, forward: str, backward: str, is_transposed: bool, shape: Sequence[int]) -> None:
        first, second = _Copy(parse(forward), shape, is_transposed), _Copy(parse(backward), shape, not is_transposed)
        is_shared = first.quantizer.rule == second.quantizer.rule and _mirrors(first.layout, second.layout)
        self.shape, self.parts = tuple(shape), [first] if is_shared else [first, second]
        self.copies = Copies(forward, backward, 0 if is_shared else size_of(first.layout), is_transposed)
        self.matrix_bytes = sum(size_of(copy.layout) for copy in self.parts)

    def before(self, shard: Tensor, mesh: DeviceMesh) -> tuple[tuple[Tensor], int]:
        send = self._send_rows if len(self.shape) == 2 else self._send_experts
        with torch.autocast(shard.device.type, enabled=False):
            return (send(shard, mesh),), mesh.size()

    def _send_experts(self, shard: Tensor, mesh: DeviceMesh) -> Tensor:
        payload = shard.new_zeros((math.ceil(self.shape[0] / mesh.size()), self.matrix_bytes), dtype=torch.uint8)
        for matrix, rest in zip(shard, payload, strict=False):
            for copy in self.parts:
                out, rest = carve(copy.layout, rest)
                copy.quantizer(copy.orient(matrix), out=out)
        return payload

    def _rooms(self, ranks: int) -> list[int]:
        """The bytes that each copy takes in a rank's message."""
        return [max(size_of(copy.layout.cut(box)) for box in copy.boxes(ranks)) for copy in self.parts]

    def _send_rows(self, shard: Tensor, mesh: DeviceMesh) -> Tensor:
        rooms = self._rooms(mesh.size())
        payload = shard.new_zeros((1, sum(rooms)), dtype=torch.uint8)
        for copy, room in zip(self.parts, payload[0].split(rooms), strict=True):
            fmt, block_size, rule, _, _ = copy.quantizer
            whole = from_shard(copy.orient(shard), mesh, [Shard(int(copy.dim))], copy.layout.shape)
            local = cast(DTensor, quantize(whole, fmt, block_size=block_size, scale_rule=rule)).to_local()
            if shard.numel():
                layout = copy.layout.cut(copy.boxes(mesh.size())[mesh.get_local_rank()])
                carve(layout, room)[0].copy_(cast(BlockTensor, local)._packed)
        return payload

    def after(
        self, outputs: Sequence[Tensor], ranks: int, dtype: torch.dtype, *, out: GatheredWeight | None = None
    ) -> tuple[GatheredWeight, list[Tensor]] | None:
        """FSDP2 frees the storage of the tensors in the list after use, and allocates it again for the next call."""
        received, matrices = outputs[0], math.prod(self.shape[:-2])
        # Autograd may have saved these bytes, so they are refilled through `.data`, which has its own version counter.
        target = received.new_empty((matrices, self.matrix_bytes)) if out is None else out.packed_bytes.data
        if len(self.shape) == 3:
            target.copy_(received[:matrices])
        else:
            rest = target[0].zero_()
            for copy, rooms in zip(self.parts, received.split(self._rooms(ranks), dim=1), strict=True):
                whole, rest = carve(copy.layout, rest)
                for box, room in zip(copy.boxes(ranks), rooms, strict=False):
                    whole.cut(box).copy_(carve(copy.layout.cut(box), room)[0])
        return (GatheredWeight.of(target, self.copies, self.shape, dtype), [target]) if out is None else None


def gatherer_for(module: nn.Module, name: str, shape: Sequence[int]) -> Gatherer | None:
    """None leaves the parameter to travel dense, after which the layer quantizes it as usual."""
    if not isinstance(module, (Linear, Experts)) or name not in module.weight_recipes or 0 in shape:
        return None
    (_, forward), (_, backward), _ = module.weight_recipes[name]
    if any(each == DENSE or parse(each).is_stochastic or parse(each).rotation for each in (forward, backward)):
        return None
    return Gatherer(forward, backward, module.weights_are_transposed, shape)
