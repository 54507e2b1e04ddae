"""What a model keeps on its way through GGUF, against transformers on the original and against llama.cpp."""

import json
import re

import gguf
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import blocktensor as bt
from blocktensor._checkpoint.gguf import stops

from .. import llama_cpp
from ..checkpoints.foreign import edit_config
from ..checkpoints.test_gguf import write_gguf
from ..checkpoints.test_gguf_families import TEXT, YARN, logits, saved_model
from ..helpers import failure, relative_error, run

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
TEMPLATES = {"default": "{{ messages[0].content }}", "tool_use": "tools: {{ messages[0].content }}"}


def edit_tensors(folder, change):
    tensors = change(load_file(folder / "model.safetensors"))
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"})


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def without(name):
    return lambda tensors: {key: each for key, each in tensors.items() if key != name}


def as_base(tensors):
    return {name.removeprefix("model."): each for name, each in tensors.items() if name != HEAD}


def with_zero_biases(tensors):
    """As AutoGPTQ saves every linear layer."""
    linear = {name.removesuffix("weight"): each for name, each in tensors.items() if name.endswith("_proj.weight")}
    return {f"{stem}bias": torch.zeros(len(each)) for stem, each in linear.items()} | tensors


TIED = {"tie_word_embeddings": True}
# For each: the family, changes to its config as it is built, changes to the saved config, and to the saved tensors.
WORKING = {
    "a distinct head under a tied config": ("llama", {}, TIED, dict),
    "a tied head that is stored twice": ("gemma2", {}, {}, lambda tensors: tensors | {HEAD: tensors[EMBEDDING]}),
    "a tied weight that is stored as the head": ("qwen3", {}, TIED, without(EMBEDDING)),
    "a base model": ("qwen3", TIED, {"architectures": ["Qwen3Model"]}, as_base),
    "biases that are zero": ("qwen2", {}, {}, with_zero_biases),
    "Llama's biases": ("llama", {"attention_bias": True, "mlp_bias": True}, {}, dict),
    "YaRN with an attention factor": ("qwen2", {"rope_parameters": YARN | {"attention_factor": 1.1}}, {}, dict),
}
REFUSED = {
    "Qwen2 with a head size of its own": (("qwen2", {"head_dim": 32}, {}, dict), "its head_dim is 32"),
    "Qwen3 with attention biases": (("qwen3", {"attention_bias": True}, {}, dict), "has no such bias"),
    "Gemma 2 with a distinct head": (
        ("gemma2", {}, {}, lambda tensors: tensors | {HEAD: -tensors[EMBEDDING]}),
        "llama.cpp always ties them",
    ),
    "tensors that differ from the config": (("llama", {}, {"intermediate_size": 64}, dict), "but the config gives"),
}
TABLE = [
    ("llama.cpp", "GGUF of base models, distinct heads, stop tokens, added tokens and named chat templates", "works"),
    ("llama.cpp", f"GGUF of {', '.join(REFUSED)}", "refused: llama.cpp cannot load it"),
]


def saved(folder, kind, settings, changes, change_tensors):
    saved_model(folder, kind, **settings)
    edit_config(folder, **changes)
    edit_tensors(folder, change_tensors)
    return folder


def keys_of(path):
    return {key: each.contents() for key, each in gguf.GGUFReader(path).fields.items()}


@pytest.mark.slow
@pytest.mark.parametrize("case", WORKING)
def test_a_model_gives_the_logits_of_transformers_in_both_programs(case, tmp_path):
    folder, path = saved(tmp_path / "in", *WORKING[case]), tmp_path / "a.gguf"
    original = tf.AutoModelForCausalLM.from_pretrained(folder)
    run("convert", folder, path)
    assert relative_error(logits(bt.load_model(path)), logits(original)) < 1e-4
    assert ("output.weight" in bt.load(path)) == (original.lm_head.weight is not original.model.embed_tokens.weight)
    run("quantize", folder, tmp_path / "q.gguf", "--format", "q8_0")
    assert relative_error(logits(bt.load_model(tmp_path / "q.gguf")), logits(original)) < 0.1
    ids, theirs = llama_cpp.last_logits(path, TEXT)
    assert relative_error(theirs, logits(original, torch.tensor([ids]))[-1]) < 3e-3


@pytest.mark.covering(case=["Qwen3 with attention biases"])
@pytest.mark.parametrize("case", REFUSED)
def test_what_llama_cpp_cannot_load_is_refused(case, tmp_path):
    recipe, message = REFUSED[case]
    assert message in failure("quantize", saved(tmp_path / "in", *recipe), tmp_path / "a.gguf", "--format", "q8_0")
    assert not (tmp_path / "a.gguf").exists()


