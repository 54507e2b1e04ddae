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

from blocktensor_cli import main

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


def _copy(folder: Path, name: str) -> float:
    """Seconds to copy the files and flush them to the disk, as our commands do."""
    start = time.perf_counter()
    shutil.copytree(folder / name, folder / "copy")
    for path in (folder / "copy").iterdir():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    flushed = time.perf_counter()
    shutil.rmtree(folder / "copy")
    return flushed - start


def _figures(folder: Path, command: str) -> list[float]:
    """The best times: on a virtual machine, memory that the host has not yet backed makes any write far slower."""
    arguments = command.split()
    runs = [(*_measure(folder, arguments), _copy(folder, arguments[1])) for _ in range(RUNS)]
    seconds, peaks, copies = zip(*runs, strict=True)
    return [min(seconds), max(peaks), min(copies)]


def checkpoints(options) -> Iterator[str]:
    yield (
        "\n| Command | Format | Time | A copy of its input | A tenth of the weights | Private memory |"
        + "\n"
        + "|---" * 6
        + "|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        large, small = Path(scratch, "large"), Path(scratch, "small")
        for folder, sizes in ((large, LLAMA_1B), (small, LLAMA_TENTH)):
            save_random_model(folder / "dense", sizes)
        for work, (name, command) in COMMANDS.items():
            (seconds, peak, copy), (tenth, *_) = _figures(large, command), _figures(small, command)
            yield f"| {work} | {name} | {seconds:.2f} s | {copy:.2f} s | {tenth:.2f} s | {peak / 1e6:.0f} MB |"
