"""Rules for ops that only move data. Every Partial kind passes through them."""

import math
from collections.abc import Sequence
from typing import Any

from ._infer import Rule, Shape, rule_for
from ._notation import Dims, letters, wrap
from ._specs import KINDS


def _moving(inputs: Sequence[str], output: str, shapes: Sequence[Sequence[int]], **more: Any) -> Rule:
    equation = f"{','.join(inputs)}->{','.join([output] * len(shapes))}"
    return Rule(equation, **{"linear": [range(len(inputs))], "passes": KINDS, "shapes": shapes, **more})


def _resized(shape: Shape, dim: int, size: int) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


@rule_for("permute")
def _permute(input: Shape, dims: Sequence[int]) -> Rule:
    order, names = wrap(dims, len(input)), letters(len(input))
    if sorted(order) != list(range(len(input))):
        raise ValueError(f"dims are {list(dims)}; name each of the {len(input)} dims once")
    return _moving([names], "".join(names[dim] for dim in order), [[input[dim] for dim in order]])


@rule_for("transpose", "t")
def _transpose(input: Shape, dim0: int = 0, dim1: int = -1) -> Rule:
    swapped = dict(zip(wrap([dim0, dim1], len(input)), wrap([dim1, dim0], len(input)), strict=True))
    return _permute(input, [swapped.get(dim, dim) for dim in range(len(input))])


@rule_for("reshape", "view")
def _reshape(input: Shape, shape: Sequence[int] | None = None, size: Sequence[int] | None = None) -> Rule:
    """Sharding survives on an unchanged dim, and on the leading dim of a merge or a split that the mesh dim divides."""
    asked = list(size or () if shape is None else shape)
    known = math.prod(n for n in asked if n != -1)
    result = [math.prod(input) // known if n == -1 and known and asked.count(-1) == 1 else n for n in asked]
    if math.prod(result) != math.prod(input) or min(result, default=0) < 0:
        raise ValueError(f"shape {asked} does not fit an input of shape {input}; keep the number of elements")
    names, outputs, divisible = ["_"] * len(input), ["_"] * len(result), {}
    # An input dim corresponds to an output dim if the sizes before each have the same product.
    leaders = {math.prod(result[:dim]): dim for dim, n in enumerate(result) if n > 1} if math.prod(input) else {}
    for dim, (name, n) in enumerate(zip(letters(len(input)), input, strict=True)):
        if n > 1 and (twin := leaders.get(math.prod(input[:dim]))) is not None:
            names[dim] = outputs[twin] = name
            divisible[name] = 0 if n == result[twin] else math.gcd(n, result[twin])
    return _moving(["".join(names)], "".join(outputs), [result], divisible=divisible)


@rule_for("cat", "concat")
def _cat(*tensors: Shape, dim: int = 0) -> Rule:
    if not tensors or not all(tensors):
        raise ValueError(f"the shapes are {list(tensors)}; pass at least one tensor, and none that is 0-d")
    (dim,) = wrap(dim, len(tensors[0]))
    names = letters(len(tensors[0]), whole=[dim])
    return _moving([names] * len(tensors), names, [_resized(tensors[0], dim, sum(shape[dim] for shape in tensors))])


@rule_for("split", "split_with_sizes")
def _split(
    input: Shape,
    split_size_or_sections: Dims | None = None,
    dim: int = 0,
    split_size: Dims | None = None,
    split_sizes: Dims | None = None,
) -> Rule:
    (dim,) = wrap(dim, len(input))
    sizes = next((given for given in (split_size_or_sections, split_size, split_sizes) if given is not None), ())
    if isinstance(sizes, int):
        sizes = [min(sizes, input[dim] - start) for start in range(0, max(input[dim], 1), max(sizes, 1))]
    if not sizes or sum(sizes) != input[dim] or min(sizes) < 0:
        raise ValueError(f"the sizes are {list(sizes)}; they must add up to {input[dim]}")
    names = letters(len(input), whole=[dim] * (len(sizes) > 1))
    return _moving([names], names, [_resized(input, dim, size) for size in sizes])


@rule_for("chunk")
def _chunk(input: Shape, chunks: int, dim: int = 0) -> Rule:
    if chunks < 1:
        raise ValueError(f"chunks is {chunks}; ask for at least 1")
    size = input[wrap(dim, len(input))[0]]
    return _split(input, -(-size // chunks) if size else [0] * chunks, dim)


@rule_for("slice")
def _slice(input: Shape, dim: Dims = 0, start: Any = None, end: Any = None, step: Any = 1) -> Rule:
    """Each attribute may be a list, for several dims at once. A dim that is taken whole may stay sharded."""
    dims, result = wrap(dim, len(input)), list(input)
    bounds = [each if isinstance(each, Sequence) else [each] * len(dims) for each in (start, end, step)]
    for d, *cut in zip(dims, *bounds, strict=True):
        if cut[2] is not None and cut[2] < 1:
            raise ValueError(f"step is {step}; use a positive one")
        result[d] = len(range(input[d])[slice(*cut)])
    names = letters(len(input), whole=[d for d in dims if result[d] != input[d]])
    return _moving([names], names, [result])


@rule_for("narrow")
def _narrow(input: Shape, dim: int, start: int, length: int) -> Rule:
    first = start + input[wrap(dim, len(input))[0]] * (start < 0)
    return _slice(input, dim, first, first + length)


@rule_for("pad")
def _pad(input: Shape, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Rule:
    if len(pad) % 2 or len(pad) > 2 * len(input):
        raise ValueError(f"pad is {list(pad)}; give a pair for each of at most {len(input)} dims")
    pairs = {len(input) - 1 - i // 2: pad[i : i + 2] for i in range(0, len(pad), 2)}
    names = letters(len(input), whole=[dim for dim, pair in pairs.items() if any(pair)])
    shape = [size + sum(pairs.get(dim, ())) for dim, size in enumerate(input)]
    # A Partial sum cannot pass through a nonzero pad value, because every rank would add it.
    return _moving([names], names, [shape], passes=("avg", "max", "min") if value else KINDS)
