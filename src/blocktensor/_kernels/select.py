"""Which backend runs."""

import importlib
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._packed import Packed
from . import reference


class Backend(Protocol):
    """The kernel interface. Callers have checked the arguments, and no output is empty."""

    instruction_set: str | None  # None unless it is the cpu backend

    def amax(self, values: Tensor) -> Tensor:
        """The largest magnitude, or NaN, as a float32 scalar."""

    def quantize(self, values: Tensor, out: Packed, rule: str, importance: Tensor | None) -> None:
        """Fill the codes and per-block parts of `out`. Its outer scale is an input."""

    def dequantize(self, packed: Packed, out: Tensor) -> None: ...

    def matmul(
        self, x: Tensor | Packed, weight: Packed, out: Tensor, bias: Tensor | None, alpha: float, beta: float
    ) -> None:
        """`out[M, N] = alpha * x[M, K] @ weight[N, K].T + beta * bias`, with a bias of shape [N] or [M, N].

        M may stand for any number of dims if `out`, and a dense `x`, are contiguous.
        """

    def gather(self, packed: Packed, index: Tensor, out: Tensor) -> None:
        """`out[i] = packed[index[i]]` for a matrix."""

    def copy_codes(self, source: Packed, out: Packed) -> None:
        """The codes alone, into data of the same shape that may be packed differently."""

    def take(self, part: Tensor, dim: int, index: Tensor, out: Tensor) -> None:
        """The entries of a part at `index` along one dim."""

    def write_tiles(self, rows: Tensor, tiles: Tensor) -> None:
        """Padded rows of bytes into `tiles`, which has a row of 64 face rows per tile."""

    def move_records(self, records: Tensor, scales: Tensor, codes: Tensor, half: int, to_records: bool) -> None:
        """Between GGUF's blocks and separate scales and codes."""

    def move_bits(
        self, records: Tensor, stream: Tensor, bits: int, runs: Sequence[reference.BitRun], to_records: bool, /
    ) -> None:
        """Between GGUF's blocks and one part that is scattered over them."""


class BackendInfo(NamedTuple):
    """`cpu` with its instruction set, `triton` or `reference`."""

    name: str
    instruction_set: str | None = None

    def __str__(self) -> str:
        return f"{self.name} ({self.instruction_set})" if self.instruction_set else self.name


_chosen: ContextVar[Backend | None] = ContextVar("blocktensor_backend", default=None)


@cache
def _extension_error() -> str | None:
    try:
        importlib.import_module("blocktensor._native")
    except ImportError as error:
        return str(error)
    return None


@cache
def _cpu(instruction_set: str | None = None) -> Backend:
    from . import cpu

    return cpu.Backend(instruction_set or cpu.default_instruction_set())


@cache
def _default() -> Backend:
    if _extension_error() is None:
        return _cpu()
    warnings.warn(
        f"blocktensor's C++ kernels are not installed ({_extension_error()}), so the much slower reference backend "
        "runs. Install GCC or Clang and then reinstall blocktensor.",
        RuntimeWarning,
        stacklevel=2,
    )
    return reference


@cache
def _triton() -> Any:
    try:
        return importlib.import_module(f"{__package__}.triton")
    except (ImportError, AttributeError):  # absent, or too old
        return None


def cpu_backend() -> Any:
    return _chosen.get() or _default()


def backend_for(tensor: Tensor) -> Backend:
    if tensor.is_cpu:
        return cpu_backend()
    return (_triton() or reference) if tensor.is_cuda and _chosen.get() is not reference else reference


def backend_info(device: torch.device | str = "cpu") -> BackendInfo:
    """Report which kernels this thread would run for tensors on `device`.

    Returns:
        A named tuple of `name` and `instruction_set`, which prints as `cpu (avx2)`, for example.
    """
    chosen = backend_for(torch.empty(0, dtype=torch.uint8, device=device))
    if chosen.instruction_set:
        return BackendInfo("cpu", chosen.instruction_set)
    return BackendInfo("reference" if chosen is reference else "triton")


@contextmanager
def use(chosen: Backend) -> Iterator[None]:
    token = _chosen.set(chosen)
    try:
        yield
    finally:
        _chosen.reset(token)


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Return a context manager that selects the kernels for the current thread.

    Args:
        name: "reference" runs plain torch code on tensors of every device. "cpu" runs the C++ kernels. "triton" runs
            the Triton kernels, which also take CPU tensors if Triton's interpreter is on.
    """
    if name not in ("reference", "cpu", "triton"):
        raise ValueError(f"backend: unknown backend {name!r}; use 'reference', 'cpu' or 'triton'")
    if name == "triton" and _triton() is None:
        raise ValueError("backend: 'triton' is not installed; install Triton 3.6 or later")
    if name == "cpu" and _extension_error() is not None:
        raise ValueError(
            f"backend: 'cpu' is not installed ({_extension_error()}); install GCC or Clang and reinstall blocktensor"
        )
    if name == "triton":
        chosen = _triton() if _triton().products.IS_INTERPRETED else _default()
    else:
        chosen = reference if name == "reference" else _cpu()
    with use(chosen):
        yield