@pytest.mark.slow
@pytest.mark.parametrize("pooling", [{"pooling_mode": "mean"}, {"pooling_mode_lasttoken": True}])
def test_an_embedding_model_without_a_head(pooling, tmp_path):
    folder, path = saved(tmp_path / "in", "mistral", {}, {}, as_base), tmp_path / "a.gguf"
    (folder / "modules.json").write_text("[]")
    for module, config in {"1_Pooling": pooling, "2_Dense": {"bias": False}}.items():
        (folder / module).mkdir()
        edit_json(folder / module / "config.json", **config)
    said = run("convert", folder, path)
    assert "the model has no head" in said
    assert "GGUF cannot hold this module: 2_Dense\n" in said
    ids = torch.tensor([bt.load_tokenizer(path).encode(TEXT)])
    states = tf.AutoModel.from_pretrained(folder)(ids).last_hidden_state[0].detach()
    assert relative_error(bt.load_model(path).model(ids).last_hidden_state[0].detach(), states) < 1e-4
    printed = llama_cpp.run("llama-embedding", "-m", path, "-p", TEXT, "-t", 1, "--embd-output-format", "array")
    expected = states.mean(0) if "pooling_mode" in pooling else states[-1]
    assert relative_error(torch.tensor(json.loads(printed)[0]), expected / expected.norm()) < 1e-2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("llama", {}, "use build 9222 or later"),
        ("llama", {"mlp_bias": True}, "build 9222 misapplies"),
        ("qwen2", {}, "build 9222 misapplies"),
    ],
)
def test_nvfp4_names_the_llama_cpp_that_it_needs(kind, settings, message, tmp_path):
    saved_model(tmp_path / "in", kind, **settings)
    assert message in run("quantize", tmp_path / "in", tmp_path / "a.gguf", "--format", "nvfp4")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "rope"),
    [("llama", YARN), ("qwen2", None), ("phi3", None), ("llama", {"rope_type": "linear", "factor": 2.0})],
)
def test_the_attention_factor_of_a_file(kind, rope, tmp_path):
    saved_model(tmp_path / "in", kind, **{"rope_parameters": rope} if rope else {})
    run("convert", tmp_path / "in", tmp_path / "a.gguf")
    reader = gguf.GGUFReader(tmp_path / "a.gguf")
    tensors = {each.name: (each.data, None) for each in reader.tensors}
    write_gguf(path := tmp_path / "b.gguf", tensors, kind, reader, floats={f"{kind}.rope.scaling.attn_factor": 1.19})
    ids, theirs = llama_cpp.last_logits(path, TEXT)
    assert relative_error(theirs, logits(bt.load_model(path), torch.tensor([ids]))[-1]) < 1e-4


def with_tokens(folder, *tokens):
    saved_model(folder, "llama", vocab_size=320, num_hidden_layers=1)
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"eos_token": "<stop>", "extra_special_tokens": list(tokens)})
    tokenizer.save_pretrained(folder)
    return tokenizer


def test_all_stop_tokens_are_kept(tmp_path):
    tokenizer = with_tokens(tmp_path, "<a>", "<|im_end|>", "<b>", "<c>", "<no end>")
    ids = tokenizer.convert_tokens_to_ids(["<stop>", "<a>", "<|im_end|>", "<b>", "<c>"])
    edit_json(tmp_path / "generation_config.json", eos_token_id=ids)
    assert "llama.cpp will not stop at: '<c>'" in run("convert", tmp_path, tmp_path / "a.gguf")
    assert bt.load_model(tmp_path / "a.gguf").generation_config.eos_token_id == ids


@pytest.mark.slow
@pytest.mark.parametrize("left_out", [(), ("<|call|>", "<|calls|>", "<|tool_response>")])
def test_we_stop_where_llama_cpp_does(left_out, tmp_path):
    known = sorted(stops._TURNS.difference(left_out))
    tokenizer = with_tokens(tmp_path, *known, "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<a>", "<b>", "<no end>")
    edit_json(tmp_path / "generation_config.json", eos_token_id=tokenizer.convert_tokens_to_ids(["<a>", "<b>"]))
    run("convert", tmp_path, tmp_path / "a.gguf")
    log = llama_cpp.run("llama-tokenize", "-m", tmp_path / "a.gguf", "-p", "a", stream="stderr")
    theirs = sorted(map(int, re.findall(r"EOG token += (\d+)", log)))
    assert bt.load_model(tmp_path / "a.gguf").generation_config.eos_token_id == theirs
    assert {"<a>", "<b>"} < set(tokenizer.convert_ids_to_tokens(theirs))


