"""Reading one file of a checkpoint for a library that would otherwise see placeholders and parts."""

from pathlib import Path

from safetensors import safe_open

from ..._checkpoint.conventions import native
from ..._checkpoint.entries import Entry
from ..._checkpoint.safetensors.stored import Pool


def own_entries(path: Path) -> dict[str, Entry] | None:
    """The tensors whose names are in a safetensors file, or None if it is not in our convention."""
    with safe_open(path, "numpy") as file:
        names, metadata = set(file.keys()), file.metadata() or {}
    if native.KEY not in metadata:
        return None
    # transformers may put the parts of a tensor into other shards than its name.
    stem, *numbers = path.name.rsplit("-", 3)
    is_shard = len(numbers) == 3 and numbers[1] == "of"
    files = [each for each in path.parent.iterdir() if each.name.rsplit("-", 3)[::3] == [stem, *numbers[2:]]]
    entries = native.read(Pool(sorted(files) if is_shard else [path]))
    stored = {entries[name] for name in names & entries.keys()}
    return {name: entry for name, entry in entries.items() if entry in stored}
