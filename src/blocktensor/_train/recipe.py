"""The record of how a layer's three matmuls quantize their operands, and the built-in recipes."""

from dataclasses import dataclass, replace
from typing import ClassVar

from .._formats import Format, check_rule, get_format
from .._tensor.layouts import layout_for

_LONGEST_ROTATION = 1024


@dataclass(frozen=True)
class Operand:
    """How one operand of a matmul is quantized. It is seen as a matrix whose last dim is the one that is summed."""

    format: str | Format
    block_size: int | tuple[int, ...] | None = None
    scale_rule: str | None = None
    rounding: str = "nearest"
    rotation: int = 0

    def __post_init__(self) -> None:
        op = "Recipe.Operand"
        fmt = get_format(op, self.format)
        layout_for(op, fmt, (1, 1), self.block_size)
        check_rule(op, fmt, fmt.scale_dtype, self.scale_rule)
        if self.rounding not in ("nearest", "stochastic"):
            raise ValueError(f"{op}: rounding is {self.rounding!r}; use 'nearest' or 'stochastic'")
        size = self.rotation
        if type(size) is not int or not 0 <= size <= _LONGEST_ROTATION or size & (size - 1):
            raise ValueError(f"{op}: rotation is {size!r}; use 0, or a power of two up to {_LONGEST_ROTATION}")
        if isinstance(self.block_size, list):
            object.__setattr__(self, "block_size", tuple(self.block_size))


Pair = tuple[Operand | None, Operand | None]


@dataclass(frozen=True)
class Recipe:
    """How each of the three matmuls of a linear layer quantizes its two operands. See docs/recipes.md.

    An operand is a `Recipe.Operand(format, block_size=None, scale_rule=None, rounding="nearest", rotation=0)`, or None
    to leave it dense. Its first four fields are those of `quantize`, for a matrix whose last dim is the one that the
    matmul sums. `rotation` is the size of a Hadamard transform along that dim, and must be the same within a pair.

    Attributes:
        forward: The operands of the output: the input, and the weight.
        grad_input: The operands of the input's gradient: the output's gradient, and the weight.
        grad_weight: The operands of the weight's gradient: the output's gradient, and the input.
    """

    forward: Pair
    grad_input: Pair
    grad_weight: Pair

    Operand: ClassVar[type[Operand]] = Operand

    def __post_init__(self) -> None:
        for name, pair in list(vars(self).items()):
            is_pair = isinstance(pair, (tuple, list)) and len(pair) == 2
            if not is_pair or not all(each is None or isinstance(each, Operand) for each in pair):
                raise TypeError(f"Recipe: {name} is {pair!r}; pass two operands, each a Recipe.Operand or None")
            first, second = (each.rotation if each else 0 for each in pair)
            if first != second:
                raise ValueError(
                    f"Recipe: the operands of {name} have the rotations {first} and {second}, which would not cancel; "
                    "give both the same"
                )
            object.__setattr__(self, name, tuple(pair))

    @staticmethod
    def named(name: str) -> "Recipe":
        """Return a built-in recipe, such as "nvfp4", to read or to vary with `dataclasses.replace`."""
        return get_recipe("Recipe.named", name)


def _uniform(values: Operand, weight: Operand) -> Recipe:
    return Recipe((values, weight), (values, weight), (values, values))


def _nvfp4() -> Recipe:
    values, weight, gradient = Operand("nvfp4"), Operand("nvfp4", (16, 16)), Operand("nvfp4", rounding="stochastic")
    return Recipe((values, weight), (gradient, weight), (replace(gradient, rotation=16), replace(values, rotation=16)))


# The published MX rule rounds scales down, which clips the largest values and can make training diverge.
_MXFP8 = Operand("mxfp8_e4m3", scale_rule="rceil")
BUILT_IN = {
    "mxfp8": _uniform(_MXFP8, _MXFP8),
    "nvfp4": _nvfp4(),
    "fp8": _uniform(Operand("fp8_block", (1, 128)), Operand("fp8_block", (128, 128))),
    "int8": _uniform(Operand("int8", (1, 64)), Operand("int8", (64, 64))),
}


def get_recipe(op: str, recipe: str | Recipe) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    way_out = f"use one of {', '.join(BUILT_IN)}, or a train.Recipe"
    if not isinstance(recipe, str):
        raise TypeError(f"{op}: the recipe is {recipe!r}; {way_out}")
    if recipe not in BUILT_IN:
        raise ValueError(f"{op}: unknown recipe {recipe!r}; {way_out}")
    return BUILT_IN[recipe]
