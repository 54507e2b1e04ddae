"""Running a command on several ranks of this machine, and ending all of them when one fails."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_STORE = "BLOCKTENSOR_STORE"  # set for the ranks that `launch` starts: the path of their rendezvous FileStore
_GRACE_SECONDS = 0.5
# The loopback interface has another name on each system, so gloo is given its address.
_LOOPBACK = "127.0.0.1"
_LOOPBACK_GLOO = "blocktensor_loopback"
_has_joined = False


def world_size() -> int | None:
    """The number of ranks, if this process is one of them: started by `launch` or by torchrun."""
    return int(os.environ["WORLD_SIZE"]) if "RANK" in os.environ and "WORLD_SIZE" in os.environ else None


def launch(arguments: Sequence[str], count: int) -> None:
    """Run `blocktensor <arguments>` once per rank. Rank 0 inherits stdout. If a rank fails, all are killed."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with tempfile.TemporaryDirectory(prefix="blocktensor-") as folder, ExitStack() as cleanup:
        shared = {"OMP_NUM_THREADS": str(max(cores // count, 1)), **os.environ}
        # NCCL exists only on Linux, where the loopback interface is always `lo`.
        shared |= {"WORLD_SIZE": str(count), _STORE: str(Path(folder, "store")), "NCCL_SOCKET_IFNAME": "lo"}
        logs, processes = [Path(folder, f"{rank}.log") for rank in range(count)], []
        for rank, log in enumerate(logs):
            process = subprocess.Popen(
                [sys.executable, "-m", "blocktensor_cli", *arguments],
                env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL if rank else None,
                stderr=cleanup.enter_context(log.open("wb")),
            )
            cleanup.enter_context(process)
            cleanup.callback(process.kill)
            processes.append(process)
        while not any(codes := [process.poll() for process in processes]) and None in codes:
            time.sleep(0.05)
        if any(codes):
            time.sleep(_GRACE_SECONDS)  # the rank that failed first may exit later than the peers that it brought down
            raise _failure([process.poll() for process in processes], logs)
        sys.stderr.write(logs[0].read_text(errors="replace"))


def _failure(codes: Sequence[int | None], logs: Sequence[Path]) -> Exception:
    """The error for the root cause: a rank that was killed, or else the one that wrote its error first."""
    failed = [rank for rank, code in enumerate(codes) if code]
    rank = min(failed, key=lambda rank: ((codes[rank] or 0) > 0, logs[rank].stat().st_mtime_ns))
    code, lines = codes[rank] or 0, logs[rank].read_text(errors="replace").strip().splitlines()
    if code == 141:
        return BrokenPipeError()
    if code < 0:
        return ChildProcessError(f"rank {rank} was killed by {signal.Signals(-code).name}")
    return ChildProcessError(
        f"rank {rank}: {lines[-1].partition(': ')[2] if lines[-1].startswith('blocktensor ') else lines[-1]}"
        if lines
        else f"rank {rank} exited with status {code}"
    )


def follow_launcher() -> None:
    """Exit when the launcher does, even if it is killed. It holds this rank's stdin open, so EOF signals its end."""

    def watch() -> None:
        while os.read(0, 1):
            pass
        os._exit(1)

    if _STORE in os.environ:
        threading.Thread(target=watch, daemon=True).start()


@contextmanager
def joined_mesh() -> Iterator["DeviceMesh"]:
    """This rank's 1-D mesh: over NCCL if there is a GPU for each rank, and over gloo otherwise."""
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh

    from blocktensor._commands.ranks import gloo_at

    global _has_joined
    _has_joined, count = True, int(os.environ["WORLD_SIZE"])
    on_gpus = dist.is_nccl_available() and torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", count))
    backend = "nccl" if on_gpus else "gloo"
    if on_gpus:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    elif _STORE in os.environ:
        backend = _LOOPBACK_GLOO
        dist.Backend.register_backend(backend, partial(gloo_at, _LOOPBACK), devices=["cpu"])
    store = dist.FileStore(os.environ[_STORE], count) if _STORE in os.environ else None
    dist.init_process_group(backend, store=store, rank=int(os.environ["RANK"]), world_size=count)
    yield init_device_mesh("cuda" if on_gpus else "cpu", (count,))
    dist.destroy_process_group()


def end_process(status: int) -> NoReturn:
    """Exit. A rank skips the interpreter's shutdown, which gloo can abort.

    A device mesh keeps gloo's threads alive after `destroy_process_group`. One that is late to release the tensors of
    the last collective then asks for the GIL during the shutdown, and the process dies of SIGABRT.
    """
    if _has_joined:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)
