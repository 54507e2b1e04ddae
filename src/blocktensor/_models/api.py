"""The public functions on whole models. They import transformers and DTensor only when a call needs them."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from .._checkpoint.errors import raised_by
from .._checkpoint.reader import open_model, open_tokenizer
from .._checkpoint.writer import dense_notes
from .._formats import Format, get_format
from .._tensor.core import check_dtype
from .corpus.text import calibration_windows, read_text, tokenize
from .hooks.offloading import offloaded
from .quantize.activations import round_inputs
from .quantize.choices import Choices
from .quantize.in_memory import quantize_in_place
from .quantize.left_dense import warn_if_all_dense
from .quantize.samples import Samples, asks_for_own, with_own_samples
from .quantize.summary import Summary, grouped
from .weights import is_pretrained_model

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def quantize_model(
    model: nn.Module,
    format: str | Format | None = None,
    *,
    bits: float | None = None,
    block_size: int | Sequence[int] | None = None,
    scale_rule: str | None = None,
    skip: str | Iterable[str] = (),
    overrides: Mapping[str, str | Format] | None = None,
    include: str | Iterable[str] = (),
    activations: str | Format | None = None,
    calibration: Iterable[Any] | str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Summary:
    """Replace the weights of linear layers, embeddings, `Conv1D` and stacked experts by frozen quantized ones.

    peft's adapters stay dense and trainable, and so does a head that `from_pretrained` has newly initialized.

    Args:
        model: The module to change in place. Tied weights stay tied.
        format: The format of every weight that no pattern names, or one of llama.cpp's mixes, which give some weights
            more bits than others: "q3_k_m", "q4_k_s", "q4_k_m" or "q5_k_m".
        bits: In place of `format`, a budget: the mean number of bits per quantized weight, scales included. Each weight
            gets the format that its measured sensitivity earns it. This calibrates, by default on "self".
        block_size: The block for `format`, given as if each weight were stored [out, in].
        scale_rule: The rule for `format`. The default is the one that gave the best model in our measurements, which
            is "search" for most formats. "published" is the format's own.
        skip: Patterns for weights to leave as they are. A pattern is shell-style, and matches a parameter's dotted name
            or consecutive components of it: "lm_head", "layers.0", "*_proj".
        overrides: A map from patterns to other formats, which are used with their defaults. The first match counts, and
            `skip` takes precedence.
        include: Patterns for the convolutions and `MultiheadAttention` layers to quantize too. "*" names them all.
        activations: A format to which the inputs of quantized layers are quantized. "q8_0" selects integer matmuls.
        calibration: Sample inputs, by which errors are measured and compensated. Each is a tensor, or a tuple or dict
            of the model's arguments. For a language model it may instead be "self", to let the model write its own
            samples, or the path of a text file to use beside those.
        progress: Whether to show a progress bar. By default it is shown if stderr is a terminal.

    Returns:
        A summary of each weight's size and error, and of what is left dense and why. It prints as a table.
    """
    op = "quantize_model"
    if not isinstance(model, nn.Module):
        raise TypeError(f"{op}: got a {type(model).__name__}; pass a torch.nn.Module, or use quantize for a tensor")
    if offloaded(model):
        raise ValueError(
            f"{op}: accelerate has offloaded some weights, so they cannot be replaced; quantize before offloading, or "
            "pass a BlockTensorConfig to from_pretrained"
        )
    if format is None and bits is None:
        raise TypeError(f"{op}: got neither a format nor bits; pass a name such as 'q4_k', or a budget like bits=4.25")
    choices = Choices(op, format, block_size, scale_rule, skip, overrides, include, bits)
    input_format = None if activations is None else get_format(op, activations)
    bar = partial(tqdm, leave=False, disable=None if progress is None else not progress)

    def samples() -> Samples:
        if calibration is None or asks_for_own(calibration):
            return with_own_samples(op, model, [], bar)
        if isinstance(calibration, (str, os.PathLike)):
            return with_own_samples(op, model, _windows_of_text(op, model, calibration), bar)
        return calibration

    calibrates = calibration is not None or bits is not None
    summary = quantize_in_place(model, choices, samples if calibrates else None, bar, _new_parameters(model))
    warn_if_all_dense(op, model, grouped(summary.left_dense))
    if input_format is not None:
        round_inputs(model, input_format)
    if is_pretrained_model(model):
        from .hf.quantizer import attach

        attach(model)
    return summary


def _new_parameters(model: nn.Module) -> set[int]:
    """The ids of the parameters that `from_pretrained` initialized, in `model` or in the models that it wraps."""
    if not is_pretrained_model(model):
        return set().union(*map(_new_parameters, model.children()))
    from .hf.loading import new_parameters

    return new_parameters(model)


def _windows_of_text(op: str, model: Any, path: str | os.PathLike[str]) -> list[Tensor]:
    if not (is_pretrained_model(model) and model.name_or_path):
        raise ValueError(f"{op}: a text file needs a model that knows its tokenizer's folder; pass token ids instead")
    from .hf.loading import tokenizer_from

    text = read_text(op, path)
    tokens = tokenize(tokenizer_from(open_model(model.name_or_path)), text)
    return [window.to(model.device) for window in calibration_windows(op, tokens, model.config)]


def load_model(path: str | os.PathLike[str], *, dtype: torch.dtype | None = None, revision: str | None = None) -> Any:
    """Load a transformers model from a checkpoint in any convention. Quantized weights stay quantized, and frozen.

    No code from the checkpoint runs.

    Args:
        path: A folder, a GGUF file, or the name of a model on the Hugging Face hub.
        dtype: The dtype of the activations and the dense weights. The default is the checkpoint's.
        revision: A branch, tag or commit on the hub, as in `load`.
    """
    if dtype is not None:
        check_dtype("load_model", "dtype", dtype)
    from .hf.loading import model_from

    with raised_by("load_model"):
        checkpoint = open_model(path, revision)
        model = model_from(checkpoint, dtype)
    for note in dense_notes(checkpoint):
        warnings.warn(f"load_model: {note}", stacklevel=2)
    return model


def load_tokenizer(path: str | os.PathLike[str], *, revision: str | None = None) -> Any:
    """Load a checkpoint's tokenizer for transformers, with its chat templates. No code from the checkpoint runs.

    Args:
        path: As in `load_model`. A GGUF file may be of any architecture.
        revision: A branch, tag or commit on the hub, as in `load`.
    """
    from .hf.loading import tokenizer_from

    with raised_by("load_tokenizer"):
        return tokenizer_from(open_tokenizer(path, revision))


def parallelize(model: nn.Module, device_mesh: "DeviceMesh", *, plan: Mapping[str, str] | None = None) -> nn.Module:
    """Shard a model in place for tensor parallelism, and return it.

    Args:
        model: A quantized or dense model. Every rank passes the same one, and keeps only its own shards.
        device_mesh: A mesh of one dim.
        plan: A map from patterns of module names to transformers' styles, such as "colwise" and "rowwise". The default
            is the model's own `tp_plan`.
    """
    from .parallel.apply import shard_model  # DTensor is slow to import

    shard_model(model, device_mesh, plan)
    return model
