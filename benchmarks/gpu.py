"""The Triton kernels beside dense bfloat16 and torchao: `python -m benchmarks.gpu`.

With TRITON_INTERPRET=1 it rehearses the same calls on a tiny weight on the CPU. Those times say nothing about a GPU.
"""

import importlib.util
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F

import blocktensor as bt

from .harness import HEADER, Row, weight

FORMATS = ("mxfp4", "nvfp4", "int4", "mxfp8", "fp8_block", "int8", "q4_k", "q6_k", "nf4")


def _torchao_linear(x: torch.Tensor, weight) -> torch.Tensor:
    """torchao has no weight-only matmul for MX tensors, and dequantizes NVFP4 for its own."""
    return F.linear(x, weight.dequantize(x.dtype))


def rows(dense: torch.Tensor, milliseconds: Callable[[Callable[[], object]], float], device: str) -> Iterator[Row]:
    for name in FORMATS:
        q = bt.quantize(dense, name)
        for batch in (1, 8, 256):
            x = torch.randn(batch, dense.shape[1]).to(dense)
            ours, work = milliseconds(partial(F.linear, x, q)), f"{device}: linear, batch {batch}"
            yield Row(work, name, ours, "torch bfloat16", milliseconds(partial(F.linear, x, dense)))
            if name in ("mxfp4", "nvfp4", "mxfp8") and importlib.util.find_spec("torchao"):
                yield Row(work, name, ours, "torchao", milliseconds(partial(_torchao_linear, x, bt.to_torchao(q))))
        for work, call, peer, peer_call in (
            ("quantize", partial(bt.quantize, dense, name), "amax", dense.amax),
            ("dequantize", q.dequantize, "a copy", dense.clone),
        ):
            yield Row(f"{device}: {work}", name, milliseconds(call), peer, milliseconds(peer_call))


def gpu(options: object = None) -> Iterator[Row]:
    """Without a GPU there are no rows."""
    if torch.cuda.is_available():
        from triton.testing import do_bench  # It empties the cache between calls.

        yield from rows(weight().to("cuda", torch.bfloat16), do_bench, torch.cuda.get_device_name())


def rehearsal() -> Iterator[Row]:
    def once(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        return (time.perf_counter() - start) * 1000

    with bt.backend("triton"):
        yield from rows(torch.randn(16, 128, dtype=torch.bfloat16), once, "Triton's interpreter")


def main() -> None:
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if not is_interpreted and not (torch.cuda.is_available() and bt.backend_info("cuda").name == "triton"):
        sys.exit("this needs a CUDA device and Triton; set TRITON_INTERPRET=1 to rehearse on the CPU")
    print(f"torch {torch.__version__}\n\n| {' | '.join(HEADER)} |\n{'|---' * len(HEADER)}|")
    for row in rehearsal() if is_interpreted else gpu():
        print(f"| {' | '.join(row.cells())} |", flush=True)


if __name__ == "__main__":
    main()
