"""The fast decoder against transformers, and what it leaves to transformers."""

import copy

import pytest
import torch
import transformers as tf
from torch import nn

import blocktensor as bt
from blocktensor._checkpoint.gguf.families import FAMILIES
from blocktensor._kernels import cpu
from blocktensor._models.generate import decoder, engine, runner, scope
from blocktensor._models.generate.preparing import prepare
from blocktensor_cli import terminal

from ..checkpoints import test_gguf_families as gguf_families
from ..helpers import relative_error, run
from ..tiny_models import LLAMA, YARN, save_tiny_model, tiny_model

MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
SETTINGS = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 5},
    "mixtral": LOCAL | {"sliding_window": 6},
    "qwen2": WINDOWS | {"use_sliding_window": True},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": MOE,
    "gemma2": WINDOWS | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 9},
    "gemma3_text": WINDOWS | {"query_pre_attn_scalar": 24},
    "phi3": {"sliding_window": 7, "pad_token_id": 0, "partial_rotary_factor": 0.75},
    "gpt_oss": LOCAL | WINDOWS | {"swiglu_limit": 1.5},
}
IDS = torch.randint(256, (19,), generator=torch.Generator().manual_seed(0))


def built(family, **settings):
    torch.manual_seed(0)
    config = tf.AutoConfig.for_model(family, **copy.deepcopy(LLAMA | settings))
    model = tf.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or name.endswith("bias"):  # these start as ones and zeros
            parameter += 0.3 * torch.randn_like(parameter)
    return model


def quantized(family, fmt="q4_0", dtype=torch.float32, **options):
    bt.quantize_model(model := built(family, **SETTINGS[family]).to(dtype), fmt, **options)
    return model


def fed(model, sizes, **options):
    generator = bt.Generator(model, **options)
    assert isinstance(generator._runner, decoder.Decoder)
    return torch.stack([generator.feed(part) for part in IDS[: sum(sizes)].split(sizes)])


def expected(model, sizes):
    return model(IDS[None, : sum(sizes)]).logits[0, torch.tensor(sizes).cumsum(0) - 1].float()


def assert_chunks_agree(model, sizes=(3, 1, 9, 1, 2)):
    assert relative_error(fed(model, sizes), expected(model, sizes)) <= 2e-5


def test_every_gguf_family_is_tested():
    assert SETTINGS.keys() == FAMILIES.keys()


@pytest.mark.slow
@pytest.mark.parametrize("kind", gguf_families.CONFIGS)
def test_gguf_files_run_in_the_decoder(kind, tmp_path):
    gguf_families.saved_model(tmp_path / "in", kind)
    run("quantize", tmp_path / "in", path := tmp_path / "a.gguf", "--format", "q8_0")
    exact, sizes = bt.load_model(path, dtype=torch.float32).requires_grad_(False), [17, 1, 1]
    assert_chunks_agree(exact, sizes)
    rounded = expected(bt.load_model(path, dtype=torch.bfloat16).requires_grad_(False), sizes)
    exact = expected(exact, sizes)
    assert relative_error(fed(path, sizes), exact) < 1.5 * relative_error(rounded, exact)


@pytest.mark.parametrize("family", SETTINGS)
def test_the_logits_of_transformers_however_the_prompt_is_cut(family, monkeypatch):
    model = quantized(family)
    for sizes in ([19], [3, 4, 12], [1] * 9 + [10]):
        assert_chunks_agree(model, sizes)
    monkeypatch.setattr(runner, "CHUNK", 4)
    prepare(model, None)
    assert_chunks_agree(model, [11, 1, 7])
    with torch.inference_mode():
        every = torch.cat([each.clone() for each in engine.runner_for(model, None).all_logits(IDS[:17].tolist())])
    assert relative_error(every, expected(model, [1] * 17)) <= 2e-5


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "phi3"])
def test_a_quantized_layer_is_one_call(family):
    generator = bt.Generator(quantized(family), activations="q8_0")
    assert all(each.is_native for each in (generator._runner._body, generator._runner._tail, generator._runner._head))


