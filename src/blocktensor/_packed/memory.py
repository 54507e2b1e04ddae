"""Asking Linux for huge pages, as NumPy does: they are much cheaper to touch for the first time, and to stream."""

import ctypes
import mmap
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
    """Advise the system about a tensor that has just been allocated. It is free to ignore that."""
    if hasattr(mmap, "MADV_HUGEPAGE") and type(fresh) is Tensor and fresh.is_cpu and fresh.nbytes >= 2 * _HUGE_PAGE:
        skipped = -fresh.data_ptr() % _HUGE_PAGE
        _madvise()(fresh.data_ptr() + skipped, (fresh.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE, mmap.MADV_HUGEPAGE)
    return fresh
