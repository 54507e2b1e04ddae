"""The ops in the `blocktensor` namespace of torch.library. Exported programs name them, so released schemas stay."""

from typing import Any

import torch
from torch import Tensor

from .._packed import Packed
from . import recipes
from .declare import allocate
from .quantization import quantize_by_record
from .table import INSTALLED

_QUANTIZE_ARGUMENTS = (
    "Tensor values, str name, str element, int[]? format_block_size, ScalarType scale_dtype, str format_rule, "
    "int[]? block_size, str? rule, Tensor? importance"
)
_libraries: list[torch.library.Library] = []  # torch drops a library's ops when it is collected


def _run(name: str, tensors: list[Tensor], recipe: str, fill: bool = True) -> list[Tensor]:
    op, args = INSTALLED.ops[name], recipes.decoder(recipe)(tensors)
    result = op.meta(*args)
    out = allocate(result, args)
    if fill:
        op.fill(result, args, out)
    return out.tensors() if isinstance(out, Packed) else [out]


def _quantize_into(*args: Any) -> None:
    quantize_by_record(*args)


def define_ops() -> None:
    library = torch.library.Library("blocktensor", "DEF")
    _libraries.append(library)

    # On BlockTensors. Dynamo stops at these, and leaves what is behind them to the tracer that knows subclasses.
    for schema, function in (
        (f"quantize({_QUANTIZE_ARGUMENTS}) -> Tensor", quantize_by_record),
        (f"quantize_into({_QUANTIZE_ARGUMENTS}, Tensor(a!) target) -> ()", _quantize_into),
    ):
        library.impl(library.define(schema), function, "CompositeImplicitAutograd")
    # Only BlockTensor's dispatch implements this one.
    library.define("dequantize(Tensor tensor, ScalarType dtype) -> Tensor")
    torch.library.register_autograd("blocktensor::dequantize", lambda ctx, gradient: (gradient, None), lib=library)

    # On plain tensors.
    library.define("run(str name, Tensor[] tensors, str recipe) -> Tensor[]", tags=[torch.Tag.needs_exact_strides])
    library.impl("run", _run, "CompositeExplicitAutograd")
    torch.library.register_fake("blocktensor::run", lambda *args: _run(*args, fill=False), lib=library)  # type: ignore[misc]
