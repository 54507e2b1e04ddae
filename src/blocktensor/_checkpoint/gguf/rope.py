"""Converting rotary position embedding (RoPE) settings between GGUF and transformers."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..entries import Entry
from ..errors import brief
from ..files.fields import NUMBER, field, items, positive

FACTORS = "rope_freqs.weight"  # what each frequency is divided by
_BASE, _TYPE, _FACTOR, _ORIGINAL = (
    f"rope.{key}" for key in ("freq_base", "scaling.type", "scaling.factor", "scaling.original_context_length")
)
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": None}
_LARGEST_HEAD = 1 << 16


class Rope(NamedTuple):
    keys: dict[str, Any]
    factors: Tensor | None = None


def _number(record: Mapping[str, Any], key: str, *default: float) -> float:
    value = field(record, key, NUMBER, *default)
    if not 0 < value < 1e30:
        raise ValueError(f"{brief(key)} is {brief(value)}, not a positive number")
    return float(value)


def _llama3_factors(base: float, head_size: int, scaling: Mapping[str, Any]) -> Tensor:
    """Llama 3's RoPE scaling: 1 for short wavelengths, `factor` for long ones, and interpolated in between."""
    factor, (low, high, context) = _number(scaling, "factor"), (_number(scaling, key) for key in _LLAMA3)
    exponents = torch.arange(0, head_size, 2, dtype=torch.float64, device="cpu") / head_size
    turns = context / (2 * math.pi) * base**-exponents
    blend = ((turns - low) / (high - low)).clamp(0, 1)
    return (1 / ((1 - blend) / factor + blend)).float()


def to_gguf(config: Mapping[str, Any], head_size: int, has_factors: bool) -> Rope:
    scaling = field(config, "rope_scaling", dict, None) or field(config, "rope_parameters", dict, {})
    base = _number(scaling, "rope_theta", _number(config, "rope_theta", 10000))
    kind, keys = field(scaling, "rope_type", str, field(scaling, "type", str, "default")), {_BASE: base}
    if any(each.get("partial_rotary_factor") not in (None, 1) for each in (config, scaling)):
        kind = "partial"
    if kind == "default":
        return Rope(keys)
    if kind == "linear":
        return Rope(keys | {_TYPE: kind, _FACTOR: _number(scaling, "factor")})
    if kind == "yarn" and all(scaling.get(key) in (None, usual) for key, usual in _YARN.items()):
        context = positive(scaling, "original_max_position_embeddings", config["max_position_embeddings"])
        return Rope(keys | {_TYPE: kind, _FACTOR: _number(scaling, "factor"), _ORIGINAL: context})
    if kind == "llama3" and has_factors and head_size <= _LARGEST_HEAD:
        return Rope(keys, _llama3_factors(base, head_size, scaling))
    is_plain = scaling.get("attention_factor") == 1 and scaling.get("short_factor") == scaling.get("long_factor")
    if kind == "longrope" and has_factors and is_plain:
        factors = items(scaling, "long_factor", float, count=head_size // 2)
        return Rope(keys, torch.tensor(factors, dtype=torch.float32, device="cpu"))
    raise ValueError(f"its rope of type {brief(kind)} cannot be written as GGUF")


def from_gguf(keys: Mapping[str, Any], stored: Entry | None, head_size: int) -> dict[str, Any]:
    """Entries for config.json, under the names that old and new releases of transformers read."""
    base, kind = _number(keys, _BASE, 10000), field(keys, _TYPE, str, "linear")
    factor = field(keys, _FACTOR, NUMBER, None) or field(keys, "rope.scale_linear", NUMBER, None) or 1
    scaling: dict[str, Any] | None = None
    if kind not in ("none", "linear", "yarn") or (stored and kind != "none" and factor != 1):
        raise ValueError(f"its rope scaling of type {brief(kind)} is not supported")
    if stored is not None:
        if stored.shape != (head_size // 2,) or stored.dtype != torch.float32 or stored.layout or not stored.numel:
            raise ValueError(f"{FACTORS} is not {head_size // 2} float32 values")
        factors = stored.read()
        scaling = {"rope_type": "llama3", "factor": round(float(factors.max()), 4), **_LLAMA3}
        if not torch.allclose(_llama3_factors(base, head_size, scaling), factors, rtol=1e-5):
            scaling = {"rope_type": "longrope", "factor": 1.0, "attention_factor": 1.0}
            scaling |= dict.fromkeys(("short_factor", "long_factor"), factors.tolist())
            scaling["original_max_position_embeddings"] = positive(keys, "context_length")
    elif kind != "none" and factor != 1:
        scaling = {"rope_type": kind, "factor": float(factor)}
        if kind == "yarn":
            scaling["original_max_position_embeddings"] = positive(keys, _ORIGINAL, keys["context_length"])
    return {"rope_theta": base} | ({"rope_scaling": scaling} if scaling else {})
