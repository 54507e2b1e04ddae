"""`Generator`: one sequence of a language model, with its KV cache."""

import math
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._checkpoint.errors import raised_by
from ..._checkpoint.reader import open_model
from ..._formats import Format, get_format
from ..._kernels import backend_info
from ..cache.store import parse_formats
from ..hf import loading
from ..quantize.activations import round_inputs
from ..weights import is_pretrained_model
from . import scope, text
from .fallback import Fallback
from .preparing import best_dtype, check_generates_text, checked_device, prepare, twin_of
from .rules import Rules, rules_for
from .runner import Runner
from .sampling import Sampling, Scores, check_number


class NoTokenError(ValueError):
    """The scores of a step single out no token, and argmax would answer with token 0."""


class Timing(NamedTuple):
    tokens: int
    first_token_seconds: float
    tokens_per_second: float | None  # excludes the first token, whose time includes the prefill

    @classmethod
    def of(cls, times: Sequence[float]) -> "Timing":
        """From the time of the start, and then that of each token."""
        start, first, *rest = times
        seconds = times[-1] - first
        return cls(1 + len(rest), first - start, len(rest) / seconds if seconds else None)


def runner_for(model: Any, cache: str | None) -> Runner:
    """The fast decoder if it gives what the model's own forward pass does, and otherwise that."""
    instruction_set = backend_info().instruction_set if scope.suits(model) else None
    if instruction_set is None:
        return Fallback(model, cache)
    from .decoder import Decoder  # this needs the C++ extension

    return Decoder(model, instruction_set, cache)


