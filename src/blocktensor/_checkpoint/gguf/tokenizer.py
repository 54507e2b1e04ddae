"""Converting a tokenizer between GGUF's keys and transformers' files: byte-level BPE, and SentencePiece's BPE."""

import re
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from gguf import TokenType

from ..entries import Checkpoint
from ..errors import bad_file, blaming, brief
from ..files.fields import field, items, json_bytes
from ..files.side_files import SideFiles, side_json
from ..target import Notes
from . import stops, templates
from .added import added_tokens

_KEY = "tokenizer.ggml."
_SPECIAL = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# Phi-3's special tokens, apart from these, swallow the white space after them. GGUF has no key for that, so llama.cpp
# goes by the model's name.
_NAME, _PHI3, _PHI3_PLAIN = "general.name", "Phi-3", ("<unk>", "<s>", "<|endoftext|>")
_SPACE = "\u2581"
_LONGEST_PIECE = 256


_CONTRACTION, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_WORDS_BY_CASE = f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"


def _split(digits: str, words: str = _WORDS, after_symbols: str = r"[\r\n]") -> list[dict[str, Any]]:
    pattern = rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+{after_symbols}*|\s*[\r\n]+|\s+(?!\S)|\s+"
    return [{"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}, _bytes(False)]


def _bytes(use_regex: bool) -> dict[str, Any]:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}


# For each value of tokenizer.ggml.pre: how text is split, and whether a word in the vocabulary skips the merges.
# None means that the merges of its vocabulary reach every word, so that models come with either setting.
_PRE = {
    "gpt-2": ([_bytes(True)], False),
    "smollm": ([{"type": "Digits", "individual_digits": True}, _bytes(True)], False),
    "llama-bpe": (_split(r"\p{N}{1,3}"), True),
    "smaug-bpe": (_split(r"\p{N}{1,3}"), False),
    "qwen2": (_split(r"\p{N}"), False),
    "gpt-4o": (_split(r"\p{N}{1,3}", _WORDS_BY_CASE, r"[\r\n/]"), None),
}
_PRE_ALIASES = {"llama3": "llama-bpe", "llama-v3": "llama-bpe", "deepseek-r1-qwen": "qwen2", "dbrx": "smaug-bpe"}


def _steps(tokenizer: dict[str, Any], key: str, inner: str) -> list[dict[str, Any]]:
    stage = field(tokenizer, key, dict, None)
    return [] if stage is None else list(items(stage, inner, dict, [stage]))


def _essence(steps: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    def plain(step: dict[str, Any]) -> dict[str, Any]:
        # The patterns match all of any text, so removing what they miss is the same as isolating what they match.
        removes_misses = (step.get("behavior"), step.get("invert")) == ("Removed", True)
        return step | {"behavior": "Isolated", "invert": False} if removes_misses else step

    return [{"use_regex": True} | plain(step) | {"trim_offsets": None} for step in steps]


def to_gguf(source: Checkpoint, size: int, notes: Notes) -> dict[str, Any]:
    """The GGUF tokenizer keys for a model whose embedding has `size` rows."""
    files = source.side_files
    path = file if isinstance(file := files.get("tokenizer.json"), Path) else source.path
    if file is None:
        way_out = "add the model's tokenizer (tokenizer= in Python), since GGUF holds it"
        raise bad_file(path, "there is no tokenizer.json", way_out)
    tokenizer = side_json(files, "tokenizer.json")
    config = side_json(files, "special_tokens_map.json") | side_json(files, "tokenizer_config.json")
    with blaming(path, way_out="choose another convention"):
        model = field(tokenizer, "model", dict)
        keys = _kind(tokenizer, model)
        is_pieces = keys["model"] == "llama"
        tokenizer["added_tokens"] = added = added_tokens(tokenizer, config, files, size)
        tokens, types = _tokens(tokenizer, model, size, is_pieces)
        ids = {token: index for index, token in enumerate(tokens)}
        for token in (token for index, token in enumerate(tokens) if ids[token] != index):
            raise ValueError(f"the token {brief(token)} has two ids, which llama.cpp does not allow")
        pairs = [_pair(merge) for merge in field(model, "merges", list)]
        keys |= {"tokens": tokens, "token_type": types}
        if is_pieces:
            # llama.cpp merges the pair whose result has the highest score.
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(pairs)))}
            keys["scores"] = [-float(ranks.get(token, len(pairs))) for token in tokens]
        else:  # llama.cpp needs a merge, so a vocabulary without any gets one that never applies
            keys["merges"] = [" ".join(pair) for pair in pairs] or [f"{_SPACE} {_SPACE}"]
        keys |= _special_keys(tokenizer, config, source, ids, notes)
        keys = {_KEY + key: value for key, value in keys.items()}
        keys |= stops.to_gguf(source, keys, tokens, notes) | templates.to_gguf(files)
    strips = any(each.get("rstrip") for each in added if each["content"] == "<|end|>")
    if strips and ids.keys() >= {*_PHI3_PLAIN, "</s>"}:  # llama.cpp needs these tokens in a model of that name
        keys[_NAME] = _PHI3
    return keys


