"""Choosing a token from scores. This uses NumPy, whose argmax and sort are many times faster than torch's on a CPU."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.float32]


def check_number(op: str, name: str, value: object, kind: type, least: float, most: float = math.inf) -> None:
    wanted = f"a {'whole ' * (kind is Integral)}number " + (
        f"of at least {least}" if most == math.inf else f"from {least} to {most}"
    )
    if not isinstance(value, kind) or isinstance(value, bool):
        raise TypeError(f"{op}: {name} is {value!r}; pass {wanted}")
    if not (least <= value <= most and value != math.inf):  # type: ignore[operator]
        raise ValueError(f"{op}: {name} is {value!r}; pass {wanted}")


@dataclass(frozen=True)
class Sampling:
    """The settings apply in this order, as in transformers. With none of them, the choice is greedy."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None

    def check(self, op: str) -> None:
        for name, kind, most in (
            ("temperature", Real, math.inf),
            ("top_k", Integral, math.inf),
            ("top_p", Real, 1),
            ("min_p", Real, 1),
            ("seed", Integral, math.inf),
        ):
            if getattr(self, name) is not None:
                check_number(op, name, getattr(self, name), kind, 0, most)

    @property
    def is_greedy(self) -> bool:
        if self.temperature is None:
            return self.top_k is self.top_p is self.min_p is None
        return self.temperature == 0

    def candidates(self, scores: Scores) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """The tokens that may be chosen, and weights in proportion to their probabilities."""
        best = scores.max()
        if not np.isfinite(best):  # a logits processor has forced a token
            scores, best = np.where(scores == best, np.float32(0), np.float32(-np.inf)), np.float32(0)
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((scores - best) * np.float32(np.clip(1 / (self.temperature or 1), 1e-30, 1e30)))
        least = 0.0
        if self.top_k and self.top_k < len(weights):
            least = np.partition(weights, -self.top_k)[-self.top_k]
        if self.top_p is not None and self.top_p < 1:
            descending = np.sort(weights[weights >= least] if least else weights)[::-1]
            sums = descending.cumsum(dtype=np.float64)
            least = descending[sums.searchsorted(self.top_p * sums[-1])]
        tokens = np.flatnonzero(weights >= max(least, self.min_p or 0, np.finfo(np.float32).tiny))
        return tokens, weights[tokens].astype(np.float64)

    def draw(self, scores: Scores, random: np.random.Generator) -> int:
        tokens, weights = self.candidates(scores)
        sums = weights.cumsum()
        return int(tokens[sums.searchsorted(random.random() * sums[-1])])
