"""A caller's choice of format, block size and scale rule for a weight, and the default scale rule."""

from collections.abc import Sequence
from typing import NamedTuple

from .._formats import PUBLISHED, SEARCH, Format

# A scale search gives most formats their lowest KL divergence, but these do better with their published rule.
# docs/choosing-a-format.md has the measurements.
_BEST_PUBLISHED = ("fp8_block", "bfp4", "bfp2", "uint8")


class Rounding(NamedTuple):
    format: Format
    block_size: int | Sequence[int] | None = None
    scale_rule: str | None = None  # None asks for the rule that measures best

    @property
    def rule(self) -> str:
        """The scale rule for quantizing without calibration."""
        return self.scale_rule or (PUBLISHED if self.format.name in _BEST_PUBLISHED else SEARCH)
