"""What each format costs a language model, against the model as its checkpoint has it."""

import math
import re
import statistics
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._checkpoint.entries import Checkpoint
from ..._checkpoint.safetensors.settings import model_dtype
from ..api import quantize_model
from ..generate import engine
from ..hf import loading
from ..hf.defaults import standard_defaults
from ..quantize.summary import Summary
from ..weights import parameter_bytes

ORIGINAL = "original"
_RUNS_PER_WINDOW = 4  # neighbouring tokens are not independent, so the standard error is that of the means of runs
_SPEED_TOKENS = 24


class Score(NamedTuple):
    format: str
    bits_per_weight: float  # of the weights that were quantized, or for the original of all
    bytes: int
    kl: float
    kl_standard_error: float
    perplexity: float
    top1_agreement: float
    tokens_per_second: float | None
    layer_errors: dict[str, float]  # the relative L2 error of each layer's weights


def _log_probabilities(model: Any, window: Tensor) -> Iterator[Tensor]:
    """The model's log probabilities for each token but the first, in `_RUNS_PER_WINDOW` consecutive runs."""
    with torch.inference_mode():
        logits = model(window, use_cache=False).logits[0, :-1]
    return (run.float().log_softmax(-1) for run in logits.tensor_split(_RUNS_PER_WINDOW))


@standard_defaults()
def quality(
    model: Any, windows: Sequence[Tensor], original: Any, is_original: bool
) -> tuple[float, float, float, float]:
    """The KL divergence from the original model, its standard error, the perplexity and the top-1 agreement.

    `original` is a scratch file for the original's log probabilities, which would not fit in memory for a large
    vocabulary. It is written if `is_original`, and read otherwise. Every figure is NaN if the model's logits are not
    finite, apart from the -inf with which it may mask tokens.
    """
    original.seek(0)
    divergences, counts, surprise, agreeing = [], [], 0.0, 0
    for window in windows:
        for ours, targets in zip(
            _log_probabilities(model, window), window[0, 1:].tensor_split(_RUNS_PER_WINDOW), strict=True
        ):
            if ours.amax().isnan():  # log_softmax turns inf into NaN too
                return math.nan, math.nan, math.nan, math.nan
            if is_original:
                original.write((theirs := ours).numpy().data)
            else:
                original.readinto((theirs := torch.empty_like(ours)).numpy().data)
            surprise -= float(ours.gather(1, targets[:, None]).sum())
            agreeing += int((ours.argmax(1) == theirs.argmax(1)).sum())
            terms = (theirs - ours).mul_(theirs.exp()).masked_fill_(theirs == -math.inf, 0)
            divergences.append(float(terms.sum(1).mean()))
            counts.append(len(ours))
    error = float(np.std(divergences, ddof=1)) / math.sqrt(len(divergences))
    perplexity = float(torch.tensor(surprise / sum(counts), dtype=torch.float64, device="cpu").exp())
    return float(np.average(divergences, weights=counts)), error, perplexity, agreeing / sum(counts)


def _layer_errors(summary: Summary) -> dict[str, float]:
    """The root mean square over each numbered layer's weights."""
    layers = defaultdict(list)
    for weight in summary.weights:
        if weight.error is not None and (match := re.match(r".*?\.\d+(?=\.)", weight.name)):
            layers[match[0]].append(weight.error**2)
    return {name: math.sqrt(statistics.fmean(errors)) for name, errors in layers.items()}


def _speed(model: Any, tokenizer: Any, window: Tensor, name: str) -> float | None:
    engine.prepare(model, None)
    prompt = window[:, : max(min(window.shape[1] // 4, 16), 1)]
    try:
        timing = engine.generate(
            model, tokenizer, prompt, _SPEED_TOKENS, lambda text: None, min_new_tokens=_SPEED_TOKENS
        )
    except engine.NoTokenError as error:
        warnings.warn(f"{name} has no speed, because `blocktensor generate` would fail: {error}", stacklevel=1)
        return None
    return timing.tokens_per_second


def evaluate(
    checkpoint: Checkpoint, tokenizer: Any, windows: Sequence[Tensor], formats: Sequence[str], **options: Any
) -> Iterator[Score]:
    """The original, and then each format with these options of `quantize_model`.

    Quality is measured in float32, and size and speed in the dtype that `generate` uses.
    """
    dtype = engine.best_dtype(checkpoint) or model_dtype(checkpoint.config) or torch.float32
    with tempfile.TemporaryFile() as original:
        for index, name in enumerate([ORIGINAL, *formats]):
            model = loading.model_from(checkpoint, torch.float32)
            summary = quantize_model(model, name, **options) if index else Summary((), 0, 0)
            figures = quality(model, windows, original, is_original=not index)
            if is_broken := math.isnan(figures[0]):
                if not index:
                    raise ValueError(
                        f"{checkpoint.path}: the model's logits hold NaN or Inf in float32, before any quantizing; "
                        "check that the checkpoint's weights are finite"
                    )
                warnings.warn(
                    f"{name} has no figures, because the model's logits hold NaN or Inf in it; "
                    "use a format with a wider range, or --skip the weights that exceed it",
                    stacklevel=1,
                )
            torch.nn.Module.to(model, dtype)  # transformers refuses this for what it loaded as quantized
            size, rows = parameter_bytes(model), [row for row in summary.weights if row.format]
            counted = sum(math.prod(row.shape) for row in rows) or sum(each.numel() for each in model.parameters())
            bits = 8 * (sum(row.bytes_after for row in rows) or size) / counted
            speed = None if is_broken else _speed(model, tokenizer, windows[0], name)
            yield Score(name, bits, size, *figures, speed, _layer_errors(summary))
            del model
