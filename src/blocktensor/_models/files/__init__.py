"""Quantizing and sharding a model from checkpoint to checkpoint."""
