"""Exchanging quantized data with programs other than torch, and with torchao."""
