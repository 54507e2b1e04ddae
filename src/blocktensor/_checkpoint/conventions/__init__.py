"""One module per convention for safetensors. Each has `read`, and those that can be written have a `Target`."""
