"""BlockTensor: the class, and the data of its views."""

from .core import BlockTensor
from .parts import from_parts

__all__ = ["BlockTensor", "from_parts"]
