"""Moving tensors out of private memory, into temporary files whose pages the system can drop and read again."""

import os
import tempfile

import torch
from torch import Tensor

from ..._packed import Packed
from ..._tensor import BlockTensor
from ..._tensor.act_order import ActOrderTensor
from ..._tensor.core import wrap
from .mapping import is_mapped

# Each tensor takes one of the 65,000 mappings that Linux allows a process, so small ones stay in memory.
_LEAST_BYTES = 1 << 18


def on_disk(tensor: Tensor) -> Tensor:
    """A copy on the CPU, with the same order of strides. Its file has no name, and goes when the copy does."""
    if isinstance(tensor, BlockTensor) and not isinstance(tensor, ActOrderTensor):
        packed = tensor._packed
        parts = {name: on_disk(part) for name, part in packed.parts.items()}
        return wrap(Packed(packed.layout, on_disk(packed.codes), parts), tensor.dtype, scalar=not tensor.ndim)
    tensor = tensor.detach()
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    if not is_plain or tensor.nbytes < _LEAST_BYTES:
        return tensor.to("cpu", copy=True)
    copy = tensor.to("cpu", copy=not tensor.is_contiguous())
    try:
        with tempfile.NamedTemporaryFile(prefix="blocktensor-") as file:
            file.write(copy.as_strided([copy.numel()], [1]).view(torch.uint8).numpy().data)
            file.flush()
            flat = torch.from_file(os.fsencode(file.name), False, copy.numel(), dtype=copy.dtype, device="cpu")  # type: ignore[arg-type]
    except OSError as error:
        cause = f"cannot write a temporary file in {tempfile.gettempdir()} ({error.strerror})"
        raise ValueError(f"{cause}; set TMPDIR to a folder on a disk with more room") from None
    vars(flat.untyped_storage())["is_mapped"] = True
    return flat.as_strided(copy.shape, copy.stride())


def file_backed(tensor: Tensor) -> Tensor:
    """The tensor itself if a file backs it already, and otherwise `on_disk`."""
    return tensor if type(tensor) is Tensor and is_mapped(tensor) else on_disk(tensor)
