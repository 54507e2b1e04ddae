"""`bt.KVCache` in transformers' models, against transformers' own cache."""

import pytest
import torch
import transformers as tf

import blocktensor as bt
from blocktensor._models.cache.deferred import Deferred
from blocktensor._models.cache.rotation import LEADING

from ..fit import zoo

IDS = torch.randint(3, 256, (2, 40), generator=torch.Generator().manual_seed(0))
PADDING = (torch.arange(40) >= torch.tensor([[0], [11]])).long()
GROUPED = zoo.HEADS | {"num_key_value_heads": 2}
MODELS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 9},
    "gemma2": GROUPED | {"sliding_window": 9, "attn_logit_softcapping": 1.0},
    "gpt_oss": GROUPED | zoo.LOCAL | {"sliding_window": 9},
}


def build(name, attention=None):
    if name not in MODELS:
        return zoo.build(name)
    torch.manual_seed(0)
    config = tf.AutoConfig.for_model(name, **MODELS[name])
    return tf.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


class Rounding(tf.DynamicCache):
    """A dense cache of the numbers that q8_0 holds."""

    def update(self, keys, values, *args, **kwargs):
        return super().update(*(bt.quantize(each, "q8_0").dequantize() for each in (keys, values)), *args, **kwargs)


@torch.no_grad()
def logits(model, cache, padding=PADDING, ends=(20, 33, 34, 35, 40)):
    """Of a padded batch that is fed in pieces."""
    pieces = [
        model(IDS[:, start:end], attention_mask=padding[:, :end], cache=cache).logits
        for start, end in zip((0, *ends), ends, strict=False)
    ]
    return torch.cat(pieces, 1)[padding.bool()]


def distance(got, expected):
    return float((got - expected).norm() / expected.norm())


def cases(fast, slow):
    return [fast, *(pytest.param(name, marks=pytest.mark.slow) for name in slow)]


OTHERS = ["gemma2", "gpt_oss", "gpt2", "gpt_neox", "opt", "falcon", "phi3", "gemma3", "deepseek_v3", "qwen3_5", "lfm2"]


@pytest.mark.parametrize("name", cases("mistral", ["llama", *OTHERS]))
def test_logits(name):
    model = build(name)
    exact = logits(model, tf.DynamicCache(config=model.config))
    assert distance(logits(model, bt.KVCache(model.config, "float32")), exact) < 1e-5
    # A rounding error in the first layer can flip a code in the second.
    rounded = logits(model, Rounding(config=model.config))
    assert distance(logits(model, bt.KVCache(model.config)), rounded) < 0.25 * distance(rounded, exact)
    assert distance(logits(model, bt.KVCache(model.config, "q4_0")), exact) < 25 * distance(rounded, exact)


@pytest.mark.parametrize("name", cases("gemma2", ["llama", "mistral", "gpt_oss"]))
@pytest.mark.parametrize("formats", ["float32", "q8_0", "q4_0,q8_0"])
def test_the_fused_attention_function_is_eager_attention_without_a_dense_copy(name, formats, monkeypatch):
    model = build(name, "eager")
    # The two differ for a query that sees no key. That would give a padded row another centre, and so other roundings.
    padding = PADDING | (torch.arange(40) < LEADING) if "q4_0" in formats else PADDING
    expected = logits(model, bt.KVCache(model.config, formats), padding)
    monkeypatch.delattr(Deferred, "_resolve")
    for attention in ["blocktensor", *["sdpa"] * (name in ("llama", "mistral"))]:
        model.set_attn_implementation(attention)
        bt._native._take_path_counts()
        got = logits(model, bt.KVCache(model.config, formats), padding)
        assert distance(got, expected) < (1e-5 if formats == "float32" else 3e-3)
        assert "dequantize" not in bt._native._take_path_counts()


@pytest.mark.covering
@pytest.mark.parametrize("name", ["mistral", "llama"])
@pytest.mark.parametrize("formats", ["q8_0", "q4_0"])
@pytest.mark.parametrize("way", ["padded", "beams", "lookup"])
def test_generate(name, formats, way):
    """The scores on the way must be those of one pass over the result, in which nothing is reordered or cropped."""
    model = build(name)
    options = {
        "padded": {"input_ids": IDS, "attention_mask": PADDING},
        "beams": {"input_ids": IDS[:1], "num_beams": 3},
        "lookup": {"input_ids": IDS[:1, :10].repeat(1, 4) % 5 + 3, "prompt_lookup_num_tokens": 4},
    }[way]
    cache = bt.KVCache(model.config, formats)
    out = model.generate(
        **options, cache=cache, max_new_tokens=6, min_new_tokens=6, output_logits=True, return_dict_in_generate=True
    )
    assert cache.get_seq_length() == 45
    beams = out.beam_indices[0] if way == "beams" else [0] * 6
    got = torch.stack([step[beam] for step, beam in zip(out.logits, beams, strict=True)])
    with torch.no_grad():
        expected = model(out.sequences[:1, :-1], cache=bt.KVCache(model.config, formats)).logits[0, -6:]
    assert distance(got, expected) < 5e-3


def test_layers_hold_block_tensors():
    model = build("llama").bfloat16()
    cache = bt.KVCache(model.config, "q8_0", "q4_0")
    assert (cache.nbytes, cache.layers[0].keys) == (0, None)
    model(IDS, cache=cache)
    keys, values = cache.layers[1].keys, cache.layers[1].values
    assert (keys.format.name, values.format.name, keys.shape, keys.dtype) == (
        "q8_0",
        "q4_0",
        (2, 2, 40, 32),
        model.dtype,
    )
    assert cache.nbytes == 2 * (keys.nbytes + values.nbytes)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([False, False, True, False]))
    cache.crop(-10)
    assert torch.equal(cache.layers[1].keys, keys[1:, :, :30])
    cache.reset()
    model(IDS[:, :3], cache=cache)
    assert torch.equal(cache.layers[1].values.codes[:, :, 0], values.codes[:, :, 0])


def test_refusals():
    model = build("llama", "blocktensor")
    with pytest.raises(TypeError, match=r"pass model\.config"):
        bt.KVCache(model)
    for call, message in (
        (lambda: bt.KVCache(tf.T5Config()), "encoder and a decoder"),
        (lambda: bt.KVCache(tf.MambaConfig()), "no plain attention"),
        (lambda: bt.KVCache(model.config, "q4_k"), "cannot hold q4_k"),
        (lambda: bt.KVCache(model.config).crop(3), "pass minus"),
        (lambda: model(IDS), "no gradient"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
