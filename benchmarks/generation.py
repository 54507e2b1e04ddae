"""Greedy decoding with transformers, as `blocktensor generate` runs it."""

import copy
import statistics
from collections.abc import Iterator

import torch

import blocktensor as bt

from .harness import Row
from .kernels import FORMATS

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TOKENS = 32


def generation(options) -> Iterator[Row]:
    from transformers import AutoTokenizer

    from blocktensor._models.generation import encode_prompt, generate

    dense, tokenizer = bt.load_model(MODEL, dtype=torch.bfloat16), AutoTokenizer.from_pretrained(MODEL)
    ids = encode_prompt(tokenizer, "Why is the sky blue?")
    models = [dense, *(copy.deepcopy(dense) for _ in FORMATS)]
    for model, name in zip(models[1:], FORMATS, strict=True):
        bt.quantize_model(model, name)
    rounds = [
        [
            generate(model, tokenizer, ids, TOKENS, lambda text: None, min_new_tokens=TOKENS).tokens_per_second
            for model in models
        ]
        for _ in range(5)
    ]
    theirs, *times = (1000 / statistics.median(rates) for rates in zip(*rounds, strict=True))
    for name, time in zip(FORMATS, times, strict=True):
        yield Row("a token of SmolLM2-360M", name, time, "bfloat16 model", theirs, 1 / 1.5)
