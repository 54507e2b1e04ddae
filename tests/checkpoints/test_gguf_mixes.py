"""llama.cpp's mixes, such as Q4_K_M, and what becomes of their files in other conventions."""

import copy
import re

import gguf
import numpy as np
import pytest
import torch
import transformers as tf
from gguf import GGMLQuantizationType as Q

import blocktensor as bt
from blocktensor._models.generate.preparing import prepare
from blocktensor._models.weights import parameter_bytes
from blocktensor._weights.mixes import MIXES

from .. import llama_cpp
from ..helpers import ROOT, assert_same_bits, failure, relative_error, run
from .test_gguf import write_gguf
from .test_gguf_families import MIXTURES, TEXT, logits, saved_model, types_in

WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.04}
K_QUANTS = ["q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs"]


def file_type(path):
    return gguf.LlamaFileType(gguf.GGUFReader(path).get_field("general.file_type").contents()).name


def formats_of(model):
    return {name: each.format.name for name, each in model.named_parameters() if isinstance(each, bt.BlockTensor)}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    torch.default_generator.manual_seed(0)
    saved_model(folder := tmp_path_factory.mktemp("wide"), "llama", **WIDE)
    return folder


@pytest.fixture(scope="module")
def q4_k_m(wide, tmp_path_factory):
    run("quantize", wide, path := tmp_path_factory.mktemp("mix") / "a.gguf", "--format", "q4_k_m")
    return path


# The bits of v and of down in each of 16 layers, and those of the attention's output and of the rest, as llama-quantize
# chooses them.
@pytest.mark.parametrize(
    ("mix", "values", "downs", "output", "rest"),
    [
        ("q3_k_m", "5544444444444444", "5444444444444444", "4", "3"),
        ("q4_k_s", "5555444444444444", "5544444444444444", "4", "4"),
        ("q4_k_m", "6644644644644666", "6644644644644666", "4", "4"),
        ("q5_k_m", "6655655655655666", "6655655655655666", "5", "5"),
    ],
)
def test_the_format_of_each_weight(mix, values, downs, output, rest):
    with torch.device("meta"):
        model = tf.LlamaForCausalLM(tf.LlamaConfig(num_hidden_layers=16))
    bt.quantize_model(model, mix)
    formats = formats_of(model)

    def bits(pattern):
        return "".join(each[1] for name, each in formats.items() if re.search(pattern, name))

    assert (bits("v_proj"), bits("down_proj"), bits("o_proj"), bits("lm_head")) == (values, downs, output * 16, "6")
    assert bits("embed|[qk]_proj|gate|up") == rest * 65


def test_every_way_to_ask_for_a_mix_gives_one_model(wide, q4_k_m, tmp_path):
    expected = tf.AutoModelForCausalLM.from_pretrained(wide)
    bt.quantize_model(expected, "q4_k_m")
    assert set(formats_of(expected).values()) == {"q4_k", "q6_k"}
    run("quantize", wide, tmp_path / "ours", "--format", "q4_k_m")
    on_load = tf.AutoModelForCausalLM.from_pretrained(wide, quantization_config=bt.BlockTensorConfig("q4_k_m"))
    on_load.save_pretrained(tmp_path / "saved")
    for model in (on_load, *map(bt.load_model, (tmp_path / "ours", tmp_path / "saved", q4_k_m))):
        assert formats_of(model) == formats_of(expected)
        for name, parameter in expected.named_parameters():
            assert_same_bits(model.get_parameter(name), parameter)
    run("convert", tmp_path / "ours", tmp_path / "b.gguf")
    assert (tmp_path / "b.gguf").read_bytes() == q4_k_m.read_bytes()
    assert file_type(q4_k_m) == "MOSTLY_Q4_K_M"


def test_patterns_and_options_with_a_mix(wide, tmp_path):
    model = tf.AutoModelForCausalLM.from_pretrained(wide)
    with pytest.raises(ValueError, match="the block size is 64, but q4_k_m mixes formats; leave it out"):
        bt.quantize_model(model, "q4_k_m", block_size=64)
    with pytest.raises(ValueError, match="use search or published"):
        bt.quantize_model(model, "q4_k_m", scale_rule="floor")
    assert "or one of the mixes q3_k_m, " in failure("quantize", wide, tmp_path / "a.gguf", "--format", "q4_k_xl")
    summary = bt.quantize_model(model, "q4_k_m", skip="lm_head", overrides={"0.mlp": "q8_0"})
    formats = {row.name: row.format for row in summary.weights}
    names = ["lm_head", "model.embed_tokens", "model.layers.0.mlp.down_proj", "model.layers.1.mlp.down_proj"]
    assert [formats[f"{name}.weight"] for name in names] == [None, "q4_k", "q8_0", "q6_k"]


