"""Shielding transformers from a user's default dtype and device, since its code assumes float32 and the CPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def standard_defaults() -> Iterator[None]:
    """Make float32 and the CPU the defaults for a while.

    A default that is already so is left alone, because the dtype is shared by all threads, and a device context slows
    down every torch call.
    """
    with ExitStack() as cleanup:
        if (dtype := torch.get_default_dtype()) != torch.float32:
            cleanup.callback(torch.set_default_dtype, dtype)
            torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":
            cleanup.enter_context(torch.device("cpu"))
        yield
