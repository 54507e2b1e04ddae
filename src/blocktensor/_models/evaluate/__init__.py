"""Measuring what a format costs a language model."""
