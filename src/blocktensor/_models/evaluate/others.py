"""Checkpoints of the same model that any program has quantized, for `eval --against`."""

from typing import Any

from ..._checkpoint.entries import Checkpoint, untied
from ..._checkpoint.errors import bad_file
from ..._checkpoint.gguf.target import Gguf
from ..._checkpoint.target import Target
from ..hf import loading
from ..quantize.in_memory import relative_error
from ..quantize.summary import Summary, WeightSummary
from ..weights import find_weights

_SAME_MODEL = "pass a quantized copy of the same model"


def check_comparable(other: Checkpoint, original: Any, tokenizer: Any) -> None:
    """Both models get the same token ids, and their predictions are compared token by token."""
    ours, theirs = (model.get_output_embeddings() for model in (original, loading.skeleton(other)))
    if theirs is None:
        raise bad_file(other.path, "it is no language model with a head", _SAME_MODEL)
    if len(ours.weight) != len(theirs.weight):
        cause = f"it predicts {len(theirs.weight)} tokens, and the original {len(ours.weight)}"
        raise bad_file(other.path, cause, _SAME_MODEL)
    if loading.has_tokenizer(other):
        known = loading.tokenizer_from(other).get_vocab()
        # Converters respell and pad a few tokens, so only those that both have are compared.
        if any(known.get(token, index) != index for token, index in tokenizer.get_vocab().items()):
            raise bad_file(other.path, "its tokens have other ids than the original's", _SAME_MODEL)


def stored_size(checkpoint: Checkpoint) -> tuple[int, float]:
    """The bytes of its tensors as stored, and the bits per quantized weight. Loading makes some GGUF types dense."""
    entries = list(untied(checkpoint.entries)[0].values())
    counted = [entry for entry in entries if entry.layout or entry.stored] or entries
    size = (Gguf if checkpoint.convention == Gguf.name else Target).stored_bytes
    return sum(map(size, entries)), 8 * sum(map(size, counted)) / sum(entry.numel for entry in counted)


def summary_against(model: Any, original: Any) -> Summary:
    """The error of each weight that the original has under the same name and shape."""
    exact, rows = dict(original.named_parameters()), []
    for weight in find_weights(model):
        name, values = weight.names[0], weight.parameter.detach()
        if name in exact and exact[name].shape == values.shape:
            error = relative_error(exact[name].detach(), values)
            rows.append(WeightSummary(name, tuple(values.shape), None, exact[name].nbytes, values.nbytes, error))
    return Summary(tuple(rows), 0, 0)
