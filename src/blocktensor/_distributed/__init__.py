"""Quantized tensors on a device mesh. Importing this package does not import DTensor, which is slow."""
