"""Tokens that transformers adds to those of tokenizer.json as it loads a tokenizer."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..files.fields import field, items
from ..files.side_files import SideFiles, side_json

_ROLES = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


def _named(config: Mapping[str, Any]) -> Iterator[str]:
    """The special tokens of a config, in the order in which transformers numbers new ones."""
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    values = [config.get(key) for key in (*_ROLES, *(key for key in config if key.endswith("_token")))]
    for token in (*values, *(extra.values() if isinstance(extra, dict) else extra if isinstance(extra, list) else ())):
        if isinstance(text := token.get("content") if isinstance(token, dict) else token, str) and text:
            yield text


def added_tokens(
    tokenizer: Mapping[str, Any], config: Mapping[str, Any], files: SideFiles, size: int
) -> list[dict[str, Any]]:
    """All added tokens, in the form of tokenizer.json. New ones are left out if the `size` rows have none for them."""
    added = {field(each, "content", str): each for each in items(tokenizer, "added_tokens", dict, ())}
    ids = field(field(tokenizer, "model", dict), "vocab", dict)
    ids = ids | {text: field(each, "id", int) for text, each in added.items()}
    special = list(_named(config))
    if (decoder := field(config, "added_tokens_decoder", dict, None)) is not None:
        listed = [field(decoder, key, dict) for key in sorted(decoder, key=int)]
    else:
        older = side_json(files, "added_tokens.json")
        listed = [{"content": text} for text in sorted(older, key=lambda text: field(older, text, int))]
    for each in (*listed, *({"content": text} for text in special if text not in ids)):
        text = field(each, "content", str)
        if text not in added and ids.setdefault(text, len(ids)) < size:
            added[text] = each | {"id": ids[text], "special": bool(each.get("special")) or text in special}
    return list(added.values())
