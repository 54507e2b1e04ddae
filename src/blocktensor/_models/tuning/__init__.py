"""Fine-tuning on quantized weights: the hooks into peft and into torch's optimizers. This does not import peft."""
