"""What stock torch.distributed needs to carry quantized tensors as packed bytes."""
