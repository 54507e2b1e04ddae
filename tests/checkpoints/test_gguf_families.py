"""Each model family in GGUF: against the transformers model that it came from, and against llama.cpp."""

import itertools
import json
from dataclasses import replace

import gguf
import pytest
import torch
import transformers as tf
from gguf import GGMLQuantizationType as Q

import blocktensor as bt
from blocktensor._checkpoint.entries import entries_of
from blocktensor._checkpoint.gguf.families import FAMILIES
from blocktensor._checkpoint.reader import open_model
from blocktensor._checkpoint.writer import Destination, write_checkpoint

from .. import llama_cpp
from ..helpers import assert_same_bits, failure, relative_error, run
from ..tiny_models import LLAMA, save_byte_tokenizer
from .foreign import edit_config

TEXT = "The quick brown fox jumps over the lazy dog"
IDS = torch.arange(40)[None] * 37 % 256
SMALL = LLAMA | {"intermediate_size": 96, "bos_token_id": None, "pad_token_id": None, "initializer_range": 0.15}
GEMMA = SMALL | {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
PHI3 = {key: value for key, value in SMALL.items() if key != "head_dim"}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1, 1.25, 1.5, 2.0, 2.5, 3.0],
    "long_factor": [2.0, 3.0, 5.0, 8.0, 13.0, 21.0],
}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "rope_theta": 150000.0}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
CONFIGS = {
    "llama": (tf.LlamaConfig, SMALL),
    "mistral": (tf.MistralConfig, SMALL),
    "qwen2": (tf.Qwen2Config, SMALL),
    "qwen3": (tf.Qwen3Config, SMALL | {"head_dim": 32}),
    "mixtral": (tf.MixtralConfig, SMALL | EXPERTS),
    "qwen3_moe": (tf.Qwen3MoeConfig, SMALL | EXPERTS | {"moe_intermediate_size": 128, "norm_topk_prob": True}),
    "gemma2": (tf.Gemma2Config, GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0}),
    "gemma3": (tf.Gemma3TextConfig, GEMMA | {"num_hidden_layers": 6, "rope_parameters": GEMMA3_ROPE}),
    "phi3": (tf.Phi3Config, PHI3),
    "phi3 short": (tf.Phi3Config, PHI3 | {"rope_parameters": LONGROPE, "max_position_embeddings": 131072}),
    "phi3 long": (tf.Phi3Config, PHI3 | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 16}),
    "gpt_oss": (tf.GptOssConfig, SMALL | EXPERTS | {"sliding_window": 8}),
    # llama.cpp always rounds the ends of YaRN's ramp, which gpt-oss as published does not.
    "gpt_oss truncated": (tf.GptOssConfig, SMALL | EXPERTS | {"sliding_window": 8, "rope_parameters": YARN}),
}
NEW = ["mixtral", "qwen3_moe", "gemma2", "gemma3", "phi3 long", "gpt_oss"]
MIXTURES = ["mixtral", "qwen3_moe", "gpt_oss"]


def saved_model(folder, kind, **changes):
    """A random model whose norms, biases and sinks matter too."""
    config_class, settings = CONFIGS[kind]
    model = tf.AutoModelForCausalLM.from_config(config_class(**json.loads(json.dumps(settings | changes)))).eval()
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or "bias" in name:
            parameter.data += torch.randint(-16, 17, parameter.shape) / 64
    save_byte_tokenizer(folder)
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def logits(model, ids=IDS):
    return model(ids).logits[0]


def types_in(path):
    return {each.name: each.tensor_type for each in gguf.GGUFReader(path).tensors}


