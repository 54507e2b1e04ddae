"""Collectives that take several steps, run beside the caller."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _torch


class Pending(dist.Work):
    """The handle of an asynchronous call. `wait` raises whatever the call has raised."""

    def __init__(self) -> None:
        super().__init__()
        self.outcome: Future[list[Tensor]] = Future()

    def run(self, job: Callable[[], list[Tensor]], executor: Executor | None = None) -> "Pending":
        """Start `job` on the executor, or on a thread of its own, with the caller's inference mode."""
        is_inference = torch.is_inference_mode_enabled()

        def run() -> None:
            try:
                with torch.inference_mode(is_inference), torch.no_grad(), _torch.without_torch_function():
                    result = job()
            except BaseException as error:
                self.outcome.set_exception(error)
            else:
                self.outcome.set_result(result)

        if executor is None:
            threading.Thread(target=run, daemon=True).start()
        else:
            executor.submit(run)
        return self

    @classmethod
    def done(cls, result: list[Tensor]) -> "Pending":
        pending = cls()
        pending.outcome.set_result(result)
        return pending

    def wait(self, timeout: timedelta | None = None) -> bool:
        self.outcome.result(timeout.total_seconds() if timeout else None)
        return True

    def is_completed(self) -> bool:
        return self.outcome.done()

    def result(self) -> list[Tensor]:
        return self.outcome.result()

    def get_future(self) -> "torch.futures.Future[list[Tensor]]":
        is_ready = self.outcome.done() and self.outcome.exception() is None
        devices = {tensor.device for tensor in self.result() if not tensor.is_cpu} if is_ready else set()
        signal: torch.futures.Future[None] = torch.futures.Future(devices=[*devices])
        # Only an error that is raised in a callback reaches C++, where DistributedDataParallel waits.
        future = signal.then(lambda _: self.result())
        self.outcome.add_done_callback(lambda _: signal.set_result(None))
        return future
