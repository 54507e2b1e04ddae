"""Output that appears whole or not at all: it is made under a hidden name beside its place, and then renamed."""

import glob
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .errors import ExistsError, bad_file
from .locate import WEIGHT_SUFFIXES

try:
    import fcntl
except ImportError:  # Windows
    fcntl = None  # type: ignore[assignment]

_OVERWRITE = "choose another, or replace it with --overwrite (overwrite=True in Python)"


def check_output(given: str | os.PathLike[str], is_file: bool, overwrite: bool, inputs: Iterable[Path] = ()) -> Path:
    """The real path of an output that may be written."""
    path = Path(os.path.realpath(Path(given).expanduser()))
    if not os.path.lexists(path):
        return path
    for source in inputs:
        if any(each.exists() and path.samefile(each) for each in _with_parents(source)):
            raise bad_file(given, f"the output would replace the input {source}", "choose another")
    if not (path.is_file() if is_file else path.is_dir()):
        raise bad_file(given, f"it exists, and is no {'file' if is_file else 'folder'}", "choose another", ExistsError)
    if not is_file and not os.listdir(path):
        return path
    if not overwrite:
        raise bad_file(given, "the output exists", _OVERWRITE, ExistsError)
    if not is_file and not any(name.endswith(WEIGHT_SUFFIXES) for name in os.listdir(path)):
        raise bad_file(given, "the folder holds no checkpoint, so it is not replaced", "empty it first", ExistsError)
    return path


def _with_parents(source: Path) -> list[Path]:
    """Where a file is, and where it leads if it is a link, with the folders above both."""
    places = [source.parent.resolve() / source.name, source.resolve()]
    return [each for place in places for each in (place, *place.parents)]


@contextmanager
def staged(path: Path, is_file: bool, overwrite: bool) -> Iterator[Path]:
    """Yields the file or the empty folder to write, which becomes `path` if all goes well."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _workspace(path) as workspace:
            draft = workspace / "new"
            draft.mkdir()
            mode = draft.stat().st_mode & 0o666  # what the umask allows; safetensors makes private files
            yield draft / path.name if is_file else draft
            for file in draft.iterdir():
                file.chmod(mode)
                with file.open("rb+") as opened:
                    os.fsync(opened.fileno())  # a full disk may show only now
            check_output(path, is_file, overwrite)
            if is_file:
                os.replace(draft / path.name, path)
            else:
                _replace_folder(draft, path, workspace / "old")
    except OSError as error:
        if isinstance(error, ValueError):
            raise
        cause = f"cannot write {path} ({error.strerror or error}); check the free space and the permissions"
        raise (OSError(error.errno, cause) if error.errno else OSError(cause)) from error


def _replace_folder(draft: Path, path: Path, aside: Path) -> None:
    try:
        with suppress(FileNotFoundError):
            path.rename(aside)
        draft.rename(path)
    finally:
        if aside.exists() and not path.exists():
            aside.rename(path)


@contextmanager
def _workspace(path: Path) -> Iterator[Path]:
    """A hidden folder that is locked while it is in use. Unlocked ones were left by a killed process."""
    prefix = f".{path.name[:100]}.partial-"
    for stale in path.parent.glob(f"{glob.escape(prefix)}*"):
        with suppress(OSError), _locked(stale) as is_ours:
            if is_ours and (stale / "new").exists():
                shutil.rmtree(stale)
    workspace = Path(tempfile.mkdtemp(prefix=prefix, dir=path.parent))
    try:
        with _locked(workspace):
            yield workspace
    finally:
        shutil.rmtree(workspace, ignore_errors=True)


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    if fcntl is None:
        yield False
        return
    descriptor, is_ours = os.open(folder, os.O_RDONLY | os.O_DIRECTORY), False
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = True
        yield is_ours
    finally:
        os.close(descriptor)