def test_rows_without_whole_super_blocks_fall_back_only_in_gguf(tmp_path):
    saved_model(tmp_path / "in", "llama", intermediate_size=256, tie_word_embeddings=True)
    said = run("quantize", tmp_path / "in", tmp_path / "a.gguf", "--format", "q4_k_m")
    assert "q5_0 in place of q4_k, as gguf needs rows that are a multiple of 256: " in said
    types = types_in(tmp_path / "a.gguf")
    names = ["token_embd", "blk.0.attn_v", "blk.1.attn_v", "blk.0.ffn_down", "blk.1.ffn_down"]
    assert [types[f"{name}.weight"] for name in names] == [Q.Q8_0, Q.Q5_0, Q.Q8_0, Q.Q4_K, Q.Q6_K]
    assert file_type(tmp_path / "a.gguf") == "MOSTLY_Q4_K_M"
    run("quantize", tmp_path / "in", tmp_path / "ours", "--format", "q4_k_m")
    assert set(formats_of(bt.load_model(tmp_path / "ours")).values()) == {"q4_k", "q6_k"}


@pytest.mark.covering(name=["q4_k", "q5_0"])
@pytest.mark.parametrize("name", [*K_QUANTS, "q8_0", "q4_0"])
def test_the_file_type_of_a_single_format(name, wide, tmp_path):
    run("quantize", wide, tmp_path / "a.gguf", "--format", name)
    assert file_type(tmp_path / "a.gguf") == f"MOSTLY_{name.upper()}" + "_S" * (name in ("q3_k", "q4_k", "q5_k"))


@pytest.mark.covering(kind=["qwen3_moe"])
@pytest.mark.parametrize("kind", MIXTURES)
def test_experts_in_a_mix_stay_packed(kind, tmp_path):
    expected = saved_model(tmp_path / "in", kind, **WIDE, moe_intermediate_size=256, num_hidden_layers=1)
    run("quantize", tmp_path / "in", path := tmp_path / "a.gguf", "--format", "q4_k_m")
    bt.quantize_model(expected, "q4_k_m")
    model = bt.load_model(path)
    assert formats_of(model) == formats_of(expected)
    assert parameter_bytes(model) == parameter_bytes(expected)
    for name, parameter in expected.named_parameters():
        assert_same_bits(model.get_parameter(name), parameter)
    run("convert", path, tmp_path / "ours")
    run("convert", tmp_path / "ours", tmp_path / "b.gguf")
    assert (tmp_path / "b.gguf").read_bytes() == path.read_bytes()
    run("convert", path, tmp_path / "dense", "--to", "dense")
    dense = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    assert relative_error(logits(dense), logits(model)) < 1e-5


SHAPES = {
    "deep": ("llama", WIDE | {"num_hidden_layers": 17, "num_attention_heads": 1, "num_key_value_heads": 1}),
    "narrow and tied": ("llama", {"num_hidden_layers": 9, "intermediate_size": 256, "tie_word_embeddings": True}),
    "no whole blocks": ("llama", {"intermediate_size": 48}),
    "70B's depth": ("llama", {"num_hidden_layers": 80}),
    "8 experts": ("mixtral", WIDE | {"num_local_experts": 8}),
    "4 experts": ("qwen3_moe", WIDE | {"moe_intermediate_size": 256}),
    "fused qkv": ("phi3", WIDE | {"num_hidden_layers": 5}),
    "gemma3": ("gemma3", WIDE | {"query_pre_attn_scalar": 64}),
    "gpt_oss": ("gpt_oss truncated", WIDE),
}


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_llama_quantize_chooses_the_same_types(shape, tmp_path):
    kind, changes = SHAPES[shape]
    saved_model(tmp_path / "in", kind, **changes).half().save_pretrained(tmp_path / "in")
    run("convert", tmp_path / "in", tmp_path / "dense.gguf")
    for mix in MIXES:
        theirs = llama_cpp.quantize(tmp_path / "dense.gguf", tmp_path / f"their-{mix}.gguf", mix.upper())
        run("quantize", tmp_path / "in", ours := tmp_path / f"our-{mix}.gguf", "--format", mix)
        assert types_in(ours) == types_in(theirs)
        assert file_type(ours) == file_type(theirs)
    for path in (ours, theirs) if changes.get("hidden_size") else ():
        ids, expected = llama_cpp.last_logits(path, TEXT)  # it quantizes the activations to 8 bits
        assert relative_error(expected, logits(bt.load_model(path), torch.tensor([ids]))[-1]) < 0.06


@pytest.mark.parametrize("activations", [None, "q8_0"])
def test_projections_in_several_formats_stay_packed(activations, q4_k_m):
    model = bt.load_model(q4_k_m)
    joined = copy.deepcopy(model)
    prepare(joined, activations and bt.formats()[activations])
    assert formats_of(joined) == formats_of(model)
    assert parameter_bytes(joined) == parameter_bytes(model)
    attention = joined.model.layers[1].self_attn
    assert attention.q_proj.weight._holder is attention.k_proj.weight._holder is not attention.v_proj.weight._holder
    assert relative_error(logits(joined), logits(model)) < (0.05 if activations else 1e-5)


