import json

import gguf
import numpy as np
import pytest
import torch
import transformers as tf
from gguf import GGMLQuantizationType as Q
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

import blocktensor as bt
from blocktensor._checkpoint.reader import open_model
from blocktensor._models.hf.loading import tokenizer_from

from ..helpers import ROOT, assert_same_bits, assert_same_parts, failure, rebuilt, run, varied
from ..tiny_models import logits, save_tiny_model
from .foreign import edit_config

TEXTS = ["Hello world", " it's 12345 o'clock!\n\n  x", "naïve 東京 🙂", "a  1\tb", "(x, y) = z;"]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ROPES = {
    "plain": {},
    "llama3": LLAMA3 | {"original_max_position_embeddings": 8192},
    "short llama3": LLAMA3 | {"original_max_position_embeddings": 16},
    "linear": {"rope_type": "linear", "factor": 4.0},
    "yarn": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512},
}


def write_gguf(path, tensors, architecture="test", like=None, floats=None, **options):
    """`like` is a reader whose keys are copied, and `floats` are further keys."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    writer.add_array("some.strings", ["a", "é"])
    for key, field in like.fields.items() if like else ():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in (floats or {}).items():
        writer.add_float32(key, value)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_gguf(path):
    reader = gguf.GGUFReader(path)
    return {each.name: torch.tensor(gguf.dequantize(each.data, each.tensor_type)) for each in reader.tensors}


def library_tensors():
    values, generator = varied(3, 5, 256).numpy(), np.random.default_rng(0)
    tensors = {
        f"{kind.name}.weight": (gguf.quantize(values, kind), kind) for kind in (Q.Q8_0, Q.Q4_0, Q.MXFP4, Q.Q5_1, Q.BF16)
    }
    # gguf has no encoder for these, so their bytes are random.
    nvfp4 = generator.choice([byte for byte in range(256) if 8 not in divmod(byte, 16)], (15, 4, 36)).astype(np.uint8)
    nvfp4[..., :4] = np.arange(240).reshape(15, 4, 4) % 128
    q6_k, iq2_xs = (generator.integers(0, 60, (5, size), dtype=np.uint8) for size in (210, 74))
    return tensors | {
        "NVFP4.weight": (nvfp4.reshape(15, -1), Q.NVFP4),
        "Q6_K.weight": (q6_k, Q.Q6_K),
        "IQ2_XS.weight": (iq2_xs, Q.IQ2_XS),
        "norm": (values[0, 0], None),
    }


def test_a_file_of_the_gguf_package(backend, tmp_path):
    write_gguf(tmp_path / "a.gguf", library_tensors())
    ours, theirs = bt.load(tmp_path / "a.gguf"), read_gguf(tmp_path / "a.gguf")
    assert list(ours) == list(theirs)
    for name, values in theirs.items():
        assert_same_bits(ours[name].float(), values)
    formats = [each.format.name for each in ours.values() if isinstance(each, bt.BlockTensor)]
    assert formats == ["q8_0", "q4_0", "mxfp4", "q5_1", "nvfp4", "q6_k"]

    bt.save(ours, tmp_path / "b.gguf")
    again = gguf.GGUFReader(tmp_path / "b.gguf")
    assert again.get_field("some.strings").contents() == ["a", "é"]
    stored = {each.name: each for each in again.tensors}
    for each in gguf.GGUFReader(tmp_path / "a.gguf").tensors:
        assert stored[each.name].tensor_type == each.tensor_type
        assert each.name == "NVFP4.weight" or np.array_equal(stored[each.name].data, each.data)  # 0x7F became 0
    assert_same_bits(read_gguf(tmp_path / "b.gguf")["NVFP4.weight"], theirs["NVFP4.weight"])


def test_inspect_says_what_loads_as_dense(tmp_path):
    write_gguf(tmp_path / "a.gguf", library_tensors())
    lines = [" ".join(line.split()) for line in run("inspect", tmp_path).splitlines()]
    assert "IQ2_XS.weight IQ2_XS 5x256 2.31 loads as dense float32" in lines
    assert "Q4_0.weight q4_0 3x5x256 1x1x32 4.50" in lines
    assert lines[-1] == "convention: gguf, in 1 file"


def test_a_file_in_several_parts(tmp_path):
    write_gguf(tmp_path / "a.gguf", library_tensors(), split_max_tensors=3)
    assert set(bt.load(tmp_path)) == set(bt.load(tmp_path / "a-00002-of-00003.gguf")) == set(library_tensors())
    (tmp_path / "a-00003-of-00003.gguf").unlink()
    assert "a-00003-of-00003.gguf: the file is missing" in failure("inspect", tmp_path)


def test_bare_tensors(tmp_path):
    x = varied(64, 256)
    tensors = {name: bt.quantize(x, name) for name in ("q8_0", "q4_0", "mxfp4", "nvfp4")}
    tensors["experts"] = torch.stack([bt.quantize(x * scale, "nvfp4") for scale in (1, 3)])
    int4 = bt.quantize(x, "int4_sym")
    tensors["coarse"] = rebuilt(int4, scale=int4.scale.half())
    tensors |= {"ragged": bt.quantize(x[:, :172], "q8_0"), "steps": torch.tensor([3]), "half": x.bfloat16().t()}
    with pytest.warns(UserWarning, match="^save: ") as caught:
        bt.save(tensors, tmp_path / "a.gguf")
    assert "rows of Q8_0 must be a multiple of 32 long: ragged" in str(caught[0].message)
    ours = bt.load(tmp_path / "a.gguf")
    for name, tensor in tensors.items():
        assert_same_bits(ours[name], tensor)
    for name in ("q8_0", "q4_0", "mxfp4", "nvfp4", "experts"):
        assert_same_parts(ours[name], tensors[name])
    stored = {each.name: each for each in gguf.GGUFReader(tmp_path / "a.gguf").tensors}
    for name in ("q8_0", "q4_0"):
        assert np.array_equal(stored[name].data, gguf.quantize(x.numpy(), Q[name.upper()]))
    for name, outer in (("mxfp4", 1), ("coarse", 1), ("nvfp4", stored["nvfp4.scale"].data)):
        values = gguf.dequantize(stored[name].data, stored[name].tensor_type) * outer
        torch.testing.assert_close(torch.tensor(values), tensors[name].dequantize(), rtol=2e-7, atol=0)


def tiny_with_rope(folder, kind, rope):
    save_tiny_model(folder, kind, chat_template="{{ messages[0].content }}?")
    edit_config(folder, rope_parameters={"rope_theta": 500.0, "rope_type": "default"} | ROPES[rope])
    return folder


MODELS = [("wide", "plain", "nvfp4"), ("qwen2", "yarn", "q4_0"), ("llama", "llama3", "mxfp4")]
MODELS += [("wide", "short llama3", "q8_0"), ("wide", "linear", "q8_0")]


@pytest.mark.parametrize(("kind", "rope", "name"), MODELS)
def test_a_model_there_and_back(kind, rope, name, tmp_path):
    folder, path = tiny_with_rope(tmp_path / "in", kind, rope), tmp_path / "a.gguf"
    run("quantize", folder, path, "--format", name)
    stored = {each.name: each for each in gguf.GGUFReader(path).tensors}
    assert {each.tensor_type for each in stored.values() if len(each.shape) == 1} == {Q.F32}
    assert ("rope_freqs.weight" in stored, "output.weight" in stored) == ("llama3" in rope, kind != "llama")

    expected = tf.AutoModelForCausalLM.from_pretrained(folder)
    bt.quantize_model(expected, name, skip={"nvfp4": ["embed_tokens"], "mxfp4": ["down_proj"]}.get(name, []))
    model = bt.load_model(path)
    for key, parameter in expected.named_parameters():
        assert type(model.get_parameter(key)) is type(parameter)
        assert_same_bits(model.get_parameter(key), parameter)
    torch.testing.assert_close(logits(model), logits(expected), rtol=1e-4, atol=1e-4)
    assert tokenizer_from(open_model(path)).chat_template == "{{ messages[0].content }}?"

    run("convert", path, tmp_path / "ours")
    torch.testing.assert_close(logits(tf.AutoModelForCausalLM.from_pretrained(tmp_path / "ours")), logits(model))
    run("convert", tmp_path / "ours", tmp_path / "b.gguf")
    assert (tmp_path / "b.gguf").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("kind", ["wide", "qwen2"])
def test_transformers_reads_our_file(kind, tmp_path):
    run("quantize", save_tiny_model(tmp_path, kind), tmp_path / "a.gguf", "--format", "q8_0")
    theirs = tf.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="a.gguf", dtype=torch.float32)
    torch.testing.assert_close(logits(theirs), logits(bt.load_model(tmp_path / "a.gguf")), rtol=1e-4, atol=1e-4)


def trained_tokenizer(kind):
    if kind == "pieces":
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        tokenizer.train(
            [str(ROOT / "LICENSE")], trainers.BpeTrainer(vocab_size=500, special_tokens=special, show_progress=False)
        )
        state = json.loads(tokenizer.to_str())
        tokenizer = Tokenizer.from_str(
            json.dumps(state | {"added_tokens": state["added_tokens"][:3], "pre_tokenizer": None})
        )
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS as SPLITS

        tokenizer = Tokenizer(models.BPE(ignore_merges=kind == "llama-bpe"))
        first = pre_tokenizers.Split(Regex(SPLITS[kind]), "isolated") if kind in SPLITS else pre_tokenizers.Digits(True)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [first, pre_tokenizers.ByteLevel(False, use_regex=kind == "smollm")]
        )
        options = {"special_tokens": ["<unk>", "<s>", "</s>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
        tokenizer.train([str(ROOT / "LICENSE")], trainers.BpeTrainer(vocab_size=500, show_progress=False, **options))
    if kind != "qwen2":
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", unk_token="<unk>")


def with_tokenizer(folder, kind):
    tf.LlamaForCausalLM(
        tf.LlamaConfig(vocab_size=512, hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
    ).save_pretrained(folder)
    (tokenizer := trained_tokenizer(kind)).save_pretrained(folder)
    run("quantize", folder, folder / "a.gguf", "--format", "q8_0")
    return tokenizer


@pytest.mark.parametrize("kind", ["smollm", "llama-bpe", "qwen2", "pieces"])
def test_tokenizers(kind, tmp_path):
    original = with_tokenizer(tmp_path, kind)
    fields = gguf.GGUFReader(tmp_path / "a.gguf").fields
    assert fields["tokenizer.ggml.pre"].contents() == ("default" if kind == "pieces" else kind)
    assert fields["tokenizer.ggml.add_bos_token"].contents() == (kind != "qwen2")
    assert len(fields["tokenizer.ggml.tokens"].data) == 512
    tokenizer = tokenizer_from(open_model(tmp_path / "a.gguf"))
    for text in (*TEXTS, "the Licensor shall</s>distribute"):
        assert tokenizer.encode(text) == original.encode(text)
    assert [tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) for text in TEXTS] == TEXTS


def test_unknown_architectures_tokenizers_and_ropes_are_refused(tmp_path):
    def refusal(folder):
        message = failure("quantize", folder, tmp_path / "out.gguf", "--format", "q8_0")
        assert not (tmp_path / "out.gguf").exists()
        return message

    assert "the architecture 'gpt2' cannot be written as GGUF" in refusal(save_tiny_model(tmp_path / "a", "gpt2"))
    save_tiny_model(folder := tmp_path / "b")
    edit_config(folder, rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    assert "rope of type 'dynamic'" in refusal(folder)
    edit_config(folder, rope_parameters=None)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer | {"pre_tokenizer": {"type": "Whitespace"}}))
    assert "tokenizer.json: the tokenizer, 'BPE' with ['Whitespace'], is unknown" in refusal(folder)
    (folder / "tokenizer.json").unlink()
    assert "there is no tokenizer.json" in refusal(folder)

    writer = gguf.GGUFWriter(tmp_path / "c.gguf", "gemma")
    writer.add_block_count(1)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.close()
    assert "the architecture 'gemma' cannot be read as a model" in failure("generate", tmp_path / "c.gguf")


@pytest.fixture(scope="module")
def llama_cpp():
    return pytest.importorskip("llama_cpp", reason="needs llama-cpp-python, which takes minutes to build")


@pytest.mark.parametrize("kind", ["smollm", "llama-bpe", "qwen2", "pieces"])
def test_llama_cpp_tokenizes_alike(kind, llama_cpp, tmp_path):
    original = with_tokenizer(tmp_path, kind)
    theirs = llama_cpp.Llama(str(tmp_path / "a.gguf"), vocab_only=True, verbose=False)
    for text in (*TEXTS, "the Licensor shall distribute"):
        assert theirs.tokenize(text.encode()) == original.encode(text)


@pytest.mark.parametrize(("kind", "rope", "name"), MODELS)
def test_llama_cpp_computes_alike(kind, rope, name, llama_cpp, tmp_path):
    run("quantize", tiny_with_rope(tmp_path, kind, rope), tmp_path / "a.gguf", "--format", name)
    theirs = llama_cpp.Llama(str(tmp_path / "a.gguf"), logits_all=True, n_threads=1, n_threads_batch=1, verbose=False)
    theirs.eval([5, 17, 99, 3, 42, 200, 7])
    expected = logits(bt.load_model(tmp_path / "a.gguf"))[0]
    assert (torch.tensor(theirs.scores[:7]) - expected).norm() < 0.08 * expected.norm()  # it rounds the activations


def test_llama_cpp_runs_smollm2(llama_cpp, hub_model, tmp_path):
    run("quantize", hub_model, tmp_path / "a.gguf", "--format", "q8_0")
    tokenizer, model = tf.AutoTokenizer.from_pretrained(hub_model), bt.load_model(tmp_path / "a.gguf")
    theirs = llama_cpp.Llama(str(tmp_path / "a.gguf"), n_threads=1, n_threads_batch=1, verbose=False)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    ours = tokenizer_from(open_model(tmp_path / "a.gguf"))
    published = Tokenizer.from_pretrained(hub_model)  # transformers replaces its rule for digits
    for text in (prompt, *TEXTS):
        assert theirs.tokenize(text.encode(), special=True) == published.encode(text).ids == ours.encode(text)
    ids = tokenizer.encode(prompt)
    assert ids == ours.encode(prompt)
    expected = model.generate(torch.tensor([ids]), max_new_tokens=7, do_sample=False)[0, len(ids) :].tolist()
    assert [token for _, token in zip(expected, theirs.generate(ids, temp=0), strict=False)] == expected
    assert "Paris" in tokenizer.decode(expected)
