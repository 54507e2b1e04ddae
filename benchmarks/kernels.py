"""Dequantizing one large weight, and quantizing it: beside torchao, stochastically, and along its other dim."""

import importlib.util
from collections.abc import Iterator
from functools import partial

import torch

import blocktensor as bt

from .harness import Row, race, weight

FORMATS = ("mxfp4", "nvfp4", "mxfp8", "int4")


def quantize(options) -> Iterator[Row]:
    dense = weight()
    (time,) = race(partial(bt.quantize, dense, "mxfp4"))
    yield Row("quantize from float32", "mxfp4", time, "torchao", _torchao_time(dense, lambda make: make))
    for name in ("mxfp8", "nvfp4", "int8", "nf4"):
        nearest = partial(bt.quantize, dense, name)
        ours, theirs = race(partial(nearest, rounding="stochastic"), nearest)
        yield Row("quantize stochastically", name, ours, "rounding to nearest", theirs)
    along_rows = partial(bt.quantize, dense, "mxfp8")
    theirs, *times = race(along_rows, partial(along_rows, block_size=(32, 1)), partial(bt.quantize, dense.t(), "mxfp8"))
    for work, time in zip(("quantize along columns", "quantize a transposed view"), times, strict=True):
        yield Row(work, "mxfp8", time, "quantizing along rows", theirs)


def dequantize(options) -> Iterator[Row]:
    for dtype in (torch.float32, torch.bfloat16):
        dense = weight().to(dtype)
        out, work = torch.zeros_like(dense), f"dequantize(out=), {str(dtype).removeprefix('torch.')}"
        ours = [partial(bt.quantize(dense, name).dequantize, out=out) for name in FORMATS]
        theirs, *times = race(partial(out.copy_, dense), *ours)
        for name, time in zip(FORMATS, times, strict=True):
            yield Row(work, name, time, "out.copy_(dense)", theirs)
        if dtype == torch.float32:
            yield Row(work, "mxfp4", times[0], "torchao", _torchao_time(dense, lambda make: make().dequantize))


def _torchao_time(dense, choose) -> float | None:
    if importlib.util.find_spec("torchao") is None:
        return None
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    return race(choose(partial(MXTensor.to_mx, dense, torch.float4_e2m1fn_x2, 32)), rounds=1)[0]
