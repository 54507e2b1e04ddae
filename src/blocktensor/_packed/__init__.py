"""Quantized data as plain tensors with a layout, and what can be done with it in plain torch."""

from .data import OUTER_PARTS, Layout, Packed

__all__ = ["OUTER_PARTS", "Layout", "Packed"]
