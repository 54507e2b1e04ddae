"""The KV cache on the Triton kernels, against the reference on the CPU."""

import pytest
import torch
import torch.nn.functional as F

import blocktensor as bt
from blocktensor._kernels import Scoring
from blocktensor._models.cache.deferred import states_of
from blocktensor._models.cache.store import Store, parse_formats

from .conftest import DEVICE


def run(formats, query, keys, values):
    """A prompt, a reordering of the batch, a crop and a step, in a layer whose room has to grow."""
    store = Store(*parse_formats("test", formats))
    store.append(keys[:, :, :5], values[:, :, :5])
    store.append(keys[:, :, 5:-1], values[:, :, 5:-1])
    sinks = torch.linspace(-1, 3, query.shape[1], device=query.device)
    prompt = store.attend(query, Scoring(0.125, diagonal=store.length - query.shape[2], sinks=sinks))
    store.select(torch.tensor([1, 0]))
    store.crop(2)
    store.append(keys[:, :, -1:], values[:, :, -1:])
    return prompt, F.scaled_dot_product_attention(query[:, :, :1], *states_of(store, 0), enable_gqa=True)


@pytest.mark.parametrize("formats", ["q8_0", pytest.param("q4_0", marks=pytest.mark.slow), "bfloat16"])
def test_a_layer(formats):
    total = 270 if DEVICE == "cuda" else 14
    operands = torch.randn(2, 2, 3, 64), torch.randn(2, 1, total, 64) + 1, torch.randn(2, 1, total, 64)
    with bt.backend("reference"):
        expected = run(formats, *operands)
    with bt.backend("triton"):
        got = run(formats, *(each.to(DEVICE) for each in operands))
    for ours, theirs in zip(got, expected, strict=True):  # a rotation that rounds differently can flip a code
        torch.testing.assert_close(ours.cpu(), theirs, atol=5e-3 if formats == "q4_0" else 1e-4, rtol=0)


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("attention", ["sdpa", "blocktensor"])
@pytest.mark.parametrize(("formats", "tolerance"), [("q8_0", 0.02), ("q4_0", 0.2)])
def test_generate(formats, tolerance, attention):
    tf = pytest.importorskip("transformers", minversion="5.27")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = tf.LlamaConfig(vocab_size=256, num_hidden_layers=2, pad_token_id=0, eos_token_id=None, **sizes)
    model = tf.AutoModelForCausalLM.from_config(config, attn_implementation=attention).to(DEVICE).eval()
    ids = torch.randint(3, 256, (2, 30), device=DEVICE)
    out = model.generate(
        ids, cache=bt.KVCache(model.config, formats), max_new_tokens=5, output_logits=True, return_dict_in_generate=True
    )
    with torch.no_grad():
        expected = model(out.sequences[:, :-1]).logits[:, -5:]
    assert (torch.stack(out.logits, 1) - expected).norm() < tolerance * expected.norm()
