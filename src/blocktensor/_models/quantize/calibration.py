"""Measuring the `Curvature` of each weight, with one layer in use at a time.

Only the model's own `forward` knows how its layers connect. So each sample runs that `forward` in a coroutine (a
greenlet), which is suspended before each layer until all samples have reached it. A layer runs without autograd, its
inputs go to a temporary file, and its outputs get probes. Autograd thus records only the code between the layers.

The layers are then visited in reverse. Each runs again on its stored inputs and takes the gradient that its probes
have received. That gives the gradients of its matmuls, and of its inputs, which autograd carries to the earlier probes.
"""

import contextvars
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from tqdm.auto import tqdm

from ... import _torch
from ..._checkpoint.files.scratch import on_disk
from ..._packed.memory import release_freed_memory
from ..weights import Weight, find_weights
from .curvature import Curvature
from .observer import Observer, probe_for
from .samples import USE_FLOAT32, Call, evaluating, probes_of

Visitor = Callable[[Weight, list[Curvature]], None]


class Calibration(NamedTuple):
    op: str
    model: nn.Module
    calls: Sequence[Call]
    bar: Callable[..., tqdm]
    device: torch.device | None = None  # where each layer is moved while it runs; by default it stays where it is

    def measure(self, weights: Sequence[Weight], visit: Visitor, label: str) -> None:
        """Call `visit` with each weight, and a curvature for each of its matrices, which is empty if none was seen.

        `visit` may replace the weight. Bad samples fail before the first visit.
        """
        with torch.inference_mode(False), evaluating(self.model):
            try:
                (sweep := _Sweep(self, weights, with_gradients=True)).forward()
            except RuntimeError as error:  # If the samples are at fault, the second try raises as well.
                (sweep := _Sweep(self, weights, with_gradients=False)).forward()
                sweep.warn(error)
            sweep.backward(visit, label)


def _layers(module: nn.Module, owners: set[nn.Module], is_item: bool = False) -> Iterator[nn.Module]:
    """The units to calibrate one at a time: the items of the innermost `ModuleList`s, and `owners` outside those."""
    inner = [each for name, each in module.named_modules() if name and "expert" not in name]
    has_stack = any(isinstance(each, nn.ModuleList) for each in inner) or isinstance(
        module, (nn.ModuleList, nn.ModuleDict)
    )
    if module in owners or (is_item and not has_stack and not owners.isdisjoint(module.modules())):
        yield module
    else:
        for child in module.children():
            yield from _layers(child, owners, isinstance(module, nn.ModuleList))


class _Stored(NamedTuple):
    values: Tensor
    device: torch.device
    edge: GradientEdge | None  # where its gradient goes


class _Step(NamedTuple):
    """One call of a layer by one sample."""

    layer: nn.Module
    inputs: list[_Stored]
    rebuild: Callable[[Sequence[Tensor]], Any]  # the layer's args and kwargs, from tensors for `inputs`
    probes: list[Tensor | None]  # one for each tensor that it returned


