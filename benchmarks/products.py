"""Matmuls and `quantize` for every format as one table of times, and a plot of time against batch size."""

import importlib.util
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

import blocktensor as bt

from .harness import COLUMNS, ROWS, copies, in_turn, race, rounded, save_plot, weight

GGML_TYPES = ("mxfp4", "nvfp4", "q4_0", "q8_0")
BATCHES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
quick_race = partial(race, seconds=0.015, rounds=5, pause=0.003)


def load_ggml(path: Path):
    """The driver of llama.cpp's kernels, or None if it or llama-cpp-python is missing."""
    if not path.is_file() or importlib.util.find_spec("llama_cpp") is None:
        return None
    spec = importlib.util.spec_from_file_location("ggml_peer", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Contest:
    """The contenders for one weight."""

    def __init__(self, dense: torch.Tensor, ggml, packed: dict) -> None:
        self.dense, self.ggml, self.packed = dense, ggml, packed
        self.halves = [dense.bfloat16() for _ in copies(dense.nbytes // 2)]
        self.weights = {}
        for name in bt.formats():
            q = bt.quantize(dense, name).bfloat16()
            self.weights[name] = [q.clone() for _ in copies(q.nbytes)]

    def input(self, batch: int, dim: int = 1) -> torch.Tensor:
        return torch.randn(batch, self.dense.shape[dim]).bfloat16()

    def ours(self, function, x: torch.Tensor, names=None) -> dict:
        return {name: in_turn(partial(function, x, q) for q in self.weights[name]) for name in names or self.weights}

    def torch_dense(self, function, x: torch.Tensor):
        return in_turn(partial(function, x, each) for each in self.halves)

    def ggml_linears(self, x: torch.Tensor, kinds=GGML_TYPES) -> dict:
        """Repacked where ggml can do that, which is then its faster kernel."""
        linears = {}
        for kind in kinds if self.ggml else ():
            make = partial(
                self.ggml.Linear,
                self.packed[kind],
                kind,
                len(self.dense),
                x.float().numpy(),
                torch.get_num_threads(),
                True,
            )
            linears[f"ggml {kind}"] = in_turn(
                make() for _ in (copies(self.packed[kind].nbytes) if len(x) == 1 else [0])
            )
        return linears


def linear_in_q8_0(x: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    """ggml's time includes quantizing the activations, so ours does too."""
    return F.linear(bt.quantize(x, "q8_0"), q)


def _times(contenders: dict) -> dict[str, float]:
    return dict(zip(contenders, quick_race(*contenders.values()), strict=True))


def _contest(options) -> Contest:
    ggml, dense = load_ggml(options.ggml_peer), weight()
    return Contest(dense, ggml, {kind: ggml.quantize(dense.numpy(), kind) for kind in GGML_TYPES} if ggml else {})


def _columns(contest: Contest) -> Iterator[tuple[str, dict[str, float]]]:
    """Each column of the table, with the milliseconds of those that take part in it."""

    def dense(function, x: torch.Tensor) -> dict:
        return {
            "torch bfloat16": contest.torch_dense(function, x),
            "torch float32": partial(function, x.float(), contest.dense),
        }

    for batch in (1, 8, 256):
        x = contest.input(batch)
        in_q8_0 = {(name, "q8_0"): call for name, call in contest.ours(linear_in_q8_0, x).items()}
        times = _times(contest.ours(F.linear, x) | in_q8_0 | dense(F.linear, x) | contest.ggml_linears(x))
        peers = {name: times.pop(name) for name in list(times) if name[:4] == "ggml"}
        yield f"batch {batch}", times
        yield f"batch {batch}, q8_0", {name: times[name, "q8_0"] for name in bt.formats()} | peers
    gradient = contest.input(256, dim=0)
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
