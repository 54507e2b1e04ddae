"""Checking that an output path may be written, and writing it atomically."""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import ExistsError, bad_file, unreadable
from .locate import WEIGHT_SUFFIXES
from .workspace import FILLING, contents, remove_abandoned, renamed_unless_taken, workspace_for

_OVERWRITE = "choose another, or replace it with --overwrite (overwrite=True in Python)"
_MAX_LINKS = 64  # more than any system follows


def check_output(given: str | os.PathLike[str], is_file: bool, overwrite: bool, inputs: Iterable[Path] = ()) -> Path:
    """The real path of an output that may be written. What a killed writer left there is cleared away first."""
    path = Path(os.path.realpath(Path(given).expanduser()))
    needed: dict[object, Path] = {
        identity: source
        for source in inputs
        if os.path.exists(source)
        for place in _places_on_the_way(source)
        if (identity := _identity(place))
    }
    if source := needed.get(_identity(path)):
        raise bad_file(given, f"the output would replace the input {source}", "choose another")
    with _explained(path):
        remove_abandoned(path, is_spared=lambda folder: _identity(folder) in needed)
        _check_place(given, path, is_file, overwrite)
    return path


def _check_place(
    given: str | os.PathLike[str], path: Path, is_file: bool, overwrite: bool, has_turn: bool = False
) -> None:
    if not os.path.lexists(path):
        return
    if not (path.is_file() if is_file else path.is_dir()):
        raise bad_file(given, f"it exists, and is no {'file' if is_file else 'folder'}", "choose another", ExistsError)
    names = [] if is_file else os.listdir(path)
    if not is_file and not contents(names):
        return
    if not overwrite:
        raise bad_file(given, "the output exists", _OVERWRITE, ExistsError)
    is_in_flux = FILLING in names and not has_turn  # another writer's weights are about to arrive
    if not (is_file or is_in_flux or any(name.endswith(WEIGHT_SUFFIXES) for name in names)):
        raise bad_file(given, "the folder holds no checkpoint, so it is not replaced", "empty it first", ExistsError)


def _identity(path: Path) -> tuple[int, int] | None:
    """The device and inode, which are equal for all names of one file or folder."""
    try:
        status = path.lstat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _places_on_the_way(source: Path) -> set[Path]:
    """The file, the links that lead to it, and the folders above all of these. Replacing any one would lose it."""
    places: set[Path] = set()
    here, left, links = Path(), list(source.absolute().parts), 0
    while left and links < _MAX_LINKS:
        part = left.pop(0)
        here = here.parent if part == ".." else here / part
        if here.is_symlink():
            places.add(here)
            here, left, links = here.parent, [*here.readlink().parts, *left], links + 1
    return {each for place in (*places, here) for each in (place, *place.parents)}


def check_writable(path: Path) -> None:
    """Fail now if `staged` would have nowhere to write this file."""
    with _explained(path), workspace_for(path):
        pass


@contextmanager
def staged(path: Path, is_file: bool, overwrite: bool, inputs: Sequence[Path] = ()) -> Iterator[Path]:
    """Yields the file or the empty folder to write, which becomes `path` if all goes well.

    Writers must use calls that raise when bytes are lost. Python's files do; NumPy's `tofile` does not.
    """
    with _explained(path), workspace_for(path) as workspace:
        draft = workspace.draft
        mode = draft.stat().st_mode & 0o666  # what the umask allows; safetensors makes private files
        with _blaming_inputs(inputs):
            yield draft / path.name if is_file else draft
        for file in filter(Path.is_file, draft.rglob("*")):
            with file.open("rb+") as opened:
                os.fsync(opened.fileno())  # a full disk may show only now
            file.chmod(mode)
        check_output(path, is_file, overwrite, inputs)  # again, since the work may have taken hours
        if is_file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, draft / path.name)
            os.replace(draft / path.name, path)
        elif path.exists() or not renamed_unless_taken(draft, path):
            workspace.fill(path, lambda: _check_place(path, path, is_file, overwrite, has_turn=True))


@contextmanager
def _blaming_inputs(inputs: Sequence[Path]) -> Iterator[None]:
    """Inputs are read while the output is written, so an `OSError` need not be the output's fault."""
    try:
        yield
    except OSError as error:
        name = error.filename
        if isinstance(name, str | Path) and Path(name).absolute() in map(Path.absolute, inputs):
            raise unreadable(name, error) from error
        raise


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, ValueError | BrokenPipeError):  # the pipe is that of the progress bar
            raise
        cause = f"cannot write {path} ({error.strerror or error}); check the free space and the permissions"
        raise (OSError(error.errno, cause) if error.errno else OSError(cause)) from error
