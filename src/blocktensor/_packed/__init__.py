"""Quantized data as plain tensors with a layout, and what can be done with it in plain torch."""

from .data import Packed
from .layout import OUTER_PARTS, PARTS, Layout

__all__ = ["OUTER_PARTS", "PARTS", "Layout", "Packed"]
