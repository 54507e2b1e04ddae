"""Making accelerate measure, offload and read quantized weights in their packed form.

This is the only module that depends on accelerate's internals, and tests/fit/test_offloading.py pins them.
"""

import importlib
import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from ..._checkpoint import load, save
from ..._checkpoint.conventions import native
from ..._checkpoint.entries import Entry
from ..._checkpoint.errors import raised_by
from ..._tensor import BlockTensor
from .stored import own_entries
from .wrapping import Stock, wrap


def _arguments(stock: Stock, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return inspect.signature(stock).bind(*args, **kwargs).arguments


def _packed_file(dense_file: str | Path) -> Path:
    return Path(dense_file).with_suffix(".safetensors")


def _offload_weight(stock: Stock, _: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = _arguments(stock, args, kwargs)
    weight, name, index = given["weight"], given["weight_name"], given.get("index")
    if not isinstance(weight, BlockTensor):
        return stock(*args, **kwargs)
    save({"weight": weight}, _packed_file(Path(given["offload_folder"], f"{name}.dat")), overwrite=True)
    if index is not None:
        index[name] = {native.NAME: True}
    return index


def _load_offloaded_weight(stock: Stock, _: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = _arguments(stock, args, kwargs)
    if native.NAME in given["weight_info"]:
        return load(_packed_file(given["weight_file"]))["weight"]
    return stock(*args, **kwargs)


def _look_up(stock: Stock, loader: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """transformers offloads to safetensors files, from which accelerate would read a placeholder."""
    (key,) = args
    place = {} if key in loader.state_dict else loader.index[key]
    if (file := place.get("safetensors_file")) is not None:
        opened: dict[str, dict[str, Entry] | None] = vars(loader).setdefault("_blocktensor_files", {})
        if file not in opened:
            opened[file] = own_entries(Path(file))
        entry = (opened[file] or {}).get(place.get("weight_name", key))
        if entry is not None and entry.layout:
            return entry.read().to("cpu" if loader.device is None else loader.device)
    return stock(*args, **kwargs)


def _load_state_dict(stock: Stock, _: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    path = Path(_arguments(stock, args, kwargs)["checkpoint_file"])
    with raised_by("load_checkpoint_in_model"):
        entries = own_entries(path) if path.suffix == ".safetensors" else None
        return stock(*args, **kwargs) if entries is None else {name: entry.read() for name, entry in entries.items()}


def _compute_module_sizes(stock: Stock, _: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    sizes, given = stock(*args, **kwargs), _arguments(stock, args, kwargs)
    model = given["model"]
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if isinstance(tensor, BlockTensor) and name in sizes:
            excess, path = sizes[name] - tensor.nbytes, name.split(".")
            for depth in range(len(path) + 1):
                sizes[".".join(path[:depth])] -= excess
    return sizes


def install(modeling: ModuleType) -> None:
    """`modeling` is accelerate.utils.modeling, which imports some functions of the module `offload` by name."""
    offload = importlib.import_module("accelerate.utils.offload")

    for module in (offload, modeling):
        wrap(module, {"offload_weight": _offload_weight, "load_offloaded_weight": _load_offloaded_weight})
    wrap(offload.OffloadedWeightsLoader, {"__getitem__": _look_up})
    wrap(modeling, {"load_state_dict": _load_state_dict, "compute_module_sizes": _compute_module_sizes})


def _stores(model: nn.Module) -> Iterator[tuple[str, nn.Module, Any]]:
    """Each module that offloads its weights, with its name and the mapping that holds them."""
    for name, module in model.named_modules():
        hook = getattr(module, "_hf_hook", None)
        for each in getattr(hook, "hooks", [hook]):
            if getattr(each, "offload", False) and each.weights_map is not None:
                yield name, module, each.weights_map


def offloaded(model: nn.Module) -> dict[str, tuple[Mapping[str, Tensor], str]]:
    """For the name of each offloaded tensor, the mapping that holds its values and its key there."""
    return {
        f"{path}.{key}".lstrip("."): (store, key)
        for path, module, store in _stores(model)  # inner modules come later, and so take precedence
        for key, tensor in module.state_dict().items()
        if tensor.is_meta
    }


def share_files(model: nn.Module, ties: Mapping[str, str]) -> None:
    """Point tied weights on disk to the file of their source, which transformers may have written anew."""
    for _, _, store in _stores(model):
        index = getattr(getattr(store, "dataset", store), "index", {})
        index.update({name: index[source] for name, source in ties.items() if source in index})
