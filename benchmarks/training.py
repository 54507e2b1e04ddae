"""Low-precision training: a step of each recipe beside float32, and the loss curves of examples/train.py."""

import copy
import importlib.util
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from blocktensor import train
from examples import train as example

from .harness import Row, race, save_plot

RECIPES = ("mxfp8", "fp8", "int8", "nvfp4")
WIDTH, TOKENS = 1024, 1024
SEEDS, STEPS = (0, 1, 2), example.STEPS
WIRE = "q8_0 wire"
PEERS = {"8-bit state, bitsandbytes": "bitsandbytes", "8-bit state, torchao": "torchao"}
RUNS = ("dense", *RECIPES, "8-bit state", *PEERS, "4-bit state", WIRE)
COLUMNS = ("Run", "Held-out loss", "Above dense", "For each seed", "Unconverted", "Step", "Saved", "Optimizer state")
SMOOTHING = 20  # steps that a point of the plot averages


def saved_bytes(model, *inputs):
    """What autograd keeps of one forward pass. Parameters are in memory anyway, and so do not count."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(*inputs)
    for parameter in model.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


def _step(model, x, gradient):
    model(x).backward(gradient)
    model.zero_grad()
    x.grad = None


def training_steps(options):
    """The forward and the backward pass, without an optimizer."""
    x, gradient = torch.randn(2, 4, TOKENS // 4, WIDTH)
    x = x.clone().requires_grad_()
    for name, dense in {"linear layer": nn.Linear(WIDTH, WIDTH), "transformer block": example.Block(WIDTH, 16)}.items():
        models = [train.convert(copy.deepcopy(dense), recipe) for recipe in RECIPES]
        theirs, *ours = race(*(partial(_step, model, x, gradient) for model in (dense, *models)), rounds=5)
        work = f"{name}, width {WIDTH}, {TOKENS} tokens"
        for recipe, milliseconds in zip(RECIPES, ours, strict=True):
            yield Row(f"{work}: time", recipe, milliseconds, "float32", theirs)
        halves = x.detach().bfloat16().requires_grad_()
        theirs = saved_bytes(dense.bfloat16(), halves) / 1e6
        for recipe, model in zip(RECIPES, models, strict=True):
            yield Row(f"{work}: saved", recipe, saved_bytes(model.bfloat16(), halves) / 1e6, "bfloat16", theirs, "MB")


def _optimizer(name, parameters):
    if name in PEERS:
        return importlib.import_module(f"{PEERS[name]}.optim").AdamW8bit(parameters, **example.ADAM)
    if name.endswith("-bit state"):
        return train.AdamW(parameters, state_bits=int(name[0]), **example.ADAM)
    return torch.optim.AdamW(parameters, fused=True, **example.ADAM)


def _state_bytes(optimizer):
    tensors = [each for state in optimizer.state.values() for each in state.values() if torch.is_tensor(each)]
    sizes = {}
    for tensor in tensors:
        is_plain = type(tensor) is torch.Tensor
        for part in [tensor] if is_plain else [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]:
            sizes[part.data_ptr()] = part.nbytes  # a table that all parameters share counts once
    return sum(sizes.values())


def _run(name, seed, steps, path, rank=0, store=None):
    torch.set_num_threads(1)
    if store:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    text, held_out = example.texts()
    model = example.build(name if name in RECIPES else None, "q8_0" if store else None, seed=seed)
    optimizer = _optimizer(name, model.parameters())
    losses, times, start = [], [], time.perf_counter()
    for loss in example.steps_of(model, optimizer, text, steps, seed):
        losses.append(loss)
        times.append(time.perf_counter() - start)
        start = time.perf_counter()
    if store:
        both = torch.tensor(losses)
        dist.all_reduce(both)
        model, losses = model.module, (both / 2).tolist()
        dist.destroy_process_group()
    if rank == 0:
        batch = text[: example.BATCH * (example.CONTEXT + 1)].view(example.BATCH, -1).clone()
        result = {"losses": losses, "final": example.held_out_loss(model, held_out), "step": statistics.median(times)}
        result |= {"saved": saved_bytes(model, batch), "state": _state_bytes(optimizer)}
        plain = example.Transformer()
        plain.load_state_dict(model.state_dict())
        result["unconverted"] = example.held_out_loss(plain, held_out) if name in RECIPES else result["final"]
        path.with_suffix(".part").write_text(json.dumps(result))
        path.with_suffix(".part").replace(path)


def _run_missing(paths, scratch):
    """Two single-thread processes take the runs in turn, and then share those that need two ranks."""
    missing = [(name, seed, STEPS, path) for (name, seed), path in paths.items() if not path.exists()]
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for job in [pool.submit(_run, *run) for run in missing if run[0] != WIRE]:
            job.result()
        for run in (run for run in missing if run[0] == WIRE):
            for job in [pool.submit(_run, *run, rank, f"{scratch}/store{run[1]}") for rank in range(2)]:
                job.result()


def _plot(results):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    points = STEPS // SMOOTHING
    steps = [SMOOTHING * (point + 1) for point in range(points)]
    curves = {
        name: torch.tensor([run["losses"][: steps[-1]] for run in runs]).view(len(runs), points, -1).mean(2)
        for name, runs in results.items()
    }
    for name, curve in curves.items():
        (line,) = losses.plot(steps, curve.mean(0), label=name, linewidth=1)
        gap = 100 * (curve / curves["dense"] - 1)
        gaps.plot(steps, gap.mean(0), color=line.get_color(), linewidth=1)
        gaps.fill_between(steps, gap.amin(0), gap.amax(0), color=line.get_color(), alpha=0.1, linewidth=0)
    losses.set(xlabel="step", ylabel="nats per byte", title=f"Training loss, mean of {len(SEEDS)} seeds")
    gaps.set(xlabel="step", ylabel="%", title="Above dense with the same seed: mean and range")
    losses.legend(frameon=False)
    save_plot(figure, "training.svg")


def _cells(runs, dense):
    def mean(key):
        return statistics.mean(run[key] for run in runs)

    def gaps(key):
        return [run[key] / other["final"] - 1 for run, other in zip(runs, dense, strict=True)]

    return [
        f"{mean('final'):.4f}",
        f"{statistics.mean(gaps('final')):+.2%}",
        ", ".join(f"{gap:+.2%}" for gap in gaps("final")),
        f"{statistics.mean(gaps('unconverted')):+.2%}",
        f"{1000 * mean('step'):.0f} ms",
        f"{mean('saved') / 1e6:.1f} MB",
        f"{mean('state') / 1e6:.2f} MB",
    ]


def loss_curves(options):
    """Runs that have finished are kept in the folder `options.runs`, and are not done again."""
    names = [name for name in RUNS if name not in PEERS or importlib.util.find_spec(PEERS[name])]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(options.runs or scratch)
        folder.mkdir(parents=True, exist_ok=True)
        paths = {(name, seed): folder / f"{name}, seed {seed}, {STEPS} steps.json" for seed in SEEDS for name in names}
        _run_missing(paths, scratch)
        results = {name: [json.loads(paths[name, seed].read_text()) for seed in SEEDS] for name in names}
    yield f"\n| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|"
    for name in RUNS:
        cells = _cells(results[name], results["dense"]) if name in results else ["not run", *[""] * (len(COLUMNS) - 2)]
        yield f"| {' | '.join([name, *cells])} |"
    if options.plot:
        _plot(results)
