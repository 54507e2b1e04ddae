"""A file of tensors, mapped so that every read gives the file's own bytes, whatever was written to earlier reads."""

import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..errors import bad_file

# Linux allows a process about 65,000 mappings. Once a file has this many, further reads of it make copies.
_MAX_MAPPINGS = 32

Bytes = NDArray[np.uint8]


def is_mapped(tensor: Tensor) -> bool:
    """Whether the tensor is backed by a mapped file, so that holding it costs no memory."""
    return hasattr(tensor.untyped_storage(), "is_mapped")


class TensorFile(Protocol):
    """The bytes of a file, on a disk or on the hub."""

    first_look: int  # how many bytes to ask for when the length of a header is unknown

    def __len__(self) -> int: ...

    def peek(self, start: int, nbytes: int) -> Bytes:
        """A read-only range, cut off at the end of the file."""

    def read(self, start: int, nbytes: int) -> Tensor:
        """A range that the caller may write to."""


Opener = Callable[[Path], TensorFile]


class MappedFile:
    """Hands out ranges of a file as writable tensors that share no memory with each other.

    A write to a private mapping does not change the file, but every later read of that mapping would see it. So each
    mapping lends each range only once, and a second read of the range uses another mapping. A mapping is released with
    its last tensor.

    `data` is a read-only mapping that is never lent. It keeps the contents readable after the file is deleted or
    replaced.
    """

    first_look = sys.maxsize

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path.absolute(), threading.Lock()
        self._lenders: list[tuple[weakref.ref[Bytes], set[int]]] = []  # each with the starts that it has lent
        try:
            self._status = path.stat()
            self.data = self._map()
        except (OSError, RuntimeError) as error:
            cause = f"it cannot be mapped into memory ({str(error).rpartition(': ')[2]})"
            raise bad_file(path, cause, "copy it to a local disk, and check the limits on memory") from None
        self.data.flags.writeable = False

    def __len__(self) -> int:
        return len(self.data)

    def peek(self, start: int, nbytes: int) -> Bytes:
        return self.data[start : start + nbytes]

    def read(self, start: int, nbytes: int) -> Tensor:
        """Flat bytes. Ranges with different starts must not overlap."""
        if not nbytes:
            return torch.empty(0, dtype=torch.uint8, device="cpu")
        with self._lock:
            mapping = self._lender(start)
        if mapping is None:
            return torch.from_numpy(self.data[start : start + nbytes].copy())
        tensor = torch.from_numpy(mapping[start : start + nbytes])
        vars(tensor.untyped_storage())["is_mapped"] = True
        return tensor

    def _lender(self, start: int) -> Bytes | None:
        """A mapping in which the range at `start` is untouched, or None if no more can be made."""
        self._lenders = [(reference, lent) for reference, lent in self._lenders if reference() is not None]
        for reference, lent in self._lenders:
            if start not in lent and (mapping := reference()) is not None:
                lent.add(start)
                return mapping
        if len(self._lenders) < _MAX_MAPPINGS:
            with suppress(OSError, RuntimeError):  # the path no longer leads to the file
                self._check_size()
                mapping = self._map()
                if os.path.samestat(self._path.stat(), self._status):
                    self._lenders.append((weakref.ref(mapping), {start}))
                    return mapping
        return None

    def _check_size(self) -> None:
        """Raise if the file was overwritten in place: reading a mapping past the end kills the process."""
        status = self._path.stat()
        if os.path.samestat(status, self._status) and status.st_size != self._status.st_size:
            raise bad_file(self._path, "it has been written over since it was opened", "load it again")

    def _map(self) -> Bytes:
        # Python's own mmap would hold a file descriptor for each mapping, and a checkpoint may have thousands of files.
        name = os.fsencode(self._path)  # torch takes a str only if it is valid UTF-8
        whole = torch.from_file(name, shared=False, size=self._status.st_size, dtype=torch.uint8, device="cpu")  # type: ignore[arg-type]
        return whole.numpy()
