"""Greedy generation with a causal language model of transformers, and its timing."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import LogitsProcessorList, TextStreamer

from ... import _torch
from ..._checkpoint.entries import Checkpoint
from ..._formats import Format
from ..hf.defaults import standard_defaults
from ..quantize.activations import round_inputs
from . import decoder, scope
from .joining import join_projections


def best_dtype(checkpoint: Checkpoint) -> torch.dtype | None:
    """The dtype for activations, or None to use the checkpoint's. A GGUF file does not name one.

    Matmuls with quantized weights are fastest in bfloat16. Dense ones are so only if the CPU has bfloat16 instructions.
    """
    balance = sum(entry.numel if entry.layout else -entry.numel for entry in checkpoint.entries.values())
    is_faster = balance > 0 or _torch.cpu_has("avx512_bf16")
    return torch.bfloat16 if checkpoint.convention == "gguf" and is_faster else None


def check_generates_text(source: str, model: Any) -> None:
    """Models of speech and of images have a `generate` too, which takes or gives something other than token ids."""
    takes_text = model.main_input_name == "input_ids"
    if not (model.can_generate() and takes_text and model.get_output_embeddings() is not None):
        raise ValueError(
            f"{source}: {type(model).__name__} does not generate text from text; use a causal language model"
        )


def prepare(model: Any, activations: Format | None, is_sharded: bool = False) -> None:
    """Optimize a quantized model for generation, in place. Afterwards it is fit for nothing else."""
    if activations is not None:
        round_inputs(model, activations)
    if not is_sharded:
        join_projections(model)


class Timing(NamedTuple):
    tokens: int
    first_token_seconds: float
    tokens_per_second: float | None  # excludes the first token, whose time includes the prefill


@standard_defaults()
def encode_prompt(tokenizer: Any, prompt: str) -> torch.Tensor:
    """Token ids of shape [1, n], through the chat template if there is one."""
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        encoded = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
    else:
        encoded = tokenizer(prompt, return_tensors="pt")
    if encoded["input_ids"].numel() == 0:
        raise ValueError(
            f"the prompt {prompt!r} has no tokens; give some text, and check that the model has a tokenizer"
        )
    return encoded["input_ids"]


class NoTokenError(ValueError):
    """The scores of a step single out no token, and argmax would answer with token 0."""


def _check_logits(model: Any, logits: torch.Tensor) -> None:
    """Models mask tokens with -inf, so only the largest logit has to be finite. Any NaN makes it NaN."""
    if math.isfinite(logits.amax()):
        return
    if model.dtype == torch.float16:
        raise NoTokenError(
            "the model's logits hold NaN or Inf, most likely because its activations overflow float16; "
            "use --dtype bfloat16 or --dtype float32"
        )
    raise NoTokenError(
        "the model's logits hold NaN or Inf; check that the checkpoint's weights are finite, "
        "and that they and the activations fit the range of their formats"
    )


def _check_scores(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """Raise if every token is masked. This is the last logits processor, and the others may leave inf or one token."""
    if not float(scores.amax()) > -math.inf:
        raise NoTokenError(
            "the model's generation settings leave no token to choose; "
            "check suppress_tokens, bad_words_ids and the penalties in its generation_config.json"
        )
    return scores


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, emit: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.emit = emit
        self.times: list[float] = []  # of the prompt, and then of each token

    def put(self, value: torch.Tensor) -> None:
        self.times += [time.perf_counter()] * (value.numel() if self.times else 1)  # a step may give several tokens
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.emit(text)


def _decode(
    streamer: _Streamer,
    length: int,
    model: Any,
    ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    **unused: Any,
) -> torch.Tensor:
    """The decoding loop that `model.generate` calls, once it has built the processors and stopping criteria."""
    step, new = decoder.Decoder(model, length), ids[0]
    while True:
        _check_logits(model, logits := step(new))
        scores = logits_processor(ids, logits)
        best = scores.numpy().argmax()  # many times faster than torch's
        new = torch.tensor([best], dtype=ids.dtype, device=ids.device)
        ids = torch.cat([ids, new[None]], 1)
        streamer.put(new)
        if stopping_criteria(ids, scores):
            streamer.end()
            return ids


@standard_defaults()
def generate(
    model: Any, tokenizer: Any, ids: torch.Tensor, max_new_tokens: int, emit: Callable[[str], None], **options: Any
) -> Timing:
    """Decode greedily, and pass the text to `emit` as it comes. Stops at the end of the model's context.

    Raises `NoTokenError` at the first step whose logits are not finite. All ranks get the same logits, so all raise.
    """
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or ids.shape[1] + max_new_tokens
    if ids.shape[1] >= context:
        raise ValueError(f"the prompt has {ids.shape[1]} tokens but the model's context is {context}; shorten it")
    streamer, length = _Streamer(tokenizer, emit), min(ids.shape[1] + max_new_tokens, context)
    is_sharded = torch.distributed.is_initialized()
    with ExitStack() as cleanup:
        if not is_sharded and scope.suits(model, length, **options):
            options["custom_generate"] = partial(_decode, streamer, length)
        else:
            options["tokenizer"] = tokenizer  # for stop strings
            # A logits processor would come too late, since the model's own ones can turn NaN into numbers.
            hook = model.register_forward_hook(lambda _, args, output: _check_logits(model, output.logits[:, -1]))
            cleanup.enter_context(hook)
        # DTensor cannot make views of parameters under inference_mode.
        cleanup.enter_context(torch.no_grad() if is_sharded else torch.inference_mode())
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=length - ids.shape[1],
            do_sample=False,
            num_beams=1,
            streamer=streamer,
            logits_processor=LogitsProcessorList([_check_scores]),
            **options,
        )
    start, first, *rest = streamer.times
    seconds = streamer.times[-1] - first
    return Timing(1 + len(rest), first - start, len(rest) / seconds if seconds else None)