@pytest.mark.covering(family=["llama", "gpt_oss"])
@pytest.mark.parametrize("family", SETTINGS)
@pytest.mark.parametrize(
    "options",
    [
        {"skip": ("*k_proj", "*down_proj", "lm_head")},
        {"overrides": {"*v_proj": "q6_k", "*q_proj": "mxfp8", "*up_proj": "nvfp4", "*down_proj": "int4"}},
        {"fmt": "fp8_block"},
        {"skip": "*"},
    ],
)
@pytest.mark.parametrize("is_joined", [False, True])
@pytest.mark.filterwarnings("ignore:quantize_model")
def test_mixed_formats_and_dense_weights(family, options, is_joined):
    model = quantized(family, **options)
    if is_joined:
        prepare(model, None)
    assert_chunks_agree(model)


@pytest.mark.covering(family=["qwen3_moe", "gemma2"])
@pytest.mark.parametrize("family", SETTINGS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tile_rows", [4, float("inf")])
def test_16_bits_are_as_accurate_as_in_transformers(family, dtype, tile_rows, monkeypatch):
    monkeypatch.setattr(cpu, "TILE_ROWS", tile_rows)
    # With every expert chosen, no rounding can change the routing.
    settings = SETTINGS[family] | ({"num_experts_per_tok": 4} if "num_experts_per_tok" in SETTINGS[family] else {})
    bt.quantize_model(model := built(family, **settings).to(dtype), "q4_0")
    sizes = [6, 1, 1, 5, 1, 1]
    exact = expected(nn.Module.float(copy.deepcopy(model)), sizes)
    assert relative_error(fed(model, sizes), exact) <= 1.5 * relative_error(expected(model, sizes), exact)


@pytest.mark.parametrize(
    ("family", "fmt"), [("llama", "q8_0"), ("gpt_oss", "q8_0"), ("mixtral", "mxfp8"), ("qwen3_moe", "q6_k")]
)
def test_quantized_activations(family, fmt):
    model, sizes = quantized(family), [5, 1, 1]
    plain, result = expected(model, sizes), fed(model, sizes, activations=fmt)
    assert torch.equal(expected(model, sizes), plain)
    rounded = expected(quantized(family, activations=fmt), sizes)
    assert relative_error(result, rounded) < 0.5 * relative_error(plain, rounded)


@pytest.mark.covering
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("cache", ["q8_0", "q8_0,q4_0", "q4_0"])
def test_a_quantized_cache_is_that_of_kv_cache(family, cache):
    bt.quantize_model(model := built(family, **SETTINGS[family] | {"head_dim": 32}), "q8_0")
    plain = expected(model, [19])
    rounded = model(IDS[None], cache=bt.KVCache(model.config, cache)).logits[0, -1:]
    assert relative_error(fed(model, [7, 1, 11], cache=cache)[-1:], rounded) < 0.5 * relative_error(plain, rounded)


def test_every_instruction_set(instruction_set):
    for family in ("gemma3_text", "gpt_oss"):
        assert_chunks_agree(quantized(family))


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}


@pytest.mark.covering(family=["llama"])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
        ("llama", {"rope_parameters": {"rope_type": "llama3", **LLAMA3}}),
        ("llama", {"rope_parameters": YARN, "attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
        ("llama", {"num_key_value_heads": 1, "rms_norm_eps": 0.5, "hidden_act": "relu2", "attention_dropout": 0.5}),
        ("llama", {"is_causal": True, "pretraining_tp": 2, "use_cache": False, "pad_token_id": 0}),
        ("llama", {"is_llama_config": True, "rope_interleaved": True, "transformers.js_config": {}}),
        ("llama", {"hidden_size": 1100, "head_dim": 74, "num_attention_heads": 20, "initializer_range": 0.03}),
        ("mistral", {"sliding_window": None, "attn_implementation": "eager"}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1, "use_mrope": False}),
        ("qwen3", {"attention_bias": True, "unsloth_fixed": True}),
        ("qwen3_moe", MOE | {"mlp_only_layers": [0], "norm_topk_prob": True}),
        ("qwen3_moe", MOE | {"hidden_act": "relu", "use_sliding_window": True, "sliding_window": 4}),
        ("gemma3_text", {"rope_local_base_freq": 50.0, "sliding_window_pattern": 2, "sliding_window": 4}),
        ("gemma2", {"cache_implementation": "hybrid", "hidden_act": "gelu", "sliding_window_size": 4}),
        ("phi3", {"pad_token_id": 0, "attention_bias": False, "lm_head_bias": False, "resid_pdrop": 0.5}),
        ("gpt_oss", LOCAL | {"experts_per_token": 2, "initial_context_length": 4096}),
        ("gemma3_text", {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}),
    ],
)
def test_settings_that_the_decoder_implements(family, settings):
    bt.quantize_model(model := built(family, **settings), "q8_0")
    assert_chunks_agree(model)


