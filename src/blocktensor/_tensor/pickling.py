"""pickle, `torch.save` and `deepcopy`. As with dense tensors, a view keeps its whole base, and aliases stay aliases.

Pickles name `load_holder` and `load_tensor` in this module, so neither may move or drop a version.
"""

import copy
import math
from typing import Any

from .. import _torch
from .._formats import dtype_name, dtype_named
from .._grid.strided import Geometry
from .._packed import Layout
from .core import BlockTensor, Holder, attach, check_dtype
from .parts import check_parts

# Version 2 adds formats, and nothing else. Each pickle has the oldest version that can hold it.
VERSIONS = (1, 2)
_OP = "loading a BlockTensor"
_OWN_ATTRIBUTES = ("_holder", "_known_geometry")


def reduce_holder(holder: Holder) -> tuple[Any, ...]:
    packed = holder.packed
    return load_holder, (packed.layout.format._version, packed.layout.record(), packed.codes, dict(packed.parts))


def reduce_tensor(tensor: BlockTensor, protocol: object = None) -> tuple[Any, ...]:
    view = (tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
    attributes = {name: value for name, value in vars(tensor).items() if name not in _OWN_ATTRIBUTES}
    version = tensor.format._version
    return load_tensor, (version, tensor._holder, view, dtype_name(tensor.dtype), tensor.requires_grad, attributes)


def _check_version(version: object) -> None:
    if version not in VERSIONS:
        raise ValueError(
            f"{_OP}: it was stored in version {version!r} but this release reads up to {VERSIONS[-1]}; "
            "upgrade blocktensor"
        )


def load_holder(version: int, *fields: Any) -> Holder:
    _check_version(version)
    record, codes, parts = fields
    try:
        layout, parts = Layout.from_record(record, _OP), dict(parts)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{_OP}: the layout is damaged ({error}); save the tensor again") from None
    return Holder(check_parts(_OP, layout, codes, parts))


def load_tensor(version: int, *fields: Any) -> BlockTensor:
    _check_version(version)
    holder, (size, stride, offset), dtype, requires_grad, attributes = fields
    check_dtype(_OP, "dtype", dtype_named(dtype))
    is_sound = (
        isinstance(holder, Holder)
        and len(size) == len(stride)
        and all(type(number) is int and number >= 0 for number in (*size, *stride, offset))
        and (0 in size or Geometry(size, stride, offset).last < math.prod(holder.packed.layout.shape))
        and not any(hasattr(BlockTensor, name) or name in _OWN_ATTRIBUTES for name in attributes)
    )
    if not is_sound:
        raise ValueError(
            f"{_OP}: its view {(size, stride, offset)} or its attributes are damaged; save the tensor again"
        )
    tensor = attach(holder, size, stride, offset, dtype_named(dtype))
    vars(tensor).update(attributes)
    tensor.requires_grad_(bool(requires_grad))
    return tensor


def deep_copy(tensor: BlockTensor, memo: dict[int, Any]) -> BlockTensor:
    if not tensor.is_leaf:
        raise RuntimeError("deepcopy: only tensors that are leaves of the autograd graph can be copied; detach() first")
    load, fields = reduce_tensor(tensor)
    duplicate = memo[id(tensor)] = load(*copy.deepcopy(fields, memo))
    if tensor.grad is not None and not _torch.is_parameter(tensor):
        duplicate.grad = copy.deepcopy(tensor.grad, memo)
    return duplicate


def add_methods() -> None:
    Holder.__reduce__ = reduce_holder  # type: ignore[method-assign,assignment]
    BlockTensor.__reduce_ex__ = reduce_tensor  # type: ignore[method-assign,assignment]
    BlockTensor.__deepcopy__ = deep_copy  # type: ignore[method-assign,assignment]
