"""The Triton kernels beside dense bfloat16 and torchao. Without a GPU there are no rows."""

import importlib.util
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

import blocktensor as bt

from .harness import COLUMNS, Row, weight


def gpu(options) -> Iterator[Row]:
    if not torch.cuda.is_available():
        return
    from triton.testing import do_bench  # it empties the cache between calls

    dense = weight().to("cuda", torch.bfloat16)
    for name in ("mxfp4", "nvfp4", "int4", "mxfp8", "fp8_block", "int8"):
        q = bt.quantize(dense, name)
        for batch in (1, 8, 256):
            x = torch.randn(batch, COLUMNS).to(dense)
            ours, work = do_bench(partial(F.linear, x, q)), f"{torch.cuda.get_device_name()}: linear, batch {batch}"
            target = 1 / 3 if batch == 1 and q.format.bits == 4 else None
            yield Row(work, name, ours, "torch bfloat16", do_bench(partial(F.linear, x, dense)), target)
            if name in ("mxfp4", "nvfp4", "mxfp8") and importlib.util.find_spec("torchao"):
                yield Row(work, name, ours, "torchao", do_bench(partial(F.linear, x, bt.to_torchao(q))), None)
        yield Row(
            "quantize on the GPU", name, do_bench(partial(bt.quantize, dense, name)), "amax", do_bench(dense.amax), None
        )
        yield Row("dequantize on the GPU", name, do_bench(q.dequantize), "a copy", do_bench(dense.clone), None)
