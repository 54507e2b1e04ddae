"""From the tensors of a model in MLX to those in transformers' files.

MLX rearranges a model as it converts it: it stacks experts, splits fused weights, puts the channels of convolutions
last, and folds constants into some weights. Each step here undoes one of those, and leaves other tensors alone.
"""

import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ..derived import alike, derived, permuted
from ..entries import Checkpoint, Entry, natural_order
from ..errors import bad_file, blaming, brief
from .dense import WAY_OUT

Entries = dict[str, Entry]

_MAX_EXPERTS = 4096
_LANGUAGE_MODEL = "language_model."
_NUMBERED = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
# transformers multiplies by 1 + weight in these norms of these families, and MLX stores that sum.
_QWEN_HYBRIDS = ("qwen3_next", "qwen3_5")
_SHIFTED = (".input_layernorm.weight", ".post_attention_layernorm.weight", ".q_norm.weight", ".k_norm.weight")
_FINAL_NORM = "model.norm.weight"


def from_mlx(source: Checkpoint) -> Checkpoint:
    config, entries = _without_missing_vision(source.config, source.entries)
    kind = str((config or {}).get("model_type"))
    convolutions = {name: _channels_first(entry) for name, entry in entries.items() if _is_channels_last(name, entry)}
    if convolutions and kind == "falcon_h1":
        raise bad_file(source.path, "MLX has multiplied Falcon-H1's constants into its weights", WAY_OUT)
    if convolutions and kind.startswith(_QWEN_HYBRIDS):  # as in MLX, they tell a converted file from an original
        convolutions |= {name: _less_one(entry) for name, entry in entries.items() if _is_shifted(name)}
    entries = entries | convolutions
    with blaming(source.path, way_out=WAY_OUT):
        entries = _experts_apart(_fused(kind, _with_latent_attention(entries)))
    entries = {_renamed(kind, name): entry for name, entry in entries.items()}
    return replace(source, config=config, entries=natural_order(entries))


def _without_missing_vision(config: dict[str, Any] | None, entries: Entries) -> tuple[dict[str, Any] | None, Entries]:
    """Of a multimodal model, mlx-lm keeps only the language model. It gets that one's config here."""
    text = (config or {}).get("text_config")
    is_text_alone = all(name.startswith(_LANGUAGE_MODEL) for name in entries)
    if not (config and isinstance(text, dict) and "model_type" in text and is_text_alone):
        return config, entries
    shared = ("dtype", "torch_dtype", "tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id")
    outer = {key: config[key] for key in shared if config.get(key) is not None}
    own = {key: value for key, value in text.items() if key != "architectures"}
    return own | outer, {name.removeprefix(_LANGUAGE_MODEL): entry for name, entry in entries.items()}


def _is_channels_last(name: str, entry: Entry) -> bool:
    """A depthwise convolution has one input channel, and a patch embedding three."""
    channels = 3 if "patch_embed" in name else 1 if re.search(r"conv\w*\.weight$", name) else None
    return len(entry.shape) > 2 and entry.shape[-1] == channels != entry.shape[1]


def _channels_first(entry: Entry) -> Entry:
    last = len(entry.shape) - 1
    return permuted(entry, [0, last, *range(1, last)])


def _is_shifted(name: str) -> bool:
    return name.endswith((*_SHIFTED, _FINAL_NORM)) and not name.startswith("vision_tower.")


def _less_one(entry: Entry) -> Entry:
    return entry.dense().then(lambda weight: weight - 1)


def _pairs(entries: Entries, first: str, second: str) -> Mapping[str, tuple[Entry, Entry]]:
    """Remove the tensors whose names end in `first` and `second`, and return them by the start of their names."""
    stems = [name.removesuffix(first) for name in entries if name.endswith(first)]
    return {stem: (entries.pop(stem + first), entries.pop(stem + second)) for stem in stems if stem + second in entries}


