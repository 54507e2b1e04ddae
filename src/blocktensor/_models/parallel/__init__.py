"""Tensor parallelism for whole models."""
