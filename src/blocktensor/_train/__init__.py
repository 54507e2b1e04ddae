"""Training: recipes for quantized matmuls, and an optimizer with quantized state."""
