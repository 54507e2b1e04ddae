"""Choosing a format for each weight of a model, and quantizing it, with or without calibration."""
