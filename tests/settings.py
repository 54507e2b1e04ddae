"""Settings on which no result may depend: the package's size thresholds, and torch's default dtype and device."""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch

from blocktensor._distributed.wire import sums
from blocktensor._grid import pieces
from blocktensor._kernels import cpu, plans
from blocktensor._models.generate import runner
from blocktensor._ops.compute import products
from blocktensor._ops.writes import zero_blocks


@contextmanager
def low_thresholds(piece=200):
    """Sends small tensors down the paths of large ones."""
    lowered = [
        (pieces, "PIECE", piece),
        (sums, "PIECE", piece),
        (cpu, "_PANEL", piece),
        (products, "_SMALL_MATRIX", piece // 8),
        (plans, "_MOST_PLANS", 5),
        (runner, "CHUNK", 5),
        (zero_blocks, "_LARGE_BLOCK", 40),
    ]
    with ExitStack() as stack:
        for module, name, value in lowered:
            stack.enter_context(mock.patch.object(module, name, value))
        yield


@contextmanager
def default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


# The meta device stands in for a GPU: a tensor that lands there by mistake has no values, so the test fails.
DEFAULTS = {
    "bfloat16": partial(default_dtype, torch.bfloat16),
    "float64": partial(default_dtype, torch.float64),
    "meta": partial(torch.device, "meta"),
}