class Generator:
    """Generates text from a language model, one sequence at a time, and keeps its KV cache between calls.

    The GGUF families run in C++ on a CPU, and any other model or device through transformers. See docs/generation.md.

    Args:
        source: A folder, a GGUF file, a name on the Hugging Face hub, or a transformers model. A model is left as it
            is, and shares its weights with the generator. If you change it later, call `reset`.
        tokenizer: A transformers tokenizer. The default is the one in the model's files.
        cache: The format of the KV cache, such as "q8_0", or one for keys and one for values, as in "q8_0,q4_0". The
            default is the model's dtype.
        activations: A format to which the inputs of quantized layers are quantized. "q8_0" selects integer matmuls.
        device: Where the model runs. The default is the CPU, or the device of a given model.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | torch.nn.Module,
        *,
        tokenizer: Any = None,
        cache: str | None = None,
        activations: str | Format | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        op = "Generator"
        self._activations = None if activations is None else get_format(op, activations)
        self._device = None if device is None else checked_device(op, device)
        if cache is not None:
            parse_formats(op, cache)
        if tokenizer is not None and not hasattr(tokenizer, "apply_chat_template"):
            raise TypeError(f"{op}: the tokenizer is a {type(tokenizer).__name__}; pass one of transformers")
        self._cache, self._tokenizer, self._given = cache, tokenizer, None
        self._tokens: list[int] = []  # the sequence; the cache holds all of it, unless a call has failed
        # The C++ steps run without the GIL, so a second thread could otherwise free the cache under them.
        self._lock = threading.RLock()
        self._edits = 0  # lets a paused stream notice that another call has changed the sequence
        self._times: list[float] = []  # of the latest stream: its start, and then each token
        if isinstance(source, (str, os.PathLike)):
            self._load(source)
        elif is_pretrained_model(model := getattr(source, "get_base_model", lambda: source)()):
            if getattr(getattr(source, "active_peft_config", None), "is_prompt_learning", False):
                raise ValueError(f"{op}: a learned prompt lies outside the model; use its own generate method")
            check_generates_text(op, model)
            self._given = model
            self._adopt(model)
        else:
            raise TypeError(f"{op}: got a {type(source).__name__}; pass a path, a hub name or a transformers model")

    def _load(self, path: str | os.PathLike[str]) -> None:
        with raised_by("Generator"):
            checkpoint = open_model(path)
            check_generates_text("Generator", loading.skeleton(checkpoint))
            model = loading.model_from(checkpoint, best_dtype(checkpoint))
        prepare(model, self._activations, self._device)
        self._start(model)

    def _adopt(self, model: Any) -> None:
        is_moved = self._device not in (None, model.device)
        if is_moved or self._activations or any(module.training for module in model.modules()):
            model = twin_of(model)
            if is_moved:
                torch.nn.Module.to(model, self._device)  # transformers refuses this for some quantized models
            if self._activations:
                round_inputs(model, self._activations)
        self._start(model)

    def _start(self, model: Any) -> None:
        self._model, config = model, model.config.get_text_config()
        self._mesh = next((each.device_mesh for each in model.parameters() if hasattr(each, "device_mesh")), None)
        self._context = getattr(config, "max_position_embeddings", None) or math.inf
        self._vocabulary = model.get_input_embeddings().weight.shape[0]
        with self._without_gradients():
            self._runner = runner_for(model, self._cache)

    def _without_gradients(self) -> AbstractContextManager[Any]:
        # DTensor cannot make views of parameters under inference_mode.
        return torch.inference_mode() if self._mesh is None else torch.no_grad()

    @property
    def tokenizer(self) -> Any:
        """The tokenizer that was given, or else the one in the model's files, which is loaded on first use."""
        if self._tokenizer is None:
            if not self._model.name_or_path:
                raise ValueError("Generator: the model came from no files, so it has no tokenizer; pass tokenizer=")
            with raised_by("Generator"):
                self._tokenizer = loading.tokenizer_from(open_model(self._model.name_or_path))
        return self._tokenizer

    @property
    def cache_nbytes(self) -> int:
        """The bytes that the cached tokens take."""
        return self._runner.nbytes

    def reset(self) -> None:
        """Forget all tokens, and take up any change to a given model."""
        with self._lock:
            self._tokens, self._edits = [], self._edits + 1
            if self._given is not None:
                return self._adopt(self._given)
            with self._without_gradients():
                self._runner.truncate(0)

    def feed(self, ids: Sequence[int] | Tensor) -> Tensor:
        """Append a list or a vector of token ids to the sequence.

        Returns:
            The float32 logits of the next token, of shape [vocabulary].
        """
        op = "Generator.feed"
        if self._model.config.is_encoder_decoder:
            raise ValueError(f"{op}: {type(self._model).__name__} has an encoder, and continues no text; use stream")
        new = text.checked_ids(op, ids, self._vocabulary)
        if (length := len(self._tokens) + len(new)) > self._context:
            raise ValueError(
                f"{op}: that makes {length} tokens, but the model's context is {self._context}; call reset"
            )
        with self._lock:
            with self._without_gradients():
                logits = self._next_logits(new)
            return logits[0].clone()

    def _next_logits(self, new: list[int]) -> Tensor:
        if self._given is not None:
            self._runner.follow_weights()
        self._edits += 1
        self._tokens += new
        try:
            return self._runner.next_logits(self._tokens)
        except BaseException:
            del self._tokens[-len(new) :]
            raise

    def stream(
        self,
        prompt_or_messages: str | Sequence[Mapping[str, Any]] | Sequence[int] | Tensor,
        *,
        max_new_tokens: int = 128,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[str]:
        """Return an iterator over the pieces of the answer, which is computed as they are taken.

        The prompt replaces the sequence, and the cache is kept for as many tokens as both begin with. So for a chat,
        pass the whole conversation each time. The model's generation config gives the end tokens, the stop strings and
        any penalties, but not the sampling. The answer also ends with the model's context.

        Args:
            prompt_or_messages: Text or token ids to continue, or messages for the chat template, each a dict with a
                "role" and a "content".
            max_new_tokens: The longest answer.
            temperature: Divides the logits. 0 is greedy, which is the default unless one of the next three is given.
            top_k: Sample from this many of the likeliest tokens. 0 is all.
            top_p: Sample from the fewest tokens whose probabilities add up to this.
            min_p: Sample from the tokens that have at least this share of the largest probability.
            seed: Makes the sample repeatable. By default it is drawn from torch's generator.
        """
        op, sampling = "Generator.stream", Sampling(temperature, top_k, top_p, min_p, seed)
        sampling.check(op)
        check_number(op, "max_new_tokens", max_new_tokens, Integral, 1)
        tokenizer, prompt = self.tokenizer, prompt_or_messages
        if isinstance(prompt, str) or text.is_conversation(prompt):
            prompt = text.encode(op, tokenizer, prompt)
        tokens = self._answer(op, text.checked_ids(op, prompt, self._vocabulary), max_new_tokens, sampling)
        return text.pieces(tokenizer, tokens)

    def _answer(self, op: str, prompt: list[int], count: int, sampling: Sampling, **options: Any) -> Iterator[int]:
        """The tokens of the answer. `options` replace settings of the generation config."""
        if len(prompt) >= self._context:
            raise ValueError(
                f"{op}: the prompt has {len(prompt)} tokens but the model's context is {self._context}; shorten it"
            )
        count, config = int(min(count, self._context - len(prompt))), self._model.generation_config
        tokenizer = self.tokenizer if config.stop_strings or config.token_healing else None
        with self._without_gradients():
            rules = rules_for(self._model, tokenizer, prompt, count, options)
        random = None if sampling.is_greedy else np.random.default_rng(self._seed(sampling.seed))
        return self._decode(rules, count, sampling, random)

    def _seed(self, given: int | None) -> int:
        if given is not None:
            return given
        seed = torch.randint(2**62, (), dtype=torch.int64, device="cpu")
        if self._mesh is not None:  # all ranks must choose the same tokens
            seed = seed.to(self._mesh.device_type)
            torch.distributed.broadcast(seed, group=self._mesh.get_group(), group_src=0)
        return int(seed)

    def _rewind(self, sequence: list[int], rules: Rules) -> list[int]:
        """Keep what the cache shares with `sequence`, and return the rest, which is at least one token."""
        pairs = zip(self._tokens, sequence[:-1], strict=False)
        shared = next(
            (i for i, (old, new) in enumerate(pairs) if old != new), min(len(self._tokens), len(sequence) - 1)
        )
        if isinstance(self._runner, Fallback) and rules.encoded:
            self._runner.encoded = rules.encoded
        if rules.encoded or not self._runner.is_causal:
            shared = 0
        self._runner.truncate(shared)
        del self._tokens[shared:]
        return sequence[shared:]

    def _decode(
        self, rules: Rules, count: int, sampling: Sampling, random: np.random.Generator | None
    ) -> Iterator[int]:
        sequence, edits = list(rules.start), None
        times = self._times = [time.perf_counter()]
        ids = torch.tensor([sequence], dtype=torch.int64, device=self._model.device)
        for _ in range(count):
            # This is entered for each token, since the caller runs in between.
            with self._lock, self._without_gradients():
                logits = self._next_logits(sequence[-1:] if edits == self._edits else self._rewind(sequence, rules))
                edits, scores = self._edits, logits[0].cpu().numpy()
                token = self._best(scores)
                if rules.processors:
                    scores = rules.processors(ids, logits)[0].cpu().numpy()
                    token = _best_allowed(scores)
                sequence.append(token := token if random is None else sampling.draw(scores, random))
                if rules.processors or rules.criteria:
                    ids = torch.cat([ids, ids.new_full((1, 1), token)], 1)
                is_last = token in rules.end_tokens or any(criterion(ids, logits) for criterion in rules.criteria)
            times.append(time.perf_counter())
            yield token
            if is_last:
                return

    def _best(self, logits: Scores) -> int:
        """Models mask tokens with -inf, so only the largest logit has to be finite. argmax finds any NaN."""
        if math.isfinite(logits[best := int(logits.argmax())]):
            return best
        if self._model.dtype == torch.float16:
            raise NoTokenError(
                "the model's logits hold NaN or Inf, most likely because its activations overflow float16; "
                "use --dtype bfloat16 or --dtype float32, or in Python convert the model to one of those"
            )
        raise NoTokenError(
            "the model's logits hold NaN or Inf; check that the checkpoint's weights are finite, "
            "and that they and the activations fit the range of their formats"
        )


def _best_allowed(scores: Scores) -> int:
    """Logits processors may leave inf or a single token, but must leave one."""
    if not scores[best := int(scores.argmax())] > -math.inf:
        raise NoTokenError(
            "the model's generation settings leave no token to choose; "
            "check suppress_tokens, bad_words_ids and the penalties in its generation_config.json"
        )
    return best


def owning(model: Any, tokenizer: Any, cache: str | None) -> Generator:
    """A generator for a model that nothing else will change, so that it need not watch the weights."""
    generator = Generator(model, tokenizer=tokenizer, cache=cache)
    generator._given = None
    return generator


def last_timing(generator: Generator) -> Timing:
    """That of the generator's latest answer."""
    return Timing.of(generator._times)


def timed_answer(generator: Generator, prompt: list[int], count: int) -> Timing:
    """Decode `count` tokens greedily, past any end token, without turning them into text."""
    for _ in generator._answer("Generator", prompt, count, Sampling(), eos_token_id=None):
        pass
    return last_timing(generator)
