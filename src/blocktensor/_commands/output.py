"""Where `quantize`, `convert`, `shard` and `merge` write their checkpoint, and what they report about it."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .._checkpoint.files.output import check_output
from .._checkpoint.writer import DEFAULT_SHARD_SIZE, Destination
from .arguments import given_paths


class Output(NamedTuple):
    path: str
    overwrite: bool = False
    convention: str | None = None  # by default GGUF for a .gguf file, and otherwise ours
    max_shard_size: int = DEFAULT_SHARD_SIZE

    def destination(self, *inputs: str | None) -> Destination:
        """Raises if the output cannot be written or would replace an input. Call it before any slow work."""
        spared = given_paths(*inputs)
        destination = Destination(
            self.path, self.convention, self.overwrite, self.max_shard_size, other_inputs=spared
        ).checked()
        check_output(self.path, destination.is_file, self.overwrite, spared)
        return destination


class Written(NamedTuple):
    path: Path
    nbytes: int
    convention: str
    notes: Sequence[str]  # what the user should know, such as which weights stayed dense


def written(destination: Destination, notes: Sequence[str] = ()) -> Written:
    """Describe the checkpoint that is now at `destination`."""
    assert destination.convention is not None
    path = Path(destination.path).expanduser()
    files = [path] if destination.is_file else path.rglob("*")
    return Written(path, sum(file.stat().st_size for file in files if file.is_file()), destination.convention, notes)