def _pair(merge: Any) -> Sequence[str]:
    pair = merge.split(" ") if isinstance(merge, str) else merge
    if not (isinstance(pair, list) and len(pair) == 2 and type(pair[0]) is type(pair[1]) is str):
        raise ValueError(f"the merge {brief(merge)} is no pair")
    return pair


def _kind(tokenizer: dict[str, Any], model: dict[str, Any]) -> dict[str, Any]:
    normalizers, splits = (
        _steps(tokenizer, "normalizer", "normalizers"),
        _steps(tokenizer, "pre_tokenizer", "pretokenizers"),
    )
    if [step.get("type") for step in normalizers] == ["Replace"]:  # Gemma then splits at spaces, but none is left
        splits = [step for step in splits if step.get("pattern") != {"String": " "}]
    kinds = [field(step, "type", str) for step in (*normalizers, *splits)]
    is_bpe = model.get("type") == "BPE" and not (
        model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    )
    if is_bpe and model.get("byte_fallback") and kinds in (["Metaspace"], ["Prepend", "Replace"], ["Replace"]):
        has_prefix = kinds[0] == "Prepend" or (bool(splits) and splits[0].get("prepend_scheme") != "never")
        return {"model": "llama", "pre": "default", "add_space_prefix": has_prefix}
    if is_bpe and kinds[: len(normalizers)] in ([], ["NFC"]):
        for pre, (steps, skips_merges) in _PRE.items():
            if _essence(steps) == _essence(splits) and skips_merges in (None, bool(model.get("ignore_merges"))):
                return {"model": "gpt2", "pre": pre}
    raise ValueError(f"the tokenizer, {brief(model.get('type'))} with {brief(kinds)}, is unknown to us for GGUF")


def _tokens(
    tokenizer: dict[str, Any], model: dict[str, Any], size: int, is_pieces: bool
) -> tuple[list[str], list[int]]:
    if size > 1 << 22:
        raise ValueError(f"an embedding of {size} rows is too large")
    tokens, types = [f"[PAD{index}]" for index in range(size)], [TokenType.UNUSED.value] * size
    listed = [
        (token, index, TokenType.BYTE if is_pieces and re.fullmatch(r"<0x[0-9A-F]{2}>", token) else TokenType.NORMAL)
        for token, index in field(model, "vocab", dict).items()
    ]
    for added in items(tokenizer, "added_tokens", dict, ()):
        token, kind = (
            field(added, "content", str),
            TokenType.CONTROL if added.get("special") else TokenType.USER_DEFINED,
        )
        is_unknown = is_pieces and token == (model.get("unk_token") or "<unk>")
        # llama.cpp prints a user-defined token as it is spelled, so Gemma's runs of spaces must stay normal ones.
        is_spaces = is_pieces and not token.strip(_SPACE) and token in model["vocab"]
        # Gemma 3's text models list an image token for which they have no embedding.
        is_unusable = added.get("special") and field(added, "id", int) >= size
        if not (is_spaces or is_unusable):
            listed.append((token, field(added, "id", int), TokenType.UNKNOWN if is_unknown else kind))
    for token, index, kind in listed:
        if type(index) is not int or not 0 <= index < size:
            raise ValueError(f"the token {brief(token)} has id {brief(index)}, but the embedding has {size} rows")
        tokens[index], types[index] = token, kind.value
    return tokens, types