@pytest.mark.parametrize("is_fast", [True, False])
def test_longrope_turns_all_keys_anew_when_the_text_gets_long(is_fast, monkeypatch):
    monkeypatch.setattr(runner, "CHUNK", 4)
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    model = built("phi3", pad_token_id=0, rope_parameters=rope, original_max_position_embeddings=10)
    if not is_fast:
        model.register_forward_hook(lambda *args: None)
    generator = bt.Generator(model)
    assert isinstance(generator._runner, decoder.Decoder) == is_fast
    for ends in ([6, 9, 10, 11, 12, 19], [17], [5]):
        generator.reset()
        for start, end in zip([0, *ends], ends, strict=False):
            assert relative_error(generator.feed(IDS[start:end]), expected(model, [end])[0]) < 2e-5


def test_weights_that_move_are_followed():
    generator = bt.Generator(model := quantized("qwen3_moe"))
    generator.feed(IDS[:4])
    model.share_memory()
    junk = [torch.full((size,), 0x55, dtype=torch.uint8) for size in range(64, 20000, 64)]
    assert relative_error(generator.feed(IDS[4:6]), expected(model, [6])[0]) < 2e-5
    del junk


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {"is_causal": False}) for family in ("llama", "mistral", "qwen2", "qwen3")),
        ("qwen3_moe", MOE | {"is_causal": False}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("llama", {"is_causal": None}),
        ("llama", {"attention_chunk_size": 4}),
        ("llama", {"sliding_window": 4}),
        ("llama", {"a_setting_of_next_year": 1}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "partial_rotary_factor": 0.5}}),
        ("llama", {"attn_implementation": "flex_attention"}),
        ("gemma", {}),
    ],
)
def test_other_settings_go_to_transformers(family, settings):
    assert not scope.suits(built(family, **settings))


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
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_goes_to_transformers(change):
    model = tiny_model("qwen2")
    assert scope.suits(model)
    CHANGES[change](model, model.model.layers[1])
    assert not scope.suits(model)


def test_global_hooks_and_autocast_go_to_transformers():
    model = tiny_model("llama")
    with nn.modules.module.register_module_forward_hook(lambda *args: None):
        assert not scope.suits(model)
    with nn.modules.module.register_module_forward_pre_hook(lambda *args: None):
        assert not scope.suits(model)
    with torch.autocast("cpu"):
        assert not scope.suits(model)


@pytest.mark.covering(kind=["llama"])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "qwen3_moe", "gemma2", "gpt_oss"])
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
    assert scope.suits(bt.load_model(hub_model))


@pytest.mark.slow
def test_a_chat_with_a_real_model(hub_model):
    bt.quantize_model(model := bt.load_model(hub_model), "q8_0", scale_rule="published")
    generator, messages = bt.Generator(model, cache="q8_0", activations="q8_0"), []
    for country, capital in (("France", "Paris"), ("Italy", "Rome")):
        messages.append({"role": "user", "content": f"What is the capital of {country}?"})
        messages.append({"role": "assistant", "content": "".join(generator.stream(messages, max_new_tokens=12))})
        assert capital in messages[-1]["content"]
