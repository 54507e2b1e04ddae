"""The one place where kernels are launched."""

from contextlib import nullcontext
from typing import Any

import torch


def launch(kernel: Any, programs: int, device: torch.device, *args: Any, warps: int = 4) -> Any:
    """Returns the compiled kernel, or None in the interpreter."""
    # Codes and values must equal the reference's bit for bit, so no product may be fused with a sum.
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        return kernel[(programs,)](*args, num_warps=warps, enable_fp_fusion=False)
