"""What each format or file costs a language model, against the model as its checkpoint has it."""

import math
import re
import statistics
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._checkpoint.entries import Checkpoint
from ..._checkpoint.files.progress import Bar
from ..._checkpoint.safetensors.settings import model_dtype
from ..api import quantize_model
from ..generate import engine
from ..generate.preparing import best_dtype, prepare
from ..hf import loading
from ..hf.defaults import standard_defaults
from ..quantize.samples import with_own_samples
from ..quantize.summary import Summary
from ..weights import parameter_bytes
from .others import stored_size, summary_against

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


@standard_defaults()
@torch.inference_mode()
def quality(
    model: Any, windows: Sequence[Tensor], original: Any, is_original: bool, cache: str | None = None
) -> tuple[float, float, float, float]:
    """The KL divergence from the original model, its standard error, the perplexity and the top-1 agreement.

    `original` is a scratch file for the original's log probabilities, which would not fit in memory for a large
    vocabulary. It is written if `is_original`, and read otherwise. Every figure is NaN if the model's logits are not
    finite, apart from the -inf with which it may mask tokens.
    """
    original.seek(0)
    runs: list[Tensor] = []
    runner, surprise, agreeing = engine.runner_for(model, cache), 0.0, 0
    for window in windows:
        divergences, targets = [], window[0, 1:]
        for logits in runner.all_logits(window[0, :-1].tolist()):
            ours = logits.log_softmax(-1).cpu()
            if ours.amax().isnan():  # log_softmax turns inf into NaN too
                return math.nan, math.nan, math.nan, math.nan
            if is_original:
                original.write((theirs := ours).numpy().data)
            else:
                original.readinto((theirs := torch.empty_like(ours)).numpy().data)
            surprise -= float(ours.gather(1, targets[: len(ours), None]).sum())
            agreeing += int((ours.argmax(1) == theirs.argmax(1)).sum())
            divergences.append((theirs - ours).mul_(theirs.exp()).masked_fill_(theirs == -math.inf, 0).sum(1))
            targets = targets[len(ours) :]
        runs += torch.cat(divergences).tensor_split(_RUNS_PER_WINDOW)
    means, counts = [float(run.mean()) for run in runs], [len(run) for run in runs]
    error = float(np.std(means, ddof=1)) / math.sqrt(len(means))
    perplexity = float(torch.tensor(surprise / sum(counts), dtype=torch.float64, device="cpu").exp())
    return float(np.average(means, weights=counts)), error, perplexity, agreeing / sum(counts)


def _layer_errors(summary: Summary) -> dict[str, float]:
    """The root mean square over each numbered layer's weights."""
    layers = defaultdict(list)
    for weight in summary.weights:
        if weight.error is not None and (match := re.match(r".*?\.\d+(?=\.)", weight.name)):
            layers[match[0]].append(weight.error**2)
    return {name: math.sqrt(statistics.fmean(errors)) for name, errors in layers.items()}


def _speed(model: Any, tokenizer: Any, window: Tensor, name: str, cache: str | None) -> float | None:
    prepare(model, None)
    prompt = window[0, : max(min(window.shape[1] // 4, 16), 1)].tolist()
    try:
        timing = engine.timed_answer(engine.owning(model, tokenizer, cache), prompt, _SPEED_TOKENS)
    except engine.NoTokenError as error:
        warnings.warn(f"{name} has no speed, because `blocktensor generate` would fail: {error}", stacklevel=1)
        return None
    return timing.tokens_per_second


def evaluate(
    checkpoint: Checkpoint,
    tokenizer: Any,
    windows: Sequence[Tensor],
    formats: Sequence[str],
    others: Mapping[str, Checkpoint],
    cache: str | None,
    device: torch.device,
    calibration: Sequence[Tensor] | None,
    **options: Any,
) -> Iterator[Score]:
    """The original, each format with these options of `quantize_model`, and each of the other checkpoints.

    All but the original have this KV cache. If there is nothing else to measure, the original weights get it too.
    Quality is measured in float32, and size and speed in the dtype that `generate` uses. `calibration` has the windows
    of a text, or none if the model's own samples are to serve alone.
    """
    rows: list[tuple[str, Checkpoint, str | None]] = [(fmt, checkpoint, fmt) for fmt in formats]
    rows += [(name, other, None) for name, other in others.items()]
    rows = [(ORIGINAL, checkpoint, None), *(rows or [(f"{cache} cache", checkpoint, None)])]
    with tempfile.TemporaryFile() as original:
        for index, (name, source, fmt) in enumerate(rows):
            model, own_cache = loading.model_from(source, torch.float32), cache if index else None
            if index == 1 and fmt and calibration is not None:
                calibration = with_own_samples("--calibration", model, calibration, Bar)
            summary = quantize_model(model, fmt, calibration=calibration, **options) if fmt else Summary((), 0, 0)
            if source is not checkpoint:
                summary = summary_against(model, loading.model_from(checkpoint))
            torch.nn.Module.to(model, device)
            figures = quality(model, windows, original, not index, own_cache)
            if is_broken := math.isnan(figures[0]):
                _report_overflow(name, checkpoint, is_original=not index, is_ours=source is checkpoint)
            dtype = best_dtype(source) or model_dtype(source.config) or torch.float32
            torch.nn.Module.to(model, dtype)  # transformers refuses this for what it loaded as quantized
            size, bits = _size(model, summary) if source is checkpoint else stored_size(source)
            speed = None if is_broken else _speed(model, tokenizer, windows[0], name, own_cache)
            yield Score(name, bits, size, *figures, speed, _layer_errors(summary))
            del model


def _size(model: Any, summary: Summary) -> tuple[int, float]:
    """The bytes of the parameters, and the bits per quantized weight."""
    size, rows = parameter_bytes(model), [row for row in summary.weights if row.format]
    counted = sum(math.prod(row.shape) for row in rows) or sum(each.numel() for each in model.parameters())
    return size, 8 * (sum(row.bytes_after for row in rows) or size) / counted


def _report_overflow(name: str, checkpoint: Checkpoint, is_original: bool, is_ours: bool) -> None:
    if is_original:
        raise ValueError(
            f"{checkpoint.path}: the model's logits hold NaN or Inf in float32, before any quantizing; "
            "check that the checkpoint's weights are finite"
        )
    way_out = "use a format with a wider range, or --skip the weights that exceed it" if is_ours else "check the file"
    warnings.warn(f"{name} has no figures, because the model's logits hold NaN or Inf in it; {way_out}", stacklevel=1)
