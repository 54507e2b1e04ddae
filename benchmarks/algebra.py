"""Views, joins, reductions and their memory, on one large mxfp4 tensor."""

from collections.abc import Iterator
from functools import partial

import torch

import blocktensor as bt

from .harness import COLUMNS, ROWS, Row, in_new_process, peak_rise, race, weight


def views(options) -> Iterator[Row]:
    dense = weight()
    tensors = (bt.quantize(dense, "mxfp4"), dense)
    for work, view in {"q[:, 720:1440]": lambda t: t[:, 720:1440], "q.t()": lambda t: t.t()}.items():
        ours, theirs = race(*(partial(view, each) for each in tensors), seconds=0.03)
        yield Row(work, "mxfp4", ours * 1000, "torch float32", theirs * 1000, "µs")


def joins(options) -> Iterator[Row]:
    q = bt.quantize(weight(), "mxfp4")
    for dim in (0, 1):
        pieces = q.chunk(2, dim)
        codes, scales = [p.codes for p in pieces], [p.scale.view(torch.uint8) for p in pieces]
        ours, theirs = race(lambda: torch.cat(pieces, dim), lambda: (torch.cat(codes, dim), torch.cat(scales, dim)))  # noqa: B023
        yield Row(f"aligned cat, dim {dim}", "mxfp4", ours, "cat of the bytes", theirs)
    dense = q.dequantize(torch.bfloat16)
    for work, end, start in (
        ("a cut block healed", 1365, 1365),
        ("blocks of 8", 720, 728),
        ("blocks of 1", 1365, 1366),
    ):
        ours, theirs = race(*(lambda t=t: torch.cat([t[:, :end], t[:, start:]], 1) for t in (q, dense)))  # noqa: B023
        yield Row(f"unaligned cat, {work}", "mxfp4", ours, "cat of bfloat16", theirs)


def reductions(options) -> Iterator[Row]:
    q = bt.quantize(weight(), "mxfp4")
    dense = q.dequantize()
    for dim in (None, 0, 1):
        ours, theirs = race(*(lambda t=t: t.sum(dim) for t in (q, dense)))  # noqa: B023
        yield Row("sum" if dim is None else f"sum, dim {dim}", "mxfp4", ours, "torch float32", theirs)


_MEASURED = {
    "sum": lambda q, outs: q.sum(),
    "var": lambda q, outs: q.var(),
    "addcdiv, dense out": lambda q, outs: torch.addcdiv(q, q, q, out=outs[0]),
    "addcdiv, quantized out": lambda q, outs: torch.addcdiv(q, q, q, out=outs[1]),
}


def _extra_megabytes(work: str) -> float:
    dense = weight()
    q = bt.quantize(dense, "mxfp4")
    outs = (dense, q.clone())
    return peak_rise(lambda: _MEASURED[work](q, outs))[0] / 1e6


def memory(options) -> Iterator[Row]:
    for work in _MEASURED:
        yield Row(
            f"extra memory of {work}",
            "mxfp4",
            in_new_process(_extra_megabytes, work),
            "a float32 copy",
            ROWS * COLUMNS * 4 / 1e6,
            "MB",
        )
