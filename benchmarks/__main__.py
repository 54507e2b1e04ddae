"""Prints the tables of docs/performance.md, which says how to read them."""

import argparse
import logging
import platform
import re
from pathlib import Path

import torch

import blocktensor as bt

from . import (
    algebra,
    calibration_text,
    checkpoints,
    distribution,
    encoders,
    fine_tuning,
    generation,
    gpu,
    kernels,
    kv_cache,
    optimizer,
    places,
    products,
    small_calls,
    training,
)
from .harness import HEADER, Row
from .llama_bench import LlamaBench

PARTS = {
    part.__name__: part
    for part in (
        *(products.matmuls, products.beside_ggml, products.batches, products.outer_grids),
        *(small_calls.small_calls, gpu.gpu),
        *(generation.generation, generation.generation_memory, generation.model_generate),
        *(kv_cache.attention, kv_cache.cache_accuracy),
        *(kernels.quantize, kernels.dequantize, encoders.encoders),
        *(algebra.views, algebra.joins, algebra.reductions, algebra.memory, places.places),
        *(distribution.gather, distribution.cut_blocks, distribution.tiles, distribution.mappers),
        *(checkpoints.checkpoints, calibration_text.calibration_text, fine_tuning.fine_tuning),
        *(optimizer.optimizer, training.training_steps, training.loss_curves),
    )
}


def processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.machine()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument(
        "--ggml-peer",
        type=Path,
        default=products.GGML_PEER,
        help="the module that drives llama.cpp's kernels; without it, or without llama-cpp-python, ggml is not run",
    )
    parser.add_argument(
        "--llama-bench",
        type=LlamaBench,
        action="append",
        metavar="[NAME=]COMMAND",
        help="a peer for generation, such as 'ik_llama.cpp=ik/llama-bench -rtr 1'; repeatable "
        "(default: the one in $LLAMA_CPP_BIN or on the PATH, which should be built for this processor)",
    )
    parser.add_argument("--models", type=Path, metavar="FOLDER", help="keep the GGUF files for generation there")
    parser.add_argument("--runs", type=Path, metavar="FOLDER", help="keep the finished runs of loss_curves there")
    parser.add_argument("--plot", action="store_true", help="write the plots of generation and loss_curves to docs/")
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"unknown part {unknown[0]!r}; use any of {', '.join(PARTS)}")
    logging.disable(logging.WARNING)
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)

    print(f"{processor()}, {options.threads} threads, torch {torch.__version__}, kernels: {bt.backend_info()}\n")
    for name in options.parts or PARTS:
        header = None
        for row in PARTS[name](options):
            if isinstance(row, Row) and header is None:
                print(header := f"\n| {' | '.join(HEADER)} |\n{'|---' * len(HEADER)}|")
            print(f"| {' | '.join(row.cells())} |" if isinstance(row, Row) else row, flush=True)


if __name__ == "__main__":
    main()
