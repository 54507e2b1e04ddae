"""Training in low precision. See docs/training.md."""

from ._train.adamw import AdamW
from ._train.convert import convert
from ._train.recipe import Recipe

__all__ = ["AdamW", "Recipe", "convert"]
