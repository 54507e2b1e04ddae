"""Which format each weight of a model gets."""

import warnings
from collections.abc import Iterable, Mapping, Sequence

from ..._formats import Format, check_rule, get_format
from ..._tensor.layouts import layout_for
from ..._weights.recipe import Recipe
from ..._weights.rounding import Rounding
from ..weights import Weight


class Choices:
    """A caller's format and patterns. They are validated here, so that a bad one fails before any weight changes."""

    def __init__(
        self,
        op: str,
        format: str | Format,
        block_size: int | Sequence[int] | None = None,
        scale_rule: str | None = None,
        skip: str | Iterable[str] = (),
        overrides: Mapping[str, str | Format] | None = None,
    ) -> None:
        fmt = get_format(op, format)
        layout_for(op, fmt, (1, 1), block_size)
        check_rule(op, fmt, fmt.scale_dtype, scale_rule)
        self.op, self.default = op, Rounding(fmt, block_size, scale_rule)
        self.patterns: dict[str, Rounding | None] = dict.fromkeys([skip] if isinstance(skip, str) else skip)
        for pattern, name in (overrides or {}).items():
            self.patterns.setdefault(pattern, Rounding(get_format(op, name)))
        for pattern in self.patterns:
            if not isinstance(pattern, str):
                raise TypeError(
                    f"{op}: the pattern {pattern!r} is no string; pass patterns such as 'lm_head' or '*_proj'"
                )

    def choose(self, weights: Sequence[Weight]) -> list[tuple[Weight, Recipe]]:
        """The weights to quantize, in order, each with its recipe. Warns of patterns that match none of `weights`."""
        for pattern in self.patterns:
            if not any(weight.matches(pattern) for weight in weights):
                warnings.warn(
                    f"{self.op}: the pattern {pattern!r} matches no weight; see model.named_parameters()", stacklevel=4
                )
        return [(weight, Recipe(each, weight.is_transposed)) for weight in weights if (each := self._rounding(weight))]

    def _rounding(self, weight: Weight) -> Rounding | None:
        """The first matching pattern decides. None means that the weight is skipped."""
        return next((rounding for pattern, rounding in self.patterns.items() if weight.matches(pattern)), self.default)
