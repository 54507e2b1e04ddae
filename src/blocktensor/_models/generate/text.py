"""Between text and token ids: prompts, conversations, and an answer that arrives a token at a time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor

Messages = Sequence[Mapping[str, Any]]


def checked_ids(op: str, ids: object, vocabulary: int) -> list[int]:
    values = ids.tolist() if isinstance(ids, (Tensor, np.ndarray)) else ids
    if isinstance(values, (list, tuple)) and len(values) == 1 and isinstance(values[0], list):
        values = values[0]  # a batch of one, as tokenizers give
    if not isinstance(values, (list, tuple, range)):
        raise TypeError(f"{op}: got a {type(values).__name__}; pass a list or a vector of token ids")
    for value in values:
        if not isinstance(value, Integral) or isinstance(value, bool):
            raise TypeError(f"{op}: a token id is a {type(value).__name__}; pass the integers of one sequence")
        if not 0 <= int(value) < vocabulary:
            raise ValueError(f"{op}: the token id {value} is not from 0 to {vocabulary - 1}; use the model's tokenizer")
    if not values:
        raise ValueError(f"{op}: got no tokens; pass at least one")
    return [int(value) for value in values]


def is_conversation(prompt: object) -> bool:
    return isinstance(prompt, (list, tuple)) and bool(prompt) and all(isinstance(each, Mapping) for each in prompt)


def as_question(tokenizer: Any, text: str) -> str | Messages:
    """A user's message if the model has a chat template, and otherwise text to continue."""
    return [{"role": "user", "content": text}] if tokenizer.chat_template else text


def encode(op: str, tokenizer: Any, prompt: Any) -> list[int]:
    """Text is taken as it is, and messages go through the chat template."""
    if isinstance(prompt, str):
        ids = tokenizer(prompt)["input_ids"]
    elif not tokenizer.chat_template:
        raise ValueError(f"{op}: the tokenizer has no chat template, so the model takes no messages; pass text")
    elif not all("role" in message for message in prompt):
        raise ValueError(f"{op}: a message has no role; pass dicts such as {{'role': 'user', 'content': 'Hello'}}")
    else:
        ids = tokenizer.apply_chat_template(list(prompt), add_generation_prompt=True, return_dict=True)["input_ids"]
    if not ids:
        raise ValueError(
            f"{op}: the prompt {prompt!r} has no tokens; give some text, and check that the model has a tokenizer"
        )
    return ids


def pieces(tokenizer: Any, tokens: Iterable[int]) -> Iterator[str]:
    """The text of tokens as they come, without the special ones.

    A token's text can depend on the one before it, and a character can take several tokens. So each piece is decoded
    after the previous one, and is held back while it ends inside a character.
    """
    previous: list[int] = []
    pending: list[int] = []
    text = ""
    for token in tokens:
        pending.append(token)
        before, after = (tokenizer.decode(ids, skip_special_tokens=True) for ids in (previous, previous + pending))
        if (text := after[len(before) :]) and not text.endswith("\ufffd"):
            yield text
            previous, pending, text = pending, [], ""
    if text:
        yield text
