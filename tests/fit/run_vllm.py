"""Opens model folders in vLLM's CPU build: `python run_vllm.py TOKENS MODE:FOLDER...`, with the ids as a JSON list.

The mode `run` gives the log-probabilities after each token but the last. Few formats have a kernel for the CPU, so the
mode `load` mocks the kernels. vLLM then builds its model from the config and loads the weights, and the result says
which parameters the files did not fill, and which fused layers got several outer scales. Each result, or a traceback,
goes to `FOLDER.json`.

This needs a Python that has vLLM, and nothing of blocktensor. It forks for each model, as vLLM is slow to import and
keeps global state.
"""

import gc
import json
import multiprocessing
import os
import re
import sys
import traceback
from pathlib import Path
from unittest.mock import MagicMock

os.environ |= {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "HF_HUB_OFFLINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
}

import torch
import vllm
import vllm.v1.engine.llm_engine
import vllm.v1.worker.cpu_worker
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.models import registry

QUANTIZATION = "vllm.model_executor.layers.quantization"
UNTOUCHED = 0xA5


class Loaded(BaseException):
    """Ends the engine's start once the weights are in."""


def start(folder):
    return vllm.LLM(
        folder,
        skip_tokenizer_init=True,
        enforce_eager=True,
        distributed_executor_backend="uni",
        max_model_len=32,
        max_num_seqs=1,
        max_logprobs=-1,
        kv_cache_memory_bytes=1 << 26,
        gpu_memory_utilization=0.05,
        limit_mm_per_prompt={"image": 0, "video": 0},
    )


def run(folder, tokens):
    settings = vllm.SamplingParams(max_tokens=1, prompt_logprobs=-1, detokenize=False)
    (output,) = start(folder).generate({"prompt_token_ids": tokens}, settings, use_tqdm=False)
    return [[row[token].logprob for token in sorted(row)] for row in output.prompt_logprobs[1:]]


def mock_kernels():
    from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors_moe as methods

    for file in Path(methods.__file__).parent.glob("*_w[48n]*.py"):
        if "rdna" not in file.name and "flydsl" not in file.name:
            __import__(f"{methods.__name__}.{file.stem}")
    for module in [module for name, module in sys.modules.items() if name.startswith(QUANTIZATION)]:
        for name in list(vars(module)):
            if re.fullmatch(r"(init|choose)_\w+_kernel", name):
                setattr(module, name, MagicMock(return_value=MagicMock(__name__=name)))
            elif re.fullmatch(r"select_\w+_moe_backend", name):
                setattr(module, name, MagicMock(return_value=(MagicMock(), MagicMock())))


def rows(parameter):
    """The bytes of each row, of which a fused layer gets some from each tensor."""
    data = parameter.data.view(-1).view(torch.uint8)
    return data.view(parameter.numel() // parameter.shape[-1] if parameter.ndim > 1 else parameter.numel(), -1)


def load(folder, tokens):
    def load_and_stop(loader, model, config):
        parameters = {name: each for name, each in model.named_parameters() if each.numel()}
        for each in parameters.values():
            rows(each).fill_(UNTOUCHED)
        load_weights(loader, model, config)
        raise Loaded(parameters)

    mock_kernels()
    load_weights, DefaultModelLoader.load_weights = DefaultModelLoader.load_weights, load_and_stop
    try:
        start(folder)
    except Loaded as loaded:
        (parameters,) = loaded.args
    outer = {name: each for name, each in parameters.items() if name.endswith("weight_global_scale")}
    return {
        "unfilled": [name for name, each in parameters.items() if (rows(each) == UNTOUCHED).all(1).any()],
        "uneven": [name for name, each in outer.items() if "w2_" not in name and (each != each[..., :1]).any()],
    }


def report(mode, folder, tokens):
    try:
        result = {"run": run, "load": load}[mode](folder, tokens)
    except Exception:
        result = traceback.format_exc()
    Path(f"{folder}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    get_quantization_config("compressed-tensors")  # imports every method, once for all forks
    registry._run_in_subprocess = lambda inspect: inspect()  # it would import vLLM anew for each architecture
    gc.freeze()
    for job in sys.argv[2:]:
        arguments = (*job.split(":", 1), json.loads(sys.argv[1]))
        process = multiprocessing.get_context("fork").Process(target=report, args=arguments)
        process.start()
        process.join()
