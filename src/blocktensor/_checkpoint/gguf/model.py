"""Translating a whole model between GGUF and transformers. `families.py` has what differs from model to model."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import gguf
import torch

from ..._grid import pieces
from ..entries import Checkpoint, Entry, natural_order
from ..errors import bad_file, blaming, brief
from ..files.fields import field
from ..files.locate import CONFIG
from ..target import Notes
from . import experts, loadable, pooling, rope, settings, tokenizer
from .families import FAMILIES, MULTIMODAL, WAY_OUT, model_type_of
from .header import Metadata
from .tensors import EMBEDDING, HEAD, Translator, gguf_name

# The prefix of a multimodal model's language model, in its files and in memory.
_LANGUAGE_MODEL = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
_BASE_MODULES = ("embed_tokens.", "layers.", "norm.")
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")


class ToGguf:
    """Translates a transformers model for writing as a GGUF file."""

    def __init__(self, source: Checkpoint, notes: Notes) -> None:
        config, self._source, self._notes = source.config or {}, source, notes
        kind, path = config.get("model_type"), source.path / CONFIG if source.path.is_dir() else source.path
        if not isinstance(kind, str) or MULTIMODAL.get(kind, kind) not in FAMILIES:
            raise bad_file(path, f"the architecture {brief(kind)} cannot be written as GGUF", WAY_OUT)
        self.family = family = FAMILIES[MULTIMODAL.get(kind, kind)]
        self._is_multimodal, self.architecture = kind in MULTIMODAL, family.architecture
        with blaming(path, way_out="choose another convention"):
            if self._is_multimodal:
                tie = {key: config[key] for key in ("tie_word_embeddings",) if key in config}
                config = field(config, "text_config", dict) | tie | {"model_type": MULTIMODAL[kind]}
            self._config = config = settings.completed(family, config)
            self._keys, self._rope = settings.to_gguf(family, config), rope.to_gguf(family, config)
            loadable.check_config(family, config)
            self._is_base = any(_LANGUAGE_MODEL.sub("", name).startswith(_BASE_MODULES) for name in source.entries)
            entries = self._language_model(source.entries)
            self._is_tied = self._lacks_own_head(entries)
            self._has_head_only, entries = EMBEDDING not in entries, self._with_embedding(entries)
            layers = min(config["num_hidden_layers"], len(entries) + 1)
            self._translator = Translator(family, layers, config["head_dim"], config["num_experts"])
            self._translator.check(entries, self._is_tied)
        self._keys |= pooling.to_gguf(source.side_files, notes)
        self._keys["vocab_size"] = size = entries[EMBEDDING].shape[0]
        self._vocabulary = tokenizer.to_gguf(source, size, notes)

    def _lacks_own_head(self, entries: Mapping[str, Entry]) -> bool:
        """Whether the embedding serves as the head. Whatever the config says, transformers ties only equal weights."""
        is_tied, needed = bool(self._config.get("tie_word_embeddings")), self.family.fixed.get("tie_word_embeddings")
        if not is_tied and self._is_base and HEAD not in entries and needed is not False:
            self._notes.add("the model has no head, so llama.cpp gives its embeddings but no meaningful text")
            return True
        if is_tied and HEAD in entries and EMBEDDING in entries and not _are_equal(entries[HEAD], entries[EMBEDDING]):
            if needed:
                raise ValueError(f"its {HEAD} differs from its embedding, but llama.cpp always ties them")
            return False
        return is_tied

    def _with_embedding(self, entries: dict[str, Entry]) -> dict[str, Entry]:
        """A tied weight under the embedding's name alone. A file may have it under either name, or both."""
        if not self._is_tied or HEAD not in entries:
            return entries
        return {EMBEDDING: entries[HEAD]} | {name: entry for name, entry in entries.items() if name != HEAD}

    def leaves_out(self, name: str) -> bool:
        """Whether this tensor belongs to the vision part of a multimodal model."""
        return self._is_multimodal and _VISION.match(name) is not None

    def is_embedding(self, name: str) -> bool:
        return "embed_tokens" in name or (self._is_tied and name.endswith(HEAD) and self._has_head_only)

    def _language_model(self, entries: Mapping[str, Entry]) -> dict[str, Entry]:
        """The tensors under the names of a causal language model. A base model saves them without `model.`."""
        result = {}
        for name, entry in entries.items():
            if not (self.leaves_out(name) or name.endswith(".inv_freq")):
                name = _LANGUAGE_MODEL.sub("", name) if self._is_multimodal else name
                result[f"model.{name}" if name.startswith(_BASE_MODULES) else name] = entry
        return result

    def upright(self, entry: Entry) -> Entry:
        """A weight with its dims in GGUF's order, which ends with the one that a matmul contracts."""
        return experts.upright(self.family.experts, entry) if self.family.experts else entry

    def add_metadata(self, writer: gguf.GGUFWriter) -> None:
        keys = {f"{self.architecture}.{key}": value for key, value in (self._keys | self._rope.keys).items()}
        for key, value in (keys | self._vocabulary).items():
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(
                key, value, kind, gguf.GGUFValueType.get_type(value[0]) if isinstance(value, list) else None
            )

    def translate(self, entries: Mapping[str, Entry]) -> dict[str, Entry]:
        for name in filter(self.leaves_out, entries):
            self._notes.add("left out, as the file holds only the language model", name)
        with blaming(self._source.path, way_out="choose another convention"):
            tensors = self._translator.to_gguf(self._with_embedding(self._language_model(entries)), self._notes)
            tensors = loadable.checked(self.family, self._config, tensors, self._notes)
        return {name: Entry.of(factors) for name, factors in self._rope.tensors.items()} | tensors


