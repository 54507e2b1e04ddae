"""The ops in the `blocktensor` namespace of torch.library. Exported programs name them, so released schemas stay.

A traced graph holds no BlockTensor. The frequent ops appear in it as the typed ops below, which take a quantized tensor
as the three arguments of `_tensor/operands.py`. Every other op appears as `run`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _kernels, _torch
from .._formats import Format
from .._packed import Packed
from .._tensor.operands import parse
from . import recipes
from .compute.linear import linear_in_graph
from .declare import allocate
from .quantization import noise_for, quantize_checked
from .registry import require
from .table import INSTALLED

_libraries: list[torch.library.Library] = []  # torch drops a library's ops when it is collected


def _call(key: str, args: tuple[Any, ...], is_fake: bool) -> list[Tensor]:
    """Run a declared op. Its fake form is its meta function alone."""
    op = INSTALLED.ops[key]
    with _torch.without_torch_function():
        result = op.meta(*args)
        out = allocate(result, args)
        if not is_fake:
            op.fill(result, args, out)
    return out.tensors() if isinstance(out, Packed) else [out]


def _run(name: str, tensors: list[Tensor], recipe: str, *, is_fake: bool = False) -> list[Tensor]:
    return _call(name, recipes.decoder(recipe)(tensors), is_fake)


def _linear(
    input: Tensor, codes: Tensor, parts: list[Tensor], description: str, bias: Tensor | None, *, is_fake: bool = False
) -> Tensor:
    if not is_fake and (out := linear_in_graph(input, codes, parts, description, bias)) is not None:
        return out
    weight = parse(description)
    transposed = weight._replace(view=weight.view.transposed()).tensor(codes, parts)
    return _call("product", ("linear", (2, 2), input, transposed, bias, 1, 1), is_fake)[0]


def _linear_quantized(
    input_codes: Tensor,
    input_parts: list[Tensor],
    input_description: str,
    codes: Tensor,
    parts: list[Tensor],
    description: str,
    bias: Tensor | None,
    *,
    is_fake: bool = False,
) -> Tensor:
    input = parse(input_description).tensor(input_codes, input_parts)
    with _torch.without_torch_function():
        return _linear(input, codes, parts, description, bias, is_fake=is_fake)


def _quantize(
    values: Tensor,
    description: str,
    rule: str,
    importance: Tensor | None,
    seed: Tensor | None = None,
    *,
    is_fake: bool = False,
) -> list[Tensor]:
    result = parse(description)
    fits = values.shape == result.layout.shape[: result.rank]
    require(fits, "quantize", f"the values have shape {tuple(values.shape)}; pass shape {result.layout.shape}")
    noise = noise_for(seed, result.layout)
    if not is_fake and importance is None and (packed := _kernels.quantize_small(values, result.layout, rule, noise)):
        return packed.tensors()
    return _call("quantize", (values, result.layout, rule, result.dtype, importance, seed), is_fake)


def _dequantize(
    codes: Tensor, parts: list[Tensor], description: str, dtype: torch.dtype, *, is_fake: bool = False
) -> Tensor:
    return _call("dequantize", (parse(description).tensor(codes, parts), dtype), is_fake)[0]


def _embedding(index: Tensor, codes: Tensor, parts: list[Tensor], description: str, *, is_fake: bool = False) -> Tensor:
    return _call("embedding", (parse(description).tensor(codes, parts), index), is_fake)[0]


def _grouped_mm(
    input: Tensor, codes: Tensor, parts: list[Tensor], description: str, offs: Tensor, *, is_fake: bool = False
) -> Tensor:
    return _call("grouped_mm", (input, parse(description).tensor(codes, parts), offs), is_fake)[0]


def _quantize_new(values: Tensor, *args: Any) -> Tensor:
    options = (*args[5:8], None, *args[9:])  # there is no `out`
    return quantize_checked(values, Format(*args[:5], *args[8:9]), *options)


def _quantize_into(values: Tensor, *args: Any) -> None:
    quantize_checked(values, Format(*args[:5], *args[9:10]), *args[5:9], *args[10:])


# `linear` takes a matrix: torch has flattened the leading dims of the input before the op is traced.
_QUANTIZED = "Tensor codes, Tensor[] parts, str description"
_QUANTIZED_INPUT = "Tensor input_codes, Tensor[] input_parts, str input_description"
_SEED = "Tensor? seed=None"  # of stochastic rounding
_ON_PLAIN_TENSORS: dict[str, Callable[..., Any]] = {
    f"linear(Tensor input, {_QUANTIZED}, Tensor? bias) -> Tensor": _linear,
    f"linear.quantized({_QUANTIZED_INPUT}, {_QUANTIZED}, Tensor? bias) -> Tensor": _linear_quantized,
    f"quantize.packed(Tensor values, str description, str rule, Tensor? importance, {_SEED}) -> Tensor[]": _quantize,
    f"dequantize.packed({_QUANTIZED}, ScalarType dtype) -> Tensor": _dequantize,
    f"embedding(Tensor index, {_QUANTIZED}) -> Tensor": _embedding,
    f"grouped_mm(Tensor input, {_QUANTIZED}, Tensor offs) -> Tensor": _grouped_mm,
    "run(str name, Tensor[] tensors, str recipe) -> Tensor[]": _run,
}
# The fields of a format, as `Layout.record` lists them, and then the options of `quantize`.
_QUANTIZE_ARGUMENTS = (
    "Tensor values, str name, str element, int[]? format_block_size, ScalarType scale_dtype, str format_rule, "
    "int[]? block_size, str? rule, Tensor? importance"
)
_OPTIONAL = f"int[]? format_outer_block_size=None, {_SEED}"  # these come last, since exported programs may lack them


def define_ops() -> None:
    library = torch.library.Library("blocktensor", "DEF")
    _libraries.append(library)

    # These take or return BlockTensors. Dynamo and torch.export stop at them, and leave what is behind them to the
    # tracer that knows subclasses.
    for schema, function in (
        (f"quantize({_QUANTIZE_ARGUMENTS}, {_OPTIONAL}) -> Tensor", _quantize_new),
        (f"quantize_into({_QUANTIZE_ARGUMENTS}, Tensor(a!) target, {_OPTIONAL}) -> ()", _quantize_into),
    ):
        library.impl(library.define(schema), function, "CompositeImplicitAutograd")
    library.define("dequantize(Tensor tensor, ScalarType dtype) -> Tensor")  # BlockTensor's dispatch implements it
    torch.library.register_autograd("blocktensor::dequantize", lambda ctx, gradient: (gradient, None), lib=library)

    for schema, function in _ON_PLAIN_TENSORS.items():
        name = schema.partition("(")[0]
        library.define(schema, tags=[torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag])
        library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"blocktensor::{name}", partial(function, is_fake=True), lib=library)
