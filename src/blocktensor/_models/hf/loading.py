"""A transformers model and its tokenizer from a checkpoint. No code from the checkpoint runs."""

import json
import tempfile
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch.nn.modules.module import register_module_parameter_registration_hook

from ..._checkpoint.conventions import native
from ..._checkpoint.entries import Checkpoint, Entry
from ..._checkpoint.errors import CheckpointError, bad_file, brief
from ..._checkpoint.files.carried import is_for_transformers
from ..._checkpoint.files.locate import CONFIG
from ..._checkpoint.files.scratch import file_backed
from ..._checkpoint.files.side_files import side_json, write_side_files
from ..._checkpoint.safetensors.settings import model_dtype
from ..._tensor import BlockTensor
from . import internals
from .defaults import standard_defaults
from .quantizer import activation_scales, weights_dtype

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_COMPLETE = "use a complete checkpoint, with its own config"


@contextmanager
def _explained(checkpoint: Checkpoint, failure: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:  # transformers and its back ends raise many exception types
        cause = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        raise bad_file(checkpoint.path, f"{failure} ({cause})", "check its files") from error


def is_known(checkpoint: Checkpoint) -> bool:
    """Whether transformers has the architecture."""
    kind = (checkpoint.config or {}).get("model_type")
    return isinstance(kind, str) and kind in transformers.CONFIG_MAPPING


def _config(checkpoint: Checkpoint) -> Any:
    if checkpoint.config is None:
        raise bad_file(checkpoint.path, f"it has no {CONFIG}", "pass the folder of a transformers model")
    if not is_known(checkpoint):
        cause = f"transformers does not know the model_type {brief(checkpoint.config.get('model_type'))}"
        raise bad_file(checkpoint.path, f"{cause}, and we run no code from a checkpoint", "upgrade transformers")
    # The keys dropped here could make transformers fetch code, and a false layer count could build a huge model.
    values = {
        key: value for key, value in checkpoint.config.items() if "implementation" not in key and key != "auto_map"
    }
    for section in (each for each in (values, values.get("text_config")) if isinstance(each, dict)):
        for key in ("num_hidden_layers", "n_layer", "num_layers"):
            if type(section.get(key)) is int and section[key] > len(checkpoint.entries):
                raise bad_file(checkpoint.path, f"{key} is {section[key]}, more than it has tensors", _COMPLETE)
    with _explained(checkpoint, f"transformers refuses its {CONFIG}"):
        values = json.loads(json.dumps(values), object_hook=_untagged)
        return transformers.CONFIG_MAPPING[values["model_type"]].from_dict(values)


def _untagged(record: dict[str, Any]) -> object:
    """JSON has no infinity, so transformers writes one, such as the limit of Mamba 2's time step, as an object."""
    return float(record["__float__"]) if record.keys() == {"__float__"} else record


def _model_class(checkpoint: Checkpoint, config: Any) -> Any:
    names = config.architectures if isinstance(config.architectures, list) else []
    for candidate in (getattr(transformers, name, None) for name in names if isinstance(name, str)):
        if isinstance(candidate, type) and issubclass(candidate, transformers.PreTrainedModel):
            return candidate
    for mapping in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING):
        if type(config) in mapping:
            return mapping[type(config)]
    raise bad_file(checkpoint.path, f"transformers has no model for {config.model_type}", "name its architectures")


@standard_defaults()
def skeleton(checkpoint: Checkpoint) -> Any:
    """The model on the meta device."""
    config = _config(checkpoint)
    with _explained(checkpoint, "transformers cannot build the model"), torch.device("meta"):
        return _model_class(checkpoint, config)(config)


def _check_fit(checkpoint: Checkpoint, model: Any) -> None:
    """Check the checkpoint against the config early.

    transformers initializes missing weights, which could take all memory.
    """
    state = model.state_dict()
    targets = internals.parameter_names(model, checkpoint.entries)
    for name in targets.keys() & state.keys():
        if targets[name] == name and (shape := checkpoint.entries[name].shape) != state[name].shape:
            cause = f"{brief(name)} has shape {list(shape)}, but the config gives {list(state[name].shape)}"
            if sorted(shape) != sorted(state[name].shape) or len(shape) < 3:  # transformers transposes some experts
                raise bad_file(checkpoint.path, cause, _COMPLETE)
    if sum(p.numel() for p in model.parameters()) > 2 * sum(entry.numel for entry in checkpoint.entries.values()):
        raise _lacking(checkpoint, sorted(state.keys() - targets.values()) or sorted(state))


def _lacking(checkpoint: Checkpoint, names: list[str]) -> CheckpointError:
    return bad_file(checkpoint.path, f"it lacks {len(names)} weights, such as {names[0]}", _COMPLETE)


