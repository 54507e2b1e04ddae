"""torch's in-place ops that set values instead of computing them."""
