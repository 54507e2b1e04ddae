"""Which files of a model's folder go along with its weights: all but other weights, and what describes those."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

from ..errors import bad_file

MAX_SUBFOLDER_FILES = 1000  # a larger subfolder is a data set or an environment, and no part of the model

# What transformers reads to build the tokenizer, the processor and the settings for generation.
_FOR_TRANSFORMERS = (
    *("tokenizer*", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.*"),
    *("*.model", "*.tiktoken", "*.spm", "tekken.json", "normalizer.json", "*processor_config.json"),
    *("generation_config.json", "additional_chat_templates/*.jinja"),
)
_WEIGHTS = (
    *(".safetensors", ".gguf", ".bin", ".pt", ".pth", ".ckpt", ".pkl", ".distcp", ".h5", ".keras", ".msgpack", ".npz"),
    *(".onnx", ".onnx_data", ".ot", ".tflite", ".mlmodel", ".nemo", ".engine", ".llamafile"),
)
# These describe the source's weights, so they would be false of the output. The writer makes its own config.json.
_DESCRIPTIONS = (
    "config.json",
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json",
    "adapter_config.json",
    "*.index.json",
)
# A module of sentence-transformers, such as 2_Dense. Its weights are a further layer, not another copy of the model.
_MODULE = re.compile(r"(\w+_)?\d+_[A-Z]\w*")


def is_for_transformers(name: str) -> bool:
    return any(fnmatchcase(name, each) and name.count("/") == each.count("/") for each in _FOR_TRANSFORMERS)


def carried(names: Iterable[str]) -> list[str]:
    """The side files among the relative paths of a folder or of a repository on the hub."""
    by_top = defaultdict(list)
    for name in names:
        if not any(map(_is_hidden, name.split("/"))):
            by_top[name.partition("/")[0]].append(name)
    return [name for top, own in by_top.items() if _is_carried(top, own) for name in own]


def side_files(folder: Path) -> dict[str, Path]:
    folder = folder.absolute()
    return {name: folder / name for top, own in _listing(folder) if _is_carried(top, own) for name in own}


def left_behind(folder: Path, sources: Collection[Path]) -> list[str]:
    """The files and subfolders that are not carried, apart from the weights in `sources` and their descriptions."""
    own_names = {path.name for path in sources}
    return [
        top
        for top, own in _listing(folder)
        if not (_is_carried(top, own) or top in own_names or _is_description(top) or not own)
    ]


def _is_hidden(part: str) -> bool:
    return part.startswith(".") or part in ("__pycache__", "lost+found")


def _is_description(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _DESCRIPTIONS)


def _is_carried(top: str, names: list[str]) -> bool:
    """Decide for a file, or for a subfolder as a whole: the configs in `onnx/` are useless without its weights."""
    if names == [top]:
        is_weights = top.endswith(_WEIGHTS[:2] if is_for_transformers(top) else _WEIGHTS)
        return not (is_weights or _is_description(top))
    has_weights = any(name.endswith(_WEIGHTS) for name in names)
    return len(names) <= MAX_SUBFOLDER_FILES and (not has_weights or _MODULE.fullmatch(top) is not None)


def _listing(folder: Path) -> Iterator[tuple[str, list[str]]]:
    """Each name in the folder, with the relative paths of its regular files, up to one more than the limit."""
    try:
        tops = sorted(os.listdir(folder))
    except FileNotFoundError:  # mapped tensors outlive their files
        return
    except OSError as error:
        raise bad_file(folder, f"it cannot be listed ({error.strerror})", "check its permissions") from None
    for top in tops:
        if not _is_hidden(top):
            files = islice(_files_at(folder / top), MAX_SUBFOLDER_FILES + 1)
            yield top, sorted(file.relative_to(folder).as_posix() for file in files)


def _files_at(path: Path) -> Iterator[Path]:
    """Links to folders are followed only at the top, as deeper ones could form a circle."""
    if os.path.isfile(path):
        yield path
    for parent, folders, names in os.walk(path):
        folders[:] = [name for name in folders if not _is_hidden(name)]
        yield from filter(os.path.isfile, (Path(parent, name) for name in names if not _is_hidden(name)))
