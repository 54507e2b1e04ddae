"""Matmuls and `quantize` for every format, matmuls beside ggml's, and a plot of time against batch size."""

import importlib.util
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import blocktensor as bt

from .harness import COLUMNS, ROWS, copies, in_turn, race, rounded, save_plot, weight

GGML_TYPES = (
    *("mxfp4", "nvfp4", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0"),
    *("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs"),
)
# The ggml type beside which a format is shown, if ggml lacks it.
STAND_INS = {"nf4": "iq4_nl", "bnb_fp4": "iq4_nl"} | dict.fromkeys(
    ("mxfp6_e2m3", "mxfp6_e3m2", "mxfp8_e4m3", "mxfp8_e5m2", "fp8_block", "fp8"), "q8_0"
)
# ggml has a kernel for repacked weights and another for plain ones, and either can be the faster.
GGML_TWO_WAYS = ("q2_k", "q4_k")
# No kernel's time depends on the values, and ggml's encoders are slow, so a weight repeats this many rows.
DISTINCT_ROWS = 256
BATCHES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
quick_race = partial(race, seconds=0.015, rounds=5, pause=0.003)


GGML_PEER = Path(__file__).parents[2] / "shared/tools/ggml_peer.py"


def load_ggml(path: Path):
    """The driver of llama.cpp's kernels, or None without it or its libraries: $GGML_LIB's, or llama-cpp-python's."""
    if not path.is_file() or not (os.environ.get("GGML_LIB") or importlib.util.find_spec("llama_cpp")):
        return None
    spec = importlib.util.spec_from_file_location("ggml_peer", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Way(NamedTuple):
    """One of several ways to do a contender's work."""

    name: str
    repack: bool


class Contest:
    """The contenders for one weight."""

    def __init__(self, dense: torch.Tensor, ggml, packed: dict) -> None:
        self.dense, self.ggml, self.packed = dense, ggml, packed
        self.halves = [dense.bfloat16() for _ in copies(dense.nbytes // 2)]
        self.weights = {}
        for name in bt.formats():
            self.weights[name] = _copies(bt.quantize(dense, name).bfloat16())

    def input(self, batch: int, dim: int = 1) -> torch.Tensor:
        return torch.randn(batch, self.dense.shape[dim]).bfloat16()

    def touch_weights(self) -> None:
        """A virtual machine's host may take away pages that lie idle, and a short race would time their return."""
        for q in itertools.chain(self.halves, *self.weights.values()):
            F.linear(self.input(1), q)

    def ours(self, function, x: torch.Tensor, names=None) -> dict:
        return {name: in_turn(partial(function, x, q) for q in self.weights[name]) for name in names or self.weights}

    def torch_dense(self, function, x: torch.Tensor):
        return in_turn(partial(function, x, each) for each in self.halves)

    def ggml_linears(self, x: torch.Tensor, kinds=GGML_TYPES) -> dict:
        linears = {}
        for kind in kinds if self.ggml else ():
            linears |= _ggml_linears(self.ggml, self.packed[kind], kind, len(self.dense), x)
        return linears


def _ggml_packed(ggml, dense: torch.Tensor, kind: str) -> np.ndarray:
    return np.tile(ggml.quantize(dense[:DISTINCT_ROWS].numpy(), kind), len(dense) // DISTINCT_ROWS)


def _ggml_linears(ggml, packed: np.ndarray, kind: str, rows: int, x: torch.Tensor) -> dict:
    """Each of ggml's ways to multiply by this weight. `_times` keeps the fastest of them."""
    ways = {}
    for repack in (True, False) if kind in GGML_TWO_WAYS else (True,):
        make = partial(ggml.Linear, packed, kind, rows, x.float().numpy(), torch.get_num_threads(), repack)
        ways[Way(f"ggml {kind}", repack)] = in_turn(make() for _ in (copies(packed.nbytes) if len(x) == 1 else [0]))
    return ways


def linear_in_q8_0(x: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    """ggml's time includes quantizing the activations, so ours does too."""
    return F.linear(bt.quantize(x, "q8_0"), q)


def _times(contenders: dict) -> dict[str, float]:
    times = {}
    for key, time in zip(contenders, quick_race(*contenders.values()), strict=True):
        name = key.name if isinstance(key, Way) else key
        times[name] = min(time, times.get(name, time))
    return times


def _contest(options) -> Contest:
    ggml, dense = load_ggml(options.ggml_peer), weight()
    return Contest(dense, ggml, {kind: _ggml_packed(ggml, dense, kind) for kind in GGML_TYPES} if ggml else {})


def _columns(contest: Contest) -> Iterator[tuple[str, dict[str, float]]]:
    """Each column of the table, with the milliseconds of those that take part in it."""

    def dense(function, x: torch.Tensor) -> dict:
        return {
            "torch bfloat16": contest.torch_dense(function, x),
            "torch float32": partial(function, x.float(), contest.dense),
        }

    for batch in (1, 8, 256):
        x = contest.input(batch)
        ggml = contest.ggml_linears(x)
        contest.touch_weights()
        for call in ggml.values() if batch == 1 else ():
            for _ in range(16):  # at least once for each of its copies
                call()
        in_q8_0 = {(name, "q8_0"): call for name, call in contest.ours(linear_in_q8_0, x).items()}
        times = _times(contest.ours(F.linear, x) | in_q8_0 | dense(F.linear, x) | ggml)
        peers = {name: times.pop(name) for name in list(times) if name[:4] == "ggml"}
        yield f"batch {batch}", times
        yield f"batch {batch}, q8_0", {name: times[name, "q8_0"] for name in bt.formats()} | peers
    gradient = contest.input(256, dim=0)
    contest.touch_weights()
    yield "backward", _times(contest.ours(torch.mm, gradient) | dense(torch.mm, gradient))
    yield "quantize", _times({name: partial(bt.quantize, contest.dense, name) for name in bt.formats()})


def matmuls(options) -> Iterator[str]:
    """Also draws docs/batch-sizes.svg."""
    contest = _contest(options)
    columns = dict(_columns(contest))
    yield f"\n| Milliseconds | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|"
    for name in (*bt.formats(), "torch bfloat16", "torch float32", *(f"ggml {kind}" for kind in GGML_TYPES)):
        cells = [rounded(times[name]) if name in times else "" for times in columns.values()]
        yield f"| {name if name in bt.formats() else f'*{name}*'} | {' | '.join(cells)} |"
    _draw(contest)


def _shapes() -> Iterator[torch.Tensor]:
    """The weight, and one of its transpose's shape."""
    dense = weight()
    yield from (dense, dense.view(COLUMNS, ROWS))


def _copies(q: torch.Tensor) -> list[torch.Tensor]:
    return [q.clone() for _ in copies(q.nbytes)]


def _workloads(depth: int) -> Iterator[tuple[Callable, torch.Tensor]]:
    for batch in (1, 8, 256):
        yield F.linear if batch == 1 else linear_in_q8_0, torch.randn(batch, depth).bfloat16()


def _table(title: str, rows: dict[str, list[str]]) -> Iterator[str]:
    work = ("batch 1, bfloat16", "batch 8, q8_0", "batch 256, q8_0")
    yield f"\n| {title} | {' | '.join(work)} |\n{'|---' * (len(work) + 1)}|"
    yield from (f"| {name} | {' | '.join(cells)} |" for name, cells in rows.items())


def beside_ggml(options) -> Iterator[str]:
    """Each cell has our milliseconds, and in brackets those of ggml's fastest kernel."""
    ggml = load_ggml(options.ggml_peer)
    for dense in _shapes():
        rows = defaultdict(list)
        for name in (*GGML_TYPES, *STAND_INS):
            kind = STAND_INS.get(name, name)
            distinct = bt.quantize(dense[:DISTINCT_ROWS], name).bfloat16()
            weights = _copies(torch.cat([distinct] * (len(dense) // DISTINCT_ROWS)))
            packed = _ggml_packed(ggml, dense, kind) if ggml else None
            for function, x in _workloads(dense.shape[1]):
                peers = _ggml_linears(ggml, packed, kind, len(dense), x) if ggml else {}
                times = _times({name: in_turn(partial(function, x, q) for q in weights)} | peers)
                theirs = rounded(times[f"ggml {kind}"]) if ggml else "not run"
                rows[name if name == kind else f"{name} ({kind})"].append(f"{rounded(times[name])} ({theirs})")
        yield from _table(f"Milliseconds (ggml's), {len(dense)} x {dense.shape[1]}", rows)


def batches(options) -> Iterator[str]:
    """A few formats at every batch size, beside dense torch."""
    dense, sizes = weight(), (1, 2, 4, 8, 16, 32, 64, 256)
    weights = {
        name: _copies(torch.cat([bt.quantize(dense[:DISTINCT_ROWS], name).bfloat16()] * (ROWS // DISTINCT_ROWS)))
        for name in ("q4_0", "q4_k", "q6_k", "q8_0", "nf4", "mxfp8_e4m3")
    }
    halves, rows = _copies(dense.bfloat16()), defaultdict(list)
    for batch in sizes:
        x = torch.randn(batch, COLUMNS).bfloat16()
        calls = {name: in_turn(partial(F.linear, x, q) for q in each) for name, each in weights.items()}
        for name in ("q4_0", "q4_k", "q6_k"):
            calls[f"{name}, q8_0 activations"] = in_turn(partial(linear_in_q8_0, x, q) for q in weights[name])
        calls["*torch bfloat16*"] = in_turn(partial(F.linear, x, each) for each in halves)
        calls["*torch float32*"] = partial(F.linear, x.float(), dense)
        for name, time in _times(calls).items():
            rows[name].append(rounded(time))
    yield f"\n| Milliseconds, at batch | {' | '.join(map(str, sizes))} |\n{'|---' * (len(sizes) + 1)}|"
    yield from (f"| {name} | {' | '.join(cells)} |" for name, cells in rows.items())


def outer_grids(options) -> Iterator[str]:
    """NVFP4 with one outer scale, and with several along the contracted dim, as concatenation leaves them."""
    for dense in _shapes():
        weights = {"one outer scale": _copies(bt.quantize(dense, "nvfp4").bfloat16())}
        for width in (1024, 256):
            joined = torch.cat([bt.quantize(piece, "nvfp4") for piece in dense.split(width, 1)], 1)
            weights[f"one for {width} columns"] = _copies(joined.bfloat16())
        rows = defaultdict(list)
        for function, x in _workloads(dense.shape[1]):
            calls = {name: in_turn(partial(function, x, q) for q in each) for name, each in weights.items()}
            for name, time in _times(calls).items():
                rows[name].append(rounded(time))
        yield from _table(f"Milliseconds, nvfp4, {len(dense)} x {dense.shape[1]}", rows)


def _draw(contest: Contest) -> None:
    from matplotlib.figure import Figure

    curves = defaultdict(list)
    for batch in BATCHES:
        x = contest.input(batch)
        contenders = contest.ours(F.linear, x, ["q4_0", "mxfp8_e4m3"]) | contest.ggml_linears(x, ["q4_0"])
        contenders["q4_0, q8_0 activations"] = contest.ours(linear_in_q8_0, x, ["q4_0"])["q4_0"]
        contenders["torch bfloat16"] = contest.torch_dense(F.linear, x)
        for label, time in _times(contenders).items():
            curves[label].append(time)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for label, times in curves.items():
        is_peer = label.startswith(("ggml", "torch"))
        axes.loglog(
            BATCHES, times, "--s" if is_peer else "-o", label=label if is_peer else f"blocktensor {label}", markersize=4
        )
    axes.set(xlabel="batch size", ylabel="milliseconds (lower is better)", title=f"F.linear, {ROWS} x {COLUMNS}")
    axes.set_xticks(BATCHES, map(str, BATCHES), minor=False)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    save_plot(figure, "batch-sizes.svg")
