"""Tiny transformers models of every kind, with random weights. Most of their matrices hold whole tiles of 128 x 128."""

import copy

import torch
import transformers as tf

from ..tiny_models import save_byte_tokenizer

IDS = [[5, 17, 99, 3, 42, 200, 7]]
TOKENS = {"vocab_size": 256, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = TOKENS | {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.08}
TEXT = SIZES | {"num_key_value_heads": 4, "intermediate_size": 256}
HEADS = TEXT | {"head_dim": 32}
# As in real vision towers, the intermediate size is no multiple of a block.
VISION = {"hidden_size": 128, "intermediate_size": 200, "num_hidden_layers": 1, "num_attention_heads": 4}
VISION |= {"image_size": 28, "patch_size": 14}
# Every token goes to both experts, so that no rounding can change the routing and with it the logits.
ROUTED = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
LOCAL = {"num_local_experts": 2, "num_experts_per_tok": 2}
SHARED = ROUTED | {"shared_expert_intermediate_size": 128}
LATENT = {"kv_lora_rank": 128, "q_lora_rank": 128, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32}
DEEPSEEK = {"moe_intermediate_size": 128, "n_routed_experts": 2, "num_experts_per_tok": 2, "first_k_dense_replace": 1}
DELTA_NET = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 4}
DELTA_NET |= {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]}
SEQ2SEQ = TOKENS | {"d_model": 128, "decoder_start_token_id": 1}
SEQ2SEQ |= {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 4, "ffn_dim": 256}.items()
}
AUDIO = {"max_source_positions": 8, "num_mel_bins": 8, "suppress_tokens": None, "begin_suppress_tokens": None}
CLIP = VISION | {"model_type": "clip_vision_model"}

# By kind and name: the model's class, and the arguments of its config.
KINDS = {
    "decoder": {
        "llama": ("LlamaForCausalLM", TEXT),
        "qwen2": ("Qwen2ForCausalLM", TEXT | {"tie_word_embeddings": True}),
        "phi3": ("Phi3ForCausalLM", TEXT),
        "gemma2": ("Gemma2ForCausalLM", HEADS),
        "gpt_neox": ("GPTNeoXForCausalLM", SIZES | {"intermediate_size": 256}),
        "opt": ("OPTForCausalLM", SIZES | {"ffn_dim": 256, "word_embed_proj_dim": 128}),
        "falcon": ("FalconForCausalLM", SIZES),
        "gpt2": ("GPT2LMHeadModel", SIZES | {"n_positions": 64}),
    },
    "encoder": {
        "bert": ("BertForMaskedLM", SIZES | {"intermediate_size": 256}),
        "bert_classifier": ("BertForSequenceClassification", SIZES | {"intermediate_size": 256}),
    },
    "encoder-decoder": {
        "whisper": ("WhisperForConditionalGeneration", SEQ2SEQ | AUDIO),
        "bart": ("BartForConditionalGeneration", SEQ2SEQ | {"max_position_embeddings": 64}),
        "t5": ("T5ForConditionalGeneration", TOKENS | {"d_model": 128, "d_kv": 16, "d_ff": 256, "num_layers": 1}),
    },
    "multimodal": {
        "llava": ("LlavaForConditionalGeneration", {"text_config": TEXT, "vision_config": CLIP}),
        "gemma3": (
            "Gemma3ForConditionalGeneration",
            {"text_config": HEADS, "vision_config": VISION, "mm_tokens_per_image": 4},
        ),
    },
    "MoE": {
        "mixtral": ("MixtralForCausalLM", TEXT | LOCAL),
        "qwen2_moe": ("Qwen2MoeForCausalLM", TEXT | SHARED),
        "qwen3_moe": ("Qwen3MoeForCausalLM", TEXT | ROUTED),
        "qwen3_moe_ragged": ("Qwen3MoeForCausalLM", TEXT | ROUTED | {"moe_intermediate_size": 192}),
        "granitemoe": ("GraniteMoeForCausalLM", TEXT | LOCAL),
        "gpt_oss": ("GptOssForCausalLM", HEADS | LOCAL),
        "deepseek_v3": ("DeepseekV3ForCausalLM", TEXT | LATENT | DEEPSEEK | {"n_group": 1, "topk_group": 1}),
    },
    "hybrid": {
        "qwen3_next": ("Qwen3NextForCausalLM", HEADS | DELTA_NET | SHARED),
        "qwen3_5": ("Qwen3_5ForCausalLM", HEADS | DELTA_NET),
        "lfm2": ("Lfm2ForCausalLM", TEXT | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 128}),
    },
}
MODELS = {name: recipe for models in KINDS.values() for name, recipe in models.items()}


def build(name, dtype=torch.float32):
    """The model in evaluation mode. Its norms and biases are random too, so that a lost one shows."""
    class_name, arguments = MODELS[name]
    kind = getattr(tf, class_name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**copy.deepcopy(arguments))).eval()
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if parameter.ndim == 1 and ("norm" in key.lower() or "bias" in key):
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model.to(dtype)


def save(name, folder, dtype=torch.float32):
    """Write the model and a tokenizer to `folder`, and return that."""
    save_byte_tokenizer(folder)
    build(name, dtype).save_pretrained(folder)
    return folder


def model_class(name):
    return getattr(tf, MODELS[name][0])


def inputs(model):
    """Arguments that reach every layer of the text model, and of Whisper's encoder."""
    ids = torch.tensor(IDS)
    if model.main_input_name == "input_features":
        return {"input_features": torch.ones(1, 8, 16, dtype=model.dtype), "decoder_input_ids": ids}
    return {"input_ids": ids} | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})


def logits(model):
    with torch.no_grad():
        return model(**inputs(model)).logits
