"""Progress bars."""

import sys
from typing import Any

from tqdm.auto import tqdm

_LOG_SECONDS = 10


class Bar(tqdm):
    """A bar that shows at once on a terminal. If stderr is a log, it prints only every `_LOG_SECONDS`."""

    def __init__(self, *args: Any, name: str = "", **options: Any) -> None:  # the hub's client passes `name`
        wait = 0 if sys.stderr is not None and sys.stderr.isatty() else _LOG_SECONDS
        super().__init__(*args, **options | {"leave": False, "delay": wait, "mininterval": wait or 0.1})

    def refresh(self, *args: Any, **kwargs: Any) -> Any:
        """tqdm ignores the delay when a bar's description changes."""
        return not self.disable and self.format_dict["elapsed"] >= self.delay and super().refresh(*args, **kwargs)
