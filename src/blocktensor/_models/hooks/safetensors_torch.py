"""Teaching `safetensors.torch` to write quantized tensors and to read them back.

peft, accelerate, `Trainer` and sentence-transformers all save a state dict with `save_file` or `save_model`, and read
it with `load_file`. They import those functions by name, possibly before blocktensor is imported, so wrapping them
would come too late. The wrappers go around the helpers that they look up in their own module instead. This is the only
module that uses private names of safetensors, and tests/fit/test_saving.py pins them.
"""

from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import wrapt
from torch import Tensor

from ..._checkpoint.conventions import native
from ..._checkpoint.errors import raised_by
from ..._checkpoint.safetensors.stored import Pool
from ..._ops.table import INSTALLED
from ..._tensor import BlockTensor
from ..._tensor.act_order import ActOrderTensor
from .wrapping import Stock, wrap

# A key in the metadata of the files written here. From any other file, `load_file` returns the parts as they are.
_MARK = "blocktensor.assemble"


class _Specs(dict[str, object]):
    """The tensors as the Rust code takes them, with the metadata that describes the quantized ones."""

    metadata: dict[str, str]


def _flatten(stock: Stock, _: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensors, *rest = args
    if not isinstance(tensors, Mapping) or not any(isinstance(each, BlockTensor) for each in tensors.values()):
        return stock(*args, **kwargs)
    parts, metadata = native.flatten_all("save_file", tensors)
    specs = _Specs(stock(parts, *rest, **kwargs))
    specs.metadata = metadata | {_MARK: "true"}
    return specs


def _serialize(stock: Stock, _: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if args and isinstance(args[0], _Specs):
        kwargs = kwargs | {"metadata": (kwargs.get("metadata") or {}) | args[0].metadata}
    return stock(*args, **kwargs)


class _AssemblingFile(wrapt.ObjectProxy):
    def __init__(self, handle: object, path: Path, device: str | int) -> None:
        super().__init__(handle)
        self._self_path, self._self_device = path, device

    def __enter__(self) -> "_AssemblingFile":
        self.__wrapped__.__enter__()
        return self

    def get_tensors(self) -> dict[str, Tensor]:
        with raised_by("load_file"):
            entries = native.read(Pool([self._self_path]))
            return {name: entry.read().to(self._self_device) for name, entry in entries.items()}


def _open(stock: Stock, _: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    handle = stock(*args, **kwargs)
    if args and _MARK in (handle.metadata() or {}):
        return _AssemblingFile(handle, Path(args[0]), kwargs.get("device") or "cpu")
    return handle


def _storage(tensor: BlockTensor) -> torch.UntypedStorage:
    """The memory of the codes. safetensors and its users find tied weights by the address of `storage()`."""
    codes = (tensor._sorted if isinstance(tensor, ActOrderTensor) else tensor)._holder.packed.codes
    return codes.untyped_storage()[codes.storage_offset() :]


_WRAPPERS: dict[str, Stock] = {
    "_flatten_as_ptr": _flatten,
    "serialize": _serialize,
    "serialize_file": _serialize,
    "safe_open": _open,
}


def install(module: ModuleType) -> None:
    # It is all or nothing. Once `storage()` works, an unwrapped `save_file` would read dense values from the codes.
    if all(hasattr(module, name) for name in _WRAPPERS):
        wrap(module, _WRAPPERS)
        INSTALLED.shortcut(Tensor.storage, _storage)
