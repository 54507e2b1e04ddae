"""Products, quantize and dequantize on one large weight."""

import importlib.util
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

import blocktensor as bt

from .harness import COLUMNS, ROWS, Row, copies, in_turn, race, weight

# Ours, and the type of ggml that it is held against.
FORMATS = {"mxfp4": "mxfp4", "nvfp4": "nvfp4", "mxfp8": "q8_0", "q4_0": "q4_0", "q8_0": "q8_0"}


def load_ggml(path: Path):
    """The driver of llama.cpp's kernels, or None if it or llama-cpp-python is missing."""
    if not path.is_file() or importlib.util.find_spec("llama_cpp") is None:
        return None
    spec = importlib.util.spec_from_file_location("ggml_peer", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def batch_one(options) -> Iterator[Row]:
    ggml, dense, x = load_ggml(options.ggml_peer), weight(), torch.randn(1, COLUMNS).bfloat16()
    halves = in_turn(partial(F.linear, x, dense.bfloat16()) for _ in copies(dense.nbytes // 2))
    for name, kind in FORMATS.items():
        q = bt.quantize(dense, name).bfloat16()
        ours, peers = in_turn(partial(F.linear, x, q.clone()) for _ in copies(q.nbytes)), []
        if ggml:
            packed, threads = ggml.quantize(dense.numpy(), kind), torch.get_num_threads()
            for repack in (False, True) if kind in ("q4_0", "mxfp4") else (False,):
                linear = partial(ggml.Linear, packed, kind, ROWS, x.float().numpy(), threads, repack)
                peers.append(in_turn(linear() for _ in copies(packed.nbytes)))
        time, dense_time, *theirs = race(ours, halves, *peers)
        yield Row("linear, batch 1, bfloat16", name, time, f"ggml {kind}", min(theirs, default=None), 1 / 0.9)
        if name == "mxfp4":
            yield Row("linear, batch 1, bfloat16", name, time, "torch bfloat16", dense_time, None)


def batch_256(options) -> Iterator[Row]:
    dense, x = weight(), torch.randn(256, COLUMNS)
    ours = [partial(F.linear, x, bt.quantize(dense, name)) for name in FORMATS]
    theirs, *times = race(partial(F.linear, x, dense), *ours, rounds=5)
    for name, time in zip(FORMATS, times, strict=True):
        yield Row("linear, batch 256, float32", name, time, "torch float32", theirs, 1 / 0.9)


def quantize(options) -> Iterator[Row]:
    dense = weight()
    theirs, *times = race(dense.amax, *(partial(bt.quantize, dense, name) for name in FORMATS))
    for name, time in zip(FORMATS, times, strict=True):
        yield Row("quantize from float32", name, time, "one amax pass", theirs, 5)
    yield Row("quantize from float32", "mxfp4", times[0], "torchao", _torchao_time(dense, lambda make: make), None)


def dequantize(options) -> Iterator[Row]:
    for dtype in (torch.float32, torch.bfloat16):
        dense = weight().to(dtype)
        out, work = torch.zeros_like(dense), f"dequantize(out=), {str(dtype).removeprefix('torch.')}"
        ours = [partial(bt.quantize(dense, name).dequantize, out=out) for name in FORMATS]
        theirs, *times = race(partial(out.copy_, dense), *ours)
        for name, time in zip(FORMATS, times, strict=True):
            yield Row(work, name, time, "out.copy_(dense)", theirs, 1.5)
        if dtype == torch.float32:
            yield Row(work, "mxfp4", times[0], "torchao", _torchao_time(dense, lambda make: make().dequantize), None)


def _torchao_time(dense, choose) -> float | None:
    if importlib.util.find_spec("torchao") is None:
        return None
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    return race(choose(partial(MXTensor.to_mx, dense, torch.float4_e2m1fn_x2, 32)), rounds=1)[0]