ADDED = {
    "added_tokens_decoder": {
        "tokenizer_config.json": {
            "added_tokens_decoder": {"256": {"content": "<x>", "special": True}, "257": {"content": "<y>"}},
        }
    },
    "added_tokens.json": {"added_tokens.json": {"<y>": 257, "<x>": 256}},
    "by role": {"tokenizer_config.json": {"pad_token": "<x>", "additional_special_tokens": ["<y>"]}},
}


@pytest.mark.slow
@pytest.mark.parametrize("case", ADDED)
def test_tokens_that_tokenizer_json_lacks(case, tmp_path):
    saved_model(tmp_path, "llama", vocab_size=288, num_hidden_layers=1)
    for name, changes in ADDED[case].items():
        edit_json(tmp_path / name, **changes)
    run("convert", tmp_path, path := tmp_path / "a.gguf")
    original, ours, text = tf.AutoTokenizer.from_pretrained(tmp_path), bt.load_tokenizer(path), "a<y>b<x>"
    assert ours.encode(text) == (ids := original.encode(text)) == [64, 257, 65, 256]
    assert ours.decode(ids, skip_special_tokens=True) == original.decode(ids, skip_special_tokens=True)
    assert llama_cpp.token_ids(path, text) == ids


@pytest.mark.slow
def test_add_bos_token_of_the_config(tmp_path):
    with_tokens(tmp_path, "<go>")
    edit_json(tmp_path / "tokenizer_config.json", add_bos_token=True, bos_token="<go>")
    assert "add_bos_token is True" in run("convert", tmp_path, path := tmp_path / "a.gguf")
    assert gguf.SpecialVocab(tmp_path).add_special_token["bos"]
    assert bt.load_tokenizer(path).encode("a") == [257, 64] == llama_cpp.token_ids(path, "a")


@pytest.mark.covering(as_files=[True])
@pytest.mark.parametrize("as_files", [True, False])
def test_a_model_in_memory_with_its_tokenizer_and_named_templates(as_files, tmp_path):
    model, path = saved_model(tmp_path / "in", "llama", num_hidden_layers=1), tmp_path / "a.gguf"
    tokenizer = tf.AutoTokenizer.from_pretrained(tmp_path / "in", chat_template=TEMPLATES)
    bt.quantize_model(model, "q8_0")
    if as_files:
        bt.save(model.state_dict(), path, config=model.config.to_dict(), tokenizer=tokenizer)
    else:
        tokenizer.save_pretrained(tmp_path / "in", save_jinja_files=False)
        run("quantize", tmp_path / "in", path, "--format", "q8_0")
    keys = keys_of(path)
    assert keys[gguf.Keys.Tokenizer.CHAT_TEMPLATES] == ["tool_use"]
    assert keys[gguf.Keys.Tokenizer.CHAT_TEMPLATE_N.format(name="tool_use")] == TEMPLATES["tool_use"]
    assert relative_error(logits(bt.load_model(path)), logits(model)) < 1e-4
    run("convert", path, tmp_path / "back")
    for each in (bt.load_tokenizer(path), tf.AutoTokenizer.from_pretrained(tmp_path / "back")):
        assert each.chat_template == TEMPLATES
        assert each.encode(TEXT) == tokenizer.encode(TEXT)


def test_a_tokenizer_is_saved_or_refused(tmp_path):
    tokenizer, tensors = with_tokens(tmp_path / "in"), {"a": torch.ones(2)}
    tokenizer.save_pretrained(tmp_path / "in")
    (tmp_path / "in/chat_template.jinja").write_text("of the old tokenizer")
    tokenizer.add_tokens(["<new>"])
    bt.save(bt.load(tmp_path / "in"), tmp_path / "out", tokenizer=tokenizer)
    saved = bt.load_tokenizer(tmp_path / "out")
    assert (saved.get_vocab(), saved.chat_template) == (tokenizer.get_vocab(), None)
    assert (tmp_path / "out/generation_config.json").exists()
    for name, message in (("a.safetensors", "name a folder"), ("a.gguf", "and its config too")):
        with pytest.raises(ValueError, match=message):
            bt.save(tensors, tmp_path / name, tokenizer=tokenizer)
    with pytest.raises(TypeError, match="tokenizer is a str"):
        bt.save(tensors, tmp_path / "b", tokenizer="in")


@pytest.mark.slow
def test_the_tokenizer_of_an_unknown_architecture(tmp_path):
    tokenizer = with_tokens(tmp_path)
    run("convert", tmp_path, tmp_path / "a.gguf")
    write_gguf(tmp_path / "b.gguf", {}, "unheard-of", gguf.GGUFReader(tmp_path / "a.gguf"))
    assert bt.load_tokenizer(tmp_path / "b.gguf").encode("a<stop>") == tokenizer.encode("a<stop>")
