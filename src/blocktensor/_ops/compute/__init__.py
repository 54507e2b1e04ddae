"""Ops with a dense result that avoid dequantizing their inputs whole."""
