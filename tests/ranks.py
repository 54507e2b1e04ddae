"""Four processes that are started once, and run many test cases on meshes of 2, 3, 4 and 2 x 2 of them.

They talk over loopback. With `RANK_HOSTS=namespace:interface,...` they are dealt out to those network namespaces.
"""

import ctypes
import datetime
import multiprocessing.connection
import os
import traceback
import warnings

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

MESHES = {"2": [0, 1], "3": [0, 1, 2], "4": [0, 1, 2, 3], "2x2": [[0, 1], [2, 3]]}
_SECONDS = 240
# These take seconds to import, so one clean process imports them, and the ranks are forked from it.
_PRELOADED = [
    "blocktensor.distributed",
    "pytest",
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.debug",
    "transformers.models.llama.modeling_llama",
]


def _enter_host(rank):
    """Returns the network interface to use there."""
    if "RANK_HOSTS" not in os.environ:
        return "lo"
    hosts = os.environ["RANK_HOSTS"].split(",")
    namespace, interface = hosts[rank % len(hosts)].split(":")
    with open(f"/run/netns/{namespace}") as file:
        assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0, f"cannot enter {namespace}"
    return interface


def _serve(rank, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = _enter_host(rank)
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", init_method=f"file://{store}", rank=rank, world_size=4, timeout=datetime.timedelta(seconds=_SECONDS)
    )
    meshes = {name: DeviceMesh("cpu", ranks) for name, ranks in MESHES.items()}
    while True:
        function, name, args = pipe.recv()
        try:
            torch.manual_seed(0)
            with warnings.catch_warnings():
                pipe.send((True, None if meshes[name].get_coordinate() is None else function(meshes[name], *args)))
        except BaseException:
            pipe.send((False, f"rank {rank}: {traceback.format_exc()}"))


class Ranks:
    def __init__(self, folder):
        self.folder, self.starts, self.processes, self.pipes = folder, 0, [], []

    def run(self, function, mesh, *args):
        """`function(mesh, *args)` on each rank of the named mesh. Returns the first rank's result."""
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send((function, mesh, args))
        results = {}
        try:
            while waiting := [pipe for pipe in self.pipes if pipe not in results]:
                ready = multiprocessing.connection.wait(waiting, _SECONDS)
                assert ready, "the ranks hang"
                for pipe in ready:
                    passed, results[pipe] = pipe.recv()
                    assert passed, results[pipe]
        except BaseException:
            self.stop()  # the others may be stuck in a collective
            raise
        return results[self.pipes[0]]

    def _start(self):
        self.starts += 1
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        for rank in range(4):
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            self.processes.append(
                context.Process(target=_serve, args=(rank, self.folder / f"store{self.starts}", theirs), daemon=True)
            )
            self.processes[-1].start()
            theirs.close()

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []
