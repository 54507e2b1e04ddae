"""The tables of docs/kv-cache.md: the time of attention, and what a quantized cache costs in accuracy."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

import blocktensor as bt
from blocktensor._kernels import Scoring
from blocktensor._models.cache.store import Store, parse_formats

from .harness import copies, in_turn, race, rounded

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEADS, GROUPS, SIZE, CACHED = 32, 8, 64, 4096  # a layer of Llama-3.2-1B
TOKENS = 2048


def _layers(name: str, states: torch.Tensor) -> list[Store]:
    def layer() -> Store:
        store = Store(*parse_formats("attention", name))
        store.append(states, states)
        return store

    return [layer() for _ in copies(layer().nbytes)]


def attention(options) -> Iterator[str]:
    states = torch.randn(1, GROUPS, CACHED, SIZE)
    layers = {name: _layers(name, states) for name in ("q8_0", "q4_0", "q5_0", "float16")}
    dense = [(states.clone(), states.clone()) for _ in copies(2 * states.nbytes)]
    columns = []
    for length in (1, 256):
        query, scoring = torch.randn(1, HEADS, length, SIZE), Scoring(SIZE**-0.5, diagonal=CACHED - length)
        calls = [in_turn(partial(store.attend, query, scoring) for store in each) for each in layers.values()]
        # torch is fastest with the queries of a KV head as the rows of one matrix. It gets no mask, to its advantage.
        grouped = query.view(1, GROUPS, -1, SIZE)
        calls.append(in_turn(partial(F.scaled_dot_product_attention, grouped, *pair) for pair in dense))
        columns.append(race(*calls, rounds=5))
    yield "\n| Milliseconds | 1 token | 256 tokens |\n|---|---|---|"
    for name, *times in zip((*layers, "*torch float32*"), *columns, strict=True):
        yield f"| {name} | {' | '.join(map(rounded, times))} |"


@torch.no_grad()
def cache_accuracy(options) -> Iterator[str]:
    from transformers import AutoTokenizer, DynamicCache

    class Plain(DynamicCache):
        """Holds what `quantize` makes of keys and values, with no rotation and no search."""

        def update(self, keys, values, *args, **kwargs):
            rounded_states = (bt.quantize(each, "q4_0").dequantize() for each in (keys, values))
            return super().update(*rounded_states, *args, **kwargs)

    model, licence = bt.load_model(MODEL, dtype=torch.float32), Path(__file__).parents[1] / "LICENSE"
    ids = AutoTokenizer.from_pretrained(MODEL)(licence.read_text("utf-8"), return_tensors="pt").input_ids[:, :TOKENS]
    exact = model(ids).logits[0].log_softmax(-1)
    yield "\n| Keys, values | Bytes per token | KL divergence |\n|---|---|---|"
    for name in ("q8_0", "q8_0,q4_0", "q5_0", "q4_0", "plain q4_0"):
        cache = Plain() if name.startswith("plain") else bt.KVCache(model.config, name)
        got = model(ids, cache=cache).logits[0].log_softmax(-1)
        divergence = F.kl_div(got, exact, reduction="batchmean", log_target=True)
        yield f"| {name} | {round(cache.nbytes / TOKENS) if isinstance(cache, bt.KVCache) else ''} | {divergence:.2g} |"