class _Sweep:
    def __init__(self, calibration: Calibration, weights: Sequence[Weight], with_gradients: bool) -> None:
        self.op, self.model, self.calls, self.bar, self.device = calibration
        self.weights, self.with_gradients, self.has_warned = weights, with_gradients, False
        # A layer without chosen weights is one too, or autograd would keep all its activations.
        owners = {module for weight in (*weights, *find_weights(self.model)) for module, _ in weight.slots}
        by_module: dict[nn.Module, list[Weight]] = {}
        for weight in weights:
            for module, _ in weight.slots:
                by_module.setdefault(module, []).append(weight)
        self.inside = {
            layer: list({id(each): each for module in layer.modules() for each in by_module.get(module, ())}.values())
            for layer in _layers(self.model, owners)
        }
        self.forwards = {layer: layer.forward for layer in self.inside}
        self.curvatures = {
            id(weight): [Curvature() for _ in range(len(weight.parameter) if weight.parameter.ndim == 3 else 1)]
            for weight in weights
        }
        self.steps: list[list[_Step]] = [[] for _ in self.calls]
        self.generator = torch.Generator().manual_seed(0)
        self.is_in_layer = False
        self.copies: dict[int, tuple[weakref.ref[Tensor], int, Tensor]] = {}

    def warn(self, error: RuntimeError) -> None:
        if not self.has_warned:
            cause = str(error).strip().partition("\n")[0].partition(". ")[0][:150]
            message = f"{self.op}: autograd fails in this model ({cause}), so calibration gains less than it could"
            warnings.warn(message, stacklevel=2)
        self.has_warned = True

    def forward(self) -> None:
        from greenlet import getcurrent, greenlet  # Only calibration needs it, so the package imports without it.

        coordinator = getcurrent()
        runners = [greenlet(partial(self._run, *each)) for each in zip(self.calls, self.steps, strict=True)]
        steps_of = dict(zip(runners, self.steps, strict=True))

        def suspended(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if self.is_in_layer:
                return self.forwards[layer](*args, **kwargs)
            # Coroutines share their thread's mode, which the model may have changed.
            was_enabled = torch.is_grad_enabled()
            coordinator.switch(layer)
            torch.set_grad_enabled(was_enabled)
            return self._call(layer, args, kwargs, steps_of[getcurrent()], was_enabled)

        with ExitStack() as cleanup:
            cleanup.enter_context(torch.enable_grad())
            bar = cleanup.enter_context(self.bar(desc="running the samples", total=len(self.inside), unit="layer"))
            for layer in self.inside:
                own = vars(layer).get("forward")
                cleanup.callback(*((delattr, layer, "forward") if own is None else (setattr, layer, "forward", own)))
                layer.forward = partial(suspended, layer)
            nested = {module for layer in self.inside for module in layer.modules()}
            cleanup.enter_context(self._on_device([each for each in self.model.modules() if each not in nested]))
            for runner in runners:
                runner.gr_context = contextvars.copy_context()
                cleanup.callback(runner.throw)
            stops, seen = [runner.switch() for runner in runners], set()
            while waiting := [stop for stop in stops if stop is not None]:
                with self._on_device(list(waiting[0].modules())):
                    stops = [
                        run.switch() if stop is waiting[0] else stop for run, stop in zip(runners, stops, strict=True)
                    ]
                # The records of the steps pin the holes that activations leave, so the heap grows with each layer.
                release_freed_memory()
                bar.update(waiting[0] not in seen)
                seen.add(waiting[0])
        self.copies.clear()

    @contextmanager
    def _on_device(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        """Move the modules' own tensors, and afterwards put the originals back, which a file may back."""
        with ExitStack() as cleanup:
            for module in modules if self.device else ():
                for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                    if tensor.device != self.device:
                        moved = tensor.detach().to(self.device)
                        cleanup.callback(setattr, module, name, tensor)
                        setattr(module, name, nn.Parameter(moved, False) if isinstance(tensor, nn.Parameter) else moved)
            yield

    def _run(self, call: Call, steps: list[_Step]) -> None:
        # A copy is no inference tensor, and the model may write to it.
        args, kwargs = _torch.map_tensors(lambda each: each.detach().to(self.device, copy=True), tuple(call))
        with torch.set_grad_enabled(self.with_gradients):
            output = self.model(*args, **kwargs)
        self._push(probes_of(output, self.generator), steps)
        del output
        if steps:  # The gradient of the logits is too large to keep for every sample.
            self._replay(steps)

    def _call(self, layer: nn.Module, args: Any, kwargs: Any, steps: list[_Step], with_probes: bool) -> Any:
        tensors, rebuild = _torch.split_tensors((args, kwargs))
        inputs = [
            _Stored(self._copy(each), each.device, get_gradient_edge(each) if each.requires_grad else None)
            for each in tensors
        ]
        with torch.no_grad(), self._observing(layer) as observer:
            results, rebuild_output = _torch.split_tensors(self.forwards[layer](*args, **kwargs))
        for use in observer.uses:
            if use.ends is None and use.x.numel() and not bool(use.x.abs().amax().isfinite()):
                raise ValueError(
                    f"{self.op}: the inputs of {use.weight.names[0]} hold NaN or Inf; check the samples and the "
                    f"earlier weights, {USE_FLOAT32}"
                )
        probes = [probe_for(each) if with_probes and each.is_floating_point() else None for each in results]
        steps.append(_Step(layer, inputs, rebuild, probes))
        return rebuild_output([r if p is None else r.detach() + p for r, p in zip(results, probes, strict=True)])

    def _copy(self, tensor: Tensor) -> Tensor:
        """Every layer gets the same masks and positions, which need only one copy."""
        known, version = self.copies.get(id(tensor)), _torch.version_of(tensor)
        if known is None or known[0]() is not tensor or known[1] != version:
            known = self.copies[id(tensor)] = (weakref.ref(tensor), version, on_disk(tensor))
        return known[2]

    @contextmanager
    def _observing(self, layer: nn.Module) -> Iterator[Observer]:
        self.is_in_layer = True
        try:
            with Observer(self.inside[layer]) as observer:
                yield observer
        finally:
            self.is_in_layer = False

    def backward(self, visit: Visitor, label: str) -> None:
        due = Counter(id(weight) for steps in self.steps for step in steps for weight in self.inside[step.layer])
        with self.bar(desc=label, total=len(self.weights), unit="weight") as bar:

            def finish(weights: Sequence[Weight]) -> None:
                for weight in (each for each in weights if not due[id(each)]):
                    with torch.no_grad():
                        visit(weight, self.curvatures.pop(id(weight)))
                    bar.update()

            finish(self.weights)
            while self.curvatures and any(self.steps):
                layer = next(filter(None, self.steps))[-1].layer
                with self._on_device(list(layer.modules())):
                    for steps in self.steps:
                        if steps and steps[-1].layer is layer:
                            self._replay(steps)
                            due.subtract(map(id, self.inside[layer]))
                finish(self.inside[layer])
                release_freed_memory()

    def _replay(self, steps: list[_Step]) -> None:
        """Take a sample's last step backwards, and drop it."""
        step = steps.pop()
        received = [None if probe is None else probe.grad for probe in step.probes]
        inputs = [each.values.to(each.device, copy=True) for each in step.inputs]
        wanted = [(index, probe_for(inputs[index])) for index, each in enumerate(step.inputs) if each.edge]
        has_gradient = any(each is not None for each in received)
        try:
            observer, found = self._differentiate(step, inputs, wanted, received if has_gradient else None)
        except RuntimeError as error:
            observer, found = self._differentiate(step, inputs, wanted, None)
            self.warn(error)
        with torch.no_grad(), torch.autocast(inputs[0].device.type if inputs else "cpu", enabled=False):
            for use in observer.uses:
                use.add_to(self.curvatures[id(use.weight)], found.get(id(use.probe)))
        self._push([(step.inputs[index].edge, found.get(id(probe))) for index, probe in wanted], steps)

    def _differentiate(
        self, step: _Step, inputs: list[Tensor], wanted: list[tuple[int, Tensor]], received: list[Tensor | None] | None
    ) -> tuple[Observer, dict[int, Tensor | None]]:
        """Run the layer. Returns what it did, and the gradient of each probe by its id."""
        with torch.set_grad_enabled(received is not None):
            probed = dict(wanted)
            args, kwargs = step.rebuild([x + probed[i] if i in probed else x for i, x in enumerate(inputs)])
            with self._observing(step.layer) as observer:
                results = _torch.tensors_in(self.forwards[step.layer](*args, **kwargs))
        pairs = [(y, g) for y, g in zip(results, received or (), strict=False) if g is not None and y.requires_grad]
        probes = [*probed.values(), *(use.probe for use in observer.uses if use.probe is not None)]
        if not (pairs and probes):
            return observer, {}
        found = torch.autograd.grad([y for y, _ in pairs], probes, [g for _, g in pairs], allow_unused=True)
        return observer, dict(zip(map(id, probes), found, strict=True))

    def _push(self, gradients: Sequence[tuple[Any, Tensor | None]], steps: Sequence[_Step]) -> None:
        """Carry gradients through the code between the layers, to the probes of these steps."""
        gradients = [pair for pair in gradients if pair[1] is not None]
        probes = [probe for step in steps for probe in step.probes if probe is not None]
        if gradients and probes:
            roots, values = zip(*gradients, strict=True)
            try:
                torch.autograd.backward(roots, values, retain_graph=True, inputs=probes)
            except RuntimeError as error:
                self.warn(error)