def model_from(checkpoint: Checkpoint, dtype: torch.dtype | None = None) -> Any:
    return _load(checkpoint, skeleton(checkpoint), checkpoint.entries, dtype)


def model_on_disk(checkpoint: Checkpoint) -> Any:
    """A model whose weights files back. Those that have to be converted, such as experts, go to temporary files."""

    def move(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> None:
        if type(parameter) is torch.nn.Parameter and parameter.is_cpu and threading.get_ident() == thread:
            parameter.data = file_backed(parameter.detach())

    twins: dict[Entry, Entry] = {}
    entries = {name: twins.setdefault(entry, entry.then(file_backed)) for name, entry in checkpoint.entries.items()}
    thread = threading.get_ident()
    with register_module_parameter_registration_hook(move):
        return model_from(replace(checkpoint, entries=entries))


def rank_from(checkpoint: Checkpoint, mesh: "DeviceMesh", dtype: torch.dtype | None = None) -> Any:
    """A tensor-parallel model, from this rank's file alone."""
    from ..parallel.apply import shard_model

    whole = skeleton(checkpoint)
    model = _load(checkpoint, whole, checkpoint.ranks[mesh.get_local_rank()], dtype)
    shard_model(model, mesh, None, whole)
    return model


@standard_defaults()
def _load(checkpoint: Checkpoint, whole: Any, entries: Mapping[str, Entry], dtype: torch.dtype | None) -> Any:
    _check_fit(checkpoint, whole)
    dtype = dtype or model_dtype(checkpoint.config) or weights_dtype(entries)
    config, is_one_rank = _config(checkpoint), entries is not checkpoint.entries
    if is_one_rank or any(entry.layout for entry in entries.values()):
        config.quantization_config = {"quant_method": native.NAME, "is_one_rank": is_one_rank}
        config.quantization_config |= {"activations": checkpoint.activations} if checkpoint.activations else {}
    scales = activation_scales(entries, whole)
    tied = whole.all_tied_weights_keys
    state = {
        name: (entry.relabelled(dtype) if entry.layout else entry).read()
        for name, entry in entries.items()
        if name not in scales and entries.get(tied.get(name)) is not entry
    }
    with _explained(checkpoint, "transformers cannot load the model"):
        settings = side_json(checkpoint.side_files, "generation_config.json")
        generation = transformers.GenerationConfig
        model, report = type(whole).from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=dtype,
            generation_config=generation.from_dict(settings) if settings else generation.from_model_config(config),
            output_loading_info=True,
        )
    if report["missing_keys"]:
        raise _lacking(checkpoint, sorted(report["missing_keys"]))
    # AutoGPTQ gives every layer a bias, which is zero if the layer had none.
    needless = {name for name in state.keys() & report["unexpected_keys"] if _is_zero_bias(name, state[name])}
    if unused := sorted(set(report["unexpected_keys"]) - needless):
        warnings.warn(
            f"{checkpoint.path}: the model has no place for {len(unused)} tensors, such as {brief(unused[0])}",
            stacklevel=5,
        )
    if hasattr(model, "hf_quantizer"):
        model.hf_quantizer.activation_scales = scales
    model.config.name_or_path = model.name_or_path = str(checkpoint.path)
    return model


def _is_zero_bias(name: str, tensor: torch.Tensor) -> bool:
    return name.endswith(".bias") and not bool(tensor.any())


def new_parameters(model: Any) -> set[int]:
    """The ids of the parameters that a loaded model did not get from its checkpoint, such as a new classifier's.

    Only parameters outside the layers and the embeddings count, since other tools replace those with equal ones.
    """
    if not any(map(internals.was_loaded, model.parameters())):
        return set()
    stacks = [each for each in model.modules() if isinstance(each, (torch.nn.ModuleList, torch.nn.Embedding))]
    known = {
        id(each) for module in filter(None, [*stacks, model.get_output_embeddings()]) for each in module.parameters()
    }
    dense = (each for each in model.parameters() if not isinstance(each, BlockTensor))
    return {id(each) for each in dense if not internals.was_loaded(each)} - known


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    return any(name.startswith(("tokenizer", "vocab")) or name.endswith(".model") for name in checkpoint.side_files)


def tokenizer_from(checkpoint: Checkpoint) -> Any:
    if not has_tokenizer(checkpoint):
        raise bad_file(checkpoint.path, "it has no tokenizer", "add the model's tokenizer files")
    config = _config(checkpoint) if is_known(checkpoint) else transformers.PreTrainedConfig()
    with tempfile.TemporaryDirectory() as folder, _explained(checkpoint, "transformers cannot load the tokenizer"):
        files = {k: v for k, v in checkpoint.side_files.items() if is_for_transformers(k) and not k.endswith(".py")}
        write_side_files(files, Path(folder))
        return transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
