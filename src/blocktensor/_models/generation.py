"""Greedy generation with a causal language model of transformers, and its timing."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import TextStreamer

from .. import _torch
from .._checkpoint.entries import Checkpoint
from .._formats import Format
from . import decoder
from .activations import round_inputs
from .joining import join_projections


def best_dtype(checkpoint: Checkpoint) -> torch.dtype | None:
    """For activations, or None for the checkpoint's. GGUF has none.

    Quantized weights multiply fastest in bfloat16, and dense ones only where the processor has instructions for it.
    """
    balance = sum(entry.numel if entry.layout else -entry.numel for entry in checkpoint.entries.values())
    is_faster = balance > 0 or _torch.cpu_has("avx512_bf16")
    return torch.bfloat16 if checkpoint.convention == "gguf" and is_faster else None


def prepare(model: Any, activations: Format | None, is_sharded: bool = False) -> None:
    """Make a quantized model ready to generate, and good for nothing else."""
    if activations is not None:
        round_inputs(model, activations)
    if not is_sharded:
        join_projections(model)


class Timing(NamedTuple):
    tokens: int
    first_token_seconds: float
    tokens_per_second: float | None  # after the first token, which also pays for the prompt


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


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, emit: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.emit = emit
        self.times: list[float] = []  # of the prompt, and then of each token

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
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
    """The loop of `model.generate`, which has made the processors and criteria that the model's settings ask for."""
    step, new = decoder.Decoder(model, length), ids[0]
    while True:
        scores = logits_processor(ids, step(new))
        new = torch.tensor([scores.numpy().argmax()])  # many times faster than torch's
        ids = torch.cat([ids, new[None]], 1)
        streamer.put(new)
        if stopping_criteria(ids, scores):
            streamer.end()
            return ids


def generate(
    model: Any, tokenizer: Any, ids: torch.Tensor, max_new_tokens: int, emit: Callable[[str], None], **options: Any
) -> Timing:
    """Decode greedily, and pass the text to `emit` as it comes. Stops at the end of the model's context."""
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or ids.shape[1] + max_new_tokens
    if ids.shape[1] >= context:
        raise ValueError(f"the prompt has {ids.shape[1]} tokens but the model's context is {context}; shorten it")
    streamer, length = _Streamer(tokenizer, emit), min(ids.shape[1] + max_new_tokens, context)
    is_sharded = torch.distributed.is_initialized()
    if not is_sharded and decoder.suits(model, length):
        options["custom_generate"] = partial(_decode, streamer, length)
    # DTensor cannot make views of parameters under inference_mode.
    with torch.no_grad() if is_sharded else torch.inference_mode():
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=length - ids.shape[1],
            do_sample=False,
            num_beams=1,
            streamer=streamer,
            **options,
        )
    start, first, *rest = streamer.times
    return Timing(1 + len(rest), first - start, len(rest) / (rest[-1] - first) if rest else None)
