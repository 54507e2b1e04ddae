"""The arguments of `blocktensor::run`, the graph op that stands for any op without a typed one of its own.

They travel as a list of plain tensors and a recipe: a Python literal that says what they were. Exported programs hold
recipes, so every form that has been released must keep decoding.
"""

import ast
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._formats import dtype_name, dtype_named
from .._grid.strided import Geometry
from .._packed import Layout, Packed
from .._tensor.core import BlockTensor, Holder, attach


def encode(arg: Any, tensors: list[Tensor]) -> Any:
    if isinstance(arg, BlockTensor):
        packed, first = arg._holder.packed, len(tensors)
        tensors += packed.tensors()
        return ("quantized", first, packed.layout.record(), tuple(arg._geometry), arg.ndim, dtype_name(arg.dtype))
    if isinstance(arg, Tensor):
        tensors.append(arg)
        return ("tensor", len(tensors) - 1)
    if isinstance(arg, Layout):
        return ("layout", arg.record())
    if isinstance(arg, (list, tuple)):
        return ("tuple", *(encode(item, tensors) for item in arg))
    if isinstance(arg, np.ndarray):
        return ("indices", arg.tolist())
    if isinstance(arg, torch.dtype):
        return ("dtype", dtype_name(arg))
    if isinstance(arg, torch.device):
        return ("device", str(arg))
    if isinstance(arg, (float, torch.SymFloat)):
        return ("float", repr(float(arg)))  # inf and nan are no literals
    return ("plain", int(arg) if isinstance(arg, torch.SymInt) else arg)


@lru_cache(maxsize=4096)
def decoder(recipe: str) -> Callable[[list[Tensor]], Any]:
    return _build_decoder(ast.literal_eval(recipe))


def _build_decoder(encoded: tuple[Any, ...]) -> Callable[[list[Tensor]], Any]:
    kind, *fields = encoded
    if kind == "tensor":
        return lambda tensors: tensors[fields[0]]
    if kind == "tuple":
        items = [_build_decoder(field) for field in fields]
        return lambda tensors: tuple(item(tensors) for item in items)
    if kind == "quantized":
        first, layout, view, rank = fields[0], Layout.from_record(fields[1]), Geometry(*fields[2]), fields[3]
        names, dtype = list(layout.part_dtypes), dtype_named(fields[4])

        def quantized(tensors: list[Tensor]) -> BlockTensor:
            packed = Packed(layout, tensors[first], dict(zip(names, tensors[first + 1 :], strict=False)))
            return attach(Holder(packed), view.size[:rank], view.stride[:rank], view.offset, dtype)

        return quantized
    constant = _CONSTANTS[kind](fields[0])
    return lambda tensors: constant


_CONSTANTS: dict[str, Callable[[Any], Any]] = {
    "layout": Layout.from_record,
    "indices": lambda values: np.array(values, dtype=np.int64),
    "dtype": dtype_named,
    "device": torch.device,
    "float": float,
    "plain": lambda value: value,
}
