"""`bt.Generator`: its loop, sampling, the reuse of its cache, and the models that run through transformers."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers as tf
from torch import nn

import blocktensor as bt
from blocktensor._models.generate import runner, scope, text
from blocktensor._models.generate.sampling import Sampling

from ..fit import zoo
from ..helpers import assert_same_tensors, relative_error, run
from ..tiny_models import greedy, logits, save_byte_tokenizer, save_tiny_model, tiny_model

PROMPT = [5, 17, 99, 3, 42]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    save_byte_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return tf.AutoTokenizer.from_pretrained(folder)


def answer(model, tokenizer, prompt=(5, 17), count=4, **options):
    return "".join(bt.Generator(model, tokenizer=tokenizer).stream(prompt, max_new_tokens=count, **options))


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2"])
def test_it_follows_the_settings_of_the_model(kind, tokenizer):
    bt.quantize_model(model := tiny_model(kind), "q8_0")
    model.generation_config.update(repetition_penalty=1.5, no_repeat_ngram_size=2)
    expected = greedy(model, 12)[5:]
    model.generation_config.update(do_sample=True, temperature=5.0, num_beams=3, cache_implementation="static")
    assert answer(model, tokenizer, PROMPT, 12) == tokenizer.decode(expected)
    model.generation_config.eos_token_id = [255, expected[1]]
    assert answer(model, tokenizer, PROMPT, 12) == tokenizer.decode(expected[:2])


SMALL = {"vocab_size": 256, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3}
WITHOUT_KEYS = {
    "mamba": lambda: tf.MambaForCausalLM(tf.MambaConfig(**SMALL)),
    "rwkv": lambda: tf.RwkvForCausalLM(tf.RwkvConfig(**SMALL)),
    "no cache": lambda: tf.OpenAIGPTLMHeadModel(tf.OpenAIGPTConfig(**SMALL, n_head=2)),
}
OTHERS = ["gpt2", "opt", "falcon", "llava", "gemma3", "qwen2_moe", "deepseek_v3", "qwen3_next", "qwen3_5", "lfm2"]


@pytest.mark.covering(name=["gpt2", "mamba"])
@pytest.mark.parametrize("name", [*OTHERS, *WITHOUT_KEYS])
def test_other_models_run_through_transformers(name, tokenizer, monkeypatch):
    monkeypatch.setattr(runner, "CHUNK", 3)
    torch.manual_seed(0)
    model = WITHOUT_KEYS[name]().eval() if name in WITHOUT_KEYS else zoo.build(name)
    generator, ids = bt.Generator(model, tokenizer=tokenizer), torch.tensor(zoo.IDS[0])
    result = torch.stack([generator.feed(part) for part in ids.split([4, 1, 2])])
    assert relative_error(result, logits(model)[0, [3, 4, 6]]) < 1e-4
    assert (generator.cache_nbytes > 0) == (name != "no cache")
    # This rewinds the cache.
    assert "".join(generator.stream(PROMPT, max_new_tokens=3)) == tokenizer.decode(greedy(model, 3)[5:])


@pytest.mark.covering(name=["t5"])
@pytest.mark.parametrize("name", ["t5", "bart"])
def test_a_model_with_an_encoder(name, tokenizer):
    generator = bt.Generator(model := zoo.build(name), tokenizer=tokenizer)
    model.generation_config.decoder_start_token_id = 1
    assert list(generator.stream([9, 8, 7], max_new_tokens=2))
    assert "".join(generator.stream(PROMPT, max_new_tokens=4)) == tokenizer.decode(greedy(model, 4)[1:])
    with pytest.raises(ValueError, match="has an encoder"):
        generator.feed(PROMPT)


def test_a_path(tmp_path):
    run("quantize", save_tiny_model(tmp_path / "in", "wide"), path := tmp_path / "a.gguf", "--format", "q8_0")
    generator, model = bt.Generator(path, cache="q8_0", activations="q8_0", device="cpu"), bt.load_model(path)
    result = generator.feed(torch.tensor(zoo.IDS))
    assert (result.dtype, result.shape, result.is_inference()) == (torch.float32, (256,), False)
    assert relative_error(result, logits(model)[0, -1]) < 0.15
    assert generator.cache_nbytes == 7 * 2 * 2 * 4 * 34
    assert list(generator.stream("hello", max_new_tokens=3))
    generator.reset()
    assert generator.cache_nbytes == 0
    assert torch.equal(generator.feed(zoo.IDS[0]), result)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_moe"])
def test_a_given_model_is_left_as_it_is(kind, tokenizer):
    bt.quantize_model(model := tiny_model(kind), "q4_0")
    before, state = logits(model), {name: each.clone() for name, each in model.state_dict().items()}
    settings, model = model.generation_config.to_dict(), model.train()
    generator = bt.Generator(model, tokenizer=tokenizer, activations="q8_0", cache="q8_0")
    assert relative_error(generator.feed(zoo.IDS[0]), before[0, -1]) < 0.3
    assert list(generator.stream(PROMPT, max_new_tokens=3))
    assert model.training
    assert model.generation_config.to_dict() == settings
    assert torch.equal(logits(model.eval()), before)
    assert_same_tensors(model.state_dict(), state)


@pytest.mark.slow
def test_a_model_with_adapters(tokenizer):
    import peft

    bt.quantize_model(model := tiny_model("llama"), "q4_0")
    before = logits(model)[0, -1]
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    result = bt.Generator(model).feed(zoo.IDS[0])
    assert relative_error(result, logits(model.eval())[0, -1]) < 1e-5 < relative_error(result, before)


def test_reset_takes_up_a_changed_model():
    generator = bt.Generator(model := tiny_model("llama"))
    generator.feed(PROMPT)
    bt.quantize_model(model, "q4_0")
    generator.reset()
    assert relative_error(generator.feed(zoo.IDS[0]), logits(model)[0, -1]) < 1e-5


@pytest.mark.covering
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral"])
@pytest.mark.parametrize("cache", [None, "q8_0"])
def test_the_cache_is_kept_for_the_shared_start(kind, cache, tokenizer):
    model, seen = tiny_model(kind), []
    generator = bt.Generator(model, tokenizer=tokenizer, cache=cache)
    forward = generator._runner._forward
    generator._runner._forward = lambda ids, end, n: (
        seen.extend(ids[generator._runner.length : end]) or forward(ids, end, n)
    )
    long = list(range(20))
    for prompt, new in ((long, 20), ([*long, 7, 8], 2), ([*long, 7, 8], 1), ([*long[:15], 3], 1), ([1, 2], 2)):
        seen.clear()
        fresh = bt.Generator(model, tokenizer=tokenizer, cache=cache)
        assert list(generator.stream(prompt, max_new_tokens=3)) == list(fresh.stream(prompt, max_new_tokens=3))
        assert len(seen) == new + 2 or kind == "mistral"  # whose window may have dropped what a rewind needs


def test_streams_may_take_turns(tokenizer):
    generator = bt.Generator(model := tiny_model("llama"), tokenizer=tokenizer)
    streams, pieces = [generator.stream(prompt, max_new_tokens=12) for prompt in (PROMPT, [9, 8])], [[], []]
    for _ in range(12):
        for stream, taken in zip(streams, pieces, strict=True):
            taken.append(next(stream, ""))
            assert torch.is_grad_enabled()
    assert [*map("".join, pieces)] == [answer(model, tokenizer, prompt, 12) for prompt in (PROMPT, [9, 8])]


@pytest.mark.slow
def test_threads_may_share_a_generator(tokenizer):
    generator = bt.Generator(tiny_model("llama"), tokenizer=tokenizer)

    def work(start):
        return list(generator.stream([start] * 300, max_new_tokens=6))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == list(map(work, range(8)))


def test_an_interrupted_call_changes_nothing():
    def interrupt(*args):
        raise KeyboardInterrupt

    generator = bt.Generator(model := tiny_model("gpt2"))
    generator.feed(zoo.IDS[0][:4])
    with model.transformer.h[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        generator.feed([1, 2])
    assert relative_error(generator.feed(zoo.IDS[0][4:]), logits(model)[0, -1]) < 1e-5


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.7},
        {"top_k": 5},
        {"top_p": 0.8},
        {"min_p": 0.1},
        {"top_p": 0},
        {"top_k": 900, "top_p": 1},
        {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "min_p": 0.05},
    ],
)
def test_sampling_has_the_probabilities_of_transformers(settings):
    expected = scores = 2 * torch.randn(1, 300).index_fill(1, torch.tensor([3]), -math.inf)
    warpers = {"temperature": "Temperature", "top_k": "TopK", "top_p": "TopP", "min_p": "MinP"}
    for name, value in settings.items():
        expected = getattr(tf, f"{warpers[name]}LogitsWarper")(value)(None, expected)
    sampling, random, expected = Sampling(**settings), np.random.default_rng(0), expected[0].softmax(0).numpy()
    tokens, weights = sampling.candidates(scores[0].numpy())
    np.testing.assert_allclose(np.bincount(tokens, weights / weights.sum(), 300), expected, rtol=1e-4)
    drawn = np.bincount([sampling.draw(scores[0].numpy(), random) for _ in range(1000)], minlength=300)
    assert np.abs(drawn / 1000 - expected).max() < 0.05


def test_seeds(tokenizer):
    model = tiny_model("llama")
    first, again, other = (answer(model, tokenizer, count=8, temperature=2.0, seed=seed) for seed in (0, 0, 1))
    assert first == again != other
    unseeded = [answer(model, tokenizer, count=8, top_p=0.99) for _ in map(torch.manual_seed, (3, 3, 4))]
    assert unseeded[0] == unseeded[1] != unseeded[2]
    assert answer(model, tokenizer, temperature=1e-40) == answer(model, tokenizer, temperature=0, top_k=9)


def test_pieces_hold_whole_characters(tokenizer):
    assert list(text.pieces(tokenizer, tokenizer.encode("aé 😀\n日"))) == list("aé 😀\n日")
    assert list(text.pieces(tokenizer, tokenizer.encode("a😀")[:-1])) == ["a", "\ufffd"]


@pytest.fixture(params=["decoder", "transformers"])
def model(request):
    """A model whose logits are the bias of its head, for each way of running it."""
    model = tiny_model("qwen2")
    model.lm_head = nn.Linear(64, 256).eval().requires_grad_(False)
    model.lm_head.weight.zero_()
    if request.param == "transformers":
        model.model.register_forward_hook(lambda *args: None)
    assert scope.suits(model) == (request.param == "decoder")
    return model


@pytest.mark.covering
@pytest.mark.parametrize(("where", "value"), [(7, math.nan), (7, math.inf), (slice(None), -math.inf)])
@pytest.mark.parametrize("options", [{}, {"remove_invalid_values": True}, {"suppress_tokens": [7]}])
def test_logits_that_are_not_finite_are_an_error(model, tokenizer, where, value, options):
    model.lm_head.bias[where] = value
    model.generation_config.update(**options)
    with pytest.raises(ValueError, match=r"logits hold NaN or Inf; check"):
        answer(model, tokenizer)


def test_masked_tokens_are_no_error_unless_none_is_left(model, tokenizer):
    model.lm_head.bias.fill_(-math.inf)[[40, 41]] = torch.tensor([2.0, 1.0])
    assert answer(model, tokenizer) == tokenizer.decode([40] * 4)
    model.generation_config.suppress_tokens = [40]
    assert answer(model, tokenizer) == answer(model, tokenizer, temperature=9) == tokenizer.decode([41] * 4)
    model.generation_config.suppress_tokens = [40, 41]
    with pytest.raises(ValueError, match="leave no token to choose"):
        answer(model, tokenizer)


def test_logits_are_checked_at_every_step(model, tokenizer):
    model.lm_head.bias[40] = 9
    model.model.embed_tokens.weight.data[40] = math.nan
    with pytest.raises(ValueError, match="logits hold NaN or Inf"):
        answer(model, tokenizer)


def test_stop_strings_and_other_ways_to_decode(model, tokenizer):
    model.lm_head.bias[40] = 9
    letter = tokenizer.decode([40])
    model.generation_config.update(prompt_lookup_num_tokens=3, penalty_alpha=0.5, top_k=4)
    assert answer(model, tokenizer) == 4 * letter
    model.generation_config.stop_strings = [2 * letter]
    assert answer(model, tokenizer) == 2 * letter


BAD_CALLS = {
    "got a Linear; pass a path": lambda g, model: bt.Generator(nn.Linear(2, 2)),
    "does not generate text": lambda g, model: bt.Generator(model.transformer),
    "Generator: .*'q9'": lambda g, model: bt.Generator(model, cache="q9"),
    "cannot use the device 'gpu'": lambda g, model: bt.Generator(model, device="gpu"),
    "the tokenizer is a str": lambda g, model: bt.Generator(model, tokenizer="gpt2"),
    "has no tokenizer; pass tokenizer=": lambda g, model: bt.Generator(model).stream("a"),
    "Generator: .*no such file": lambda g, model: bt.Generator("not a name"),
    "got no tokens": lambda g, model: g.feed([]),
    "got a str; pass a list": lambda g, model: g.feed("text"),
    "id 256 is not from 0 to 255": lambda g, model: g.feed([1, 256]),
    "id -1 is not from 0": lambda g, model: g.stream([-1]),
    "a token id is a float": lambda g, model: g.feed(torch.ones(3)),
    "integers of one sequence": lambda g, model: g.feed([[1], [2]]),
    "65 tokens, but the model's context is 64": lambda g, model: g.feed([1] * 65),
    "prompt has 64 tokens": lambda g, model: g.stream("x" * 64),
    "has no tokens": lambda g, model: g.stream(""),
    "no chat template": lambda g, model: g.stream([{"role": "user", "content": "hi"}]),
    "max_new_tokens is 0": lambda g, model: g.stream("a", max_new_tokens=0),
    "temperature is nan": lambda g, model: g.stream("a", temperature=math.nan),
    "top_p is 2; pass a number from 0 to 1": lambda g, model: g.stream("a", top_p=2),
    "top_k is 0.5; pass a whole number": lambda g, model: g.stream("a", top_k=0.5),
}


def test_bad_arguments_are_refused_at_once(tokenizer):
    generator = bt.Generator(model := tiny_model("gpt2"), tokenizer=tokenizer)
    for message, call in BAD_CALLS.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call(generator, model)
    assert generator.cache_nbytes == 0
