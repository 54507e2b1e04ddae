"""SPMD rules: from how an op's inputs lie on a device mesh to how they must lie, and how its outputs then do.

These are pure functions of integers. `blocktensor.distributed.rules` runs the plans.
"""

from . import _movement, _ops  # noqa: F401  (they register the built-in rules)
from ._infer import Rule, infer, infer_reverse, register_rule
from ._specs import DistSpec, Plan

__all__ = ["DistSpec", "Plan", "Rule", "infer", "infer_reverse", "register_rule"]