@pytest.mark.covering(name=["q8_0"])
@pytest.mark.parametrize(("kind", "name"), [*itertools.product(NEW, ["q8_0", "mxfp4"]), ("qwen3_moe", "nvfp4")])
def test_a_family_there_and_back(kind, name, tmp_path):
    expected, path = saved_model(tmp_path / "in", kind), tmp_path / "a.gguf"
    run("quantize", tmp_path / "in", path, "--format", name, "--skip", "embed_tokens")
    assert {each for key, each in types_in(path).items() if "_exps.weight" in key} <= {Q[name.upper()]}
    model = bt.load_model(path)
    if name != "nvfp4":  # a file has an outer scale for gate and one for up, where a model in memory has one for both
        bt.quantize_model(expected, name, skip="embed_tokens")
        for key, parameter in expected.named_parameters():
            assert type(model.get_parameter(key)) is type(parameter), key
            assert_same_bits(model.get_parameter(key), parameter)
        torch.testing.assert_close(logits(model), logits(expected), rtol=1e-4, atol=1e-4)

    run("convert", path, tmp_path / "ours")
    assert set(bt.load(tmp_path / "ours")) == set(bt.load(tmp_path / "in"))
    torch.testing.assert_close(logits(bt.load_model(tmp_path / "ours")), logits(model), rtol=1e-4, atol=1e-4)
    run("convert", tmp_path / "ours", tmp_path / "b.gguf")
    assert (tmp_path / "b.gguf").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("model_type", FAMILIES)
def test_names_agree_with_the_gguf_package(model_type):
    family = FAMILIES[model_type]
    (architecture,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family.architecture)
    theirs = gguf.get_tensor_name_map(architecture, 1)
    for module, tensor in family.modules.items():
        assert theirs.get_name(f"model.layers.0.{module}") == gguf.TENSOR_NAMES[tensor].format(bid=0)


@pytest.mark.covering(kind=["mixtral"])
@pytest.mark.parametrize("kind", MIXTURES)
def test_the_stacks_of_a_model_in_memory(kind, tmp_path):
    model = saved_model(tmp_path / "in", kind)
    run("quantize", tmp_path / "in", tmp_path / "a.gguf", "--format", "q4_0")
    bt.quantize_model(model, "q4_0")
    source = replace(open_model(tmp_path / "in"), entries=entries_of("save", model.state_dict()))
    write_checkpoint(source, Destination(tmp_path / "b.gguf"))
    first, second = bt.load(tmp_path / "a.gguf"), bt.load(tmp_path / "b.gguf")
    assert set(first) == set(second)
    for name in first:
        assert_same_bits(second[name], first[name])


def test_experts_in_several_formats_become_one_dense_stack(tmp_path):
    saved_model(tmp_path / "in", "qwen3_moe", num_hidden_layers=1)
    said = run("quantize", tmp_path / "in", tmp_path / "a.gguf", "--format", "q8_0", "--skip", "experts.1.up_proj")
    assert "GGUF stacks the experts, and these differ in format: blk.0.ffn_up_exps.weight" in said
    with pytest.warns(UserWarning, match="gate is q8_0 and whose up is float32 are read as dense"):
        stack = bt.load_model(tmp_path / "a.gguf").model.layers[0].mlp.experts.gate_up_proj
    assert torch.equal(stack[1, 128:], bt.load(tmp_path / "in")["model.layers.0.mlp.experts.1.up_proj.weight"])


