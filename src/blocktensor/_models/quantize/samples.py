"""The inputs that a model is calibrated on, and the probe of its outputs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from ... import _torch
from ..weights import is_pretrained_model
from .curvature import in_pieces
from .observer import Observer

# Each sample is a tensor, or a tuple, list or dict of the model's arguments. A lone tensor or dict is one sample.
Samples = Iterable[object]

USE_FLOAT32 = "or use a float32 model, which `blocktensor convert --dtype float32` makes of a checkpoint"
_OWN_TEXTS, _OWN_LENGTH, _OWN_BATCH = 128, 128, 4
_STATES = ("cache", "state")  # what transformers' models call their cache


class Call(NamedTuple):
    args: Sequence[Any]
    kwargs: dict[str, Any]


def calls_of(op: str, model: Any, samples: Samples) -> list[Call]:
    if not isinstance(samples, Iterable):
        raise TypeError(
            f"{op}: calibration is a {type(samples).__name__}; pass a list of inputs, or a text file's path"
        )
    # Each layer runs twice, so a KV cache would be filled twice.
    has_cache = is_pretrained_model(model) and hasattr(model.config.get_text_config(), "use_cache")
    fixed = {"use_cache": False} if has_cache else {}
    calls = [
        Call((), {**sample, **fixed})
        if isinstance(sample, Mapping)
        else Call(sample if isinstance(sample, (tuple, list)) else (sample,), fixed)
        for sample in ([samples] if isinstance(samples, (Tensor, Mapping)) else samples)
    ]
    if not calls or any(isinstance(arg, str) for args, _ in calls for arg in args):
        raise ValueError(f"{op}: calibration holds no inputs; pass tensors such as token ids, or a text file's path")
    return calls


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    with ExitStack() as cleanup:
        for module in model.modules():
            cleanup.callback(setattr, module, "training", module.training)
        model.eval()
        yield


def probes_of(output: Any, generator: torch.Generator) -> list[tuple[Tensor, Tensor]]:
    """The model's outputs, each with a random gradient whose covariance is the Hessian of the distance between outputs.

    That distance is the KL divergence for `logits`, and otherwise the squared error.
    """

    def signs(like: Tensor) -> Tensor:
        bits = torch.randint(2, like.shape, generator=generator, dtype=torch.int8, device="cpu")
        return bits.mul_(2).sub_(1).to(like.device)

    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    if isinstance(logits, Tensor) and logits.requires_grad and logits.ndim and logits.shape[-1] > 1:
        rows = logits.detach().reshape(-1, logits.shape[-1])
        probe, pieces = torch.empty_like(rows), in_pieces(rows)
        # Drawing a sign for each logit would take longer than the head does. One per token keeps pieces uncorrelated.
        shared = signs(pieces[0]).float()
        for piece, out in zip(pieces, in_pieces(probe), strict=True):
            chances = piece.softmax(-1, dtype=torch.float32)
            noise = chances.sqrt().mul_(shared[: len(piece)]).mul_(signs(piece[:, :1]))
            out.copy_(noise.addcmul_(chances, noise.sum(-1, keepdim=True), value=-1))
        return [(logits, probe.reshape(logits.shape))]
    return [(each, signs(each).to(each.dtype)) for each in _torch.tensors_in(output) if each.requires_grad]


def asks_for_own(path: object) -> bool:
    """In place of a text file's path, "self" asks the model to write its samples, unless there is such a file."""
    return isinstance(path, str) and path == "self" and not Path(path).is_file()


def with_own_samples(op: str, model: Any, windows: Sequence[Tensor], bar: Callable[..., tqdm]) -> list[Tensor]:
    """The windows of a text, if there is one, and what the model writes itself, if it can.

    One text covers few subjects, and weights that are fitted to it alone do worse on all others.
    """
    can_write = is_pretrained_model(model) and model.can_generate() and model.main_input_name == "input_ids"
    if can_write and not model.config.is_encoder_decoder:
        return [*windows, *_own_samples(op, model, bar)]
    if not windows:
        raise ValueError(f"{op}: a {type(model).__name__} cannot write its own samples; give it some to calibrate on")
    return list(windows)


@torch.no_grad()
def _own_samples(op: str, model: Any, bar: Callable[..., tqdm]) -> list[Tensor]:
    """They are always the same. Each starts at a random token, for variety."""
    config, generator = model.config.get_text_config(), torch.Generator().manual_seed(0)
    length = min(_OWN_LENGTH, getattr(config, "max_position_embeddings", None) or _OWN_LENGTH)
    ids = torch.randint(config.vocab_size, (_OWN_TEXTS, 1), generator=generator, dtype=torch.int64, device="cpu")
    ids = ids.to(model.device)
    if isinstance(first := getattr(config, "bos_token_id", None), int) and 0 <= first < config.vocab_size:
        ids = torch.cat([torch.full_like(ids, first), ids], 1)
    state: dict[str, object] = {}
    with evaluating(model), Observer():
        for _ in bar(range(ids.shape[1], length), desc="writing samples", unit="token"):
            output = model(ids[:, -1:] if state else ids, use_cache=True, **state)
            state = {name: output[name] for name in _STATES if name in output}
            drawn = [_drawn(op, logits, generator) for logits in in_pieces(output.logits[:, -1])]
            ids = torch.cat([ids, torch.cat(drawn)], 1)
    return list(ids.split(_OWN_BATCH))


def _drawn(op: str, logits: Tensor, generator: torch.Generator) -> Tensor:
    """A token for each row. `torch.multinomial` would draw a random number for each logit."""
    totals = logits.softmax(-1, dtype=torch.float32).cumsum_(-1)
    if not bool(totals[:, -1].isfinite().all()):
        raise ValueError(f"{op}: the model's logits hold NaN or Inf; check the weights, {USE_FLOAT32}")
    draws = torch.rand(len(logits), 1, generator=generator, dtype=torch.float32, device="cpu").to(logits.device)
    return torch.searchsorted(totals, draws * totals[:, -1:])
