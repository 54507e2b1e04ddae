"""The table of docs/optimizer.md: the time of a step and the size of the state, beside other AdamWs."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import torch

from blocktensor import train

from .harness import race, rounded

# A layer of SmolLM2-135M. Ten of them are far larger than the last-level cache.
LAYER = [(576, 576), (192, 576), (192, 576), (576, 576), (1536, 576), (1536, 576), (576, 1536), (576,), (576,)]
WORK = {
    "35M float32": (LAYER * 10, torch.float32),
    "35M bfloat16": (LAYER * 10, torch.bfloat16),
    "1,000 vectors of 576": ([(576,)] * 1000, torch.float32),
}


def _optimizers() -> dict[str, Callable[..., torch.optim.Optimizer] | None]:
    found: dict[str, Callable[..., torch.optim.Optimizer] | None] = {
        "`state_bits=8`": partial(train.AdamW, state_bits=8),
        "`state_bits=4`": partial(train.AdamW, state_bits=4),
        "*torch, `fused=True`*": partial(torch.optim.AdamW, fused=True),
        "*bitsandbytes `AdamW8bit`*": None,
        "*torchao `AdamW8bit`*": None,
    }
    if find_spec("bitsandbytes"):
        import bitsandbytes

        found["*bitsandbytes `AdamW8bit`*"] = bitsandbytes.optim.AdamW8bit
    if find_spec("torchao"):
        import torchao.optim

        found["*torchao `AdamW8bit`*"] = torchao.optim.AdamW8bit
    return found


def _bytes(tensor: torch.Tensor) -> int:
    if not hasattr(tensor, "__tensor_flatten__"):
        return tensor.nbytes
    return sum(_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])


def _started(make, shapes, dtype) -> torch.optim.Optimizer:
    """After two steps, in which the state is made and torchao compiles."""
    parameters = [torch.nn.Parameter(torch.randn(shape).mul_(0.02).to(dtype)) for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter).mul_(1e-3)
    made = make(parameters, lr=1e-5)
    made.step()
    made.step()
    return made


def optimizer(options) -> Iterator[str]:
    optimizers = _optimizers()
    installed = {name: make for name, make in optimizers.items() if make}
    cells: dict[str, list[str]] = {name: [] for name in installed}
    for column, (shapes, dtype) in enumerate(WORK.values()):
        started = [_started(make, shapes, dtype) for make in installed.values()]
        for name, each, time in zip(installed, started, race(*(each.step for each in started), rounds=5), strict=True):
            if column == 0:
                held = sum(_bytes(v) for state in each.state.values() for v in state.values() if torch.is_tensor(v))
                cells[name].append(f"{held / sum(parameter.numel() for parameter in each.state):.2f}")
            cells[name].append(f"{rounded(time)} ms")
    yield f"\n| AdamW | Bytes of state per float32 weight | {' | '.join(WORK)} |\n{'|---' * (2 + len(WORK))}|"
    for name in optimizers:
        yield f"| {name} | {' | '.join(cells.get(name, ['not run'] * (1 + len(WORK))))} |"
