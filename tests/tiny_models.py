"""Small transformers models with random weights."""

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SIZES = {
    "vocab_size": 256,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
}
LLAMA = SIZES | {"intermediate_size": 176, "num_key_value_heads": 2, "head_dim": 16, "eos_token_id": None}
# Whole groups of 128.
WIDE = LLAMA | {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 4, "head_dim": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 100.0}
CONFIGS = {
    "wide": lambda: tf.LlamaConfig(**WIDE),
    "wide_moe": lambda: tf.Qwen3MoeConfig(
        **WIDE, num_experts=3, num_experts_per_tok=2, moe_intermediate_size=128, norm_topk_prob=True
    ),
    "wide_oss": lambda: tf.GptOssConfig(**WIDE, num_local_experts=4, num_experts_per_tok=2),
    "qwen2": lambda: tf.Qwen2Config(**LLAMA | {"intermediate_size": 192}),
    "llama": lambda: tf.LlamaConfig(**LLAMA, tie_word_embeddings=True),
    "llama_yarn": lambda: tf.LlamaConfig(
        **LLAMA, attention_bias=True, mlp_bias=True, hidden_act="gelu", rope_parameters=YARN
    ),
    "qwen3": lambda: tf.Qwen3Config(**LLAMA | {"head_dim": 32}),
    "mistral": lambda: tf.MistralConfig(**LLAMA, sliding_window=8),
    "gemma2": lambda: tf.Gemma2Config(**LLAMA),
    "gpt2": lambda: tf.GPT2Config(**SIZES, n_positions=64, bos_token_id=None, eos_token_id=None),
    "gpt_oss": lambda: tf.GptOssConfig(**LLAMA, num_local_experts=4, num_experts_per_tok=2),
    "qwen3_moe": lambda: tf.Qwen3MoeConfig(**LLAMA, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=96),
}


def tiny_model(kind, **options):
    torch.manual_seed(0)
    return tf.AutoModelForCausalLM.from_config(CONFIGS[kind](), **options).eval()


def greedy(model, tokens=12):
    ids = torch.tensor([[5, 17, 99, 3, 42]])
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False)[0].tolist()


def logits(model):
    with torch.no_grad():
        return model(torch.tensor([[5, 17, 99, 3, 42, 200, 7]])).logits


def save_byte_tokenizer(folder, chat_template=None):
    """A tokenizer that has one token per byte."""
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=chat_template).save_pretrained(folder)


def save_tiny_model(folder, kind="llama", chat_template=None, **options):
    save_byte_tokenizer(folder, chat_template)
    tiny_model(kind, **options).save_pretrained(folder)
    return str(folder)


def save_overflowing_model(folder, kind="llama"):
    """A float16 model whose weights are finite, and whose activations are too large for that type."""
    save_tiny_model(folder, kind)
    model = tiny_model(kind)
    for name, parameter in model.named_parameters():
        if ".0.mlp." in name and parameter.ndim == 2:
            parameter.data *= 1000
    model.half().save_pretrained(folder)
    return str(folder)
