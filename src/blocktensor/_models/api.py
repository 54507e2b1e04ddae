"""The public functions on whole models. They import transformers and DTensor only when a call needs them."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .._checkpoint.errors import raised_by
from .._checkpoint.reader import open_model
from .._formats import Format, get_format
from .._tensor.core import check_dtype
from .corpus.text import calibration_windows, read_text, tokenize
from .quantize.activations import round_inputs
from .quantize.choices import Choices
from .quantize.quantizer import quantize_in_place
from .quantize.summary import Summary
from .weights import is_pretrained_model

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def quantize_model(
    model: nn.Module,
    format: str | Format,
    *,
    block_size: int | Sequence[int] | None = None,
    scale_rule: str | None = None,
    skip: str | Iterable[str] = (),
    overrides: Mapping[str, str | Format] | None = None,
    activations: str | Format | None = None,
    calibration: Iterable[Any] | str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Summary:
    """Replace the weights of linear layers, embeddings, `Conv1D` and stacked experts by frozen quantized ones.

    Args:
        model: changed in place. Tied weights stay tied.
        format: for every weight that no pattern names.
        block_size: for `format`, as if each weight were stored [out, in].
        scale_rule: for `format`. The default is the rule that measures best; "published" is the format's own.
        skip: patterns for weights to leave as they are. A pattern is shell-style, and matches a parameter's dotted
            name or a run of its components: "lm_head", "layers.0", "*_proj".
        overrides: patterns with the format for their weights, at its defaults. The first match counts; `skip` wins.
        activations: a format to which the inputs of quantized layers are rounded. "q8_0" gets integer products.
        calibration: sample inputs, by which scales are weighted and rounding errors are made up for (GPTQ). Each is a
            tensor, a tuple or a dict of the model's arguments. For a language model it may be the path of a text file.
        progress: whether to show a bar. By default it shows if stderr is a terminal.

    Returns:
        Sizes and errors, which print as a table.
    """
    op = "quantize_model"
    if not isinstance(model, nn.Module):
        raise TypeError(f"{op}: got a {type(model).__name__}; pass a torch.nn.Module, or use quantize for a tensor")
    choices = Choices(op, format, block_size, scale_rule, skip, overrides)
    input_format = None if activations is None else get_format(op, activations)
    if isinstance(calibration, (str, os.PathLike)):
        calibration = _windows_of_text(op, model, calibration)
    summary = quantize_in_place(model, choices, calibration, progress)
    if input_format is not None:
        round_inputs(model, input_format)
    if is_pretrained_model(model):
        from .hf.quantizer import attach

        attach(model)
    return summary


def _windows_of_text(op: str, model: Any, path: str | os.PathLike[str]) -> list[Tensor]:
    if not (is_pretrained_model(model) and model.name_or_path):
        raise ValueError(f"{op}: a text file needs a model that knows its tokenizer's folder; pass token ids instead")
    from .hf.loading import tokenizer_from

    text = read_text(op, path)
    tokens = tokenize(tokenizer_from(open_model(model.name_or_path)), text)
    return [window.to(model.device) for window in calibration_windows(op, tokens, model.config)]


def load_model(path: str | os.PathLike[str], *, dtype: torch.dtype | None = None) -> Any:
    """A transformers model from a checkpoint in any convention, with its weights still quantized and frozen.

    `path` is a folder, a GGUF file or a hub name. `dtype` is that of the activations and the dense weights, and by
    default the checkpoint's. No code from the checkpoint runs.
    """
    if dtype is not None:
        check_dtype("load_model", "dtype", dtype)
    from .hf.loading import model_from

    with raised_by("load_model"):
        return model_from(open_model(path), dtype)


def parallelize(model: nn.Module, device_mesh: "DeviceMesh", *, plan: Mapping[str, str] | None = None) -> nn.Module:
    """Shard a model in place over a 1-D mesh for tensor parallelism, and return it.

    Every rank passes the same model, quantized or dense, and keeps only its shards. `plan` maps patterns of module
    names to transformers' styles, such as "colwise" and "rowwise"; the default is the model's own `tp_plan`.
    """
    from .parallel.apply import shard_model  # DTensor is slow to import

    shard_model(model, device_mesh, plan)
    return model
