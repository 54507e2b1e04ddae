"""Declaring an op once, as a meta function and a kernel. Every other form of it is derived here."""

import ast
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._formats import dtype_name, dtype_named
from .._grid.strided import Geometry
from .._packed import Layout, Packed
from .._tensor.core import BlockTensor, Holder, attach, is_traced, wrap

library = torch.library.Library("blocktensor", "DEF")
_OPS: dict[str, "Op"] = {}


class Result(NamedTuple):
    """What a meta function has worked out, from integers alone."""

    shape: Sequence[int]
    dtype: torch.dtype
    layout: Layout | None = None  # None for a dense result
    order: Sequence[int] | None = None  # dims from the longest stride to the shortest; None is row-major
    args: tuple[Any, ...] | None = None  # for the kernel, in place of the op's own arguments
    device: torch.device | None = None  # None is that of the first tensor


def tensors_in(args: Sequence[Any]) -> Iterator[Tensor]:
    for arg in args:
        if isinstance(arg, Tensor):
            yield arg
        elif type(arg) in (list, tuple):
            yield from tensors_in(arg)


class Op:
    """`meta(*args)` checks the arguments and returns a `Result`. `kernel(*args, out=)` fills a tensor or a `Packed`.

    On the meta device only `meta` runs. Under tracing the op is one opaque node, whose fake form is `meta` too.
    """

    def __init__(self, name: str, meta: Callable[..., Result], kernel: Callable[..., None], key: str = "") -> None:
        self.name, self.meta, self.kernel, self.key = name, meta, kernel, key or name
        _OPS[self.key] = self

    def __call__(self, *args: Any) -> Any:
        result = self.meta(*args)
        if any(map(is_traced, tensors_in(args))):
            tensors: list[Tensor] = []
            recipe = repr(_encode(args, tensors))
            first, *parts = torch.ops.blocktensor.run(self.key, tensors, recipe)
            out = (
                Packed(result.layout, first, dict(zip(result.layout.part_dtypes, parts, strict=True)))
                if result.layout
                else first
            )
        else:
            out = allocate(result, args)
            self.fill(result, args, out)
        return wrap(out, result.dtype, result.order, scalar=not result.shape) if isinstance(out, Packed) else out

    def fill(self, result: Result, args: Sequence[Any], out: Tensor | Packed) -> None:
        if out.device.type != "meta":
            self.kernel(*(args if result.args is None else result.args), out=out)


def unused_key(key: str) -> str:
    """Graphs find an op by its key, so two ops may not share one. Ops of one name count in order of definition."""
    candidates = itertools.chain([key], (f"{key}#{count}" for count in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in _OPS)


def allocate(result: Result, args: Sequence[Any]) -> Tensor | Packed:
    device = result.device or next(tensors_in(args)).device
    if result.layout is not None:
        return Packed.empty(result.layout, device)
    if result.order is None:
        return torch.empty(result.shape, dtype=result.dtype, device=device)
    return torch.empty_permuted(result.shape, list(result.order), dtype=result.dtype, device=device)


# Under tracing, arguments travel as a list of plain tensors and a recipe: a Python literal that says what they were.


def _encode(arg: Any, tensors: list[Tensor]) -> Any:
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
        return ("tuple", *(_encode(item, tensors) for item in arg))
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
def _decoder(recipe: str) -> Callable[[list[Tensor]], Any]:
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


def _run(name: str, tensors: list[Tensor], recipe: str, fill: bool = True) -> list[Tensor]:
    op, args = _OPS[name], _decoder(recipe)(tensors)
    result = op.meta(*args)
    out = allocate(result, args)
    if fill:
        op.fill(result, args, out)
    return out.tensors() if isinstance(out, Packed) else [out]


library.define("run(str name, Tensor[] tensors, str recipe) -> Tensor[]", tags=[torch.Tag.needs_exact_strides])
library.impl("run", _run, "CompositeExplicitAutograd")
torch.library.register_fake("blocktensor::run", lambda *args: _run(*args, fill=False), lib=library)  # type: ignore[misc]
