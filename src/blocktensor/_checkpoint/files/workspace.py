"""The hidden folder in which an output is made, and the way from there into a folder that already exists.

A writer locks its workspace, and the system drops the lock when the process ends. So an unlocked workspace was left by
a killed process, and the next writer of that output removes it.

An existing folder is filled, not replaced: it may be a mount point, someone's working directory, or in a parent that
cannot be written. That takes a rename per file, in an order that never shows a false checkpoint. The old weights leave
first and the new weights arrive last, and no loader accepts a folder that lacks one of its weight files. The rename of
the last file completes the output. Until then a journal lets this writer, or the next one, put everything back.
"""

import errno
import hashlib
import json
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..errors import ExistsError, bad_file
from .locate import WEIGHT_SUFFIXES

try:
    import fcntl
except ImportError:  # Windows
    fcntl = None  # type: ignore[assignment]

_MARK = ".partial-"
_RANDOM = "[a-z0-9_]{8}"  # what mkdtemp appends
# A workspace is renamed to this while it fills a folder. Only one can have the name, so it acts as a mutex.
FILLING = f"{_MARK}swapping"
_NEW, _OLD, _JOURNAL = "new", "old", "journal.json"
_OF_THE_FILE_SYSTEM = "lost+found"
_LONGEST_STEM = 100


class Workspace:
    def __init__(self, folder: Path) -> None:
        self._folder, self._status, self.draft = folder, folder.stat(), folder / _NEW
        self.draft.mkdir()

    def fill(self, path: Path, check: Callable[[], None]) -> None:
        """Replace the contents of the folder `path` by the draft's files.

        `check` runs once no other writer is filling it.
        """
        filling = path / FILLING
        journal = {file.name: _signature(file) for file in self.draft.iterdir()}
        with (self._folder / _JOURNAL).open("w", encoding="ascii") as file:
            json.dump(journal, file)
            file.flush()
            os.fsync(file.fileno())
        (self._folder / _OLD).mkdir()
        try:
            while not renamed_unless_taken(self._folder, filling):
                _wait_for(filling)
            check()
            _move(reversed(_weights_last(contents(os.listdir(path)))), path, filling / _OLD)
            _move(_weights_last(journal), filling / _NEW, path)
        finally:
            if _is_at(self._status, filling):
                _dismantle(filling)


@contextmanager
def workspace_for(path: Path) -> Iterator[Workspace]:
    """A workspace inside `path` if that is a folder, and otherwise beside it."""
    parent, prefix = (path, _MARK) if path.is_dir() else (path.parent, _prefix_beside(path))
    parent.mkdir(parents=True, exist_ok=True)
    while True:
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        with ExitStack() as cleanup:
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            try:
                cleanup.enter_context(_locked(folder, waits=True))
                workspace = Workspace(folder)
            except FileNotFoundError:  # before it was locked, another writer took it for an abandoned one
                continue
            yield workspace
            return


def contents(names: Iterable[str]) -> list[str]:
    """The names in a folder, except workspaces and what a new file system starts with."""
    return [name for name in names if name != _OF_THE_FILE_SYSTEM and not _is_workspace(name, _MARK)]


def remove_abandoned(path: Path, is_spared: Callable[[Path], bool]) -> None:
    """Clear away the workspaces that killed writers of `path` have left, as far as permissions allow."""
    for parent, prefix in ((path.parent, _prefix_beside(path)), (path, _MARK)):
        with suppress(OSError):
            for folder in [each for each in parent.iterdir() if _is_workspace(each.name, prefix)]:
                with suppress(OSError), _locked(folder, waits=False) as is_ours:
                    if is_ours and not is_spared(folder):
                        _dismantle(folder)


def renamed_unless_taken(folder: Path, target: Path) -> bool:
    """Rename a folder, unless there is one at `target` with something in it."""
    try:
        folder.rename(target)
    except OSError as error:
        if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
            raise
        return False
    return True


def _prefix_beside(path: Path) -> str:
    name = os.fsencode(path.name)
    return f".{path.name if len(name) <= _LONGEST_STEM else hashlib.sha256(name).hexdigest()}{_MARK}"


def _is_workspace(name: str, prefix: str) -> bool:
    return re.fullmatch(re.escape(prefix) + _RANDOM, name) is not None


def _wait_for(filling: Path) -> None:
    """Wait until the writer that is filling the folder has finished, and undo its work if it was killed."""
    with suppress(FileNotFoundError), _locked(filling, waits=True) as is_ours:
        if not is_ours:
            cause = "another writer is filling it, or was killed while it did"
            raise bad_file(filling.parent, cause, f"wait for that one, or remove {FILLING} from it", ExistsError)
        _dismantle(filling)  # it is still there, so its writer was killed


def _dismantle(folder: Path) -> None:
    """Remove a workspace. If it was filling a folder and did not finish, that gets its old contents back first."""
    if folder.name == FILLING:
        if (folder / _JOURNAL).exists() and _names(folder / _NEW):
            _undo(folder)
        # Rename before removing, so that an interrupted removal neither blocks the next writer nor looks like work to
        # undo.
        folder = folder.rename(folder.with_name(_MARK + secrets.token_hex(4)))
    shutil.rmtree(folder, ignore_errors=True)


def _undo(filling: Path) -> None:
    """Restore a folder's old contents from the journal.

    It is safe to interrupt and repeat. Files that were added to the folder after the writer was killed are left alone.
    """
    path, journal = filling.parent, json.loads((filling / _JOURNAL).read_bytes())
    present, waiting = set(contents(os.listdir(path))), _names(filling / _NEW)
    arrived = [name for name in present.difference(waiting) if journal.get(name) == _signature(path / name)]
    _move(reversed(_weights_last(arrived)), path, filling / _NEW)
    old = _names(filling / _OLD)
    if present.difference(arrived).isdisjoint(old):
        _move(_weights_last(old), filling / _OLD, path)


def _names(folder: Path) -> list[str]:
    return os.listdir(folder) if folder.exists() else []


def _signature(file: Path) -> list[int]:
    status = file.lstat()
    return [status.st_size, status.st_mtime_ns]


def _weights_last(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (name.endswith(WEIGHT_SUFFIXES), name))


def _move(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        os.rename(source / name, target / name)


def _is_at(status: os.stat_result, place: Path) -> bool:
    try:
        return os.path.samestat(status, place.lstat())
    except FileNotFoundError:
        return False


@contextmanager
def _locked(folder: Path, waits: bool) -> Iterator[bool]:
    """Yields whether this process got the lock.

    Raises FileNotFoundError if the folder was moved or removed meanwhile.
    """
    if fcntl is None:
        yield False
        return
    descriptor, is_ours = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW), False
    try:
        with suppress(OSError):  # another process has the lock, or the file system has no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
            is_ours = True
        if is_ours and not _is_at(os.fstat(descriptor), folder):
            raise FileNotFoundError(folder)
        yield is_ours
    finally:
        os.close(descriptor)
