"""Linear layers that share an input, which inference engines concatenate into one matmul.

vLLM fuses these groups when it loads a checkpoint, so their members need one format and one outer scale. Our own
generation fuses the same ones.
"""

FUSED_GROUPS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
