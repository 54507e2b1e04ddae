"""`blocktensor shard`: write one file for each rank of tensor parallelism."""

from .._checkpoint.reader import open_model
from .._checkpoint.writer import named_for
from .._models.files.shard import shard_files
from .._models.files.whole import check_whole
from .output import Output, Written, written


def shard(model: str, output: Output, ranks: int) -> Written:
    destination = output.destination(model)
    check_whole(source := open_model(model))
    shard_files(named_for(source, destination), destination, ranks)
    return written(destination)
