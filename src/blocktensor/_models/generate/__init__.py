"""Generating text with a quantized language model."""
