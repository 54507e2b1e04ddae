"""Quantized and dense tensors on a device mesh. The engine is stock `torch.distributed`, with DTensor."""

from ._mappers import Composer, Concat2dComposer, ConcatComposer, Mapper, ReplicateMapper, Shard2dMapper, ShardMapper
from ._mesh import aggregate, distribute
from ._mode import rules

__all__ = [
    "Composer",
    "Concat2dComposer",
    "ConcatComposer",
    "Mapper",
    "ReplicateMapper",
    "Shard2dMapper",
    "ShardMapper",
    "aggregate",
    "distribute",
    "rules",
]