def test_generate_and_eval_take_a_mix(wide, q4_k_m):
    arguments = ("--prompt", "hello", "--max-new-tokens", 6, "--dtype", "float32")
    text, _, footer = run("generate", q4_k_m, *arguments).partition("\n\nsize:")
    assert run("generate", wide, "--format", "q4_k_m", *arguments).startswith(f"{text}\n\nsize:")
    assert f" {parameter_bytes(bt.load_model(q4_k_m)) / 1000:.1f} kB in q6_k, q4_k\n" in footer
    table = run("eval", wide, "--format", "q4_k_m", "--text", ROOT / "LICENSE", "--windows", 1, "--window-size", 16)
    assert re.search(r"^q4_k_m +[45]\.\d+ ", table, re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*K_QUANTS, "nf4", "q4_k_m"])
def test_calibration_lowers_the_error(name, wide):
    samples = list(torch.randint(0, 32, (8, 1, 128)))
    original, errors = tf.AutoModelForCausalLM.from_pretrained(wide), []
    for calibration in (None, samples[1:]):
        bt.quantize_model(model := copy.deepcopy(original), name, skip="embed_tokens", calibration=calibration)
        errors.append(relative_error(logits(model, samples[0]), logits(original, samples[0])))
    assert errors[1] < 0.8 * errors[0]


@pytest.mark.covering(name=["q4_k_m", "q5_0"])
@pytest.mark.parametrize("name", [*K_QUANTS, "q4_k_m"])
@pytest.mark.parametrize("target", ["compressed-tensors", "fp8", "dense"])
def test_a_target_without_these_formats_gets_dense_weights(target, name, wide, tmp_path):
    run("quantize", wide, tmp_path / "a.gguf", "--format", name)
    assert "note: dequantized to float32, as " in run("convert", tmp_path / "a.gguf", tmp_path / "out", "--to", target)
    tensors = bt.load(tmp_path / "out")
    for key, parameter in bt.load_model(tmp_path / "a.gguf").named_parameters():
        assert type(tensors[key]) is torch.Tensor
        assert_same_bits(tensors[key], parameter)


def test_only_what_is_fused_with_such_a_weight_becomes_dense_with_it(wide, tmp_path):
    model = tf.AutoModelForCausalLM.from_pretrained(wide)
    bt.quantize_model(model, "q4_0", overrides={"0.self_attn.v_proj": "q6_k"})
    with pytest.warns(UserWarning, match="^save: dequantized to float32"):
        bt.save(model.state_dict(), tmp_path, "compressed-tensors", config=model.config.to_dict())
    dense = [name for name, each in bt.load(tmp_path).items() if "proj" in name and type(each) is torch.Tensor]
    assert dense == [f"model.layers.0.self_attn.{letter}_proj.weight" for letter in "kqv"]


def test_a_type_without_a_format_is_dense_with_a_note(q4_k_m, tmp_path):
    reader, path = gguf.GGUFReader(q4_k_m), tmp_path / "a.gguf"
    tensors = {each.name: (each.data, each.tensor_type) for each in reader.tensors}
    ternary = np.sign(np.random.default_rng(0).integers(-1, 2, (256, 256))).astype(np.float32) / 16
    tensors["blk.0.ffn_up.weight"] = (gguf.quantize(ternary, Q.TQ2_0), Q.TQ2_0)
    write_gguf(path, tensors, "llama", like=reader)
    note = "GGUF's TQ2_0 is read as dense: model.layers.0.mlp.up_proj.weight"
    with pytest.warns(UserWarning, match=f"^load_model: {note}$"):
        model = bt.load_model(path, dtype=torch.bfloat16)
    assert torch.equal(model.model.layers[0].mlp.up_proj.weight, torch.from_numpy(ternary).bfloat16())
    said = run("generate", path, "--max-new-tokens", 2)
    assert f"size:    {parameter_bytes(model) / 1000:.1f} kB in q6_k, q4_k, bfloat16\n" in said
    assert said.endswith(f"note:    {note}\n")
    assert note in run("convert", path, tmp_path / "ours")


@pytest.mark.slow
def test_smollm2_in_q4_k_m_answers_in_both_programs(hub_model, tmp_path):
    run("convert", hub_model, tmp_path / "dense.gguf")
    theirs = llama_cpp.quantize(tmp_path / "dense.gguf", tmp_path / "theirs.gguf", "Q4_K_M")
    assert "Paris" in run("generate", theirs, "--max-new-tokens", 8)
    run("quantize", hub_model, ours := tmp_path / "ours.gguf", "--format", "q4_k_m")
    assert types_in(ours) == types_in(theirs)
    question = ("-p", "What is the capital of France?", "--single-turn", "--jinja")
    assert "Paris" in llama_cpp.run("llama-completion", "-m", ours, *question, "-n", 8, "--temp", 0, "-t", 1)
