"""How values get into a quantized tensor. `apply` has the entry points."""
