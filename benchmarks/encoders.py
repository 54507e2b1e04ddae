"""The encoders of ggml's and bitsandbytes' formats, beside their own: time on one thread, and squared error."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial

import gguf
import torch

import blocktensor as bt

from .harness import race, rounded, weight
from .products import load_ggml

ROWS = 256  # ggml takes up to a second for every seven million values
GGML_TYPES = ("q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs")


def _cells(dense: torch.Tensor, importance: torch.Tensor | None, name: str, encode: Callable, decode: Callable) -> str:
    ours = partial(bt.quantize, dense, name, scale_rule=None if importance is None else "search", importance=importance)
    times = race(ours, encode, seconds=0.02, rounds=3)
    weights = 1 if importance is None else importance
    errors = [
        ((values - dense).double().square() * weights).sum() for values in (ours().dequantize(), decode(encode()))
    ]
    return f"{rounded(times[0])} ms | {rounded(times[1])} ms | {errors[0] / errors[1]:.3f}"


def _rows(ggml, dense: torch.Tensor) -> Iterator[str]:
    for name in GGML_TYPES if ggml else ():
        kind = gguf.GGMLQuantizationType[name.upper()]

        def decode(data, kind=kind):
            return torch.from_numpy(gguf.dequantize(data.reshape(ROWS, -1), kind))

        importance = torch.randn(dense.shape[1]).exp()
        plain = _cells(dense, None, name, partial(ggml.quantize, dense.numpy(), name), decode)
        weighted = _cells(
            dense, importance, name, partial(ggml.quantize, dense.numpy(), name, importance.numpy()), decode
        )
        yield f"| {name} | {plain} | {weighted} |"
    if importlib.util.find_spec("bitsandbytes"):
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        for name in ("nf4", "bnb_fp4"):
            encode = partial(quantize_4bit, dense, blocksize=64, quant_type=name.removeprefix("bnb_"))
            yield f"| {name} | {_cells(dense, None, name, encode, lambda pair: dequantize_4bit(*pair))} | | | |"


def encoders(options) -> Iterator[str]:
    """Formats whose peer is not installed are left out."""
    header = ["Format", "Time", "Peer's time", "Error", "Time, with importance", "Peer's time", "Error"]
    yield f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|"
    torch.set_num_threads(1)
    try:
        yield from _rows(load_ggml(options.ggml_peer), weight()[:ROWS])
    finally:
        torch.set_num_threads(options.threads)
