"""Whole models."""

from .quantizer import quantize_model

__all__ = ["quantize_model"]
