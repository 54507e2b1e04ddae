"""Timing contenders side by side, and the rows of the table."""

import itertools
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

ROWS, COLUMNS = 14336, 4096
# Each contender cycles through this many bytes of weights, so that none are still in the last-level cache.
WORKING_SET = 200_000_000
ROUNDS = 9


class Row(NamedTuple):
    """`ours` and `theirs` are times or sizes, so lower is better. `theirs` is None if the peer is not installed."""

    work: str
    format: str
    ours: float
    peer: str
    theirs: float | None
    unit: str = "ms"

    def cells(self) -> list[str]:
        theirs = "not run" if self.theirs is None else f"{rounded(self.theirs)} {self.unit}"
        return [self.work, self.format, f"{rounded(self.ours)} {self.unit}", theirs, self.peer]


HEADER = ["Work", "Format", "blocktensor", "Peer", "The peer is"]


def rounded(value: float) -> str:
    return f"{value:.3g}" if value < 1000 else f"{value:.0f}"


def weight(seed: int = 0) -> torch.Tensor:
    return torch.randn(ROWS, COLUMNS, generator=torch.Generator().manual_seed(seed)).mul_(0.02)


def save_plot(figure, name: str) -> None:
    from matplotlib import rc_context

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
        figure.savefig(Path(__file__).parents[1] / "docs" / name, metadata={"Date": None})


def copies(nbytes: int) -> range:
    return range(-(-WORKING_SET // nbytes))


def in_turn(calls: Iterable[Callable[[], object]]) -> Callable[[], object]:
    cycle = itertools.cycle(list(calls))
    return lambda: next(cycle)()


def race(
    *contenders: Callable[[], object], seconds: float = 0.15, rounds: int = ROUNDS, pause: float = 0.02
) -> list[float]:
    """The median milliseconds per call of each. They take turns, so that a noisy moment hits all alike."""
    samples: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for contender, times in zip(contenders, samples, strict=True):
            if times and times[0] > 10_000:  # torch takes minutes over some bfloat16 products
                continue
            time.sleep(pause)  # lets the last contender's threads stop spinning
            if not times or times[0] < 10:  # a long call warms itself up
                contender()
            calls, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < seconds or not calls:
                contender()
                calls += 1
            times.append(elapsed / calls * 1000)
    return [statistics.median(times) for times in samples]


def status(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def peak_rise(call: Callable[[], object]) -> tuple[int, object]:
    """By how many bytes the call raises the peak resident size, and its result. Needs Linux.

    Pages of files do not count: those are mostly torch's own code, which is read in on first use.
    """
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS") - status("RssFile")
    result = call()
    return status("VmHWM") - status("RssFile") - before, result


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()
