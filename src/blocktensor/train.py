"""Training in low precision. See docs/training.md."""

from ._train.adamw import AdamW

__all__ = ["AdamW"]
