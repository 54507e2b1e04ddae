"""`bt.Generator` on the device, against transformers on the CPU."""

import pytest
import torch

import blocktensor as bt

from ..helpers import relative_error
from .conftest import DEVICE

pytest.importorskip("transformers", minversion="5.27")
pytest.importorskip("gguf")
pytestmark = pytest.mark.slow

IDS = [5, 17, 99, 3, 42, 200, 7]


def quantized(kind):
    from ..tiny_models import tiny_model

    bt.quantize_model(model := tiny_model(kind), "q4_0", scale_rule="published")
    return model


@pytest.mark.parametrize(
    ("kind", "cache"), [("wide", None), ("wide", "q8_0"), ("wide_moe", "q8_0,q4_0"), ("gpt2", None)]
)
def test_logits(kind, cache):
    model = quantized(kind)
    with torch.no_grad():
        extra = {"cache": bt.KVCache(model.config, cache)} if cache else {}
        expected = model(torch.tensor([IDS]), **extra).logits[0, [3, 4, 6]]
    generator = bt.Generator(model, cache=cache, device=DEVICE)
    result = torch.stack([generator.feed(part) for part in (IDS[:4], IDS[4:5], IDS[5:])])
    assert (result.device.type, result.dtype, model.device.type) == (DEVICE, torch.float32, "cpu")
    # A key that lies near the edge between two codes may round the other way on the device.
    assert relative_error(result.cpu(), expected) < (0.05 if cache else 1e-3)
    assert generator.cache_nbytes > 0


def test_greedy_and_sampled_text(tmp_path):
    from transformers import AutoTokenizer

    from ..tiny_models import greedy, save_byte_tokenizer

    save_byte_tokenizer(tmp_path)
    model, tokenizer = quantized("wide"), AutoTokenizer.from_pretrained(tmp_path)
    model.generation_config.repetition_penalty = 1.5
    generator = bt.Generator(model, tokenizer=tokenizer, device=DEVICE)
    assert "".join(generator.stream(IDS[:5], max_new_tokens=4)) == tokenizer.decode(greedy(model, 4)[5:])
    first, again = (list(generator.stream("hi", max_new_tokens=4, temperature=2.0, seed=0)) for _ in range(2))
    assert first == again != []
