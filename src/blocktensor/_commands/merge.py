"""`blocktensor merge`: concatenate the files of `shard` into one checkpoint."""

from .._checkpoint.reader import open_checkpoint
from .._checkpoint.writer import write_checkpoint
from .output import Output, Written, written


def merge(source: str, output: Output) -> Written:
    destination, checkpoint = output.destination(source), open_checkpoint(source)
    if not checkpoint.ranks:
        raise ValueError(f"{source}: it is not a folder that shard wrote; use convert for other checkpoints")
    # Shards are always in our convention. A dense model goes back to plain files, which any loader reads.
    if output.convention is None and destination.convention == checkpoint.convention and not checkpoint.is_quantized:
        destination = destination._replace(convention="dense")
    return written(destination, write_checkpoint(checkpoint, destination))
