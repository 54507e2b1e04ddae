"""Llama models with random weights."""

from pathlib import Path

import torch

import blocktensor as bt

LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
LLAMA_TENTH = LLAMA_1B | {"vocab_size": 1024, "num_hidden_layers": 2}


def save_random_model(folder: Path, sizes: dict[str, int]) -> int:
    """In bfloat16, with a tokenizer that has a token per byte. Returns the number of parameters."""
    import transformers as tf
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    config = tf.LlamaConfig(**sizes, tie_word_embeddings=True, dtype="bfloat16", bos_token_id=None, eos_token_id=None)
    with torch.device("meta"):
        shapes = {name: parameter.shape for name, parameter in tf.LlamaForCausalLM(config).named_parameters()}
    pool = torch.randn(max(shape.numel() for shape in shapes.values()) + len(shapes)).mul_(0.02).bfloat16()
    tensors = {
        name: pool[index : index + shape.numel()].view(shape) if len(shape) > 1 else pool.new_ones(shape)
        for index, (name, shape) in enumerate(shapes.items())
    }
    bt.save(tensors, folder, "dense", config=config.to_dict())
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return sum(shape.numel() for shape in shapes.values())
