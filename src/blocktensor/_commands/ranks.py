"""What the command needs from the library to connect the ranks that it launches."""

from .._torch import gloo_at

__all__ = ["gloo_at"]
