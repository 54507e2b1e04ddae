"""Tokenizing a long text a piece at a time, since a fast tokenizer holds about 200 bytes for each character."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_PIECE, _OVERLAP = 1 << 15, 1 << 11  # in characters
_MARGIN = 8  # tokens to ignore next to a cut, which may be fragments of a word


def _tensor(numbers: list[Any]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int64, device="cpu")


class Tokens:
    """The token ids of a text, which are made when they are asked for."""

    def __init__(self, tokenizer: Any, text: str) -> None:
        self.tokenizer, self.text = tokenizer, text

    def prefix(self) -> Tensor:
        """The ids that the tokenizer puts before any text."""
        return _tensor([each for each in self.tokenizer("a")["input_ids"][:1] if each == self.tokenizer.bos_token_id])

    def whole(self) -> Tensor:
        """The ids that one call of the tokenizer on the whole text would give."""
        if not self.tokenizer.is_fast:  # a slow tokenizer has no offsets, so it needs little memory
            return _tensor(self._encode(0, len(self.text))["input_ids"])
        return torch.cat(list(self._pieces()))

    def run(self, start: int, stop: int, count: int) -> Tensor | None:
        """`count` ids from early in `text[start:stop]`, or None if that has too few."""
        length = 4 * count
        while True:
            ids = self._encode(start, min(start + length, stop))["input_ids"][_MARGIN:-_MARGIN]
            if len(ids) >= count:
                return _tensor(ids[:count])
            if start + length >= stop:
                return None
            length *= 2

    def _encode(self, start: int, stop: int, **options: bool) -> Any:
        return self.tokenizer(self.text[start:stop], add_special_tokens=False, verbose=False, **options)

    def _located(self, start: int, stop: int) -> Tensor:
        """A row for each token of `text[start:stop]`: where it begins in the text, and its id."""
        encoded = self._encode(start, stop, return_offsets_mapping=True)
        places = [start + first for first, _ in encoded["offset_mapping"]]
        return _tensor([places, encoded["input_ids"]]).t()

    def _pieces(self) -> Iterator[Tensor]:
        """Tokenize the text in pieces, with the same result as one call.

        Cutting a text changes the tokens near the cut, and not every text has spaces at which cutting is safe. So
        neighbouring pieces overlap, and the next piece takes over in the middle of the overlap if both have the same
        tokens there. Otherwise the first piece is extended. It is also extended over a run of one repeated token,
        because how a Unigram model splits such a run depends on its whole length.
        """
        start, stop, done = 0, _PIECE, 0  # the tokens that begin before `done` were already yielded
        piece = self._located(start, stop)
        while stop < len(self.text):
            # Start the next piece at a token boundary, so that both pieces split a repetitive text at the same places.
            earlier = _between(piece, start, stop - _OVERLAP)
            cut = int(earlier[-1, 0]) if len(earlier) else start
            following = self._located(cut, stop + _PIECE)
            low, high = stop - 3 * _OVERLAP // 4, stop - _OVERLAP // 4
            shared = _between(piece, low, high)
            if len(shared[:, 1].unique()) > 1 and torch.equal(shared, _between(following, low, high)):
                yield _between(piece, done, low)[:, 1].clone()
                start, stop, done, piece = cut, stop + _PIECE, low, following
            else:
                stop += stop - start
                piece = self._located(start, stop)
        yield piece[piece[:, 0] >= done, 1]


def _between(located: Tensor, low: int, high: int) -> Tensor:
    return located[(low <= located[:, 0]) & (located[:, 0] < high)]
