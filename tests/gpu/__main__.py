"""Runs the kernel and op tests on a GPU, and then the GPU benchmark: `python3 -m tests.gpu`.

It works in a plain checkout, installs and builds nothing, and stops within 8 minutes. Arguments that it does not know
go to pytest.
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
NEEDED = ("torch", "triton", "numpy", "pytest", "safetensors", "huggingface_hub", "charset_normalizer", "tqdm", "wrapt")
TEST_SECONDS, TOTAL_SECONDS = 330, 460
# Compiling kernels takes most of the time, and one core per process. Each process also holds a CUDA context.
MOST_WORKERS = 14


def run(label, arguments, environment, deadline):
    """Runs Python with these arguments, and returns whether it succeeded before the deadline."""
    process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, start_new_session=True)
    try:
        return process.wait(None if deadline is None else deadline - time.monotonic()) == 0
    except subprocess.TimeoutExpired:
        print(f"\n{label} ran out of time; run a part, or pass --no-time-limit", file=sys.stderr)
        return False
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def main():
    start = time.monotonic()
    parser = argparse.ArgumentParser(prog="python3 -m tests.gpu", description=__doc__, allow_abbrev=False)
    parser.add_argument("--interpret", action="store_true", help="rehearse on the CPU, in Triton's interpreter")
    parser.add_argument("--no-time-limit", action="store_true", help="let the tests and the benchmark run to their end")
    options, for_pytest = parser.parse_known_args()
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        parser.error(f"{sys.executable} lacks {', '.join(missing)}; use a Python that has them")

    paths = [str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    environment |= {"TRITON_INTERPRET": str(int(options.interpret)), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    if options.interpret:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    elif not run("torch", ["-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"], environment, None):
        parser.error("torch sees no CUDA device; pass --interpret to rehearse on the CPU")

    tests = ["-m", "pytest", "-q", "--tb=short", "--confcutdir=tests/gpu", "tests/gpu"]
    if importlib.util.find_spec("xdist"):
        tests += ["-n", str(min(len(os.sched_getaffinity(0)), MOST_WORKERS))]
    if not options.interpret:
        tests += ["-k", "not compiles_for_sm"]  # On a GPU, every other test compiles the kernels.
    steps = {
        "the tests": ([*tests, *for_pytest], TEST_SECONDS),
        "the benchmark": (["-m", "benchmarks.gpu"], TOTAL_SECONDS),
    }
    failed = [
        label
        for label, (arguments, seconds) in steps.items()
        if not run(label, arguments, environment, None if options.no_time_limit else start + seconds)
    ]
    return f"{' and '.join(failed)} failed" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
