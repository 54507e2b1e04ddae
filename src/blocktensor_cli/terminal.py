"""Printing text that may come from a model or a file."""

import re
import sys

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def emit(text: str) -> None:
    """Write to stdout at once. Control characters are spelled out, so that they cannot drive the terminal."""
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(_inert(text.replace("\r\n", "\n")).encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()


def report(message: str) -> None:
    """One line on stderr."""
    print(one_line(message), file=sys.stderr)


def one_line(text: str) -> str:
    return _inert(re.sub(r"\s*[^\S ]\s*", " ", text).strip())


def _inert(text: str) -> str:
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
