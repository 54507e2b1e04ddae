"""Greedy generation as `blocktensor generate` runs it, against llama.cpp on the same GGUF file."""

import contextlib
import importlib.util
import io
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

import blocktensor as bt
from blocktensor_cli import main

from .harness import Row
from .models import LLAMA_1B, save_random_model

PROMPT, TOKENS, ROUNDS = 256, 32, 3


def _ours(path: Path, activations: str | None = None):
    from blocktensor._checkpoint.reader import open_model
    from blocktensor._models.generate import engine
    from blocktensor._models.hf import loading

    checkpoint = open_model(path)
    model, tokenizer = (
        loading.model_from(checkpoint, engine.best_dtype(checkpoint)),
        loading.tokenizer_from(checkpoint),
    )
    engine.prepare(model, activations and bt.formats()[activations])

    def run(ids: torch.Tensor) -> tuple[float, float]:
        timing = engine.generate(model, tokenizer, ids, TOKENS, lambda text: None, min_new_tokens=TOKENS)
        return timing.first_token_seconds / PROMPT, 1 / timing.tokens_per_second

    return run


def _llama_cpp(path: Path):
    import llama_cpp

    threads = torch.get_num_threads()
    model = llama_cpp.Llama(str(path), n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False)

    def run(ids: torch.Tensor) -> tuple[float, float]:
        model.reset()
        start = time.perf_counter()
        model.eval(ids[0].tolist())
        first = time.perf_counter()
        for token in range(TOKENS - 1):  # without the cost of choosing a token
            model.eval([token])
        return (first - start) / PROMPT, (time.perf_counter() - first) / (TOKENS - 1)

    return run


def _rows(path: Path, name: str) -> Iterator[Row]:
    ids = torch.randint(256, (1, PROMPT))
    runs = [_ours(path), _ours(path, "q8_0"), *([_llama_cpp(path)] if importlib.util.find_spec("llama_cpp") else [])]
    rounds = [[run(ids) for run in runs] for _ in range(ROUNDS)]
    for phase, work in enumerate((f"a token of a prompt of {PROMPT}", "a decoded token")):
        plain, rounded, *theirs = (
            1000 * statistics.median(each[phase] for each in times) for times in zip(*rounds, strict=True)
        )
        yield Row(work, name, plain, "llama.cpp", min(theirs, default=None))
        yield Row(f"{work}, q8_0 activations", name, rounded, "llama.cpp", min(theirs, default=None))


def generation(options) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(Path(folder, "dense"), LLAMA_1B)
        for name in ("q4_0", "q4_k_m"):
            with contextlib.redirect_stdout(io.StringIO()):
                main(["quantize", f"{folder}/dense", f"{folder}/{name}.gguf", "--format", name])
            yield from _rows(Path(folder, f"{name}.gguf"), name)
