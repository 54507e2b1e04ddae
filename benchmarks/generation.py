"""`bt.Generator` against llama.cpp on the same GGUF files, and against the time to read their bytes once."""

import contextlib
import io
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch

import blocktensor as bt
from blocktensor._commands.arguments import hide_loading_bars
from blocktensor_cli import main

from .harness import Row, in_new_process, race, rounded, save_plot, status
from .llama_bench import LlamaBench
from .models import LLAMA_1B, save_random_model

SMOL, SMOL_NAME = "SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE, ACTIVATIONS = "q8_0", (None, "q8_0")
TOKENS, ROUNDS = 32, 5
# For each model and format, the numbers of cached tokens at which it decodes, and the lengths of its prompts.
WORK = {
    (SMOL, "q4_0"): ((256, 1024, 2048, 4096), (4096,)),
    ("1B", "q4_0"): ((256, 4096), (256,)),
    ("1B", "q4_k_m"): ((256,), (256,)),
}


@contextlib.contextmanager
def _files(options, keys: Sequence[tuple[str, str]]) -> Iterator[dict[tuple[str, str], Path]]:
    """The GGUF files. Those in --models are used again."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, dense = options.models or Path(scratch), Path(scratch, "dense")
        folder.mkdir(parents=True, exist_ok=True)
        paths = {(model, fmt): folder / f"{model}-{fmt}.gguf" for model, fmt in keys}
        for (model, fmt), path in paths.items():
            if path.exists():
                continue
            if model != SMOL and not dense.exists():
                save_random_model(dense, LLAMA_1B | {"max_position_embeddings": 8192})
            with contextlib.redirect_stdout(io.StringIO()):
                if main(["quantize", SMOL_NAME if model == SMOL else str(dense), str(path), "--format", fmt]):
                    raise SystemExit(1)
        yield paths


def _prompt(length: int) -> list[int]:
    return torch.randint(256, (length,), generator=torch.Generator().manual_seed(0)).tolist()


def _decode(generator, cached: int) -> float:
    """This includes choosing each token. Only the first round runs the whole prompt, which then stays in the cache."""
    from blocktensor._models.generate.engine import timed_answer

    return 1000 / timed_answer(generator, _prompt(cached), TOKENS).tokens_per_second


def _prefill(generator, length: int) -> float:
    prompt = _prompt(length)
    generator.reset()
    start = time.perf_counter()
    generator.feed(prompt)
    return 1000 * (time.perf_counter() - start) / length


def _medians(measures: Sequence[Callable[[], float]]) -> list[float]:
    """The contenders take turns, because a shared machine's memory bandwidth can halve from one minute to the next."""
    rounds = [[measure() for measure in measures] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _read_once(generator) -> float:
    """The faster of two plain reads of as many bytes as the weights and the cache take, again and again."""
    from blocktensor._kernels import cpu_backend
    from blocktensor._models.weights import parameter_bytes
    from blocktensor._packed.memory import prefer_huge_pages

    nbytes = parameter_bytes(generator._model) + generator.cache_nbytes
    values = prefer_huge_pages(torch.empty(nbytes // 4)).fill_(1)
    return min(race(lambda: cpu_backend().amax(values), values.sum, rounds=3))


def _line(*cells: object) -> str:
    return f"| {' | '.join(rounded(each) if isinstance(each, float) else str(each) for each in cells)} |"


def generation(options) -> Iterator[str]:
    hide_loading_bars()
    peers = options.llama_bench or LlamaBench.installed()
    names = ["blocktensor", "with q8_0 activations", *(peer.name for peer in peers), "Reading the bytes once"]
    yield f"\n{_line('Milliseconds per token', *names)}\n{'|---' * (len(names) + 1)}|"
    curves = {}
    with _files(options, list(WORK)) as paths:
        for (model, fmt), (depths, prompts) in WORK.items():
            path = paths[model, fmt]
            generators = [bt.Generator(path, cache=CACHE, activations=each) for each in ACTIVATIONS]
            for cached in depths:
                ours = [partial(_decode, generator, cached) for generator in generators]
                theirs = [partial(peer.decode, path, cached, TOKENS) for peer in peers]
                times = _medians([*ours, *theirs, partial(_read_once, generators[0])])
                curves.setdefault((model, fmt), {})[cached] = times
                yield _line(f"decode, {model}, {fmt}, {cached} cached", *times)
            for length in prompts:
                ours = [partial(_prefill, generator, length) for generator in generators]
                times = _medians([*ours, *(partial(peer.prompt, path, length) for peer in peers)])
                yield _line(f"prompt of {length}, {model}, {fmt}", *times, "")
    if options.plot:
        plot(names, curves)


def plot(names: Sequence[str], curves: dict[tuple[str, str], dict[int, list[float]]]) -> None:
    from matplotlib.figure import Figure

    curves = {key: times for key, times in curves.items() if len(times) > 1}
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    for axes, ((model, fmt), times) in zip(figure.subplots(1, len(curves)), curves.items(), strict=True):
        for index, name in enumerate(names):
            look = {"color": "gray", "linestyle": ":"} if name == names[-1] else {"marker": "os^Dv"[index % 5]}
            axes.plot(list(times), [1000 / each[index] for each in times.values()], label=name, **look)
        axes.set(title=f"{model}, {fmt}", xlabel="cached tokens", ylabel="decoded tokens per second", ylim=0, xlim=0)
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(names), frameon=False)
    save_plot(figure, "generation.svg")


def _growth(path: Path, threads: int) -> tuple[int, int]:
    """By how much the peak resident size grows once the libraries are imported, and the size of the cache."""
    from transformers import LlamaForCausalLM  # noqa: F401

    from blocktensor._models.generate.engine import timed_answer

    hide_loading_bars()
    torch.set_num_threads(threads)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    generator = bt.Generator(path, cache=CACHE)
    timed_answer(generator, _prompt(512), TOKENS)
    return status("VmHWM") - before, generator.cache_nbytes


def generation_memory(options) -> Iterator[Row]:
    with _files(options, list(WORK)) as paths:
        for (model, fmt), path in paths.items():
            growth, cache = in_new_process(_growth, path, options.threads)
            least = (path.stat().st_size + cache) / 1e6
            yield Row(f"peak resident growth, {model}", fmt, growth / 1e6, "the file and the cache", least, "MB")


def model_generate(options) -> Iterator[Row]:
    """transformers' own loop on a quantized model, as the difference between the times of a long and a short answer."""
    from transformers import CompileConfig

    hide_loading_bars()
    ids, compiling = torch.tensor([_prompt(256)]), CompileConfig(mode="default")
    compiling._compile_all_devices = True  # transformers otherwise compiles only on accelerators
    static = {"cache_implementation": "static", "max_cache_len": 320, "compile_config": compiling}

    def answer(model, settings: dict, count: int) -> None:
        model.generate(ids, do_sample=False, min_new_tokens=count, max_new_tokens=count, **settings)

    with _files(options, [(SMOL, "q4_0")]) as paths:
        plain, fused = (bt.load_model(paths[SMOL, "q4_0"], dtype=torch.bfloat16) for _ in range(2))
        fused.set_attn_implementation("blocktensor")
        ways = [(plain, {}), (fused, {}), (fused, static)]
        times = race(*(partial(answer, *way, count) for way in ways for count in (1 + TOKENS, 1)), rounds=ROUNDS)
    eager, attention, compiled = ((long - short) / TOKENS for long, short in zip(times[::2], times[1::2], strict=True))
    yield Row(f"`model.generate`, {SMOL}, a decoded token, our attention", "q4_0", attention, "eager, with sdpa", eager)
    yield Row("the same, compiled", "q4_0", compiled, "eager, with sdpa", eager)
