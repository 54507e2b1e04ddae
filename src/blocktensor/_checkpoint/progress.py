"""Progress bars."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from .entries import Entry

_LOG_SECONDS = 10


class Bar(tqdm):
    """A terminal gets it at once, and a log gets a line now and then."""

    def __init__(self, *args: Any, name: str = "", **options: Any) -> None:  # the hub's client names its bars
        wait = 0 if sys.stderr is not None and sys.stderr.isatty() else _LOG_SECONDS
        super().__init__(*args, **options | {"leave": False, "delay": wait, "mininterval": wait or 0.1})

    def refresh(self, *args: Any, **kwargs: Any) -> Any:
        """tqdm ignores the delay when a bar's description changes."""
        return not self.disable and self.format_dict["elapsed"] >= self.delay and super().refresh(*args, **kwargs)


def in_turn(entries: Mapping[str, Entry], label: str, progress: bool) -> Iterator[tuple[str, Tensor]]:
    """Read the tensors one by one."""
    total = sum(entry.nbytes for entry in entries.values())
    with Bar(desc=label, total=total, unit="B", unit_scale=True, disable=not progress) as bar:
        for name, entry in entries.items():
            yield name, entry.read()
            bar.update(entry.nbytes)
