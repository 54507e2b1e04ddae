"""The safetensors container, and the JSON files that say which convention it holds."""
