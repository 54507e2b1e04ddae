"""What the two ways of running a model have in common: a cache that holds the start of one sequence."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

# A prompt runs in chunks of this many tokens, which bounds the memory of its activations. More would gain little.
CHUNK = 256


class Runner(ABC):
    """Each method takes the whole sequence, whose first `length` tokens must be those in the cache."""

    def __init__(self, model: Any) -> None:
        self.length, self.chunk = 0, CHUNK
        # LongRoPE turns every key by other angles once the sequence is longer than this.
        rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
        is_longrope = rope.get("rope_type") == "longrope"
        self.short_length: int | None = rope["original_max_position_embeddings"] if is_longrope else None
        self.is_long = False
        self.is_causal = True  # whether what it caches for a token depends only on the tokens before

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The bytes that the cached tokens take."""

    @abstractmethod
    def _crop(self, count: int) -> bool:
        """Drop the last `count` tokens, which are not all, and return whether the cache could do that."""

    @abstractmethod
    def _clear(self) -> None: ...

    @abstractmethod
    def _forward(self, tokens: Sequence[int], end: int, wanted: int) -> Tensor | None:
        """Run the tokens from `length` to `end`. Returns the logits of the last `wanted`: none, one or all."""

    def follow_weights(self) -> None:  # noqa: B027
        """Called before each use if the model is someone else's, who may have moved its weights."""

    def _chunk_end(self, total: int) -> int:
        return min(self.length + self.chunk, total)

    def truncate(self, length: int) -> None:
        """Keep at most `length` tokens. A sliding window or a recurrent state may leave no choice but to keep none."""
        if 0 < length < self.length and self._crop(self.length - length):
            self.length = length
        elif length < self.length or not length:
            self._clear()
            self.length = 0

    def _chunks(self, tokens: Sequence[int], wants_all: bool) -> Iterator[Tensor]:
        total = len(tokens)
        if self.short_length is not None and self.is_long != (total > self.short_length):
            self.is_long = not self.is_long
            self.truncate(0)
        while self.length < total:
            end = self._chunk_end(total)
            try:
                logits = self._forward(tokens, end, end - self.length if wants_all else int(end == total))
            except BaseException:  # after Ctrl-C, for example, only some layers may have the new tokens
                self.truncate(0)
                raise
            self.length = end
            if logits is not None:
                yield logits

    def next_logits(self, tokens: Sequence[int]) -> Tensor:
        """The float32 logits of the token that follows, [1, vocabulary]. The next call may overwrite them."""
        (logits,) = self._chunks(tokens, wants_all=False)
        return logits

    def all_logits(self, tokens: Sequence[int]) -> Iterator[Tensor]:
        """The float32 logits that follow each token, from an empty cache and a chunk at a time."""
        self.truncate(0)
        return self._chunks(tokens, wants_all=True)
