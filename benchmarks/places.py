"""Writes and reads at chosen places of a 4096 x 4096 tensor: their time, and the memory that they need."""

import multiprocessing
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from types import SimpleNamespace

import torch

import blocktensor as bt

from .harness import Row, in_new_process, peak_rise, race, rounded

SIZE = 4096
# Each has a format, and a call on the quantized or the dense tensor `t`, with the `inputs` as `a`.
CASES: dict[str, tuple[str, Callable[[torch.Tensor, SimpleNamespace], object]]] = {
    "q[5] = row": ("mxfp4", lambda t, a: t.__setitem__(5, a.rows[0])),
    "q[tensor([5])] = row": ("mxfp4", lambda t, a: t.__setitem__(a.five, a.rows[:1])),
    "q[100 rows] = rows": ("nvfp4", lambda t, a: t.__setitem__(a.order[:100], a.rows)),
    "index_add_ of 100 rows": ("mxfp4", lambda t, a: t.index_add_(0, a.order[:100], a.rows)),
    "q[100 rows] = rows, with a search": ("q4_k", lambda t, a: t.__setitem__(a.order[:100], a.rows)),
    "mul_, with a search": ("q6_k", lambda t, a: t.mul_(-1)),
    "q[3, 5] = 0.1": ("uint8", lambda t, a: t.__setitem__((3, 5), 0.1)),
    "q[i, i] = 0.1": ("mxfp4", lambda t, a: t.__setitem__((a.order, a.order), 0.1)),
    "scatter_ of one element per row": ("mxfp4", lambda t, a: t.scatter_(1, a.order[:, None], 0.1)),
    "q[:, 1:].zero_()": ("mxfp4", lambda t, a: t[:, 1:].zero_()),
    "q[:, 1:].zero_(), cutting every block": ("int8", lambda t, a: t[:, 1:].zero_()),
    "masked_fill_ of half": ("mxfp4", lambda t, a: t.masked_fill_(a.mask, 0)),
    "mul_, one block": ("uint8", lambda t, a: t.mul_(-1)),
    "q.t()[i, i]": ("mxfp4", lambda t, a: t.t()[a.order, a.order]),
    "gather of one element per row": ("mxfp4", lambda t, a: t.gather(1, a.order[:, None])),
    "roll(5)": ("mxfp4", lambda t, a: t.roll(5)),
    "roll(5, 1)": ("mxfp4", lambda t, a: t.roll(5, 1)),
    "torch.equal with a clone": ("mxfp4", lambda t, a: torch.equal(t, t.clone())),
}


@cache
def inputs() -> SimpleNamespace:
    torch.manual_seed(0)
    dense = torch.randn(SIZE, SIZE)
    return SimpleNamespace(
        dense=dense, rows=dense[:100] / 100, five=torch.tensor([5]), order=torch.randperm(SIZE), mask=dense > 0
    )


def _extra_megabytes(work: str) -> float:
    name, call = CASES[work]
    q = bt.quantize(inputs().dense, name)
    rise, result = peak_rise(lambda: call(q, inputs()))
    is_new = isinstance(result, torch.Tensor) and abs(result.data_ptr() - q.data_ptr()) > SIZE
    return max(rise - (result.nbytes if is_new else 0), 0) / 1e6


def _measure_in_forks() -> dict[str, float]:
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    inputs()
    bt.quantize(inputs().rows, "mxfp4")[[0, 2]] = 1  # the first calls import more of torch and NumPy
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        return dict(zip(CASES, pool.map(_extra_megabytes, CASES, chunksize=1), strict=True))


def extra_megabytes() -> dict[str, float]:
    """For each case, the rise of the peak resident size beyond the result, in a process of its own. Needs Linux."""
    return in_new_process(_measure_in_forks)


def places(options) -> Iterator[Row | str]:
    a, megabytes = inputs(), extra_megabytes()
    yield "\n| Work | Format | blocktensor | torch float32 | Extra memory |\n|---|---|---|---|---|"
    for work, (name, call) in CASES.items():
        targets = (bt.quantize(a.dense, name), a.dense.clone())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", bt.GridWarning)
            ours, theirs = race(*(lambda t=t, call=call: call(t, a) for t in targets), seconds=0.03, rounds=3)
        yield f"| {work} | {name} | {rounded(ours)} ms | {rounded(theirs)} ms | {megabytes[work]:.0f} MB |"

    cache, token, at = bt.quantize(torch.randn(1, 8, 4096, 128), "q8_0"), torch.randn(1, 8, 1, 128), torch.tensor([100])
    ours, theirs = race(lambda: cache.index_copy_(2, at, token), lambda: cache[:, :, 100:101].copy_(token))
    yield Row("index_copy_ of a token into a cache of 4096", "q8_0", ours * 1000, "a slice write", theirs * 1000, "µs")
