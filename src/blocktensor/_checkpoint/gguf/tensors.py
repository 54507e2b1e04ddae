"""Translating a model's tensors between transformers and GGUF: names, the row order of q and k, norms and experts."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from gguf import MODEL_TENSOR, TENSOR_NAMES
from torch import Tensor

from ..entries import Entry
from ..errors import CheckpointError, bad_file, brief
from ..target import Notes
from . import experts
from .families import WAY_OUT, Family

_T = MODEL_TENSOR
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_TOP = {"model.embed_tokens": _T.TOKEN_EMBD, "model.norm": _T.OUTPUT_NORM, "lm_head": _T.OUTPUT}
_STACKS = (_T.FFN_GATE_EXP, _T.FFN_UP_EXP, _T.FFN_DOWN_EXP)
_FUSED = {experts.GATE_UP: _STACKS[:2], experts.DOWN: _STACKS[2:]}
_LEAVES = ("weight", "bias", "input_scale")


def gguf_name(tensor: MODEL_TENSOR, layer: int = 0, leaf: str = "weight") -> str:
    return f"{TENSOR_NAMES[tensor].format(bid=layer)}.{leaf}"


class _Place(NamedTuple):
    """Where a tensor of transformers goes in GGUF."""

    names: tuple[str, ...]  # two for a fused stack of gate and up
    is_stack: bool = False
    expert: int | None = None  # set if it is one matrix of a stack


class Translator:
    """Translates the tensors of one model. A ValueError says what is wrong with them."""

    def __init__(self, family: Family, layers: int, head_size: int, expert_count: int) -> None:
        self._family, self._head_size, self._expert_count = family, head_size, expert_count
        # By the names that a model in memory has.
        self._places: dict[str, _Place] = {}
        self._needed: list[str] = []
        for module, tensor in _TOP.items():
            self._add_module(module, tensor, 0)
        for layer in range(layers):
            for module, tensor in family.modules.items():
                self._add_module(f"model.layers.{layer}.{module}", tensor, layer)
            for module, stacks in _FUSED.items() if family.experts else ():
                name = f"model.layers.{layer}.{module}"
                for suffix, leaf in (("", "weight"), ("_bias", "bias")):
                    self._places[name + suffix] = _Place(tuple(gguf_name(each, layer, leaf) for each in stacks), True)
                self._needed.append(name)

    def _add_module(self, module: str, tensor: MODEL_TENSOR, layer: int) -> None:
        # The sinks are a parameter of the attention module itself.
        names = {"weight": module} if tensor == _T.ATTN_SINKS else {leaf: f"{module}.{leaf}" for leaf in _LEAVES}
        self._places |= {name: _Place((gguf_name(tensor, layer, leaf),)) for leaf, name in names.items()}
        self._needed.append(names["weight"])

    def _place(self, name: str) -> _Place | None:
        """The place of a tensor that is named as in a model, or as in the family's files."""
        if self._family.experts and self._family.experts.apart:
            block, leaves = self._family.experts.apart
            name = name.replace(f".{block}.", ".mlp.")
            match = re.fullmatch(r"(.*\.)mlp\.experts\.(\d{1,9})\.(\w+)\.weight", name, re.ASCII)
            if match and match[3] in leaves and match[1] + experts.DOWN in self._places:
                stacks = [each for module in _FUSED for each in self._places[match[1] + module].names]
                return _Place((stacks[leaves.index(match[3])],), expert=int(match[2]))
        return self._places.get(name)

    def _check_complete(self, gguf_names: Iterable[str], is_tied: bool) -> None:
        present = set(gguf_names)
        for name in self._needed:
            if not present.issuperset(self._places[name].names) and not (is_tied and name == HEAD):
                raise ValueError(f"the model lacks {name}")

    def check(self, entries: Mapping[str, Entry], is_tied: bool) -> None:
        """Raise unless these tensors of transformers make a whole model."""
        self._check_complete((name for place in map(self._place, entries) if place for name in place.names), is_tied)
        _check_embedding(entries)

    def to_gguf(self, entries: Mapping[str, Entry], notes: Notes) -> dict[str, Entry]:
        result: dict[str, Entry] = {}
        matrices: dict[str, dict[int, Entry]] = defaultdict(dict)
        cached = experts.reading_once(1)
        for name, entry in entries.items():
            if (place := self._place(name)) is None:
                raise CheckpointError(f"{brief(name)} has no place in GGUF's {self._family.architecture}; {WAY_OUT}")
            if place.expert is not None:
                matrices[place.names[0]][place.expert] = entry
                result[place.names[0]] = entry  # keeps the stack's place among the tensors of its layer
            elif place.is_stack:
                assert self._family.experts is not None
                stacks = experts.split(self._family.experts, name, cached(entry), self._expert_count)
                result |= zip(place.names, stacks, strict=True)
            else:
                result[place.names[0]] = self._adjusted(name, entry, to_gguf=True)
        for name, own in matrices.items():
            result[name] = experts.stacked(name, own, self._expert_count)
            if result[name].layout is None and any(each.layout for each in own.values()):
                notes.add("dequantized to float32, as GGUF stacks the experts, and these differ in format", name)
        return {name: each.dense(torch.float32) if _is_float32(name, each) else each for name, each in result.items()}

    def from_gguf(self, path: Path, entries: Mapping[str, Entry]) -> dict[str, Entry]:
        """The entries under the names that a model in memory has."""
        left, result = dict(entries), {}
        for name, place in self._places.items():
            if not all(each in left for each in place.names):
                continue
            own = [left.pop(each) for each in place.names]
            if place.is_stack:
                assert self._family.experts is not None
                result[name] = experts.fused(self._family.experts, name, own, self._expert_count)
            else:
                result[name] = self._adjusted(name, own[0], to_gguf=False)
        self._check_complete(entries, is_tied=self._family.fixed.get("tie_word_embeddings") is not False)
        _check_embedding(result)
        for name in left:
            raise bad_file(path, f"{brief(name)} has no place in transformers' {self._family.title}", WAY_OUT)
        return result

    def _adjusted(self, name: str, entry: Entry, to_gguf: bool) -> Entry:
        if self._family.interleaves_rope and re.search(r"\.[qk]_proj\.(weight|bias)$", name):
            return _with_rows_moved(name, entry, self._head_size, to_gguf)
        if self._family.norms_add_one and name.endswith("norm.weight"):
            return entry.dense(torch.float32).then(lambda weight: weight + (1 if to_gguf else -1))
        return entry


