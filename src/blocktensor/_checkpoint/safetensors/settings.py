"""What a checkpoint's JSON files say about its convention."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..._formats import dtype_name
from ..._tensor.core import LOGICAL_DTYPES
from ..errors import blaming
from ..files.fields import field, read_json
from ..files.locate import CONFIG, MODELOPT_CONFIG

_KEYS = ("quantization", "quantization_config", "compression_config")
_DTYPES = {dtype_name(dtype): dtype for dtype in LOGICAL_DTYPES}


class Settings(NamedTuple):
    path: Path  # the file that holds the settings
    method: str | None
    values: dict[str, Any]
    dtype: torch.dtype  # the model's
    model_type: object = None

    @property
    def activations(self) -> object:
        return self.values.get("activations") if self.method == "blocktensor" else None


def model_dtype(config: dict[str, Any] | None) -> torch.dtype | None:
    for section in (config or {}, (config or {}).get("text_config")):
        for key in ("dtype", "torch_dtype"):
            if isinstance(section, dict) and isinstance(section.get(key), str) and section[key] in _DTYPES:
                return _DTYPES[section[key]]
    return None


def without_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config without the keys that describe how the files are stored, such as the quantization settings."""
    kept = {key: value for key, value in config.items() if key not in (*_KEYS, "transformers_weights")}
    if isinstance(text := kept.get("text_config"), dict):
        kept["text_config"] = {key: value for key, value in text.items() if key not in _KEYS}
    return kept


def read_settings(folder: Path) -> tuple[dict[str, Any] | None, Settings]:
    """The model's config without its quantization settings, and those settings separately."""
    path = folder / CONFIG
    config = read_json(path) if path.exists() or path.is_symlink() else None
    model = model_dtype(config) or torch.float32, (config or {}).get("model_type")
    with blaming(path):
        sections = [] if config is None else [config, field(config, "text_config", dict, {})]
        found = [(key, field(section, key, dict, None)) for section in sections for key in _KEYS]
        config = config and without_settings(config)
        for key, values in found:
            if values:
                return config, Settings(path, _method(key, values), values, *model)
    if (path := folder / MODELOPT_CONFIG).exists():
        with blaming(path):
            return config, Settings(path, "modelopt", field(read_json(path), "quantization", dict), *model)
    return config, Settings(folder / CONFIG, None, {}, *model)


def _method(key: str, values: dict[str, Any]) -> str:
    if values.get("load_in_4bit") or values.get("load_in_8bit"):
        return "bitsandbytes"
    if "quant_method" not in values:
        if "quant_algo" in values:
            return "modelopt"
        if "desc_act" in values:
            return "gptq"
        if key == "quantization" or {"bits", "group_size"} <= values.keys():
            return "mlx"
    return field(values, "quant_method", str).lower()
