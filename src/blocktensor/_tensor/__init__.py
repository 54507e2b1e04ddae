"""BlockTensor: the class, its views and writes, and the ways to make one."""

from . import pickling  # registers with torch.load
from .convert import quantize
from .core import BlockTensor
from .parts import from_parts

__all__ = ["BlockTensor", "from_parts", "pickling", "quantize"]
