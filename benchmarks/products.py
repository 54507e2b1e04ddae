"""Products and `quantize` for every format, as one table of ratios, and a plot of speed against batch size."""

import importlib.util
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

import blocktensor as bt

from .harness import COLUMNS, ROWS, Row, copies, in_turn, race, save_plot, weight

GGML_TYPES = ("mxfp4", "nvfp4", "q4_0", "q8_0")
BATCHES = (2, 4, 8, 16, 32, 64)
WORKS = ["1", "1, q8_0", "2 to 64", "8", "8, q8_0", "256, q8_0", "256", "g @ w", "quantize"]
quick_race = partial(race, seconds=0.015, rounds=3, pause=0.003)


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


def rounded_linear(x: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    """ggml's time includes rounding the activations, so ours does too."""
    return F.linear(bt.quantize(x, "q8_0"), q)


def _times(contenders: dict) -> dict[str, float]:
    return dict(zip(contenders, quick_race(*contenders.values()), strict=True))


def _ggml(name: str, times: dict[str, float]) -> float:
    kind = name if name in GGML_TYPES else "q4_0" if bt.formats()[name].bits <= 4 else "q8_0"
    return times.get(f"ggml {kind}", torch.nan)


def _small_batches(contest: Contest) -> Iterator[tuple[str, str, float]]:
    for batch in BATCHES:
        x = contest.input(batch)
        peers = {"bfloat16": contest.torch_dense(F.linear, x), "float32": partial(F.linear, x.float(), contest.dense)}
        times = _times(contest.ours(F.linear, x) | peers)
        dense = min(times[peer] for peer in peers)
        for name in bt.formats():
            yield "2 to 64", name, dense / times[name]
            if batch == 8:
                yield "8", name, dense / 3 / times[name]


def _shares_of_target(contest: Contest) -> Iterator[tuple[str, str, float]]:
    """For each work and format, our speed over the target's: 1 or more meets it."""
    formats, x = bt.formats(), contest.input(1)
    rounded = {f"{name} q8_0": call for name, call in contest.ours(rounded_linear, x).items()}
    peers = contest.ggml_linears(x) | {"dense": contest.torch_dense(F.linear, x)}
    times = _times(
        contest.ours(F.linear, x)
        | rounded
        | peers
        | {"read": in_turn(h.view(torch.int32).amax for h in contest.halves)}
    )
    for name, fmt in formats.items():
        lead = 1.1 if name in GGML_TYPES[:3] else 1 if name == "q8_0" else 0.8
        target = _ggml(name, times) / lead if fmt.bits in (4, 8) else times["dense"] / 1.5
        yield "1", name, target / times[name]
        read = times["read"] * contest.weights[name][0].nbytes / contest.halves[0].nbytes
        yield "1, q8_0", name, max(read / 0.85, _ggml(name, times) / 1.25) / times[f"{name} q8_0"]
    yield from _small_batches(contest)
    x = contest.input(256)
    times = _times(contest.ours(F.linear, x) | {"dense": contest.torch_dense(F.linear, x)})
    yield from (("256", name, times["dense"] / times[name]) for name in formats)
    for batch in (8, 256):
        x = contest.input(batch)
        times = _times(contest.ours(rounded_linear, x) | contest.ggml_linears(x))
        yield from ((f"{batch}, q8_0", name, _ggml(name, times) / times[name]) for name in formats)
    gradient = contest.input(256, dim=0)
    times = _times(contest.ours(torch.mm, gradient) | {"dense": contest.torch_dense(torch.mm, gradient)})
    yield from (("g @ w", name, times["dense"] / times[name]) for name in formats)
    times = _times({name: partial(bt.quantize, contest.dense, name) for name in formats} | {"amax": contest.dense.amax})
    for name, fmt in formats.items():
        yield "quantize", name, (4 if fmt.scale_rule == "two_level" else 3) * times["amax"] / times[name]


def _contests(options, shapes) -> Iterator[Contest]:
    ggml, dense = load_ggml(options.ggml_peer), weight()
    packed = {kind: ggml.quantize(dense.numpy(), kind) for kind in GGML_TYPES} if ggml else {}
    return (Contest(dense.view(shape), ggml, packed) for shape in shapes)


def products(options) -> Iterator[str]:
    shares = defaultdict(list)
    for contest in _contests(options, [(ROWS, COLUMNS), (COLUMNS, ROWS)]):
        for threads in sorted({1, options.threads}):
            torch.set_num_threads(threads)
            case = defaultdict(list)
            for work, name, share in _shares_of_target(contest):
                case[work, name].append(share)
            for key, values in case.items():
                shares[key].append(min(values))

    def cell(values: list[float]) -> str:
        text = "-".join(f"{value:.{0 if value >= 100 else 2}f}" for value in (min(values), max(values)))
        return "not run" if "nan" in text else text if min(values) >= 0.995 else f"**{text}**"

    yield f"| Format | {' | '.join(WORKS)} |\n{'|---' * (len(WORKS) + 1)}|"
    for name in bt.formats():
        yield f"| {name} | {' | '.join(cell(shares[work, name]) for work in WORKS)} |"


def batch_sizes(options) -> Iterator[Row]:
    """Also draws docs/batch-sizes.svg."""
    from matplotlib.figure import Figure

    (contest,), batches, curves = _contests(options, [(ROWS, COLUMNS)]), (1, *BATCHES, 128, 256), defaultdict(list)
    for batch in batches:
        x = contest.input(batch)
        contenders = contest.ours(F.linear, x, ["q4_0", "mxfp8_e4m3"]) | contest.ggml_linears(x, ["q4_0"])
        contenders["q4_0, q8_0 activations"] = contest.ours(rounded_linear, x, ["q4_0"])["q4_0"]
        contenders["torch bfloat16"] = contest.torch_dense(F.linear, x)
        times = dict(zip(contenders, race(*contenders.values(), seconds=0.03, rounds=5), strict=True))
        for label, time in times.items():
            curves[label].append(2 * batch * ROWS * COLUMNS / time / 1e6)
        if batch in (1, 8, 256):
            yield Row(
                f"linear, batch {batch}, bfloat16",
                "q4_0",
                times["q4_0"],
                "torch bfloat16",
                times["torch bfloat16"],
                None,
            )
            yield Row(
                f"linear, batch {batch}, q8_0",
                "q4_0",
                times["q4_0, q8_0 activations"],
                "ggml",
                times.get("ggml q4_0"),
                None,
            )
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for label, speeds in curves.items():
        is_peer = label.startswith(("ggml", "torch"))
        axes.loglog(
            batches,
            speeds,
            "--s" if is_peer else "-o",
            label=label if is_peer else f"blocktensor {label}",
            markersize=4,
        )
    axes.set(xlabel="batch size", ylabel="billions of operations per second", title=f"linear, {ROWS} x {COLUMNS}")
    axes.set_xticks(batches, map(str, batches), minor=False)
    axes.set_yticks(ticks := (20, 50, 100, 200, 500, 1000), map(str, ticks))
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    save_plot(figure, "batch-sizes.svg")


def small_linear(options) -> Iterator[Row]:
    for dtype in (torch.float32, torch.bfloat16):
        x, dense = torch.randn(1, 64, dtype=dtype), torch.randn(64, 64, dtype=dtype)
        ours, theirs = race(
            partial(F.linear, x, bt.quantize(dense, "mxfp4")), partial(F.linear, x, dense), seconds=0.03
        )
        yield Row(
            f"linear, 64 x 64, {str(dtype).removeprefix('torch.')}",
            "mxfp4",
            1000 * ours,
            "torch",
            1000 * theirs,
            2.5,
            "µs",
        )
