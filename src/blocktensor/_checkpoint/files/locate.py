"""From a path or a hub name to the files of a checkpoint."""

import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ..errors import CheckpointError, NotFoundError, bad_file, blaming, brief
from .carried import carried
from .fields import MAX_TENSORS, field, read_json
from .hub import RemoteFile, Repository, unavailable
from .mapping import MappedFile, Opener

CONFIG, MODELOPT_CONFIG = "config.json", "hf_quant_config.json"
GPTQ_CONFIGS = ("quantize_config.json", "quant_config.json")  # the second is from early AutoAWQ
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
WEIGHT_SUFFIXES = (".safetensors", ".gguf")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_MAX_FILES = 10_000
_CONNECTIONS = 8
_NUMBERED = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.\w+)")


class Location(NamedTuple):
    path: Path  # as the user gave it, or its place in the hub's cache
    folder: Path
    files: list[Path]
    places: dict[str, Path]  # the file of each tensor, if there is an index
    index_file: Path | None = None
    opener: Opener = MappedFile


def locate(source: str | os.PathLike[str], revision: str | None = None, scratch: Path | None = None) -> Location:
    """With a `scratch` folder, weights on the hub are not downloaded, but get stand-ins there."""
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(f"the path is a {type(source).__name__}; pass a file, a folder or a hub name")
    if not isinstance(revision, str | None):
        raise TypeError(f"the revision is a {type(revision).__name__}; pass a branch, a tag or a commit as a string")
    path = Path(source).expanduser()
    if not os.path.lexists(path) or source == "":
        return _from_hub(os.fspath(source), revision, isinstance(source, str), scratch)
    if revision is not None:
        raise bad_file(path, "it is on this disk, and only a model on the hub has revisions", "leave out the revision")
    names = sorted(os.listdir(path)) if path.is_dir() else []
    return _starting_at(path, path / _the_one(path, names) if path.is_dir() else path, names)


def _starting_at(path: Path, first: Path, siblings: Sequence[str]) -> Location:
    """`first` is an index or a file of weights, and `siblings` are the names in its folder."""
    if first.name.endswith(".index.json"):
        index = _read_index(first)
        files = sorted(set(index.values()))
        # MLX opens model*.safetensors, so nobody notices if its folder still has the index of the original model.
        others = _choose([name for name in siblings if fnmatchcase(name, "model-*-of-*.safetensors")])
        if len(others) != 1 or any(file.parent != first.parent or file.name in siblings for file in files):
            return Location(path, first.parent, files, index, first)
        first = first.with_name(others[0])
    return Location(path, first.parent, [first] if first == path and is_rank_file(path) else _series(first), {})


def is_rank_file(path: Path) -> bool:
    return (match := _NUMBERED.fullmatch(path.name)) is not None and match[1] == "rank"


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


def _from_hub(name: str, revision: str | None, may_be_hub_name: bool, scratch: Path | None) -> Location:
    """Locate `owner/model` or `owner/model/file`, either of which may end in `@revision`."""
    plain, has_revision, own = (name, "", "") if name.endswith(WEIGHT_SUFFIXES) else name.partition("@")
    parts = plain.split("/", 2)
    repo, file = "/".join(parts[:2]), "".join(parts[2:])
    is_repo = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", repo, re.ASCII) and not repo.endswith(WEIGHT_SUFFIXES)
    is_file = file.endswith(WEIGHT_SUFFIXES) and ".." not in file and not file.startswith("/")
    if not (may_be_hub_name and is_repo and (not file or is_file)):
        way_out = "pass a checkpoint's path, or a hub name such as 'owner/model' or 'owner/model/file.gguf@revision'"
        raise bad_file(name, "there is no such file or folder", way_out, NotFoundError)
    if has_revision and revision not in (None, own):
        raise bad_file(name, f"it names a revision, but {revision!r} is given too", "give one of them")
    revision = own if has_revision else revision
    if revision is not None and (not revision or ".." in revision or revision.startswith("/")):
        raise bad_file(name, f"{revision!r} is no revision", "give a branch, a tag or a commit")
    repository = Repository(repo, revision)
    try:
        return _fetched(name, repository, file, scratch)
    except CheckpointError:
        raise
    except Exception as error:  # the hub's client and its transports raise many exception types
        # Like transformers, make do with the cache. It may lack side files, such as a licence.
        if location := _cached(name, repository, file):
            return location
        raise unavailable(name, error) from error


def _cached(name: str, repository: Repository, file: str, needed: Sequence[str] = ()) -> Location | None:
    """The checkpoint in the hub's cache, if that has all its weights and the `needed` files."""
    if (folder := repository.cached()) is None:
        return None
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
    if not (file in names if file else _choose(names)) or not {*needed} <= {*names}:
        return None
    location = _in_repository(folder, file or _the_one(name, names), bool(file), names)
    return location if all(path.exists() for path in location.files) else None


def _beside(first: str, names: Sequence[str]) -> dict[str, str]:
    """The files in and below the folder of `first`: their names in the repository, by their names from that folder."""
    prefix = first.removesuffix(PurePosixPath(first).name)
    return {name.removeprefix(prefix): name for name in names if name.startswith(prefix)}


def _in_repository(folder: Path, first: str, is_named: bool, names: Sequence[str]) -> Location:
    is_folder = not is_named and (first == WEIGHTS or first.endswith(".json") or is_rank_file(Path(first)))
    path = folder / first
    return _starting_at(path.parent if is_folder else path, path, list(_beside(first, names)))


def _fetched(name: str, repository: Repository, file: str, scratch: Path | None) -> Location:
    """Repositories often hold the weights several times over, so only the chosen files are fetched."""
    pinned, names = repository.listing()
    if file and file not in names:
        raise bad_file(name, f"the repository has no {brief(file)}", "check the file's name", NotFoundError)
    first = file or _the_one(name, names)
    beside = {} if first.endswith(".gguf") else _beside(first, names)  # a GGUF file is complete in itself
    described_by = [beside[each] for each in (CONFIG, MODELOPT_CONFIG, *GPTQ_CONFIGS) if each in beside]
    described_by += [first] * first.endswith(".json")
    if scratch is None:
        folder = repository.download({first, *described_by, *(beside[each] for each in carried(beside))})
    elif cached := _cached(name, pinned, file, [first, *described_by]):
        return cached
    else:
        folder = scratch / repository.name
        for each in described_by:
            pinned.copy(each, folder)
    location = _in_repository(folder, first, bool(file), names)
    weights = {path: path.relative_to(folder).as_posix() for path in location.files}
    for each in sorted({*weights.values()} - {*names}):
        raise bad_file(name, f"the repository lacks {brief(each)}", "try another revision", NotFoundError)
    if scratch is not None:
        with ThreadPoolExecutor(_CONNECTIONS) as threads:
            remote = list(threads.map(partial(RemoteFile, pinned), weights.values(), weights))
        return location._replace(opener=dict(zip(weights, remote, strict=True)).__getitem__)
    if missing := [each for path, each in weights.items() if not path.exists()]:
        pinned.download(missing)
    return location
