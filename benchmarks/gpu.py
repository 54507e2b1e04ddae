"""The Triton kernels beside dense bfloat16 and torchao: `python -m benchmarks.gpu`.

With TRITON_INTERPRET=1 it rehearses the same calls on a tiny weight on the CPU. Those times say nothing about a GPU.
"""

import importlib.util
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F

import blocktensor as bt

from .harness import HEADER, Row, copies, weight

FORMATS = ("q4_0", "mxfp4", "nvfp4", "int4", "q4_k", "nf4", "q6_k", "mxfp8", "fp8_block", "int8")
BATCHES = (1, 4, 16, 64, 256, 2048)
Timer = Callable[[Sequence[Callable[[], object]]], float]


def in_a_graph(calls: Sequence[Callable[[], object]]) -> float:
    """The median microseconds per call when a CUDA graph replays them in turn, so that Python's time does not count."""
    calls = list(calls) * -(-20 // len(calls))
    calls[0]()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in calls:
            call()
    times = []
    for _ in range(7):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # keeps the GPU busy while the timed replay is launched
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times) * 1000 / len(calls)


def eagerly(calls: Sequence[Callable[[], object]], rounds: int = 20) -> float:
    """The median microseconds per call from Python, by the wall clock."""
    times = []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for call in list(calls) * rounds:
            call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6 / len(calls) / rounds


def _torchao_linear(x: torch.Tensor, weight) -> torch.Tensor:
    """torchao has no weight-only matmul for MX tensors, and dequantizes NVFP4 for its own."""
    return F.linear(x, weight.dequantize(x.dtype))


def _rotation(tensor: torch.Tensor, nbytes: int) -> list[torch.Tensor]:
    return [tensor.clone() for _ in copies(nbytes)] if tensor.is_cuda else [tensor]


def products(
    dense: torch.Tensor, names: Sequence[str], batches: Sequence[int], timer: Timer, label: str
) -> Iterator[Row]:
    inputs = {batch: torch.randn(batch, dense.shape[1]).to(dense) for batch in batches}
    twins = _rotation(dense, dense.nbytes)
    peers = {batch: timer([partial(F.linear, x, each) for each in twins]) for batch, x in inputs.items()}
    for name in names:
        weights = _rotation(bt.quantize(dense, name), dense.numel() // 2)
        for batch, x in inputs.items():
            ours = timer([partial(F.linear, x, each) for each in weights])
            work = f"{label}, {' x '.join(map(str, dense.shape))}, batch {batch}"
            yield Row(work, name, ours, "torch bfloat16", peers[batch], "µs")
            if batch == 1 and name in ("mxfp4", "nvfp4", "mxfp8") and importlib.util.find_spec("torchao"):
                theirs = timer([partial(_torchao_linear, x, bt.to_torchao(weights[0]))])
                yield Row(work, name, ours, "torchao", theirs, "µs")


def conversions(dense: torch.Tensor, names: Sequence[str], timer: Timer) -> Iterator[Row]:
    copy = timer([dense.clone])
    for name in names:
        yield Row("quantize", name, timer([partial(bt.quantize, dense, name)]), "a copy", copy, "µs")
        yield Row("dequantize", name, timer([bt.quantize(dense, name).dequantize]), "a copy", copy, "µs")


def attention(like: torch.Tensor, tokens: int, timer: Timer) -> Iterator[Row]:
    """One new token with the heads of Llama 3 8B."""
    query, states = torch.randn(1, 32, 1, 128).to(like), torch.randn(1, 8, tokens, 128).to(like)

    def over(cache: torch.Tensor) -> float:
        pairs = zip(_rotation(cache, cache.numel()), _rotation(cache, cache.numel()), strict=True)
        return timer([partial(F.scaled_dot_product_attention, query, *pair, enable_gqa=True) for pair in pairs])

    dense = over(states)
    for name in ("q8_0", "q4_0"):
        yield Row(f"attention, {tokens} cached", name, over(bt.quantize(states, name)), "torch bfloat16", dense, "µs")


def gpu(options: object = None) -> Iterator[Row]:
    """Without a GPU there are no rows."""
    if torch.cuda.is_available():
        dense = weight().to("cuda", torch.bfloat16)
        yield from products(dense, FORMATS, BATCHES, in_a_graph, "GPU linear")
        for other in (dense.view(4096, -1), dense[:4096], dense.repeat(2, 2)):
            yield from products(other, FORMATS[:2], (1, 16), in_a_graph, "GPU linear")
        yield from products(dense, FORMATS[:1], (1,), eagerly, "GPU linear from Python")
        yield from conversions(dense, FORMATS[:5], partial(eagerly, rounds=2))
        yield from attention(dense, 32768, in_a_graph)


def rehearsal() -> Iterator[Row]:
    def once(calls: Sequence[Callable[[], object]]) -> float:
        start = time.perf_counter()
        calls[0]()
        return (time.perf_counter() - start) * 1e6

    with bt.backend("triton"):
        dense = torch.randn(4, 128, dtype=torch.bfloat16)
        yield from products(dense, FORMATS[:2], (1, 16), once, "interpreted linear")
        yield from conversions(dense, FORMATS[:1], once)
        yield from attention(dense, 4, once)


def main() -> None:
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if not is_interpreted and not (torch.cuda.is_available() and bt.backend_info("cuda").name == "triton"):
        sys.exit("this needs a CUDA device and Triton; set TRITON_INTERPRET=1 to rehearse on the CPU")
    device = "Triton's interpreter" if is_interpreted else torch.cuda.get_device_name()
    print(f"{device}, torch {torch.__version__}\n\n| {' | '.join(HEADER)} |\n{'|---' * len(HEADER)}|")
    for row in rehearsal() if is_interpreted else gpu():
        print(f"| {' | '.join(row.cells())} |", flush=True)


if __name__ == "__main__":
    main()
