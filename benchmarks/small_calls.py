"""Calls so small that Python and dispatch take most of their time, eager and compiled."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

import blocktensor as bt

from .harness import Row, race

SMALL_LLAMA = {
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


@torch.no_grad()
def small_calls(options) -> Iterator[Row]:
    x, dense = torch.randn(1, 64), torch.randn(64, 64)
    weights = (bt.quantize(dense, "mxfp4"), dense)
    for work, calls in {
        "F.linear": [partial(F.linear, x, w) for w in weights],
        "x @ w.t()": [lambda w=w: x @ w.t() for w in weights],
        # Two functions, so that neither tries the other's guards first.
        "F.linear, compiled": [
            partial(torch.compile(lambda x, w: F.linear(x, w)), x, weights[0]),
            partial(torch.compile(lambda x, w: F.linear(x, w)), x, weights[1]),
        ],
    }.items():
        for call in calls:
            call()
        ours, theirs = race(*calls, seconds=0.03)
        yield Row(f"{work}, 64 x 64", "mxfp4", 1000 * ours, "torch float32", 1000 * theirs, "µs")

    import transformers

    model, ids = (
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL_LLAMA)).eval(),
        torch.tensor([[5, 17, 99, 3]]),
    )
    bt.quantize_model(model, "q4_0", progress=False)
    calls = [partial(each, ids, use_cache=False) for each in (torch.compile(model, fullgraph=True), model)]
    calls[0]()
    compiled, eager = race(*calls)
    yield Row("a small Llama's forward pass, compiled", "q4_0", compiled, "the same model, eager", eager)
