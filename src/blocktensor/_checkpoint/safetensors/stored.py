"""The tensors of safetensors files, before a convention gives them meaning."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..._formats import Format, dtype_name
from ..._grid import counts
from ..._packed import Layout
from ..._tensor import BlockTensor
from ..._tensor.core import wrap
from ..._tensor.layouts import layout_for
from ..._tensor.parts import check_parts
from ..entries import Entry
from ..errors import DOWNLOAD_AGAIN, UNFAMILIAR, CheckpointError, bad_file, blaming, brief
from ..files.fields import MAX_HEADER_BYTES, MAX_TENSORS, check_sizes, first_bytes
from ..files.locate import refuse_pickle
from ..files.mapping import MappedFile, Opener, TensorFile

DTYPES = {
    **{f"{kind[0].upper()}{n}": getattr(torch, f"{kind}{n}") for kind in ("int", "uint") for n in (8, 16, 32, 64)},
    **{f"F{n}": getattr(torch, f"float{n}") for n in (16, 32, 64)},
    **{f"F8_{name.upper()}": getattr(torch, f"float8_{name}") for name in ("e5m2", "e4m3fnuz", "e5m2fnuz")},
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
}
U8, E4M3, F32 = torch.uint8, torch.float8_e4m3fn, torch.float32
FLOATS = (F32, torch.bfloat16, torch.float16)
_MAX_HEADERS_BYTES = 100_000_000


class Stored(NamedTuple):
    path: Path
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    file: TensorFile | None = None  # None for a name that only stands in error messages
    start: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> Tensor:
        assert self.file is not None
        return from_bytes(self.file.read(self.start, self.nbytes), self.dtype, self.shape)

    def peek(self, dtype: str) -> NDArray[Any]:
        """A flat read-only array of this NumPy type, for the few small tensors that describe a weight."""
        assert self.file is not None
        return self.file.peek(self.start, self.nbytes).view(dtype)

    def fault(self, cause: str, way_out: str = UNFAMILIAR) -> CheckpointError:
        return bad_file(self.path, f"{brief(self.name)} {cause}", way_out)


def _open(path: Path) -> Any:
    """A handle for the header, which the safetensors package has checked against the size of the file."""
    start = first_bytes(path, 9)
    if start.startswith(b"PK\x03\x04") or (start[:1] == b"\x80" and start[8:] != b"{"):
        raise refuse_pickle(path)
    size, length = path.stat().st_size, int.from_bytes(start[:8], "little")
    if start[8:] != b"{":
        cause = f"it is neither safetensors nor GGUF: it has {size} bytes and starts with {start!r}"
        raise bad_file(path, cause, "pass a file of one of those kinds, or download it again if it should be one")
    if length > size - 8:
        cause = f"it is truncated: its header needs {length} bytes, and the file has {size}"
        raise bad_file(path, cause, DOWNLOAD_AGAIN)
    if length > MAX_HEADER_BYTES:
        raise bad_file(path, f"its header has {length} bytes, over the limit of {MAX_HEADER_BYTES}", "split the file")
    try:
        return safe_open(path, "numpy", backend="pread")
    except SafetensorError as error:
        detail, way_out = str(error).partition(": ")[2], DOWNLOAD_AGAIN
        if "incomplete" in str(error).lower():
            cause = f"it is truncated, or has bytes to spare: its tensors do not fill {size}"
        elif unknown := re.search(r"unknown variant `(\w+)`", detail):
            cause, way_out = f"it has a tensor of the unknown type {unknown[1]}", "upgrade the safetensors package"
        else:
            cause = f"its header is damaged ({detail})"
        raise bad_file(path, cause, way_out) from None


class Pool:
    """The raw tensors of a checkpoint's files.

    A convention removes those that it recognizes, and the rest are dense.
    """

    def __init__(
        self, files: Sequence[Path], index: Mapping[str, Path] | None = None, opener: Opener = MappedFile
    ) -> None:
        self.tensors: dict[str, Stored] = {}
        self.metadata: dict[Path, dict[str, str]] = {}
        budget = _MAX_HEADERS_BYTES
        for path in files:
            handle, file = _open(path), opener(path)
            header_size = int.from_bytes(file.peek(0, 8).tobytes(), "little")
            budget -= header_size
            names = handle.keys()
            if budget < 0 or len(self.tensors) + len(names) > MAX_TENSORS:
                cause = (
                    f"the checkpoint is over the limit of {MAX_TENSORS} tensors or {_MAX_HEADERS_BYTES} header bytes"
                )
                raise bad_file(path, cause, "split it")
            self.metadata[path] = handle.metadata() or {}
            if self.metadata[path].get("format") == "mlx":
                index = None  # MLX never reads it, and its converters may copy that of the original model
            described = _describe_all(path, handle, file, 8 + header_size)
            for name in names:
                if name in self.tensors and name not in (index or {}):
                    raise bad_file(
                        path, f"{brief(name)} is in {self.tensors[name].path.name} too", "remove one of them"
                    )
                if not index or index.get(name, path) == path:
                    self.tensors[name] = described[name]
        for name, path in (index or {}).items():
            if name not in self.tensors:
                raise bad_file(path, f"it lacks {brief(name)}, which the index places in it", DOWNLOAD_AGAIN)

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def ending(self, *suffixes: str) -> list[Stored]:
        return [stored for name, stored in self.tensors.items() if name.endswith(suffixes)]

    def take(
        self, name: str, owner: Stored, dtypes: Collection[torch.dtype], shape: Sequence[int] | None = None
    ) -> Stored:
        """Remove and return a tensor that `owner` needs, checking its dtype and shape.

        A single number may have any rank.
        """
        stored = self.tensors.pop(name, None)
        if stored is None:
            raise owner.fault(f"needs {brief(name)}, which is missing")
        if stored.dtype not in dtypes:
            raise stored.fault(f"has type {dtype_name(stored.dtype)}, not {' or '.join(map(dtype_name, dtypes))}")
        if shape is not None and stored.shape != tuple(shape) and not {*stored.shape, *shape} <= {1}:
            raise stored.fault(f"has shape {list(stored.shape)}, but {list(shape)} is needed")
        return stored

    def take_matrix(self, name: str, owner: Stored, *dtypes: torch.dtype) -> Stored:
        stored = self.take(name, owner, dtypes)
        if len(stored.shape) < 2:
            raise stored.fault(f"has shape {list(stored.shape)}, but a matrix is needed")
        return stored

    def rest(self) -> dict[str, Entry]:
        return {name: Entry(stored.shape, stored.dtype, None, stored.read) for name, stored in self.tensors.items()}

    def refuse_leftovers(self, suffixes: Iterable[str]) -> None:
        """Raise if a scale or other part belongs to no weight, or if codes have no scale."""
        for stored in self.ending(*suffixes):
            raise stored.fault("belongs to no weight that this convention describes")
        for stored in self.ending(".weight"):
            if stored.dtype.itemsize == 1 or not stored.dtype.is_floating_point:
                raise stored.fault(f"holds {dtype_name(stored.dtype)} codes, but its scale is missing")


def _describe_all(path: Path, handle: Any, file: TensorFile, start: int) -> dict[str, Stored]:
    """The format allows no gaps, so each tensor starts where the one before it ends."""
    tensors = {}
    for name in handle.offset_keys():
        tensors[name] = _describe(path, handle, name, file, start)
        start += tensors[name].nbytes
    if start != len(file):
        raise bad_file(path, "it changed while it was opened", "wait until it is written")
    return tensors


def _describe(path: Path, handle: Any, name: str, file: TensorFile, start: int) -> Stored:
    view = handle.get_slice(name)
    try:
        return Stored(path, name, DTYPES[view.get_dtype()], _checked_sizes(*view.get_shape()), file, start)
    except KeyError:
        raise bad_file(path, f"{brief(name)} has the unknown type {view.get_dtype()}", "store it as bytes") from None
    except ValueError as error:
        raise bad_file(path, f"{brief(name)}: {error}") from None


@lru_cache(maxsize=1024)
def _checked_sizes(*shape: int) -> tuple[int, ...]:
    return check_sizes(shape)


@lru_cache(maxsize=1024)
def _layout(fmt: Format, shape: tuple[int, ...], block_size: tuple[int, ...], scale_dtype: torch.dtype) -> Layout:
    return layout_for("its grid", fmt, check_sizes(shape), block_size)._replace(scale_dtype=scale_dtype)


def layout_of(
    owner: Stored, fmt: Format, shape: Sequence[int], block_size: Sequence[int], scale_dtype: torch.dtype | None = None
) -> Layout:
    try:
        return _layout(fmt, tuple(shape), tuple(block_size), scale_dtype or fmt.scale_dtype)
    except ValueError:
        with blaming(owner.path, brief(owner.name)):
            raise


def scale_shape(layout: Layout) -> tuple[int, ...]:
    return counts(layout.grid)


def as_bytes(tensor: Tensor) -> Tensor:
    """The tensor's bytes as a flat uint8 tensor, in row-major order."""
    # Even a contiguous tensor may have any stride along a dim of size 1, and `view(dtype)` rejects such strides.
    return tensor.resolve_conj().resolve_neg().contiguous().as_strided([tensor.numel()], [1]).view(U8)


