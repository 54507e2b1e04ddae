"""Quantized and dense tensors on a device mesh. The engine is stock `torch.distributed`, with DTensor."""

from .._distributed.mappers import (
    Composer,
    Concat2dComposer,
    ConcatComposer,
    Mapper,
    ReplicateMapper,
    Shard2dMapper,
    ShardMapper,
)
from .._distributed.mesh import aggregate, distribute
from .._distributed.rules.mode import rules
from .._distributed.wire.api import all_reduce
from .._distributed.wire.gradients import quantize_gradients

__all__ = [
    "Composer",
    "Concat2dComposer",
    "ConcatComposer",
    "Mapper",
    "ReplicateMapper",
    "Shard2dMapper",
    "ShardMapper",
    "aggregate",
    "all_reduce",
    "distribute",
    "quantize_gradients",
    "rules",
]
