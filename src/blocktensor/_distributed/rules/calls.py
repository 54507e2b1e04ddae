"""Reading a torch call as an op that has an SPMD rule: its name, its tensor operands and its attributes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...spmd._infer import has_rule
from ...spmd._ops import ELEMENTWISE, REDUCTION_KINDS


class Call(NamedTuple):
    op: str
    operands: Sequence[Any]  # tensors, or numbers that stand for 0-d ones
    attributes: dict[str, Any]


_ALIASES = {
    **{f"__{prefix}{name}__": name for name in ("add", "sub", "mul", "pow") for prefix in ("", "r")},
    **{f"__{name}__": name for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "matmul")},
    "__truediv__": "div",
    "__rtruediv__": "reciprocal",
    "__rdiv__": "reciprocal",
    "clip": "clamp",
    "linalg_vector_norm": "vector_norm",
    "concatenate": "cat",
    "swapaxes": "transpose",
    "__getitem__": "slice",
}
_KEYWORD_ORDER = {"condition": -2, "input": -1}  # the others follow in the order given
_Reader = Callable[..., tuple[Sequence[Any], dict[str, Any]] | None]


def _listed(values: Sequence[Any]) -> Any:
    """The sizes or dims of a call, whether it was `f(2, 3)` or `f((2, 3))`."""
    return values[0] if len(values) == 1 and isinstance(values[0], Sequence) else values


def _reduction(
    input: Tensor,
    dim: Any = None,
    keepdim: bool = False,
    *,
    axis: Any = None,
    keepdims: bool = False,
    dtype: Any = None,
) -> Any:
    if isinstance(dim, (Tensor, torch.dtype)):  # torch.max(a, b) is elementwise
        return None
    return [input], {"dim": axis if dim is None else dim, "keepdim": keepdim or keepdims, "dtype": dtype}


def _spread(
    input: Tensor, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
) -> Any:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    return [input], {"dim": dim, "keepdim": keepdim, "correction": int(unbiased) if correction is None else correction}


def _norm(
    input: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, p: Any = None, dtype: Any = None
) -> Any:
    order = ord if p is None else p
    if order == "nuc":
        return None
    return [input], {"dim": dim, "keepdim": keepdim, "dtype": dtype, "ord": 2 if order in ("fro", None) else order}


def _matrix_norm(input: Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    """`linalg.norm` is a vector norm on one dim, and with the default order."""
    dims = input.ndim if dim is None else 1 if isinstance(dim, int) else len(dim)
    return _norm(input, ord, dim, keepdim, dtype=dtype) if dims == 1 or ord in (None, "fro") else None


def _getitem(input: Tensor, index: Any) -> Any:
    items = list(index) if isinstance(index, tuple) else [index]
    if not all(item is ... or isinstance(item, slice) for item in items):
        return None
    if ... in items:
        at = items.index(...)
        items[at : at + 1] = [slice(None)] * (input.ndim - len(items) + 1)
    bounds = {
        name: [getattr(item, field) for item in items]
        for name, field in (("start", "start"), ("end", "stop"), ("step", "step"))
    }
    return [input], {"dim": list(range(len(items))), **bounds}


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: Any = None,
    max_norm: Any = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    return None if max_norm or scale_grad_by_freq or sparse else ([input, weight], {"padding_idx": padding_idx})


def _layer_norm(
    input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, *rest: Any, **more: Any
) -> Any:
    return [input, *(each for each in (weight, bias) if isinstance(each, Tensor))], {
        "normalized_shape": normalized_shape
    }


def _split(tensor: Tensor, sizes: Any = None, dim: int = 0, **named: Any) -> Any:
    return [tensor], {"split_size_or_sections": sizes, "dim": dim, **named}


_READERS: dict[str, _Reader] = {
    **dict.fromkeys(REDUCTION_KINDS, _reduction),
    **dict.fromkeys(("var", "std", "var_mean", "std_mean"), _spread),
    **dict.fromkeys(("norm", "vector_norm"), _norm),
    **dict.fromkeys(
        ("softmax", "log_softmax"), lambda input, dim, *rest, **more: None if dim is None else ([input], {"dim": dim})
    ),
    **dict.fromkeys(("layer_norm", "rms_norm", "native_layer_norm"), _layer_norm),
    **dict.fromkeys(("split", "split_with_sizes"), _split),
    **dict.fromkeys(
        ("cat", "concat"),
        lambda tensors, dim=0: (tensors, {"dim": dim}) if len({t.ndim for t in tensors}) == 1 else None,
    ),
    **dict.fromkeys(
        ("reshape", "view"),
        lambda input, *shape, **named: (
            None if isinstance(next(iter(shape), 0), torch.dtype) else ([input], named or {"shape": _listed(shape)})
        ),
    ),
    "linear": lambda input, weight, bias=None: ([input, weight] + [bias] * (bias is not None), {}),
    "addmm": lambda input, mat1, mat2, **factors: ([input, mat1, mat2], factors),
    "embedding": _embedding,
    "permute": lambda input, *dims, **named: ([input], named or {"dims": _listed(dims)}),
    "transpose": lambda input, dim0, dim1: ([input], {"dim0": dim0, "dim1": dim1}),
    "chunk": lambda input, chunks, dim=0: ([input], {"chunks": chunks, "dim": dim}),
    "narrow": lambda input, dim, start, length: ([input], {"dim": dim, "start": start, "length": length}),
    "slice": _getitem,
    "pad": lambda input, pad, mode="constant", value=None: ([input], {"pad": pad, "mode": mode, "value": value}),
}


def read(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call | None:
    """Parse a torch call. Returns None if it has no rule, which leaves it to stock DTensor."""
    name = getattr(func, "__name__", "")
    op = "norm" if name == "linalg_norm" else _ALIASES.get(name, name)
    if not has_rule(op) or kwargs.get("inplace") or (op == "slice" and name != "__getitem__"):
        return None
    if op in _READERS:
        try:
            found = (_matrix_norm if name == "linalg_norm" else _READERS[op])(*args, **kwargs)
        except TypeError:  # a signature that is not known here
            return None
        return found and Call(op, *found)
    values = [*args, *(kwargs[key] for key in sorted(kwargs, key=lambda key: _KEYWORD_ORDER.get(key, 0)))]
    if func is Tensor.where:
        values[:2] = values[1::-1]  # x.where(condition, y)
    if op in ELEMENTWISE:
        # Python numbers stay among the operands, because a rule's `linear` groups refer to operands by position.
        operands = [
            value
            for index, value in enumerate(values)
            if isinstance(value, Tensor) or (ELEMENTWISE[op] and index < len(args))
        ]
        return (
            None
            if op == "where" and len(values) != 3
            else Call(op, operands, {"rounding_mode": kwargs.get("rounding_mode")})
        )
    attributes = {key: value for key, value in kwargs.items() if not isinstance(value, Tensor)}
    return Call(op, [value for value in values if isinstance(value, Tensor)], attributes)
