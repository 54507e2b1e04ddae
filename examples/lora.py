"""LoRA through peft on a frozen MXFP4 model, and merging the adapter back."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

import blocktensor as bt

torch.manual_seed(0)
sizes = LlamaConfig(vocab_size=64, hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=4)
base = LlamaForCausalLM(sizes)  # or bt.load_model("owner/model")
bt.quantize_model(base, "mxfp4")
model = get_peft_model(base, LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))

ids, losses = torch.randint(64, (4, 16)), []
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-2)
for _ in range(20):
    loss = model(ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())

with torch.no_grad():
    unmerged = model(ids).logits
    merged = model.merge_and_unload()(ids).logits  # q_proj and v_proj are now dense, and the rest still quantized
print(f"loss {losses[0]:.2f} -> {losses[-1]:.2f}; merging moved the logits by {(merged - unmerged).abs().max():.0e}")
