"""A step of QLoRA beside bitsandbytes, and a step of LoRA on stacked experts beside dense ones."""

import ctypes
import importlib.util
import statistics
import tempfile
import time

import torch

import blocktensor as bt

from .harness import Row, in_new_process, peak_rise

TOKENS = (32, 256)
STEPS = 3
UNITS = {"time": "ms", "CPU time": "ms", "memory": "MB"}
# One layer of each model. The vocabulary is small, because bitsandbytes leaves the embedding and the head dense.
SMALL = {"num_hidden_layers": 1, "vocab_size": 512, "num_key_value_heads": 8}
LLAMA = SMALL | {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32}  # Llama 3.2 1B
# gpt-oss-20b, with 4 of its 32 experts. As there, each expert gets a small share of the tokens.
GPT_OSS = SMALL | {"hidden_size": 2880, "intermediate_size": 2880, "num_attention_heads": 8}
GPT_OSS |= {"num_local_experts": 4, "num_experts_per_tok": 1}


def _stored_bytes(parameter):
    state = getattr(parameter, "quant_state", None)  # of bitsandbytes
    return parameter.nbytes + (0 if state is None else state.absmax.nbytes)


def _measure(model, tokens):
    """A step's median milliseconds of wall time and of CPU time, and the megabytes of parameters plus peak use."""
    ids = torch.randint(SMALL["vocab_size"], (1, tokens), generator=torch.Generator().manual_seed(0))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])

    def step():
        wall, cpu = time.perf_counter(), time.process_time()
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return 1000 * (time.perf_counter() - wall), 1000 * (time.process_time() - cpu)

    ctypes.CDLL(None).malloc_trim(0)  # or the step would reuse memory that the process already holds
    rise, _ = peak_rise(step)
    walls, cpus = zip(*(step() for _ in range(STEPS)), strict=True)
    megabytes = (sum(map(_stored_bytes, model.parameters())) + rise) / 1e6
    return statistics.median(walls), statistics.median(cpus), megabytes


def _contender(folder, is_ours, threads):
    import peft
    import transformers as tf

    def measure(name, dtype, config, lengths, **targets):
        model = tf.AutoModelForCausalLM.from_pretrained(f"{folder}/{name}", dtype=dtype, quantization_config=config)
        model.enable_input_require_grads()  # as for any layer but the first
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, **targets)).train()
        return {(name, str(dtype).removeprefix("torch."), tokens): _measure(model, tokens) for tokens in lengths}

    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    torch.set_num_threads(threads)
    options, results = {"skip": ["embed_tokens", "lm_head"], "scale_rule": "published"}, {}
    for dtype in (torch.bfloat16, torch.float32) if is_ours or importlib.util.find_spec("bitsandbytes") else ():
        if is_ours:
            config = bt.BlockTensorConfig("nf4", **options)
        else:
            config = tf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
        results |= measure("llama", dtype, config, TOKENS, target_modules="all-linear")
    config = bt.BlockTensorConfig("mxfp4", **options) if is_ours else None
    targets = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    return results | measure("experts", torch.bfloat16, config, TOKENS[-1:], **targets)


def fine_tuning(options):
    import transformers as tf

    tf.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        for name, config in {"llama": tf.LlamaConfig(**LLAMA), "experts": tf.GptOssConfig(**GPT_OSS)}.items():
            tf.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(f"{folder}/{name}")
        ours, theirs = (in_new_process(_contender, folder, is_ours, options.threads) for is_ours in (True, False))
    for (name, dtype, tokens), figures in ours.items():
        work, fmt, peer = ("QLoRA", "nf4", "bitsandbytes") if name == "llama" else ("LoRA on experts", "mxfp4", "dense")
        others = theirs.get((name, dtype, tokens), [None] * 3)
        for (what, unit), mine, other in zip(UNITS.items(), figures, others, strict=True):
            yield Row(f"{work}, {dtype}, {tokens} tokens: {what}", fmt, mine, peer, other, unit)
