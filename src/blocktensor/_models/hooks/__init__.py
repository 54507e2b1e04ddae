"""Hooks into the libraries that store and move a model's tensors. Importing this package imports none of them."""
