"""Training in low precision. See docs/training.md."""

__all__: list[str] = []
