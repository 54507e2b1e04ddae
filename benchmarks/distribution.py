"""Gathering shards, multiplying them, tile layout, and mappers on a large mesh."""

import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F

import blocktensor as bt
from blocktensor import distributed as btd

from .harness import COLUMNS, Row, copies, in_turn, race, weight


def _loopback_bytes() -> int:
    line = next(line for line in Path("/proc/net/dev").read_text().splitlines() if line.strip().startswith("lo:"))
    return int(line.partition(":")[2].split()[0])


def _gather_on_rank(rank: int, store: str, results) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    mesh, dense = dist.device_mesh.init_device_mesh("cpu", (2,)), weight()[:, :-6]  # the cut runs through a block
    q = bt.quantize(dense, "mxfp4")
    shards = [btd.distribute(tensor, mesh, btd.ShardMapper(1)) for tensor in (q, dense.bfloat16())]

    def measure(shard) -> tuple[float, int]:
        dist.barrier()
        sent, start = _loopback_bytes(), time.perf_counter()
        shard.full_tensor()
        dist.barrier()
        return (time.perf_counter() - start) * 1000, _loopback_bytes() - sent

    rounds = [[measure(shard) for shard in shards] for _ in range(9)]
    (ours, moved), (theirs, _) = (map(statistics.median, zip(*each, strict=True)) for each in zip(*rounds, strict=True))
    if rank == 0:
        results.put((ours, theirs, moved, q.nbytes))
    dist.destroy_process_group()


def gather(options) -> Iterator[Row]:
    """Two processes of one thread, over gloo. Bytes are those that Linux counts on the loopback device."""
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_gather_on_rank, (f"{folder}/store", results), nprocs=2)
    ours, theirs, moved, packed = results.get()
    yield Row("gather of 2 column shards", "mxfp4", ours, "gather of bfloat16", theirs)
    yield Row("bytes moved by that gather", "mxfp4", moved / 1e6, "packed size", packed / 1e6, "MB")


def cut_blocks(options) -> Iterator[Row]:
    x = torch.randn(1, COLUMNS // 2).bfloat16()
    for name in ("mxfp4", "fp8_block"):
        q = bt.quantize(weight(), name).bfloat16()
        shards = [q[:, start : start + COLUMNS // 2] for start in (1024, 1365)]
        aligned, cut = race(*(in_turn(partial(F.linear, x, s.clone()) for _ in copies(s.nbytes)) for s in shards))
        yield Row("linear, batch 1, shard cut at 1365", name, cut, "aligned shard", aligned)


def tiles(options) -> Iterator[Row]:
    for name in ("bfp8", "bfp4", "bfp2"):
        q = bt.quantize(weight(), name)
        ours, theirs = race(partial(bt.to_buffer, q, "tile"), bt.to_buffer(q, "tile").clone)
        yield Row("to_buffer, tile layout", name, ours, "copy of the bytes", theirs)


def mappers(options) -> Iterator[Row]:
    def cut_and_compose(q, mesh):
        return btd.Concat2dComposer((0, 1)).compose(btd.Shard2dMapper((0, 1)).map(q, mesh), mesh)

    q = bt.quantize(weight()[:, :-40], "mxfp4")
    large, small = race(
        partial(cut_and_compose, q, (32, 32)), partial(cut_and_compose, q[: len(q) // 4], (8, 32)), rounds=5
    )
    yield Row("map and compose, 1024 ranks", "mxfp4", large, "4 x a quarter of the ranks and bytes", 4 * small)