def test_multimodal_gemma3_gives_its_language_model(tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = tf.Gemma3Config(text_config=GEMMA, vision_config=vision | {"image_size": 28}, mm_tokens_per_image=4)
    model = tf.Gemma3ForConditionalGeneration(config).eval()
    save_byte_tokenizer(tmp_path / "in")
    model.save_pretrained(tmp_path / "in")
    said = run("quantize", tmp_path / "in", tmp_path / "a.gguf", "--format", "q8_0")
    assert "left out, as the file holds only the language model: " in said
    bt.quantize_model(model, "q8_0")
    torch.testing.assert_close(logits(bt.load_model(tmp_path / "a.gguf")), logits(model), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("qwen3_moe", {"norm_topk_prob": False}, "its norm_topk_prob is False, but llama.cpp always takes True"),
        ("gemma2", {"query_pre_attn_scalar": 16}, "its query_pre_attn_scalar is 16, but llama.cpp always takes 32"),
        ("gemma2", {"final_logit_softcapping": None}, "it has no final_logit_softcapping"),
        ("gemma2", {"layer_types": ["full_attention"] * 2}, "full attention in the last of every 2 layers only"),
        ("gpt_oss", {"swiglu_limit": 3.0}, "its swiglu_limit is 3.0"),
        ("mixtral", {"num_local_experts": 5}, "needs 5 experts of one shape"),
        ("mixtral", {"num_hidden_layers": 3}, "the model lacks model.layers.2."),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_refused(kind, change, message, tmp_path):
    saved_model(tmp_path / "in", kind)
    config = json.loads((tmp_path / "in/config.json").read_text())
    (tmp_path / "in/config.json").write_text(json.dumps(config | change))
    assert message in failure("convert", tmp_path / "in", tmp_path / "a.gguf")
    assert not (tmp_path / "a.gguf").exists()


@pytest.mark.covering(kind=["phi3"])
@pytest.mark.parametrize("kind", ["qwen2", "gemma2", "gemma3", "phi3", "gpt_oss"])
def test_nvfp4_has_a_note_where_llama_cpp_ignores_its_outer_scale(kind, tmp_path):
    saved_model(tmp_path / "in", kind)
    said = run("quantize", tmp_path / "in", tmp_path / "a.gguf", "--format", "nvfp4")
    assert "note: llama.cpp may run this file wrongly" in said
    run("quantize", tmp_path / "in", tmp_path / "ours", "--format", "nvfp4")
    name = "model.layers.0.self_attn.o_proj.weight"
    assert_same_bits(*(open_model(tmp_path / each).entries[name].read() for each in ("a.gguf", "ours")))


def test_gemma3_with_the_settings_of_older_configs(tmp_path):
    """Published configs leave out what equals transformers' defaults, and name the RoPE settings in an older way."""
    expected = saved_model(tmp_path / "in", "gemma3")
    config = json.loads((tmp_path / "in/config.json").read_text())
    left_out = ("rope_parameters", "layer_types", "tie_word_embeddings", "max_position_embeddings", "rms_norm_eps")
    (tmp_path / "in/config.json").write_text(json.dumps({key: config[key] for key in config if key not in left_out}))
    scaling = {"rope_type": "linear", "factor": 8.0}
    edit_config(tmp_path / "in", rope_theta=5000.0, rope_local_base_freq=50.0, rope_scaling=scaling)
    run("convert", tmp_path / "in", tmp_path / "a.gguf")
    torch.testing.assert_close(logits(bt.load_model(tmp_path / "a.gguf")), logits(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in CONFIGS if kind != "gpt_oss"])
def test_llama_cpp_gives_the_same_logits(kind, tmp_path):
    original = saved_model(tmp_path / "in", kind)
    run("convert", tmp_path / "in", tmp_path / "a.gguf")
    ids, theirs = llama_cpp.last_logits(tmp_path / "a.gguf", TEXT)
    assert len(ids) == len(TEXT)
    # llama.cpp's GELU goes through a table of float16 values.
    limit = 3e-3 if "gemma" in kind else 1e-4
    for model in (original, bt.load_model(tmp_path / "a.gguf")):
        assert relative_error(theirs, logits(model, torch.tensor([ids]))[-1]) < limit


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "writer"),
    [
        *itertools.product([*NEW[:-1], "gpt_oss truncated"], ["llama.cpp", "mxfp4"]),
        *itertools.product(["llama", "qwen3", "mixtral", "qwen3_moe"], ["nvfp4"]),
    ],
)
def test_llama_cpp_agrees_on_quantized_files(kind, writer, tmp_path):
    saved_model(tmp_path / "in", kind, initializer_range=0.08)
    path = tmp_path / "a.gguf"
    if writer == "llama.cpp":
        run("convert", tmp_path / "in", tmp_path / "dense.gguf")
        llama_cpp.quantize(tmp_path / "dense.gguf", path, "Q4_0")
    else:
        run("quantize", tmp_path / "in", path, "--format", writer)
    ids, theirs = llama_cpp.last_logits(path, TEXT)
    # llama.cpp quantizes the activations to 8 bits.
    assert relative_error(theirs, logits(bt.load_model(path), torch.tensor([ids]))[-1]) < 0.05
