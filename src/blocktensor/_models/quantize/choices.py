"""Which format each weight of a model gets."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import cast

from ..._formats import PUBLISHED, SEARCH, Format, check_rule, formats, get_format
from ..._tensor.layouts import layout_for
from ..._weights.mixes import MIXES, Matrix, Mix, formats_for
from ..._weights.recipe import Recipe
from ..._weights.rounding import Rounding
from ..weights import Weight


def format_or_mix(op: str, format: str | Format) -> Format | Mix:
    """Resolve the `format` argument of a function on whole models. A format that a user has registered comes first."""
    if isinstance(format, str) and format in MIXES and format not in formats():
        return MIXES[format]
    try:
        return get_format(op, format)
    except ValueError as error:
        if not isinstance(format, str):
            raise
        raise ValueError(f"{error}, or one of the mixes {', '.join(MIXES)}") from None


def _check_bits(op: str, bits: object, format: object) -> None:
    if format is not None:
        raise ValueError(f"{op}: got both the format {format!r} and a budget of {bits!r} bits; give one of them")
    if isinstance(bits, bool) or not isinstance(bits, Real):
        raise TypeError(f"{op}: bits is {bits!r}; pass a number of bits per weight, such as 4.25")
    if not math.isfinite(bits):
        raise ValueError(f"{op}: bits is {bits!r}; pass a number of bits per weight, such as 4.25")


class Choices:
    """A caller's format and patterns. They are validated here, so that a bad one fails before any weight changes."""

    def __init__(
        self,
        op: str,
        format: str | Format | None,
        block_size: int | Sequence[int] | None = None,
        scale_rule: str | None = None,
        skip: str | Iterable[str] = (),
        overrides: Mapping[str, str | Format] | None = None,
        include: str | Iterable[str] = (),
        bits: float | None = None,
    ) -> None:
        if bits is not None:
            _check_bits(op, bits, format)
        # A budget leaves the same weights dense as a mix does.
        fmt = format_or_mix(op, cast(str, format)) if bits is None else MIXES["q4_k_m"]._replace(name="a budget")
        self.bits = None if bits is None else float(bits)
        # Under a budget, this very object stands for a format that is yet to be chosen.
        self.open = Rounding(get_format(op, "q8_0"), None, scale_rule)
        if isinstance(fmt, Format):
            layout_for(op, fmt, (1, 1), block_size)
            check_rule(op, fmt, fmt.scale_dtype, scale_rule)
        elif block_size is not None:
            raise ValueError(f"{op}: the block size is {block_size!r}, but {fmt.name} mixes formats; leave it out")
        elif scale_rule not in (None, SEARCH, PUBLISHED):
            raise ValueError(
                f"{op}: the scale rule is {scale_rule!r}, but {fmt.name} mixes formats; use {SEARCH} or {PUBLISHED}"
            )
        self.op, self._format, self._block_size, self._scale_rule = op, fmt, block_size, scale_rule
        self.patterns: dict[str, Rounding | None] = dict.fromkeys([skip] if isinstance(skip, str) else skip)
        for pattern, name in (overrides or {}).items():
            self.patterns.setdefault(pattern, Rounding(get_format(op, name)))
        self.include = [include] if isinstance(include, str) else list(include)
        for pattern in (*self.patterns, *self.include):
            if not isinstance(pattern, str):
                raise TypeError(
                    f"{op}: the pattern {pattern!r} is no string; pass patterns such as 'lm_head' or '*_proj'"
                )

    def choose(self, weights: Sequence[Weight]) -> list[tuple[Weight, Recipe]]:
        """The weights to quantize, in order, each with its recipe. Warns of patterns that match none of `weights`."""
        for pattern in (*self.patterns, *self.include):
            if not any(weight.matches(pattern) for weight in weights):
                warnings.warn(
                    f"{self.op}: the pattern {pattern!r} matches no weight; see model.named_parameters()", stacklevel=4
                )
        roundings = zip(weights, map(self._rounding, weights, self._defaults(weights)), strict=True)
        return [(weight, Recipe(each, weight.is_transposed, dims=weight.dims)) for weight, each in roundings if each]

    def candidates(self, names: Iterable[str]) -> list[Rounding]:
        """What `open` may become."""
        return [self.open._replace(format=get_format(self.op, name)) for name in names]

    def skips(self, weight: Weight) -> bool:
        return any(rounding is None and weight.matches(pattern) for pattern, rounding in self.patterns.items())

    def _defaults(self, weights: Sequence[Weight]) -> list[Rounding | None]:
        """What each weight gets if no pattern names it."""
        if isinstance(self._format, Format):
            return [Rounding(self._format, self._block_size, self._scale_rule)] * len(weights)
        matrices = [
            Matrix(each.names, each.parameter.shape if each.slots and not each.dims else ()) for each in weights
        ]
        names = formats_for(self._format, matrices)
        if self.bits is not None:
            return [self.open if name else None for name in names]
        return [Rounding(get_format(self.op, name), None, self._scale_rule) if name else None for name in names]

    def _rounding(self, weight: Weight, default: Rounding | None) -> Rounding | None:
        """The first matching pattern decides. None means that the weight is skipped."""
        if weight.is_adapter:
            return None
        default = None if weight.is_new else default
        return next((rounding for pattern, rounding in self.patterns.items() if weight.matches(pattern)), default)
