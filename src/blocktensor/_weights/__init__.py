"""What models in memory and checkpoints on disk share: how one weight is quantized, and which weights are fused."""
