"""The quantized KV cache, without transformers."""
