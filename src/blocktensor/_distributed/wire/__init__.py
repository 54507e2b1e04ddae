"""Sums of dense tensors that travel quantized."""
