"""Linear layers that share an input, which inference engines concatenate into one matmul."""

# Our own generation fuses these.
FUSED_GROUPS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
# vLLM fuses these when it loads a checkpoint, in this order, so their members need one format and one outer scale.
VLLM_FUSED_GROUPS = (
    *FUSED_GROUPS,
    ("query", "key", "value"),  # BERT
    ("in_proj_qkv", "in_proj_z"),  # Qwen3.5
    ("in_proj_b", "in_proj_a"),
    ("wq_a", "wkv", "wgate"),  # DeepSeek-V4: attention has the first two, and its compressors have the last two
)
