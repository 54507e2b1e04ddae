"""How a sentence-transformers model turns its hidden states into one embedding."""

from gguf import PoolingType

from ..files.side_files import SideFiles, side_json
from ..target import Notes
from .settings import Settings

# Each mode's name in recent configs, and its flag in older ones.
_MODES = {
    PoolingType.MEAN: ("mean", "pooling_mode_mean_tokens"),
    PoolingType.CLS: ("cls", "pooling_mode_cls_token"),
    PoolingType.LAST: ("lasttoken", "pooling_mode_lasttoken"),
}


def to_gguf(files: SideFiles, notes: Notes) -> Settings:
    """llama.cpp pools and normalizes, but has none of the other modules."""
    modules = [name.removesuffix("/config.json") for name in files if name.endswith("/config.json")]
    keys: Settings = {}
    for module in modules if "modules.json" in files else ():
        config = side_json(files, f"{module}/config.json")
        given: list[object] = [key for key, value in config.items() if key.startswith("pooling_mode_") and value]
        given = given or [config.get("pooling_mode")]
        if modes := [mode for mode, (name, flag) in _MODES.items() if given in ([name], [[name]], [flag])]:
            keys["pooling_type"] = modes[0].value
        elif not module.endswith("_Normalize"):
            notes.add("llama.cpp will give other embeddings, as GGUF cannot hold this module", module)
    return keys
