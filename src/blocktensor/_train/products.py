"""The graph ops of a converted layer, which eager calls use too. Each quantizes its operands and multiplies them.

A linear layer is a stack of one expert. For a real stack, the tokens are sorted by expert, and `ends` holds the end of
each expert's run. Every expert is quantized as a layer of its own. Tokens after the last end belong to no expert.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .. import _kernels, _torch
from .._packed import Packed
from .operands import DENSE, carve, parse

_libraries: list[torch.library.Library] = []  # torch drops a library's ops when it is collected


def _rows(tensor: Tensor) -> Tensor:
    """The ops flatten the tokens themselves, since FSDP2 can lose its hook on an output that is a view."""
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _runs(ends: Tensor | None, tokens: int) -> Iterator[tuple[int, slice]]:
    """Each expert that has tokens, with those."""
    edges = [0, tokens] if ends is None else [0, *ends.tolist()]
    if edges != sorted(edges) or edges[-1] > tokens:
        raise ValueError(f"a converted layer: the offsets are {edges[1:]}; they must rise from 0 to at most {tokens}")
    return ((expert, slice(start, end)) for expert, (start, end) in enumerate(pairwise(edges)) if start < end)


def _quantized(values: Tensor, description: str, seed: Tensor | None, draw: int) -> Tensor | Packed:
    """`draw` tells apart the operands that share a seed."""
    return values if description == DENSE else parse(description)(values, None if seed is None else seed + draw)


def _multiply(a: Tensor | Packed, b: Tensor | Packed, out: Tensor, bias: Tensor | None = None) -> None:
    """`out = a @ b.T + bias`."""
    bias = None if bias is None else bias.to(out.dtype).expand(out.shape)
    if isinstance(b, Packed):
        _kernels.matmul(a if isinstance(a, Packed) else a.to(out.dtype), b, out, bias)
    elif isinstance(a, Packed):
        _kernels.matmul(b.to(out.dtype), a, out.t(), None if bias is None else bias.t())
    elif bias is None:
        torch.mm(a.to(out.dtype), b.to(out.dtype).t(), out=out)
    else:
        torch.addmm(bias, a.to(out.dtype), b.to(out.dtype).t(), out=out)


def _read_weight(data: Tensor, description: str, outputs: int, inputs: int, is_flipped: bool) -> Packed:
    if not is_flipped:
        return carve(parse(description).layout(outputs, inputs), data)[0]
    weight = carve(parse(description).layout(inputs, outputs), data)[0].permute((1, 0))
    # Packed along the dim that is summed, it takes the same kernel as a fresh copy, and so gives the same bits.
    return weight.clone(weight.layout._replace(dim=1))


def _project(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ends: Tensor | None,
    seed: Tensor | None,
    input_description: str,
    weight_description: str,
    outputs: int,
    is_flipped: bool,
    dtype: torch.dtype,
    *,
    is_fake: bool = False,
) -> Tensor:
    """`input @ weight[expert].T + bias`, which gives both the output and the input's gradient.

    `weight` is dense, or has a row of bytes for each expert. With `is_flipped`, those hold the transpose.
    """
    result = input.new_empty((*input.shape[:-1], outputs), dtype=dtype)
    if is_fake or not outputs:
        return result
    input, out, done = _rows(input), _rows(result), 0
    tokens, inputs = input.shape
    if not inputs:
        return result.zero_() if bias is None else result.copy_(bias)
    for expert, run in _runs(ends, tokens):
        if weight.dtype == torch.uint8:
            right: Tensor | Packed = _read_weight(weight[expert], weight_description, outputs, inputs, is_flipped)
        else:
            right = _quantized(weight[expert], weight_description, seed, 2 * expert + 1)
        _multiply(_quantized(input[run], input_description, seed, 2 * expert), right, out[run], bias)
        done = run.stop
    if done < tokens:
        out[done:] = 0
    return result


def _save(
    input: Tensor, ends: Tensor | None, seed: Tensor | None, description: str, *, is_fake: bool = False
) -> Tensor:
    """The input as the weight's gradient needs it: quantized along each expert's tokens, in one buffer."""
    tokens, inputs, quantizer = math.prod(input.shape[:-1]), input.shape[-1], parse(description)
    size = quantizer.capacity(inputs, tokens, 0 if ends is None else ends.shape[0] - 1)
    rest = saved = input.new_zeros((size,), dtype=torch.uint8)
    if is_fake or not inputs:
        return saved
    input = _rows(input)
    for expert, run in _runs(ends, tokens):
        out, rest = carve(quantizer.layout(inputs, run.stop - run.start), rest)
        quantizer(input[run].t(), None if seed is None else seed + expert, out)
    return saved


def _weight_gradient(
    gradient: Tensor,
    saved: Tensor,
    ends: Tensor | None,
    seed: Tensor | None,
    gradient_description: str,
    input_description: str,
    shape: Sequence[int],
    is_transposed: bool,
    dtype: torch.dtype,
    *,
    is_fake: bool = False,
) -> Tensor:
    """`gradient.T @ input` for each expert, in the weight's shape. `saved` is the dense input, or from `_save`."""
    out = gradient.new_empty(shape, dtype=dtype)
    if is_fake or not out.numel():
        return out
    matrices, inputs = out.view(-1, *shape[-2:]), shape[-2 if is_transposed else -1]
    gradient, saved = _rows(gradient), _rows(saved) if input_description == DENSE else saved
    runs = dict(_runs(ends, len(gradient)))
    for expert, matrix in enumerate(matrices):
        if (run := runs.get(expert)) is None:
            matrix.zero_()
            continue
        if input_description == DENSE:
            right: Tensor | Packed = saved[run].t()
        else:
            right, saved = carve(parse(input_description).layout(inputs, run.stop - run.start), saved)
        left = _quantized(gradient[run].t(), gradient_description, seed, expert)
        _multiply(*((right, left) if is_transposed else (left, right)), matrix)
    return out


def _without_autocast(function: Callable[..., Tensor], first: Tensor, *args: Any) -> Tensor:
    """Autocast would round the rotations, and the products of the reference backend."""
    with torch.autocast(first.device.type, enabled=False) if _torch.is_any_autocast_enabled() else nullcontext():
        return function(first, *args)


_GROUPS = "Tensor? ends, Tensor? seed"
_OPS: dict[str, Callable[..., Tensor]] = {
    f"train_project(Tensor input, Tensor weight, Tensor? bias, {_GROUPS}, str input_description, "
    "str weight_description, SymInt outputs, bool is_flipped, ScalarType dtype) -> Tensor": _project,
    f"train_save(Tensor input, {_GROUPS}, str description) -> Tensor": _save,
    f"train_weight_gradient(Tensor gradient, Tensor saved, {_GROUPS}, str gradient_description, "
    "str input_description, SymInt[] shape, bool is_transposed, ScalarType dtype) -> Tensor": _weight_gradient,
}


def define_ops() -> None:
    library = torch.library.Library("blocktensor", "FRAGMENT")
    _libraries.append(library)
    for schema, function in _OPS.items():
        name = library.define(schema, tags=[torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag])
        library.impl(name, partial(_without_autocast, function), "CompositeExplicitAutograd")
        torch.library.register_fake(f"blocktensor::{name}", partial(function, is_fake=True), lib=library)
