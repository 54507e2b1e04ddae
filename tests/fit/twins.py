"""A quantized model beside its dense twin, which is the same model with the dequantized values."""

import torch

import blocktensor as bt

from ..helpers import dense
from . import zoo


def with_twin(make, fmt="q4_0", **options):
    """`make` builds the same dense model on each call."""
    model, twin = make(), make()
    bt.quantize_model(model, fmt, **options)
    twin.load_state_dict({name: dense(each) for name, each in model.state_dict().items()})
    return model, twin


def quantized_names(model):
    return {name for name, each in model.named_parameters(remove_duplicate=False) if isinstance(each, bt.BlockTensor)}


def assert_same_logits(model, twin):
    torch.testing.assert_close(zoo.logits(model), zoo.logits(twin), rtol=1e-3, atol=1e-3)
