"""The tokens that end generation.

transformers has a list of them. GGUF has three keys, and llama.cpp also stops at tokens that it knows by their text.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ..entries import Checkpoint
from ..errors import brief
from ..files.fields import field, items
from ..files.side_files import side_json
from ..target import Notes

_EOS, _EOT, _EOM = (f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom"))
_OTHERS = "tokenizer.stop_token_ids"  # our own key, for those that the three have no room for
_TURNS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "</s>"),
    *("<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<end_of_utterance>", "<|return|>", "<|call|>"),
    *("<|flush|>", "<|calls|>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
}
# Code models also stop at padding, and at the start of another repository or file. A key takes the place of the texts.
_FILLING = {
    "tokenizer.ggml.fim_pad_token_id": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "tokenizer.ggml.fim_rep_token_id": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "tokenizer.ggml.fim_sep_token_id": ("<|file_sep|>",),
}


def from_gguf(keys: Mapping[str, Any], tokens: Sequence[str]) -> list[int]:
    """The ids at which llama.cpp stops, and any under our own key."""
    texts = _TURNS.union(*(usual for key, usual in _FILLING.items() if key not in keys))
    ids = {index for index, token in enumerate(tokens) if token in texts}
    ids.update(field(keys, key, int, -1) for key in (_EOS, _EOT, _EOM, *_FILLING))
    found = {index: tokens[index] for index in sorted(ids) if 0 <= index < len(tokens)}
    present = set(found.values())
    # In gpt-oss's markup, <|end|> closes only one message of a turn. In Gemma 4's, </s> is a tag of HTML.
    if present & {"<|call|>", "<|calls|>"} and present & {"<|return|>", "<|flush|>"}:
        present.discard("<|end|>")
    if "<|tool_response>" in present:
        present.discard("</s>")
    others = [index for index in items(keys, _OTHERS, int, ()) if 0 <= index < len(tokens)]
    return sorted({*others, *(index for index, token in found.items() if token in present)})


def to_gguf(source: Checkpoint, keys: Mapping[str, Any], tokens: Sequence[str], notes: Notes) -> dict[str, Any]:
    """Further keys, for the model's stop tokens that `keys` do not cover."""
    config = source.config or {}
    sections = (side_json(source.side_files, "generation_config.json"), config, field(config, "text_config", dict, {}))
    given: object = next((each["eos_token_id"] for each in sections if each.get("eos_token_id") is not None), [])
    wanted = {each for each in (given if isinstance(given, list) else [given]) if type(each) is int}
    missing = sorted(index for index in wanted.difference(from_gguf(keys, tokens)) if 0 <= index < len(tokens))
    result: dict[str, Any] = dict(zip([key for key in (_EOS, _EOT, _EOM) if key not in keys], missing, strict=False))
    others = sorted(set(missing).difference(from_gguf({**keys, **result}, tokens)))
    for index in others:
        notes.add("GGUF has no room for more stop tokens, so llama.cpp will not stop at", brief(tokens[index]))
    return result | ({_OTHERS: others} if others else {})
