"""vLLM's CPU build opens our files. It has its own pins, so `$VLLM_PYTHON` names a Python that has it."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch

import blocktensor as bt

from ..helpers import run
from . import zoo
from .test_targets import CT, save_llama4, save_stacked

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif("VLLM_PYTHON" not in os.environ, reason="$VLLM_PYTHON names no Python with vLLM's CPU build"),
]

RUN = ["llama", "qwen2", "phi3", "gpt_neox", "opt", "falcon"]
FORMATS = ["int4", "q8_0", "nvfp4", "mxfp4", "mxfp8", "fp8", "fp8_block"]
LOADED = ["bert", "qwen2_moe", "qwen3_moe_ragged", "granitemoe", "gpt_oss", "deepseek_v3", "qwen3_next", "qwen3_5"]
LOADED += ["lfm2", "llama4", "qwen3_5_moe", "llava", "gemma3"]
BEYOND_THE_ZOO = {"llama4": save_llama4, "qwen3_5_moe": save_stacked}
# Published configs have these keys, which only vLLM reads.
KEYS = {"deepseek_v3": {"topk_method": "noaux_tc"}, "lfm2": {"conv_dim": 128, "block_dim": 128}}
# The mode of run_vllm.py, the model, the format and the convention.
CASES = [
    *(("run", name, "q4_0", CT) for name in RUN),
    *(("load", "mixtral", fmt, CT) for fmt in FORMATS),
    *(("load", name, *target) for name in LOADED for target in (("nvfp4", CT), ("fp8_block", "fp8"))),
]
TABLE = [
    ("vLLM", f"running 4-bit integers in `{CT}` on a CPU: {', '.join(RUN)}", "works"),
    ("vLLM", f"loading `{CT}` with experts, kernels mocked: {', '.join(FORMATS)}", "works"),
    ("vLLM", f"loading `{CT}` and `fp8`, kernels mocked: {', '.join(LOADED)}", "works"),
]
# The KV cache's scales are optional, and weight-only NVFP4 does not use its input scales.
OPTIONAL = re.compile(r".*\.((q|k|v|prob)_(scale|zero_point)|w(13|2)_input_global_scale)")


@pytest.fixture(scope="module")
def folders(request, tmp_path_factory):
    """All the selected cases go to one process."""
    root, folders = tmp_path_factory.mktemp("vllm"), {}
    for case in (item.callspec.params["case"] for item in request.session.items if item.module is request.module):
        _, name, fmt, target = case
        if not (source := root / name).exists():
            BEYOND_THE_ZOO[name](source) if name in BEYOND_THE_ZOO else zoo.save(name, source, torch.bfloat16)
            config = source / "config.json"
            config.write_text(json.dumps(json.loads(config.read_text()) | KEYS.get(name, {})))
        folders[case] = root / "-".join(case)
        run("quantize", source, folders[case], "--format", fmt, "--to", target)
    script, jobs = Path(__file__).with_name("run_vllm.py"), [f"{case[0]}:{path}" for case, path in folders.items()]
    subprocess.run([os.environ["VLLM_PYTHON"], script, json.dumps(zoo.IDS[0]), *jobs], check=True)
    return folders


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_vllm(case, folders):
    result = json.loads(Path(f"{folders[case]}.json").read_text())
    assert not isinstance(result, str), result
    if case[0] == "load":
        assert [name for name in result["unfilled"] if not OPTIONAL.fullmatch(name)] == result["uneven"] == []
    else:
        pair = torch.tensor(result), zoo.logits(bt.load_model(folders[case]))[0, :-1].float()
        actual, expected = (each - each.mean(-1, keepdim=True) for each in pair)
        assert (actual - expected).norm() < 0.03 * expected.norm()
