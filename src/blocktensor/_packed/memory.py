"""Advice to Linux and to its C library about memory. Elsewhere these functions do nothing."""

import ctypes
import mmap
import sys
from functools import cache
from typing import Any

from torch import Tensor

_HUGE_PAGE = 2 << 20


@cache
def _madvise() -> Any:
    function = ctypes.CDLL(None).madvise
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return function


def prefer_huge_pages(fresh: Tensor) -> Tensor:
    """Ask for huge pages under a new tensor, as NumPy does. They are much cheaper to first touch, and to stream."""
    if hasattr(mmap, "MADV_HUGEPAGE") and type(fresh) is Tensor and fresh.is_cpu and fresh.nbytes >= 2 * _HUGE_PAGE:
        skipped = -fresh.data_ptr() % _HUGE_PAGE
        _madvise()(fresh.data_ptr() + skipped, (fresh.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE, mmap.MADV_HUGEPAGE)
    return fresh


def drop_pages(used: Tensor) -> None:
    """Give up the pages under contiguous bytes that nothing will read again.

    What has been read of a mapped file otherwise stays resident for as long as any tensor keeps the mapping.
    """
    skipped = -used.data_ptr() % mmap.PAGESIZE
    if sys.platform == "linux" and (length := (used.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
        _madvise()(used.data_ptr() + skipped, length, mmap.MADV_DONTNEED)


def release_freed_memory() -> None:
    """glibc keeps what is freed in the middle of its heap resident, even where it cannot use the holes again."""
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)
