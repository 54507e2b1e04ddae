"""From a path or a hub name to the files of a checkpoint."""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ..errors import CheckpointError, NotFoundError, bad_file, blaming, brief
from .fields import MAX_TENSORS, field, read_json
from .progress import Bar

CONFIG, MODELOPT_CONFIG = "config.json", "hf_quant_config.json"
GPTQ_CONFIGS = ("quantize_config.json", "quant_config.json")  # the second is from early AutoAWQ
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
WEIGHT_SUFFIXES = (".safetensors", ".gguf")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_MAX_FILES = 10_000
_NUMBERED = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.\w+)")

# The side files, which are copied with the weights. A model's own code is copied too, but never run.
_SIDE_FILES = (
    *("tokenizer*", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.*"),
    *("*.model", "*.tiktoken", "generation_config.json", "*processor_config.json", "*.py", "LICENSE*", "NOTICE*"),
)


class Location(NamedTuple):
    path: Path  # as the user gave it, or its place in the hub's cache
    folder: Path
    files: list[Path]
    places: dict[str, Path]  # the file of each tensor, if there is an index
    index_file: Path | None = None


def locate(source: str | os.PathLike[str]) -> Location:
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(f"the path is a {type(source).__name__}; pass a file, a folder or a hub name")
    path = Path(source).expanduser()
    if not os.path.lexists(path) or source == "":
        path = _download(os.fspath(source), may_be_hub_name=isinstance(source, str))
    first = _weights_in(path) if path.is_dir() else path
    if first.name.endswith(".index.json"):
        index = _read_index(first)
        return Location(path, first.parent, sorted(set(index.values())), index, first)
    return Location(path, first.parent, [first] if first == path and is_rank_file(path) else _series(first), {})


def is_rank_file(path: Path) -> bool:
    return (match := _NUMBERED.fullmatch(path.name)) is not None and match[1] == "rank"


def side_files(folder: Path) -> dict[str, Path]:
    return {
        path.name: path
        for path in sorted(folder.absolute().iterdir())
        if any(fnmatchcase(path.name, pattern) for pattern in _SIDE_FILES)
        and not path.name.startswith(".")
        and path.is_file()
    }


def numbered(stem: str, number: int, count: int, suffix: str = ".safetensors") -> str:
    return f"{stem}-{number:05d}-of-{count:05d}{suffix}"


def _series(path: Path) -> list[Path]:
    """All the files of a set such as model-00002-of-00003.gguf. Ranks count from 0."""
    match = _NUMBERED.fullmatch(path.name)
    if match is None or not 0 < int(match[3]) <= _MAX_FILES:
        return [path]
    stem, count, first = match[1], int(match[3]), int(match[1] != "rank")
    return [path.with_name(numbered(stem, first + place, count, match[4])) for place in range(count)]


def _choose(names: Sequence[str]) -> list[str]:
    """The candidates for a checkpoint's first file. There is exactly one, unless the folder is ambiguous."""
    for name in (WEIGHTS, INDEX):
        if name in names:
            return [name]
    names = [name for name in sorted(names, reverse=True) if not name.startswith((".", "mmproj", "adapter_model"))]
    for suffix in (".safetensors.index.json", *WEIGHT_SUFFIXES):
        if sets := {_NUMBERED.sub(r"\1-of-\3\4", name): name for name in names if name.endswith(suffix)}:
            return sorted(sets.values())
    return []


def _the_one(place: str | Path, names: Sequence[str]) -> str:
    chosen = _choose(names)
    if len(chosen) > 1:
        raise bad_file(place, f"it holds several checkpoints, {brief(chosen)}", "add the file's name to the path")
    if not chosen and (pickles := [name for name in names if name.endswith(_PICKLES)]):
        raise refuse_pickle(Path(place, pickles[0]))
    if not chosen:
        raise bad_file(place, "it holds no .safetensors or .gguf file", "pass a model's folder", NotFoundError)
    return chosen[0]


def refuse_pickle(path: Path) -> CheckpointError:
    return bad_file(path, "it is a pickle, and loading one can run code", "save the weights as safetensors")


def _weights_in(folder: Path) -> Path:
    return folder / _the_one(folder, sorted(os.listdir(folder)))


def _read_index(path: Path) -> dict[str, Path]:
    with blaming(path):
        names = field(read_json(path), "weight_map", dict)
        if not 0 < len(names) <= MAX_TENSORS or not all(type(file) is str for file in names.values()):
            raise ValueError(f"its weight_map must give the names of files for 1 to {MAX_TENSORS} tensors")
        files = set(names.values())
        if len(files) > _MAX_FILES:
            raise ValueError(f"it names {len(files)} files, more than the limit of {_MAX_FILES}")
    for file in files:
        # Check the name, not the resolved path: files in the hub's cache are symlinks that lead out of their folder.
        if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts or re.search(r"[\\:\0]", file):
            raise bad_file(path, f"it points outside its folder, to {brief(file)}", "do not trust this checkpoint")
    paths = {file: path.parent / file for file in files}
    return {name: paths[file] for name, file in names.items()}


def _download(name: str, may_be_hub_name: bool) -> Path:
    """Download `owner/model` or `owner/model/file`, and return its path in the hub's cache."""
    parts = name.split("/", 2)
    repo, file = "/".join(parts[:2]), "".join(parts[2:])
    is_repo = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", repo, re.ASCII) and not repo.endswith(WEIGHT_SUFFIXES)
    if not (may_be_hub_name and is_repo and (not file or (file.endswith(WEIGHT_SUFFIXES) and ".." not in file))):
        way_out = "pass a checkpoint's path, or a hub name such as 'owner/model'"
        raise bad_file(name, "there is no such file or folder", way_out, NotFoundError)

    from huggingface_hub import list_repo_files, snapshot_download

    def fetch(*patterns: str) -> Path:
        return Path(snapshot_download(repo, allow_patterns=list(patterns), tqdm_class=Bar))

    try:
        # Repositories often hold the weights several times over, so only the chosen files are fetched.
        folder = fetch(CONFIG, MODELOPT_CONFIG, *GPTQ_CONFIGS, *_SIDE_FILES, *([] if file else [WEIGHTS, INDEX]))
        is_usual = not file and any((folder / each).exists() for each in (WEIGHTS, INDEX))
        first = _weights_in(folder) if is_usual else folder / (file or _the_one(name, list_repo_files(repo)))
        if not first.exists():
            fetch(str(first.relative_to(folder)))
        files = set(_read_index(first).values()) if first.name.endswith(".json") else _series(first)
        if missing := [str(path.relative_to(folder)) for path in files if not path.exists()]:
            fetch(*missing)
    except CheckpointError:
        raise
    except Exception as error:  # the hub's client and its transports raise many exception types
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        cause = f"there is no such path, and the hub does not give it ({cause})"
        raise bad_file(name, cause, "check the name, your token and the network", NotFoundError) from error
    return folder if is_usual or (is_rank_file(first) and not file) else first
