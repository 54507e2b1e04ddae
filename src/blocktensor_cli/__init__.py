"""The `blocktensor` command.

This package parses arguments, launches ranks and prints. The work is done by `blocktensor._commands`, the only part of
the library that it imports. Importing that imports torch, which `--help` and a bad argument should not wait for, so
each command imports it only after its own checks.
"""

import argparse
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib.metadata import version
from typing import NoReturn

from . import checkpoints, evaluate, generate, inspection, ranks
from .terminal import report


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        report(f"{self.prog}: {message} (see {self.prog} --help)")
        sys.exit(2)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="blocktensor", description="Quantize, convert, shard, evaluate and run language models.")
    parser.add_argument("--version", action="version", version=f"blocktensor {version('blocktensor')}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for command in (generate, checkpoints, inspection, evaluate):
        command.add_parser(commands)
    return parser


@contextmanager
def _tidy_termination() -> Iterator[None]:
    """Let SIGTERM unwind the stack, so that half-written output files are removed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    args.arguments = sys.argv[1:] if argv is None else list(argv)
    prefix = f"blocktensor {args.command}"

    def show_warning(message: Warning | str, *details: object, **more: object) -> None:
        report(f"{prefix}: warning: {message}")

    logging.disable(logging.WARNING)  # hides the notices that libraries log on import
    try:
        with warnings.catch_warnings(), _tidy_termination() if hasattr(args, "out") else nullcontext():
            warnings.showwarning = show_warning
            args.run(args)
    except KeyboardInterrupt:
        report(f"{prefix}: interrupted")
        return 130
    except BrokenPipeError:  # stdout's reader has exited, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, TypeError, OSError) as error:
        report(f"{prefix}: {error}")
        return 1
    except Exception as error:  # a model's own code and templates can raise anything
        report(f"{prefix}: {type(error).__name__}: {error}")
        return 1
    finally:
        logging.disable(logging.NOTSET)
    return 0


def _program() -> NoReturn:
    """`main` as a whole process: the entry point of the command and of `python -m`."""
    ranks.end_process(main())
