"""The lean decoder against transformers, and what it leaves to transformers."""

import copy

import pytest
import torch
import transformers as tf
from torch import nn

import blocktensor as bt
from blocktensor._models.generate import decoder, engine, scope
from blocktensor_cli import terminal

from ..helpers import relative_error, run
from ..tiny_models import LLAMA, logits, save_tiny_model, tiny_model

KINDS = ["llama", "llama_yarn", "qwen2", "qwen3", "qwen3_moe", "mistral"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("skip", "dtype"), [((), torch.float32), (("*k_proj", "*down_proj"), torch.float32), ((), torch.bfloat16)]
)
def test_the_decoder_gives_the_logits_of_transformers(kind, skip, dtype):
    model, ids = tiny_model(kind), torch.tensor([5, 17, 99, 3, 42, 200, 7])
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms and biases start as ones and zeros
            nn.init.uniform_(parameter, 0.5, 1.5)
    bt.quantize_model(model.to(dtype), "q4_0", skip=skip)
    with torch.inference_mode():
        expected = logits(model)[0, 3:].float()
        exact = logits(copy.deepcopy(model).float())[0, 3:]
        engine.prepare(model, None)
        assert scope.suits(model, len(ids))
        step = decoder.Decoder(model, len(ids))
        result = torch.cat([step(part) for part in ids.split([4, 1, 1, 1])])
    assert relative_error(result, exact) <= max(1e-5, 1.5 * relative_error(expected, exact))


def assert_chunks_agree(model, sizes):
    ids = torch.randint(256, (sum(sizes),))
    with torch.inference_mode():
        expected = model(ids[None]).logits[0, torch.tensor(sizes).cumsum(0) - 1]
        assert scope.suits(model, len(ids))
        step = decoder.Decoder(model, len(ids))
        assert relative_error(torch.cat([step(part) for part in ids.split(sizes)]), expected) <= 1e-5


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sizes", [[3, 4], [1, 2, 1, 4], [2, 2, 2, 2]])
def test_chunks_of_any_size(kind, sizes):
    assert_chunks_agree(tiny_model(kind), sizes)


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def built(family, **settings):
    return tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(family, **LLAMA | settings)).eval()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
        ("llama", {"rope_parameters": {"rope_type": "llama3", **LLAMA3}}),
        ("llama", {"num_key_value_heads": 1, "rms_norm_eps": 0.5, "hidden_act": "relu2", "attention_dropout": 0.5}),
        ("llama", {"is_causal": True, "pretraining_tp": 2, "use_cache": False, "pad_token_id": 0}),
        ("llama", {"is_llama_config": True, "rope_interleaved": True, "transformers.js_config": {}}),
        ("mistral", {"sliding_window": None, "attn_implementation": "eager"}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1, "use_mrope": False}),
        ("qwen3", {"attention_bias": True, "unsloth_fixed": True}),
        ("qwen3_moe", MOE | {"mlp_only_layers": [0], "norm_topk_prob": True}),
    ],
)
def test_settings_that_the_decoder_implements(family, settings):
    assert_chunks_agree(built(family, **settings), [3, 1, 3])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {"is_causal": False}) for family in ("llama", "mistral", "qwen2", "qwen3")),
        ("qwen3_moe", MOE | {"is_causal": False}),
        ("llama", {"is_causal": None}),
        ("llama", {"attention_chunk_size": 4}),
        ("llama", {"a_setting_of_next_year": 1}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "partial_rotary_factor": 0.5}}),
        ("llama", {"attn_implementation": "flex_attention"}),
        ("mistral", {"sliding_window": 6}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
        ("gemma", {}),
    ],
)
def test_other_settings_go_to_transformers(family, settings):
    assert not scope.suits(built(family, **settings), 7)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


CHANGES = {
    "training": lambda model, layer: layer.self_attn.train(),
    "float64": lambda model, layer: model.double(),
    "two dtypes": lambda model, layer: model.model.norm.bfloat16(),
    "a device": lambda model, layer: model.lm_head.to("meta"),
    "a hook": lambda model, layer: layer.mlp.down_proj.register_forward_hook(lambda *args: None),
    "a pre-hook": lambda model, layer: layer.register_forward_pre_hook(lambda *args: None),
    "a hook on the model": lambda model, layer: model.register_forward_hook(lambda *args: None),
    "a forward": lambda model, layer: setattr(layer.mlp, "forward", lambda x: x),
    "a subclass": lambda model, layer: setattr(layer.self_attn, "o_proj", Doubled(64, 64).eval()),
    "another norm": lambda model, layer: setattr(layer, "input_layernorm", nn.LayerNorm(64).eval()),
    "one more module": lambda model, layer: setattr(layer, "adapter", nn.Identity().eval()),
    "attention to later tokens": lambda model, layer: setattr(layer.self_attn, "is_causal", False),
    "fewer layers": lambda model, layer: setattr(model.config, "num_hidden_layers", 1),
    "contrastive search": lambda model, layer: setattr(model.generation_config, "penalty_alpha", 0.5),
    "a quantized cache": lambda model, layer: setattr(model.generation_config, "cache_implementation", "quantized"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_goes_to_transformers(change):
    model = tiny_model("qwen2")
    assert scope.suits(model, 7)
    CHANGES[change](model, model.model.layers[1])
    assert not scope.suits(model, 7)


def test_global_hooks_autocast_and_other_options_go_to_transformers():
    model = tiny_model("llama")
    with nn.modules.module.register_module_forward_hook(lambda *args: None):
        assert not scope.suits(model, 7)
    with nn.modules.module.register_module_forward_pre_hook(lambda *args: None):
        assert not scope.suits(model, 7)
    with torch.autocast("cpu"):
        assert not scope.suits(model, 7)
    assert not scope.suits(model, 7, guidance_scale=2.0)
    assert scope.suits(model, 7, min_new_tokens=3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("flags", [(), ("--activations", "q8_0"), ("--activations", "q8_0", "--skip", "k_proj")])
def test_the_command_runs_the_decoder(kind, flags, tmp_path, monkeypatch):
    made, make = [], decoder.Decoder
    monkeypatch.setattr(decoder, "Decoder", lambda *args: made.append(args) or make(*args))
    run("generate", save_tiny_model(tmp_path, kind), "--prompt", "hi", "--max-new-tokens", 2, *flags)
    assert made


def test_the_command_honours_is_causal(tmp_path, capsys):
    tokenizer = tf.AutoTokenizer.from_pretrained(save_tiny_model(tmp_path))
    model = built("llama", is_causal=False)
    model.save_pretrained(tmp_path)
    bt.quantize_model(model, "q8_0")
    ids = model.generate(**tokenizer("hello there", return_tensors="pt"), max_new_tokens=8)[0, 11:]
    text = run("generate", tmp_path, "--prompt", "hello there", "--max-new-tokens", 8).partition("\n\nsize:")[0]
    capsys.readouterr()
    terminal.emit(tokenizer.decode(ids))
    assert text == capsys.readouterr().out


def test_a_real_model_suits_the_decoder(hub_model):
    assert scope.suits(bt.load_model(hub_model), 100)
