"""Prepares bfp8 tiles for a 2 x 4 mesh of Tenstorrent devices, and reads them back. It needs no device."""

import numpy as np
import torch

import blocktensor as bt
from blocktensor import distributed as btd

MESH = (2, 4)
numbers = np.random.default_rng(0).standard_normal(100 * 320)

# Rounded once, as a whole. Each shard is 50 x 80: tiles need cuts along the last dim at multiples of 16.
weight = bt.from_vector(numbers, bt.TensorSpec((100, 320), "bfp8", layout="tile"))
shards = btd.Shard2dMapper(dims=(0, 1)).map(weight, MESH)
buffers = [bt.to_buffer(shard, layout="tile") for shard in shards]

spec = bt.TensorSpec(shards[0].shape, "bfp8", layout="tile")
restored = btd.Concat2dComposer(dims=(0, 1)).compose([bt.from_buffer(buffer, spec) for buffer in buffers], MESH)
print(f"{len(buffers)} buffers of {spec.nbytes} bytes; exact: {torch.equal(restored, weight)}")
