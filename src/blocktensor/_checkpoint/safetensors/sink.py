"""Writing a safetensors file from tensors that come one at a time, in bounded memory."""

import mmap
import os
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, TensorSpec, serialize_file
from torch import Tensor

from ..._formats import dtype_name
from ..entries import has_memory
from ..errors import CheckpointError, brief
from ..files.fields import MAX_HEADER_BYTES, MAX_RANK
from ..files.mapping import is_mapped
from .stored import DTYPES, as_bytes

# The safetensors package needs all of a file's tensors at once. Beyond this many bytes, tensors wait in a scratch file.
MEMORY_BUDGET = 256 << 20
_DTYPES = set(DTYPES.values())
_EMPTY = 1  # the address of a tensor without elements, since Rust takes no null pointer


class _Waiting(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    nbytes: int
    data: Tensor | int  # the tensor, or its offset in the scratch file


class Sink:
    def __init__(self, folder: Path, cleanup: ExitStack, budget: int | None = None) -> None:
        self.nbytes = 0
        self.tensors: dict[str, _Waiting] = {}
        self._folder, self._cleanup, self._room = folder, cleanup, MEMORY_BUDGET if budget is None else budget
        self._scratch: IO[bytes] | None = None

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            if tensor.dtype not in _DTYPES or tensor.ndim > MAX_RANK or name == "__metadata__":
                raise CheckpointError(
                    f"safetensors cannot hold {brief(name)}, of type {dtype_name(tensor.dtype)} with {tensor.ndim} "
                    f"dims; convert or rename it, and keep to {MAX_RANK} dims"
                )
            if not (tensor.is_cpu and has_memory(tensor)):  # `write` hands its address to Rust, which trusts it
                raise CheckpointError(f"{brief(name)} has no values in the CPU's memory; load or gather them first")
            tensor = tensor.resolve_conj().resolve_neg().contiguous()
            self.tensors[name] = _Waiting(tensor.dtype, tuple(tensor.shape), tensor.nbytes, self._keep(tensor))
            self.nbytes += tensor.nbytes

    def _keep(self, tensor: Tensor) -> Tensor | int:
        if is_mapped(tensor):
            return tensor
        if tensor.untyped_storage().nbytes() > tensor.nbytes:  # a view would keep its whole base alive
            tensor = tensor.clone()
        if tensor.nbytes <= self._room:
            self._room -= tensor.nbytes
            return tensor
        if self._scratch is None:
            self._scratch = self._cleanup.enter_context(tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
        place = self._scratch.tell()
        self._scratch.write(as_bytes(tensor).numpy().data)
        return place

    def write(self, path: Path, metadata: dict[str, str]) -> None:
        start = 0
        if self._scratch is not None:
            self._scratch.flush()
            mapping = np.frombuffer(mmap.mmap(self._scratch.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
            start = mapping.ctypes.data
        specs = {
            name: TensorSpec(
                dtype=dtype_name(dtype),
                shape=shape,
                data_ptr=start + data if isinstance(data, int) else data.data_ptr() if nbytes else _EMPTY,
                data_len=nbytes,
            )
            for name, (dtype, shape, nbytes, data) in self.tensors.items()
        }
        try:
            serialize_file(specs, path, metadata)
        except SafetensorError as error:
            raise OSError(str(error).rpartition(": ")[2]) from error
        if self._scratch is not None:
            self._scratch.close()
        with path.open("rb") as file:
            header_size = int.from_bytes(file.read(8), "little")
        if (size := os.path.getsize(path)) != 8 + header_size + self.nbytes:
            raise OSError(f"only {size} bytes arrived")
        if header_size > MAX_HEADER_BYTES:
            raise CheckpointError(f"{len(specs)} tensors are too many for one file's header; use smaller shards")