def _check_embedding(entries: Mapping[str, Entry]) -> None:
    if len(entries[EMBEDDING].shape) != 2:
        raise ValueError(f"{EMBEDDING} is no matrix")


def _is_float32(name: str, entry: Entry) -> bool:
    """llama.cpp needs float32 for all that it adds or multiplies elementwise, and uses it for routers too."""
    is_dense_router = entry.layout is None and name.endswith(".ffn_gate_inp.weight")
    is_float64 = entry.layout is None and entry.dtype == torch.float64
    return len(entry.shape) < 2 or name.endswith(".bias") or is_dense_router or is_float64


def _with_rows_moved(name: str, entry: Entry, head_size: int, to_gguf: bool) -> Entry:
    """Permute the rows of q or k.

    GGUF's Llama applies RoPE to adjacent rows, and transformers to a head's two halves.
    """
    if not entry.shape or entry.shape[0] % head_size or head_size % 2 or not entry.numel:
        raise ValueError(f"{brief(name)} of shape {list(entry.shape)} has no whole heads of {head_size}")

    def move(tensor: Tensor) -> Tensor:
        rows = torch.arange(len(tensor), dtype=torch.int64, device=tensor.device)
        rows = rows.view(-1, *((2, head_size // 2) if to_gguf else (head_size // 2, 2)))
        return tensor.index_select(0, rows.mT.flatten())

    return entry.then(move, stored=entry.stored)
