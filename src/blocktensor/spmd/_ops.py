"""Rules for ops that compute: reductions, matmuls, elementwise ops, normalizations and embeddings."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ._infer import Rule, Shape, register_rule, rule_for
from ._notation import Dims, broadcast, letters, stretched, wrap


def _reduction(
    kind: str,
    count: int,
    shape: Shape,
    /,
    dim: Dims | None = None,
    keepdim: bool = False,
    dtype: Any = None,
    **other: Any,
) -> Rule:
    if unknown := other.keys() - ({"correction", "unbiased", "ord", "p"} if kind == "statistics" else set()):
        raise TypeError(f"unknown attribute {min(unknown)!r}")
    names = letters(len(shape))
    reduced = wrap(() if dim is None else dim, len(shape)) or range(len(shape))
    kept = [d for d in range(len(shape)) if keepdim or d not in reduced]
    output = "".join("_" if d in reduced else names[d] for d in kept)
    # A Partial input may pass through a reduction of its own kind, unless a change of dtype rounds it first.
    passes = () if dtype is not None or kind == "statistics" else ("sum", "avg") if kind in ("sum", "avg") else (kind,)
    shapes = [[1 if d in reduced else shape[d] for d in kept]] * count
    return Rule(f"{names}->{','.join([output] * count)}", kind, [[0]], passes, shapes=shapes)


REDUCTION_KINDS = {
    **{name: name for name in ("sum", "max", "min", "prod", "any", "all")},
    "mean": "avg",
    "amax": "max",
    "amin": "min",
    **dict.fromkeys(
        ("var", "std", "var_mean", "std_mean", "norm", "vector_norm", "logsumexp", "argmax", "argmin"), "statistics"
    ),
}
for _name, _kind in REDUCTION_KINDS.items():
    register_rule(_name, partial(_reduction, _kind, 2 if _name.endswith("_mean") else 1))


@rule_for("matmul", "mm", "bmm", "mv", "dot")
def _matmul(a: Shape, b: Shape) -> Rule:
    if not a or not b:
        raise ValueError(f"shapes {a} and {b} cannot be multiplied; pass at least vectors")
    (left, right), batch, _ = broadcast([a[:-2], b[:-2]])
    m, n = "M" * (len(a) > 1), "N" * (len(b) > 1)
    return Rule(f"{left}{m}K,{right}K{n}->{batch}{m}{n}", linear=[[0], [1]])


@rule_for("linear")
def _linear(input: Shape, weight: Shape, bias: Shape | None = None) -> Rule:
    batch, n = letters(len(input[:-1])), "N" * (len(weight) > 1)
    if bias is None:
        return Rule(f"{batch}K,{n}K->{batch}{n}", linear=[[0], [1]])
    added = stretched(bias, (*input[:-1], *weight[:-1]), batch + n)
    return Rule(f"{batch}K,{n}K,{added}->{batch}{n}", linear=[[0], [1]], addends=[2])


@rule_for("addmm")
def _addmm(input: Shape, mat1: Shape, mat2: Shape, beta: float = 1, alpha: float = 1) -> Rule:
    return Rule(f"{stretched(input, (*mat1[:1], *mat2[1:]), 'MN')},MK,KN->MN", linear=[[1], [2]], addends=[0])


def _elementwise(linear: Sequence[Sequence[int]], /, *shapes: Shape, **attributes: Any) -> Rule:
    inputs, output, _ = broadcast(shapes)
    # An operand that is left out is a constant, and adding a constant is not linear.
    groups = [group for group in linear if max(group) < len(shapes) and attributes.get("rounding_mode") is None]
    return Rule(f"{','.join(inputs)}->{output}", linear=groups)


_NONLINEAR = """
abs addcdiv addcmul ceil clamp clamp_max clamp_min cos dequantize elu eq erf exp expm1 floor ge gelu gt isfinite isinf
isnan le leaky_relu lerp log log1p log2 logical_and logical_not logical_or lt masked_fill maximum minimum ne pow
reciprocal relu round rsqrt sigmoid sign silu sin softplus sqrt square tanh
"""
ELEMENTWISE: dict[str, Sequence[Sequence[int]]] = {
    **dict.fromkeys(_NONLINEAR.split(), ()),
    **dict.fromkeys(("add", "sub", "subtract", "rsub"), ((0, 1),)),
    **dict.fromkeys(("mul", "multiply"), ((0,), (1,))),
    **dict.fromkeys(("div", "divide", "true_divide", "neg"), ((0,),)),
    "where": ((1, 2),),
}
for _name, _groups in ELEMENTWISE.items():
    register_rule(_name, partial(_elementwise, _groups))


@rule_for("softmax", "log_softmax")
def _softmax(input: Shape, dim: int, dtype: Any = None) -> Rule:
    names = letters(len(input), whole=wrap(dim, len(input)))
    return Rule(f"{names}->{names}", shapes=[input])


@rule_for("layer_norm", "rms_norm")
def _layer_norm(input: Shape, *affine: Shape, normalized_shape: int | Sequence[int], eps: float | None = None) -> Rule:
    normalized = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
    first = len(input) - len(normalized)
    if input[max(first, 0) :] != normalized:
        raise ValueError(f"normalized_shape is {normalized}; it must be the end of the input's shape {input}")
    names = letters(len(input), whole=range(first, len(input)))
    return Rule(f"{','.join([names, *('_' * len(shape) for shape in affine)])}->{names}", shapes=[input])


@rule_for("native_layer_norm")
def _layer_norm_with_statistics(input: Shape, *affine: Shape, **attributes: Any) -> Rule:
    rule = _layer_norm(input, *affine, **attributes)
    names = rule.equation.partition("->")[2]
    statistic = [1 if name == "_" else size for name, size in zip(names, input, strict=True)]
    return replace(rule, equation=f"{rule.equation},{names},{names}", shapes=[input, statistic, statistic])


@rule_for("embedding")
def _embedding(input: Shape, weight: Shape, padding_idx: int | None = None) -> Rule:
    """With a table sharded by rows, each rank gives zeros for the ids that it does not hold."""
    return Rule(f"{letters(len(input))},VW->{letters(len(input))}W", linear=[[1]])
