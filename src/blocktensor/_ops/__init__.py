"""What each torch call does to a quantized tensor."""
