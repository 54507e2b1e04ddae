"""Shards a quantized tensor, and then a quantized model, over several processes. It needs no GPU and no download.

torchrun --nproc-per-node 2 examples/sharding.py
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import blocktensor as bt
from blocktensor import distributed as btd


def shard_a_tensor(mesh):
    weight, x = bt.quantize(torch.randn(64, 1000), "mxfp4"), torch.randn(4, 1000)

    # Two ranks get 500 columns each. That is no multiple of 32, so the cut runs through a block.
    sharded = btd.distribute(weight, mesh, btd.ShardMapper(dim=1))
    local = sharded.to_local()
    print(f"rank {dist.get_rank()} holds {tuple(local.shape)} with phase {local.phase}\n", end="", flush=True)

    # Gathering sends the packed bytes, and restores the block that was cut.
    whole = btd.aggregate(sharded)
    assert torch.equal(whole.codes, weight.codes)
    assert whole.block_size == weight.block_size

    # Each rank multiplies its own columns, which gives a Partial result. Aggregating it is an all-reduce.
    with btd.rules():
        y = F.linear(x, sharded)
    torch.testing.assert_close(btd.aggregate(y), F.linear(x, weight), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def shard_a_model(mesh):
    model, x = nn.Sequential(nn.Linear(64, 200), nn.GELU(), nn.Linear(200, 64)), torch.randn(4, 64)
    bt.quantize_model(model, "mxfp4")  # before sharding, so that the values do not depend on the number of ranks
    expected = model(x)

    # The keys are module names. A transformers model brings its own plan.
    bt.parallelize(model, mesh, plan={"0": "colwise", "2": "rowwise"})
    torch.testing.assert_close(model(x), expected)


def main():
    dist.init_process_group("gloo")  # torchrun passes the rank and the world size in the environment
    try:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        torch.manual_seed(0)  # every rank must start from the same weights
        shard_a_tensor(mesh)
        shard_a_model(mesh)
        if dist.get_rank() == 0:
            print(f"{mesh.size()} ranks agree with one process")
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
    # gloo's threads outlive the process group, and can abort the interpreter's shutdown (see docs/sharding.md).
    sys.stdout.flush()
    os._exit(0)
