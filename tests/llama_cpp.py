"""llama.cpp's own programs, as an independent reference. conda-forge has them in its package `llama.cpp`."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch


def run(program, *arguments, stream="stdout"):
    """What a program prints. It is looked for in $LLAMA_CPP_BIN, and otherwise on the PATH."""
    path = shutil.which(program, path=os.environ.get("LLAMA_CPP_BIN"))
    if path is None:
        pytest.skip(f"needs llama.cpp's {program}, on the PATH or in the folder $LLAMA_CPP_BIN")
    command = [path, *map(str, arguments)]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=300)
    assert result.returncode == 0, result.stderr[-3000:]
    return getattr(result, stream)


def last_logits(model, text):
    """The token ids of the text, and the logits of the token that follows it."""
    with tempfile.TemporaryDirectory() as folder:
        exact = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
        saving = ("--save-logits", "--logits-output-dir", folder)
        run("llama-debug", "-m", model, "-p", text, "-t", 1, "-c", 256, "--no-warmup", *exact, *saving)
        stem = Path(folder) / f"llamacpp-{Path(model).stem}"
        ids, logits = np.fromfile(f"{stem}-tokens.bin", np.int32), np.fromfile(f"{stem}.bin", np.float32)
    return ids.tolist(), torch.from_numpy(logits)


def token_ids(model, text):
    return json.loads(run("llama-tokenize", "-m", model, "-p", text, "--ids", "--no-escape", "--log-disable"))


def quantize(source, target, kind):
    run("llama-quantize", source, target, kind, 1)
    return target