def _special_keys(
    tokenizer: dict[str, Any], config: dict[str, Any], source: Checkpoint, ids: Mapping[str, int], notes: Notes
) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for name, key in _SPECIAL.items():
        token, given = config.get(f"{name}_token"), (source.config or {}).get(f"{name}_token_id")
        token = token.get("content") if isinstance(token, dict) else token
        index = ids.get(token) if isinstance(token, str) else given[0] if given and isinstance(given, list) else given
        if type(index) is int and 0 <= index < len(ids):
            keys[f"{key}_token_id"] = index
    steps = [step for step in _steps(tokenizer, "post_processor", "processors") if "single" in step]
    pieces = items(steps[0], "single", dict) if steps else ()
    for name, piece in (("bos", pieces[:1]), ("eos", pieces[-1:])):
        token = field(field(piece[0], "SpecialToken", dict, {}), "id", str, None) if piece else None
        flag, key = f"add_{name}_token", f"{name}_token_id"
        # The config has the last word in llama.cpp's converter and in transformers 4, and none in transformers 5.
        keys[flag] = field(config, flag, bool, token in ids) and (token in ids or key in keys)
        if keys[flag] != (token in ids):
            notes.add(f"{flag} is {keys[flag]}, as in tokenizer_config.json, although tokenizer.json differs")
        elif token in ids:
            keys[key] = ids[token or ""]
    return keys


def special_ids(metadata: Mapping[str, Any]) -> dict[str, int | None]:
    return {f"{n}_token_id": field(metadata, f"{_KEY}{_SPECIAL[n]}_token_id", int, None) for n in ("bos", "eos", "pad")}


def from_gguf(path: Path, metadata: Mapping[str, Any]) -> SideFiles:
    """The tokenizer's files for transformers, as functions that generate them on demand."""
    if f"{_KEY}tokens" not in metadata:
        return {}
    makers = {"tokenizer.json": _tokenizer, "tokenizer_config.json": _config, "generation_config.json": _generation}

    tokens = cache(partial(items, metadata, f"{_KEY}tokens", str))

    def make(maker: Any) -> bytes:
        with blaming(path):
            return json_bytes(maker(path, metadata, tokens()), is_compact=maker is _tokenizer)

    return {name: partial(make, maker) for name, maker in makers.items()}


def _special_token(metadata: Mapping[str, Any], tokens: Sequence[str], key: str) -> str | None:
    index = field(metadata, f"{_KEY}{key}_token_id", int, -1)
    return tokens[index] if 0 <= index < len(tokens) else None


def _config(path: Path, metadata: Mapping[str, Any], tokens: Sequence[str]) -> dict[str, Any]:
    config = {f"{name}_token": _special_token(metadata, tokens, key) for name, key in _SPECIAL.items()}
    return config | {"tokenizer_class": "PreTrainedTokenizerFast"} | templates.from_gguf(metadata)


def _generation(path: Path, metadata: Mapping[str, Any], tokens: Sequence[str]) -> dict[str, Any]:
    return special_ids(metadata) | {"eos_token_id": stops.from_gguf(metadata, tokens) or None}


