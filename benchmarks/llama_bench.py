"""llama.cpp's own benchmark program, or that of a fork such as ik_llama.cpp, as a peer."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import torch


class LlamaBench:
    """Each time is in milliseconds per token, with flash attention, for one run after the program's own warm-up."""

    def __init__(self, command: str) -> None:
        """`command` is a path with any arguments of its own, after an optional `name=`."""
        name, _, rest = command.partition("=")
        has_name = bool(rest) and " " not in name and os.sep not in name
        self.name, self._command = (name, shlex.split(rest)) if has_name else ("llama.cpp", shlex.split(command))
        if not self._command or shutil.which(self._command[0]) is None:
            raise ValueError(f"{command!r} names no program")
        usage = subprocess.run([self._command[0], "--help"], capture_output=True, text=True)
        self._has_depth = "--n-depth" in usage.stdout + usage.stderr

    @classmethod
    def installed(cls) -> "list[LlamaBench]":
        """The one in $LLAMA_CPP_BIN or on the PATH, if there is one."""
        path = shutil.which("llama-bench", path=os.environ.get("LLAMA_CPP_BIN"))
        return [cls(shlex.quote(path))] if path else []

    def _run(self, model: Path, cache: str, tokens: int, *test: object) -> float:
        settings = ("-m", model, "-t", torch.get_num_threads(), "-fa", 1, "-ctk", cache, "-ctv", cache, "-r", 1)
        command = [*self._command, *map(str, (*settings, "-o", "json", *test))]
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"{shlex.join(command)} failed:\n{result.stderr[-2000:]}")
        (record,) = json.loads(result.stdout)
        return record["samples_ns"][0] / 1e6 / tokens

    def prompt(self, model: Path, tokens: int) -> float:
        """With a float16 cache, because llama.cpp has no tiled attention for a quantized one."""
        return self._run(model, "f16", tokens, "-p", tokens, "-n", 0)

    def decode(self, model: Path, cached: int, tokens: int) -> float:
        """With the faster of a float16 and a q8_0 cache."""
        test = ("-n", tokens, "-d", cached) if self._has_depth else ("-n", 0, "-gp", f"{cached},{tokens}")
        return min(self._run(model, cache, tokens, "-p", 0, *test) for cache in ("f16", "q8_0"))
