"""The tokenizers of Gemma, Phi-3 and gpt-oss in GGUF, built as their publishers build them, on a small vocabulary."""

import json

import gguf
import pytest
import transformers as tf
from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers, trainers
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from blocktensor._checkpoint.files.side_files import side_json
from blocktensor._checkpoint.reader import open_model
from blocktensor._models.hf.loading import tokenizer_from

from .. import llama_cpp
from ..helpers import ROOT, run
from .test_gguf import TEXTS, trained_tokenizer
from .test_gguf_families import saved_model

# For each kind: its family, a chat in its markup, and the tokens that end a turn.
KINDS = {
    "gemma": ("gemma3", "<start_of_turn>user\nthe  Work<end_of_turn>\n", {"</s>", "<end_of_turn>"}),
    "phi3": ("phi3", "<|user|>\nthe Work<|end|>\n<|assistant|>\n", {"</s>", "<|end|>", "<|endoftext|>"}),
    "harmony": ("gpt_oss", "<|start|>user<|message|>TheWork's a/b/\n<|end|>", {"</s>", "<|return|>", "<|call|>"}),
}
KINDS["phi4"] = ("phi3", "<|user|>TheWork's<|end|>", {"</s>", "<|end|>"})


def published(kind):
    if kind == "gemma":
        model = json.loads(trained_tokenizer("pieces").backend_tokenizer.to_str())["model"]
        vocabulary, merges = model["vocab"] | {"▁▁": 500}, [("▁", "▁"), *map(tuple, model["merges"])]
        names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>", "mask_token": None}
        tokenizer = tf.GemmaTokenizer(vocabulary, merges, add_bos_token=True, **names).backend_tokenizer
        tokenizer.add_tokens([AddedToken("▁▁", normalized=False)])
        tokenizer.add_special_tokens(["<start_of_turn>", "<end_of_turn>"])
    elif kind == "phi3":
        tokenizer = trained_tokenizer("pieces").backend_tokenizer
        stripping = [AddedToken(each, rstrip=True) for each in ("<|user|>", "<|assistant|>", "<|end|>")]
        tokenizer.add_special_tokens(["<|endoftext|>", *stripping])
    else:
        tokenizer, pattern = Tokenizer(models.BPE(ignore_merges=kind == "harmony")), GGUF_PRE_TOKENIZER_SPLITS["gpt-4o"]
        split = pre_tokenizers.Split(Regex(pattern), *(["isolated"] if kind == "harmony" else ["removed", True]))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
        own = ["<|start|>", "<|message|>", "<|return|>", "<|call|>"] if kind == "harmony" else ["<|user|>"]
        options = {"special_tokens": ["<s>", "</s>", "<|end|>", *own], "show_progress": False}
        trainer = trainers.BpeTrainer(vocab_size=500, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options)
        tokenizer.train([str(ROOT / "LICENSE")], trainer)
    return tokenizer


def converted(kind, folder, rows=512):
    saved_model(folder, KINDS[kind][0], vocab_size=rows, num_hidden_layers=1)
    tokenizer = published(kind)
    tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>").save_pretrained(folder)
    run("convert", folder, folder / "a.gguf")
    return tokenizer, folder / "a.gguf"


@pytest.mark.parametrize("kind", KINDS)
def test_there_and_back(kind, tmp_path):
    original, path = converted(kind, tmp_path)
    checkpoint, (_, chat, ends) = open_model(path), KINDS[kind]
    tokenizer = tokenizer_from(checkpoint)
    for text in (*TEXTS, chat):
        assert tokenizer.encode(text) == original.encode(text).ids
    assert [tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) for text in TEXTS] == TEXTS
    stops = side_json(checkpoint.side_files, "generation_config.json")["eos_token_id"]
    assert set(map(original.id_to_token, stops)) == ends


def test_gemma_s_spaces_are_normal_tokens_and_one_without_an_embedding_is_left_out(tmp_path):
    original, path = converted("gemma", tmp_path, rows=502)
    fields = gguf.GGUFReader(path).fields
    assert original.get_vocab_size() == len(fields["tokenizer.ggml.tokens"].data) + 1
    assert fields["tokenizer.ggml.token_type"].contents()[original.token_to_id("▁▁")] == gguf.TokenType.NORMAL


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_llama_cpp_tokenizes_alike(kind, tmp_path):
    original, path = converted(kind, tmp_path)
    for text in (*TEXTS, KINDS[kind][1]):
        assert llama_cpp.token_ids(path, text) == original.encode(text).ids