def from_bytes(data: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """The inverse of `as_bytes`. The result shares the memory of `data`, unless the file stores it misaligned."""
    if not data.numel():
        return torch.empty(shape, dtype=dtype, device=data.device)
    return (data.clone() if data.data_ptr() % dtype.itemsize else data).view(dtype).view(shape).detach()


def assemble(layout: Layout, dtype: torch.dtype, codes: Tensor, parts: dict[str, Tensor]) -> BlockTensor:
    """Build a quantized tensor from its stored parts.

    The codes may have any dtype, and padding at the end of each row. A missing outer scale is 1.
    """
    parts = {name: part.view(U8) if name == "scale" and part.itemsize == 1 else part for name, part in parts.items()}
    if layout.has_outer:
        parts.setdefault("outer_scale", torch.ones(counts(layout.outer_grid), dtype=F32, device=codes.device))
    codes = as_bytes(codes)
    if codes.numel():
        codes = codes.view(*layout.shape[:-1], -1)[..., : layout.codes_shape[-1]]
    return wrap(check_parts("load", layout, codes, parts), dtype)


def quantized(layout: Layout, dtype: torch.dtype, codes: Callable[[], Tensor], **parts: Callable[[], Tensor]) -> Entry:
    """A quantized entry, given a function to read each of its parts."""
    return Entry(layout.shape, dtype, layout, partial(_read, layout, dtype, codes, parts))


def _read(
    layout: Layout, dtype: torch.dtype, codes: Callable[[], Tensor], parts: Mapping[str, Callable[[], Tensor]]
) -> BlockTensor:
    return assemble(layout, dtype, codes(), {name: read() for name, read in parts.items()})


def without_top_exponent(path: Path, name: str, scale: Tensor) -> Tensor:
    """Guard against the E8M0 byte 255, which gpt-oss and GGUF read as 2^128. It is NaN in MX, and overflows float32."""
    if scale.numel() and int(scale.max()) == 255:
        raise bad_file(path, f"{brief(name)} has a scale of 2^128, which float32 cannot hold")
    return scale