def _with_latent_attention(entries: Entries) -> Entries:
    """MLX splits `kv_b_proj` into a stack for keys, [heads, rank, key], and one for values, [heads, value, rank]."""
    entries = dict(entries)
    for stem, (keys, values) in _pairs(entries, ".embed_q.weight", ".unembed_out.weight").items():
        if not len(keys.shape) == len(values.shape) == 3 or keys.shape[:2] != values.shape[::2]:
            raise ValueError(f"the halves of {brief(stem)} have the shapes {list(keys.shape)} and {list(values.shape)}")
        if keys.layout or values.layout:
            warnings.warn("kv_b_proj is read as dense, as MLX quantizes its halves along different dims", stacklevel=1)
        entries[f"{stem}.kv_b_proj.weight"] = derived(_keys_then_values, *alike([keys.dense(), values.dense()]))
    return entries


def _keys_then_values(keys: Tensor, values: Tensor) -> Tensor:
    return torch.cat([keys.mT, values], 1).flatten(0, 1)


def _join(dim: int, is_interleaved: bool, *halves: Tensor) -> Tensor:
    return torch.stack(halves, dim + 1).flatten(dim, dim + 1) if is_interleaved else torch.cat(halves, dim)


def _fused(kind: str, entries: Entries) -> Entries:
    """Join gate and up for the families whose files have them in one tensor."""
    entries = dict(entries)

    def fuse(block: str, leaf: str, names: tuple[str, str], dim: int = 1, is_transposed: bool = False) -> None:
        results = {}
        for stem, (gate, up) in _pairs(entries, f"{block}.gate_proj.{leaf}", f"{block}.up_proj.{leaf}").items():
            if gate.shape != up.shape or len(gate.shape) != dim + 1 + (leaf == "weight"):
                raise ValueError(f"gate and up of {brief(stem)} have shapes {list(gate.shape)} and {list(up.shape)}")
            if gate.kind != up.kind and (gate.layout or up.layout):
                warnings.warn(f"a gate in {gate.kind} and an up in {up.kind} are read as dense", stacklevel=1)
            results[stem + names[0]] = derived(partial(_join, dim, kind == "gpt_oss"), *alike([gate, up]))
            if down := entries.pop(f"{stem}{block}.down_proj.{leaf}", None):
                results[stem + names[1]] = down
        for name, entry in results.items():
            entries[name] = permuted(entry, [0, 2, 1]) if is_transposed and len(entry.shape) == 3 else entry

    if kind.startswith("granitemoe"):
        fuse(".switch_mlp", "weight", (".input_linear.weight", ".output_linear.weight"))
        fuse(".mlp", "weight", (".shared_mlp.input_linear.weight", ".shared_mlp.output_linear.weight"), dim=0)
    elif kind.startswith(("gpt_oss", "llama4")):
        fuse(".experts", "weight", (".experts.gate_up_proj", ".experts.down_proj"), is_transposed=True)
        fuse(".experts", "bias", (".experts.gate_up_proj_bias", ".experts.down_proj_bias"))
    return entries


def _experts_apart(entries: Entries) -> Entries:
    """MLX stacks the experts under `switch_mlp`. Most families' files have a module for each."""
    result = {}
    for name, entry in entries.items():
        if ".switch_mlp." not in name or len(entry.shape) != 3 or entry.shape[0] > _MAX_EXPERTS or not entry.numel:
            result[name] = entry
            continue
        layout = entry.layout and entry.layout.regrid(lambda grid: grid[1:])._replace(dim=1)
        stack = replace(entry, read=cache(entry.read))  # each expert would otherwise hold a whole stack of its own
        for index in range(entry.shape[0]):
            expert = stack.then(itemgetter(index), shape=entry.shape[1:], layout=layout)
            result[name.replace(".switch_mlp.", f".experts.{index}.")] = expert
    return result


def _renamed(kind: str, name: str) -> str:
    if kind == "lfm2_moe" or ".block_sparse_moe.experts." in name:
        return ".".join(_NUMBERED.get(part, part) for part in name.split("."))
    if kind == "nemotron_h":
        return name.replace(".fc1.", ".up_proj.").replace(".fc2.", ".down_proj.")
    if kind.startswith("qwen3_5"):  # with its vision tower, as mlx-vlm writes it
        name = re.sub(r"^vision_tower\.", "model.visual.", name)
        return re.sub(r"^language_model\.model\.", "model.language_model.", name).removeprefix(_LANGUAGE_MODEL)
    return name