def _tokenizer(path: Path, metadata: Mapping[str, Any], tokens: Sequence[str]) -> dict[str, Any]:
    kind, pre = field(metadata, f"{_KEY}model", str), field(metadata, f"{_KEY}pre", str, "default")
    pre = _PRE_ALIASES.get(pre, pre)
    if kind != "llama" and (kind != "gpt2" or pre not in _PRE):
        cause = f"its tokenizer, {brief(kind)} with the pre-tokenizer {brief(pre)}, is unknown to us"
        raise bad_file(path, cause, "use the model's transformers checkpoint")
    types = items(metadata, f"{_KEY}token_type", int, (TokenType.NORMAL,) * len(tokens), count=len(tokens))
    used = max((index + 1 for index, each in enumerate(types) if each != TokenType.UNUSED), default=0)
    vocabulary = {token: index for index, token in enumerate(tokens[:used])}
    flags = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
    is_phi3 = re.search("phi-?3", field(metadata, _NAME, str, ""), re.IGNORECASE) is not None
    added = [
        {"id": index, "content": tokens[index], **flags, "special": each != TokenType.USER_DEFINED}
        | {"rstrip": is_phi3 and tokens[index] not in _PHI3_PLAIN}
        for index, each in enumerate(types)
        if each in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    ]
    parts = _pieces(metadata, tokens, vocabulary) if kind == "llama" else _byte_level(metadata, pre, vocabulary)
    post_processor = _post_processor(metadata, tokens, vocabulary, adds_bos=kind == "llama" or pre == "llama-bpe")
    return {"version": "1.0", "added_tokens": added, "post_processor": post_processor, **parts}


def _byte_level(metadata: Mapping[str, Any], pre: str, vocabulary: dict[str, int]) -> dict[str, Any]:
    steps, skips_merges = _PRE[pre]
    merges = [pair for pair in map(_pair, items(metadata, f"{_KEY}merges", str)) if "".join(pair) in vocabulary]
    return {
        "normalizer": {"type": "NFC"} if pre == "qwen2" else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": _bytes(True),
        "model": {"type": "BPE", "ignore_merges": bool(skips_merges), "vocab": vocabulary, "merges": merges},
    }


def _pieces(metadata: Mapping[str, Any], tokens: Sequence[str], vocabulary: dict[str, int]) -> dict[str, Any]:
    scores = items(metadata, f"{_KEY}scores", float, count=len(tokens))
    merges = [
        [token[:place], token[place:]]
        for token in sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
        for place in range(1, len(token) if len(token) <= _LONGEST_PIECE else 0)
        if token[:place] in vocabulary and token[place:] in vocabulary
    ]
    has_prefix = field(metadata, f"{_KEY}add_space_prefix", bool, True)
    space = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
    decoders = [space | {"pattern": {"String": _SPACE}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"}]
    return {
        "normalizer": {
            "type": "Sequence",
            "normalizers": [{"type": "Prepend", "prepend": _SPACE}] * has_prefix + [space],
        },
        "decoder": {
            "type": "Sequence",
            "decoders": decoders + [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * has_prefix,
        },
        "model": {
            "type": "BPE",
            "unk_token": _special_token(metadata, tokens, "unknown"),
            "fuse_unk": True,
            "byte_fallback": True,
            "vocab": vocabulary,
            "merges": merges,
        },
    }


def _post_processor(
    metadata: Mapping[str, Any], tokens: Sequence[str], vocabulary: dict[str, int], adds_bos: bool
) -> dict[str, Any]:
    before, after = (
        [token] if field(metadata, f"{_KEY}add_{name}_token", bool, usual) and token in vocabulary else []
        for name, usual, token in (
            ("bos", adds_bos, _special_token(metadata, tokens, "bos") or ""),
            ("eos", False, _special_token(metadata, tokens, "eos") or ""),
        )
    )

    def template(name: str) -> list[dict[str, Any]]:
        pieces = (
            [("SpecialToken", each) for each in before]
            + [("Sequence", name)]
            + [("SpecialToken", each) for each in after]
        )
        return [{kind: {"id": each, "type_id": 0}} for kind, each in pieces]

    return {
        "type": "TemplateProcessing",
        "single": template("A"),
        "pair": template("A") + template("B"),
        "special_tokens": {each: {"id": each, "ids": [vocabulary[each]], "tokens": [each]} for each in before + after},
    }
