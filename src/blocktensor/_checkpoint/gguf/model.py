"""Translating a model between GGUF and transformers: names, the row order of q and k, and the config."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import gguf
import torch
from torch import Tensor

from ..entries import Checkpoint, Entry, natural_order
from ..errors import CheckpointError, bad_file, blaming, brief
from ..files.fields import NUMBER, field, positive
from ..files.locate import CONFIG
from . import rope, tokenizer
from .header import Metadata

# Keyed by model_type. Mistral is Llama with a sliding window, which llama.cpp ignores.
_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
_WAY_OUT = "use a model of the Llama, Qwen2 or Qwen3 family"
_TOP = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_LAYER = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
    **{f"self_attn.{name}_norm": f"attn_{name}_norm" for name in "qk"},
}
_SIZES = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
}
_EPSILON, _KV_HEADS = "attention.layer_norm_rms_epsilon", "attention.head_count_kv"
_HEAD_SIZES = ("attention.key_length", "attention.value_length", "rope.dimension_count")
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def _renamed(name: str, to_gguf: bool) -> str | None:
    top, layer = (_TOP, _LAYER) if to_gguf else ({v: k for k, v in table.items()} for table in (_TOP, _LAYER))
    old, new = ("model.layers", "blk") if to_gguf else ("blk", "model.layers")
    match = re.fullmatch(rf"(?:{re.escape(old)}\.(\d+)\.)?(.+)\.(weight|bias|input_scale)", name, re.ASCII)
    if match is None or match[2] not in (layer if match[1] else top):
        return None
    return f"{new}.{match[1]}.{layer[match[2]]}.{match[3]}" if match[1] else f"{top[match[2]]}.{match[3]}"


def _with_rows_moved(name: str, entry: Entry, head_size: int, to_gguf: bool) -> Entry:
    """Permute the rows of q or k.

    GGUF's Llama applies RoPE to adjacent rows, and transformers to a head's two halves.
    """
    if not re.search(r"\.[qk]_proj\.(weight|bias)$", name):
        return entry
    if not entry.shape or entry.shape[0] % head_size or head_size % 2 or not entry.numel:
        raise ValueError(f"{brief(name)} of shape {list(entry.shape)} has no whole heads of {head_size}")

    def move(tensor: Tensor) -> Tensor:
        rows = torch.arange(len(tensor), dtype=torch.int64, device=tensor.device)
        rows = rows.view(-1, *((2, head_size // 2) if to_gguf else (head_size // 2, 2)))
        return tensor.index_select(0, rows.mT.flatten())

    return entry.then(move, stored=entry.stored)


def _check_complete(names: Mapping[str, Entry], config: Mapping[str, Any], architecture: str) -> None:
    modules = [name for name in _LAYER if architecture == "qwen3" or not name.endswith(("q_norm", "k_norm"))]
    layers = range(min(config["num_hidden_layers"], len(names) + 1))
    needed = [_EMBEDDING, "model.norm.weight", *(f"model.layers.{n}.{each}.weight" for n in layers for each in modules)]
    for name in needed + [_HEAD] * (not config.get("tie_word_embeddings")):
        if name not in names:
            raise ValueError(f"the model lacks {name}")
    if len(names[_EMBEDDING].shape) != 2:
        raise ValueError(f"{_EMBEDDING} is no matrix")


class ToGguf:
    """Translates a transformers model for writing as a GGUF file."""

    def __init__(self, source: Checkpoint) -> None:
        config, self._source = source.config or {}, source
        kind, path = config.get("model_type"), source.path / CONFIG if source.path.is_dir() else source.path
        if not isinstance(kind, str) or kind not in _ARCHITECTURES:
            raise bad_file(path, f"the architecture {brief(kind)} cannot be written as GGUF", _WAY_OUT)
        self.architecture = _ARCHITECTURES[kind]
        with blaming(path, way_out="choose another convention"):
            if field(config, "hidden_act", str, "silu") != "silu" or config.get("use_sliding_window"):
                raise ValueError("llama.cpp would not follow its hidden_act or its sliding window")
            self._sizes = {key: positive(config, name) for name, key in _SIZES.items()}
            heads = config["num_attention_heads"]
            self._head_size = positive(config, "head_dim", max(config["hidden_size"] // heads, 1))
            self._sizes |= {_KV_HEADS: positive(config, "num_key_value_heads", heads)}
            self._sizes |= dict.fromkeys(_HEAD_SIZES, self._head_size)
            if kind == "mistral" and (window := positive(config, "sliding_window", None)):
                self._sizes["context_length"] = min(window, self._sizes["context_length"])
            self._epsilon = field(config, "rms_norm_eps", NUMBER, 1e-6)
            self._rope = rope.to_gguf(config, self._head_size, has_factors=self.architecture == "llama")
            _check_complete(source.entries, config, self.architecture)
        self._sizes["vocab_size"] = source.entries[_EMBEDDING].shape[0]
        self._vocabulary = tokenizer.to_gguf(source, self._sizes["vocab_size"])

    def add_metadata(self, writer: gguf.GGUFWriter) -> None:
        for key, size in self._sizes.items():
            writer.add_uint32(f"{self.architecture}.{key}", size)
        keys = {f"{self.architecture}.{key}": value for key, value in self._rope.keys.items()}
        for key, value in (keys | {f"{self.architecture}.{_EPSILON}": float(self._epsilon)} | self._vocabulary).items():
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(
                key, value, kind, gguf.GGUFValueType.get_type(value[0]) if isinstance(value, list) else None
            )

    def translate(self, entries: Mapping[str, Entry]) -> dict[str, Entry]:
        factors = self._rope.factors
        result = {} if factors is None else {rope.FACTORS: Entry.of(factors)}
        for name, entry in entries.items():
            if name.endswith(".inv_freq") or (name == _HEAD and (self._source.config or {}).get("tie_word_embeddings")):
                continue
            if (new_name := _renamed(name, to_gguf=True)) is None:
                raise CheckpointError(f"{brief(name)} has no place in GGUF's {self.architecture}; {_WAY_OUT}")
            if self.architecture == "llama":
                with blaming(self._source.path):
                    entry = _with_rows_moved(name, entry, self._head_size, to_gguf=True)
            is_float32 = len(entry.shape) < 2 or (entry.layout is None and entry.dtype == torch.float64)
            result[new_name] = entry.dense(torch.float32) if is_float32 else entry
        return result


def from_gguf(source: Checkpoint) -> Checkpoint:
    """The checkpoint as transformers knows it, with a config and a tokenizer."""
    metadata, path = source.gguf_metadata, source.files[0]
    assert isinstance(metadata, Metadata)
    architecture = metadata.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in _CLASSES:
        raise bad_file(path, f"the architecture {brief(architecture)} cannot be read as a model", _WAY_OUT)
    own = {key.partition(".")[2]: metadata[key] for key in metadata if key.startswith(f"{architecture}.")}
    entries = dict(source.entries)
    with blaming(path):
        config: dict[str, Any] = {"architectures": [_CLASSES[architecture]], "model_type": architecture}
        config |= {name: positive(own, key) for name, key in _SIZES.items()}
        heads = config["num_attention_heads"]
        head_size = positive(own, _HEAD_SIZES[0], max(config["hidden_size"] // heads, 1))
        if any(positive(own, key, head_size) != head_size for key in _HEAD_SIZES):
            raise bad_file(path, "its keys, values and rope differ in size", _WAY_OUT)
        config |= rope.from_gguf(own, entries.pop(rope.FACTORS, None), head_size)
        tensors = {}
        for name, entry in entries.items():
            if (new_name := _renamed(name, to_gguf=False)) is None:
                raise bad_file(path, f"{brief(name)} has no place in transformers' {architecture}", _WAY_OUT)
            tensors[new_name] = (
                _with_rows_moved(new_name, entry, head_size, False) if architecture == "llama" else entry
            )
        config |= {
            "num_key_value_heads": positive(own, _KV_HEADS, heads),
            "head_dim": head_size,
            "rms_norm_eps": float(f"{field(own, _EPSILON, NUMBER):.7g}"),
            "tie_word_embeddings": _HEAD not in tensors,
            "dtype": "float32",
        }
        if architecture != "qwen2":
            config["attention_bias"] = "blk.0.attn_q.bias" in entries
        if architecture == "llama":
            config["mlp_bias"] = "blk.0.ffn_up.bias" in entries
        _check_complete(tensors, config, architecture)
        config |= {"vocab_size": tensors[_EMBEDDING].shape[0]} | tokenizer.special_ids(metadata)
    files = tokenizer.from_gguf(path, metadata)
    return replace(source, entries=natural_order(tensors), config=config, side_files=files, gguf_metadata=None)
