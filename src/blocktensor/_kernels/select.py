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
from .noise import Noise


class Backend(Protocol):
    """The kernel interface. Callers have checked the arguments, and no output is empty."""

    instruction_set: str | None  # None unless it is the cpu backend

    def amax(self, values: Tensor) -> Tensor:
        """The largest magnitude, or NaN, as a float32 scalar."""

    def quantize(self, values: Tensor, out: Packed, rule: str, importance: Tensor | None, noise: Noise | None) -> None:
        """Fill the codes and per-block parts of `out`. Its outer scale is an input. Without noise, round to nearest."""

    def dequantize(self, packed: Packed, out: Tensor) -> None: ...

    def matmul(
        self, x: Tensor | Packed, weight: Packed, out: Tensor, bias: Tensor | None, alpha: float, beta: float
    ) -> None:
        """`out[M, N] = alpha * x[M, K] @ weight[N, K].T + beta * bias`, with a bias of shape [N] or [M, N].

        M may stand for any number of dims if `out`, and a dense `x`, are contiguous.
        """

    def attention(
        self,
        query: Tensor,
        keys: Tensor | Packed,
        values: Tensor | Packed,
        out: Tensor,
        scoring: reference.Scoring,
        log_sum: Tensor | None,
    ) -> None:
        """`out[B, H, L, E] = softmax(scores) @ values[B, G, S, E]`, for `query[B, H, L, D]` and `keys[B, G, S, D]`.

        No size is 0. G divides H, and query head `h` reads KV head `h // (H // G)`. `Scoring` defines the scores.

        The query and `out` are dense. Each dense tensor has any strides and a float dtype of its own. Keys and values
        are each dense or packed, in any format, on any grid, and packed along any dim. The case to make fast is that
        of a KV cache: packed along the last dim, blocks inside one token, and a slice along S of a larger buffer.

        Values decode to float32, where scores, softmax and sums are computed too (float64 for such an `out`), or else
        as accurately as a matmul in the query's dtype. A query that sees no key gets zeros. A key that is hidden,
        other than by a float mask, has no effect even if it is not finite. A hidden value has none if it is finite.

        `log_sum`, if given, is a contiguous float32 [B, H, L]. It receives `logsumexp` of each query's scores, its sink
        included, which is -inf if there are none. With it, a caller can merge attention over several spans of keys.

        No backend makes a dense copy of all keys or values, stores all scores, or reads a value back from a GPU.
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


def gpu_backend() -> Any:
    """The triton backend, or None if CUDA tensors get the reference."""
    return None if _chosen.get() is reference else _triton()


def backend_for(tensor: Tensor) -> Backend:
    if tensor.is_cpu:
        return cpu_backend()
    return (gpu_backend() or reference) if tensor.is_cuda else reference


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
        chosen = _triton() if _triton().decode.IS_INTERPRETED else _default()
    else:
        chosen = reference if name == "reference" else _cpu()
    with use(chosen):
        yield
