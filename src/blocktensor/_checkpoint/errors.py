"""Errors that name the file or the tensor at fault."""

import os
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST = 1000

_brief = reprlib.Repr()
_brief.maxstring, _brief.maxtuple, _brief.maxlist, _brief.maxlevel = 200, 16, 16, 2
brief = _brief.repr  # for values from a file, which may be of any size

# For bytes that no program could read: a file that is cut short, or whose header or JSON does not parse.
DOWNLOAD_AGAIN = "download or save it again"
# For a file that parses, but whose contents we did not expect. That is as likely to be a variant which we do not know.
UNFAMILIAR = "blocktensor reads no such variant, so upgrade it, or start from the model's original checkpoint"


class CheckpointError(ValueError):
    """An error whose message lacks only the prefix that names the function or command."""


class NotFoundError(CheckpointError, FileNotFoundError):
    pass


class ExistsError(CheckpointError, FileExistsError):
    pass


def bad_file(
    path: str | os.PathLike[str],
    cause: str,
    way_out: str = UNFAMILIAR,
    kind: type[CheckpointError] = CheckpointError,
) -> CheckpointError:
    return kind(f"{os.fspath(path)}: {cause[:_LONGEST]}; {way_out}")


def unreadable(path: str | os.PathLike[str], error: OSError) -> CheckpointError:
    kind = NotFoundError if isinstance(error, FileNotFoundError) else CheckpointError
    return bad_file(path, f"it cannot be read ({error.strerror or error})", "check the file and its permissions", kind)


@contextmanager
def blaming(path: str | os.PathLike[str], subject: str = "", way_out: str = UNFAMILIAR) -> Iterator[None]:
    """Turn a ValueError or TypeError from checking a file's contents into an error that names the file."""
    try:
        yield
    except CheckpointError:
        raise
    except (ValueError, TypeError) as error:
        cause = str(error).partition("; ")[0]  # drop the advice, which is meant for a Python caller
        raise bad_file(path, f"{subject}: {cause}" if subject else cause, way_out) from None


@contextmanager
def raised_by(op: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise type(error)(f"{op}: {error}") from error.__cause__


def refusal(name: str, convention: str, reason: str) -> CheckpointError:
    return CheckpointError(
        f"{brief(name)} cannot go to {convention} unchanged: {reason}; "
        "choose another convention, or allow rounding again with --requantize FORMAT (requantize= in Python)"
    )
