"""Chat templates. A model has a default one, and may have others by name, such as `tool_use`."""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from ..files.fields import field, items
from ..files.side_files import SideFiles, side_json, side_text

_KEY, _NAMES = "tokenizer.chat_template", "tokenizer.chat_templates"
_DEFAULT = "default"


def _in_files(files: SideFiles) -> dict[str, str | None]:
    """As in transformers, files of their own come before those in JSON."""
    paths = {PurePosixPath(name).stem: name for name in files if name.startswith("additional_chat_templates/")}
    paths = {key: name for key, name in paths.items() if name.endswith(".jinja")}
    if "chat_template.jinja" in files:
        paths[_DEFAULT] = "chat_template.jinja"
    if paths:
        return {key: side_text(files, name) for key, name in paths.items()}
    for config in (side_json(files, name) for name in ("tokenizer_config.json", "chat_template.json")):
        if isinstance(given := config.get("chat_template"), list):
            named = items(config, "chat_template", dict)
            return {field(each, "name", str): field(each, "template", str, None) for each in named}
        if isinstance(given, dict):
            return {name: field(given, name, str, None) for name in given}
        if isinstance(given, str):
            return {_DEFAULT: given}
    return {}


def to_gguf(files: SideFiles) -> dict[str, Any]:
    templates = {name: text for name, text in sorted(_in_files(files).items()) if text}
    keys: dict[str, Any] = {_KEY if name == _DEFAULT else f"{_KEY}.{name}": text for name, text in templates.items()}
    names = [name for name in templates if name != _DEFAULT]
    return keys | ({_NAMES: names} if names else {})


def from_gguf(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Entries for tokenizer_config.json."""
    keys = [key for key in metadata if key == _KEY or key.startswith(f"{_KEY}.")]
    named = [{"name": key[len(_KEY) + 1 :] or _DEFAULT, "template": field(metadata, key, str)} for key in keys]
    return {"chat_template": named[0]["template"] if keys == [_KEY] else named} if keys else {}
