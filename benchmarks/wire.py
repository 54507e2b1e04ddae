"""`btd.all_reduce` beside torch's dense all-reduce, over gloo. Run it under torchrun on each host:

    GLOO_SOCKET_IFNAME=eth0 torchrun --nnodes 2 --node-rank 0 --master-addr FIRST_HOST -m benchmarks.wire

A time is that of the slowest rank. Bytes are those that Linux counts as sent on the first rank's interface.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from blocktensor import distributed as btd

from .harness import ROUNDS, rounded

HEADER = ["float32 tensor", "Wire", "Time", "Speed over dense", "Bytes over dense", "Relative error"]


def _bytes_sent() -> float:
    counters, name = Path("/proc/net/dev"), os.environ.get("GLOO_SOCKET_IFNAME")
    for line in counters.read_text().splitlines() if counters.exists() else ():
        interface, _, fields = line.partition(":")
        if interface.strip() == name:
            return int(fields.split()[8])
    return float("nan")


def _through_bfloat16(tensor: torch.Tensor) -> None:
    short = tensor.bfloat16()
    dist.all_reduce(short)
    tensor.copy_(short)


def _measure(reduce: Callable[[torch.Tensor], object], tensor: torch.Tensor) -> tuple[float, float]:
    dist.barrier()
    before, start = _bytes_sent(), time.perf_counter()
    reduce(tensor)
    elapsed = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return elapsed.item() * 1000, _bytes_sent() - before


def compare(megabytes: float, formats: list[str], rounds: int) -> list[list[str]]:
    terms = torch.randn(int(megabytes * 1e6 / 4), generator=torch.Generator().manual_seed(dist.get_rank()))
    contenders = {"float32 (dense)": dist.all_reduce, "bfloat16 (dense)": _through_bfloat16}
    contenders |= {name: partial(btd.all_reduce, format=name) for name in formats}
    exact, tensor = terms.clone(), terms.clone()
    dist.all_reduce(exact)
    samples, errors = {name: [] for name in contenders}, {}
    for _ in range(1 + rounds):  # the first warms up
        for name, reduce in contenders.items():
            samples[name].append(_measure(reduce, tensor.copy_(terms)))
            errors[name] = float((tensor - exact).norm() / exact.norm())
    medians = {name: [*map(statistics.median, zip(*each[1:], strict=True))] for name, each in samples.items()}
    dense_ms, dense_bytes = medians["float32 (dense)"]
    return [
        [
            f"{megabytes:g} MB",
            name,
            f"{rounded(ms)} ms",
            f"{dense_ms / ms:.2f} x",
            f"{sent / dense_bytes:.3f}",
            f"{errors[name]:.2%}",
        ]
        for name, (ms, sent) in medians.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[1, 25, 100], help="sizes, in float32")
    parser.add_argument("--formats", nargs="+", default=["q8_0", "mxfp8", "q4_0"])
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    options = parser.parse_args()
    dist.init_process_group("gloo")
    rows = [row for size in options.megabytes for row in compare(size, options.formats, options.rounds)]
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks, threads per rank: {torch.get_num_threads()}\n")
        for cells in (HEADER, ["---"] * len(HEADER), *rows):
            print(f"| {' | '.join(cells)} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
