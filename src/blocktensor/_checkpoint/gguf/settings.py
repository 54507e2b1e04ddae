"""Translating a model's settings between config.json and GGUF's keys.

Keys are named here without the architecture, which is their first component in a file.
"""

from collections.abc import Mapping
from typing import Any

from gguf import Keys

from ..errors import brief
from ..files.fields import NUMBER, field, items, positive
from .families import Family

Config = Mapping[str, Any]  # as parsed from JSON
Settings = dict[str, int | float | str | bool]

_SIZES = {
    "num_hidden_layers": Keys.LLM.BLOCK_COUNT,
    "max_position_embeddings": Keys.LLM.CONTEXT_LENGTH,
    "hidden_size": Keys.LLM.EMBEDDING_LENGTH,
    "intermediate_size": Keys.LLM.FEED_FORWARD_LENGTH,
    "num_attention_heads": Keys.Attention.HEAD_COUNT,
}
_EPSILON, _KV_HEADS = "attention.layer_norm_rms_epsilon", "attention.head_count_kv"
_HEAD_SIZES = ("attention.key_length", "attention.value_length")
_WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
_SLIDING, _FULL = "sliding_attention", "full_attention"
EXPERT_COUNT = "expert_count"


def _sizes(family: Family) -> list[tuple[str, str]]:
    return [(name, key.removeprefix("{arch}.")) for name, key in (*_SIZES.items(), *family.sizes.items())]


def _query_scalar(family: Family, config: Config) -> int:
    """The number by whose square root llama.cpp divides Gemma's queries."""
    is_27b = config["num_hidden_layers"] == family.depth_of_27b
    return config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]


def _layer_types(count: int, period: int) -> list[str]:
    return [_FULL if period and (index + 1) % period == 0 else _SLIDING for index in range(count)]


def _shortened(value: float) -> float:
    """A float32 from a file, with the digits that it was probably given."""
    return float(f"{value:.7g}")


def completed(family: Family, config: Config) -> dict[str, Any]:
    """The config with transformers' defaults, a `head_dim`, and both names for the number of experts."""
    result = {**family.defaults, **config}
    count = result.get("num_experts") or result.get("num_local_experts")
    usual = max(positive(result, "hidden_size") // positive(result, "num_attention_heads"), 1)
    return result | {"head_dim": positive(result, "head_dim", usual), "num_experts": count, "num_local_experts": count}


def to_gguf(family: Family, config: Config) -> Settings:
    """The keys for a `completed` config, apart from RoPE's. Raises if llama.cpp would compute another model."""
    keys: Settings = {key: positive(config, name) for name, key in _sizes(family)}
    keys[_KV_HEADS] = positive(config, "num_key_value_heads", config["num_attention_heads"])
    keys |= dict.fromkeys(_HEAD_SIZES, int(config["head_dim"]))
    keys[_EPSILON] = float(field(config, "rms_norm_eps", NUMBER, 1e-6))
    fixed = dict(family.fixed)
    if family.depth_of_27b:
        fixed["query_pre_attn_scalar"] = _query_scalar(family, config)
    for name, value in fixed.items():
        if config.get(name) not in (None, value):
            raise ValueError(f"its {name} is {brief(config[name])}, but llama.cpp always takes {value!r}")
    for name, usual in family.softcaps.items():
        if cap := field(config, name, NUMBER, None):
            keys[name] = float(cap)
        elif usual:
            raise ValueError(f"it has no {name}, but llama.cpp always applies one")
    return keys | _window_to_gguf(family, config)


def _window_to_gguf(family: Family, config: Config) -> Settings:
    if family.window_period is None:
        # llama.cpp has no sliding window for Mistral and Mixtral, so it is told of the context in which none is needed.
        window = positive(config, "sliding_window", None) if config["model_type"] in ("mistral", "mixtral") else None
        return {"context_length": min(window, config["max_position_embeddings"])} if window else {}
    if not family.window_period:
        return {_WINDOW: positive(config, "sliding_window", None) or 0}
    given = list(items(config, "layer_types", str, ()))
    period = positive(config, "sliding_window_pattern", family.window_period)
    if given != _layer_types(len(given), family.window_period) or (not given and period != family.window_period):
        raise ValueError(f"llama.cpp expects full attention in the last of every {family.window_period} layers only")
    return {_WINDOW: positive(config, "sliding_window")}


def from_gguf(family: Family, keys: Config, tensor_count: int) -> dict[str, Any]:
    """Entries for config.json, apart from RoPE's and from those that follow from the tensors."""
    config: dict[str, Any] = {name: positive(keys, key) for name, key in _sizes(family)}
    if config["num_hidden_layers"] > tensor_count:
        raise ValueError(f"it declares {config['num_hidden_layers']} layers, but has {tensor_count} tensors")
    heads = config["num_attention_heads"]
    config["head_dim"] = positive(keys, _HEAD_SIZES[0], max(config["hidden_size"] // heads, 1))
    if positive(keys, _HEAD_SIZES[1], config["head_dim"]) != config["head_dim"]:
        raise ValueError("its keys and values differ in size")
    config["num_key_value_heads"] = positive(keys, _KV_HEADS, heads)
    config["rms_norm_eps"] = _shortened(field(keys, _EPSILON, NUMBER))
    if family.depth_of_27b:
        config["query_pre_attn_scalar"] = _query_scalar(family, config)
    for name, usual in family.softcaps.items():
        config[name] = _shortened(field(keys, name, NUMBER, usual or 0)) or None
    return {**family.fixed, **config, **_window_from_gguf(family, keys)}


def _window_from_gguf(family: Family, keys: Config) -> dict[str, Any]:
    if family.window_period is None:
        return {}
    # Without the key, llama.cpp gives Gemma 3 and Phi-3 no window, and Gemma 2 its usual one.
    usual = None if family.has_local_rope else family.defaults.get("sliding_window")
    window, count = positive(keys, _WINDOW) if keys.get(_WINDOW) else usual, keys["block_count"]
    if not family.window_period:
        return {"sliding_window": window}
    if window is None:
        return {"layer_types": [_FULL] * count}
    if isinstance(keys.get(_PATTERN), list):
        types = [_SLIDING if each else _FULL for each in items(keys, _PATTERN, bool, count=count)]
    else:
        types = _layer_types(count, field(keys, _PATTERN, int, family.window_period))
    return {"sliding_window": window, "layer_types": types}
