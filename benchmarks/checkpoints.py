"""The checkpoint commands, on Llama-3.2-1B's shapes and on a tenth of that. Needs Linux and 12 GB of disk."""

import contextlib
import io
import multiprocessing
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import blocktensor as bt
from blocktensor_cli import main

from .harness import Row
from .models import LLAMA_1B, LLAMA_TENTH, save_random_model

RUNS = 3
_IMPORTS = [__name__, "transformers.models.llama.modeling_llama", "blocktensor._checkpoint.gguf.target"]
_IMPORTS += ["blocktensor._models.hf.loading", "blocktensor._models.parallel.plan"]
COMMANDS = {
    "quantize": ("q4_0", "quantize dense q4_0 --format q4_0"),
    "convert to GGUF": ("q4_0", "convert q4_0 gguf --to gguf"),
    "convert from GGUF": ("q4_0", "convert gguf back"),
    "quantize to compressed-tensors": ("nvfp4", "quantize dense ct --format nvfp4 --to compressed-tensors"),
    "convert from compressed-tensors": ("nvfp4", "convert ct nvfp4"),
    "convert to compressed-tensors": ("nvfp4", "convert nvfp4 again --to compressed-tensors"),
    "shard": ("q4_0", "shard q4_0 ranks --ranks 4"),
    "merge": ("q4_0", "merge ranks merged"),
}


def _child(folder: Path, arguments: list[str], pipe) -> None:
    """Times a command. The modules that it needs are already imported."""
    os.chdir(folder)
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        status = main(arguments)
    pipe.send((status, time.perf_counter() - start))


def _measure(folder: Path, arguments: list[str]) -> tuple[float, float]:
    """Seconds, and the peak of the memory that no file backs, sampled every 5 ms."""
    shutil.rmtree(folder / arguments[2], ignore_errors=True)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_IMPORTS)
    ours, theirs = context.Pipe()
    process, peak = context.Process(target=_child, args=(folder, arguments, theirs)), 0
    process.start()
    theirs.close()
    while not ours.poll(0.005):
        found = re.search(r"RssAnon:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
        peak = max(peak, int(found[1]) * 1024 if found else 0)
    status, seconds = ours.recv()
    process.join()
    if status:
        raise RuntimeError(f"{arguments} failed")
    return seconds, peak


def _copy(folder: Path, name: str) -> tuple[float, float]:
    """Seconds to copy the files, and to copy them and flush them to the disk, as our commands do."""
    start = time.perf_counter()
    shutil.copytree(folder / name, folder / "copy")
    copied = time.perf_counter()
    for path in (folder / "copy").iterdir():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    flushed = time.perf_counter()
    shutil.rmtree(folder / "copy")
    return copied - start, flushed - start


def _figures(folder: Path, command: str) -> list[float]:
    """The best times: on a virtual machine, memory that the host has not yet backed makes any write far slower."""
    arguments = command.split()
    runs = [(*_measure(folder, arguments), *_copy(folder, arguments[1])) for _ in range(RUNS)]
    seconds, peaks, copies, flushed = zip(*runs, strict=True)
    return [min(seconds), max(peaks), min(copies), min(flushed)]


def checkpoints(options) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        large, small = Path(scratch, "large"), Path(scratch, "small")
        counts = [
            save_random_model(folder / "dense", sizes) for folder, sizes in ((large, LLAMA_1B), (small, LLAMA_TENTH))
        ]
        for work, (name, command) in COMMANDS.items():
            (seconds, peak, copy, flushed), (tenth, *_) = _figures(large, command), _figures(small, command)
            per_billion = (seconds / counts[0] * 1e9, tenth / counts[1] * 1e9)
            yield Row(f"{work}, per 10^9 weights", name, per_billion[0], "a tenth the size", per_billion[1], 1.25, "s")
            largest = max(tensor.nbytes for tensor in bt.load(large / command.split()[1]).values())
            yield Row(f"{work}, private memory", name, peak / 1e6, "limit", 1000 + 3 * largest / 1e6, 1, "MB")
            if work.startswith("convert"):
                yield Row(work, name, seconds, "copy", copy, 3, "s")
                yield Row(work, name, seconds, "copy and flush", flushed, None, "s")