def _are_equal(first: Entry, second: Entry) -> bool:
    if first is second or first.shape != second.shape or not first.shape or not first.numel:
        return first is second
    pairs = zip(
        *(each.read().split(pieces.size(first.numel // first.shape[0])) for each in (first, second)), strict=True
    )
    return all(torch.equal(one.float(), other.float()) for one, other in pairs)


def from_gguf(source: Checkpoint) -> Checkpoint:
    """The checkpoint as transformers knows it, with a config and a tokenizer.

    Experts are in the two stacks that a model has, so loading it never holds them twice.
    """
    metadata, path = source.gguf_metadata, source.files[0]
    assert isinstance(metadata, Metadata)
    architecture = metadata.get("general.architecture")
    keys = {key.partition(".")[2]: metadata[key] for key in metadata if key.startswith(f"{architecture}.")}
    expert_count = keys.get(settings.EXPERT_COUNT, 0)
    if (kind := model_type_of(architecture, bool(expert_count))) is None:
        raise bad_file(path, f"the architecture {brief(architecture)} cannot be read as a model", WAY_OUT)
    family, entries = FAMILIES[kind], dict(source.entries)
    with blaming(path, way_out="use the model's transformers checkpoint"):
        config: dict[str, Any] = {"architectures": [family.model_class], "model_type": kind, "dtype": "float32"}
        config |= settings.from_gguf(family, keys, len(entries))
        factors = {name: entries.pop(name) for name in rope.TENSORS if name in entries}
        config |= rope.from_gguf(family, keys, factors, config["head_dim"])
        translator = Translator(family, config["num_hidden_layers"], config["head_dim"], expert_count)
        tensors = translator.from_gguf(path, entries)
        config |= {name: gguf_name(tensor, leaf="bias") in entries for name, tensor in family.biases.items()}
        config |= {"tie_word_embeddings": HEAD not in tensors, "vocab_size": tensors[EMBEDDING].shape[0]}
        config |= tokenizer.special_ids(metadata)
    files = tokenizer.from_gguf(path, metadata)
    return replace(source, entries=natural_order(tensors), config=config, side_files=files, gguf_metadata=None)


def with_experts_apart(model: Checkpoint) -> Checkpoint:
    """A result of `from_gguf`, with its experts as the family's safetensors files have them."""
    form = FAMILIES[(model.config or {})["model_type"]].experts
    return replace(model, entries=natural_order(experts.apart(form, model.entries))) if form else model
