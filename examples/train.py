"""Train a small transformer on bytes of text, with low-precision matmuls, optimizer state and gradient sums.

    python examples/train.py --recipe nvfp4 --state-bits 8
    torchrun --nproc-per-node 2 examples/train.py --recipe mxfp8 --wire q8_0 --fsdp

The text is the part of the Python language reference that comes with Python for `help()`. It is by the Python Software
Foundation, under the PSF License, and differs a little between releases. A run takes about a minute on one core.
"""

import argparse
import math
import os
import sys
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from blocktensor import train

WIDTH, LAYERS, HEADS, CONTEXT, BATCH = 128, 2, 4, 64, 16
STEPS, LEARNING_RATE = 400, 4e-3
ADAM = {"lr": LEARNING_RATE, "betas": (0.9, 0.95), "weight_decay": 0.1}


def texts():
    """The bytes for training and those held out. Many topics share paragraphs, so each is kept only once."""
    paragraphs = list(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    held_out = paragraphs[::10]
    del paragraphs[::10]
    return [torch.tensor(list("\n\n".join(each).encode())) for each in (paragraphs, held_out)]


def rotate(x):
    """Rotary positions."""
    half = x.shape[-1] // 2
    angles = torch.outer(torch.arange(x.shape[-2]), 1000 ** -(torch.arange(half) / half))
    cos, sin, (first, second) = angles.cos().to(x), angles.sin().to(x), x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


class Block(nn.Module):
    def __init__(self, width=WIDTH, heads=HEADS):
        super().__init__()
        self.heads, self.attention_norm, self.mlp_norm = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(256, WIDTH), nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256, bias=False)
        nn.init.normal_(self.embedding.weight, std=0.2)

    def forward(self, windows):
        """The mean loss of predicting each byte from those before it."""
        logits = self.head(self.norm(self.blocks(self.embedding(windows[:, :-1]))))
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def build(recipe=None, wire=None, fsdp=False, seed=0):
    torch.manual_seed(seed)
    model = Transformer()
    if recipe:
        train.convert(model, recipe, skip="head")
    if not dist.is_initialized():
        return model
    from torch.distributed.fsdp import fully_shard

    from blocktensor import distributed as btd

    if fsdp:
        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    if wire:
        btd.quantize_gradients(model, wire)
    return model


def steps_of(model, optimizer, text, steps=STEPS, seed=0):
    """Train, and yield this rank's loss after each step. The ranks share each batch, whatever their number."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    windows, order = text.unfold(0, CONTEXT + 1, 1), torch.Generator().manual_seed(seed)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, (1 + math.cos(math.pi * step / steps)) / 2)
    )
    for _ in range(steps):
        loss = model(windows[torch.randint(len(windows), (BATCH,), generator=order)[rank::ranks]])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        yield loss.item()


@torch.no_grad()
def held_out_loss(model, text):
    """A converted model is measured as it was trained, with a quantized forward pass."""
    windows = text.unfold(0, CONTEXT + 1, CONTEXT)
    return sum(model(batch).item() * len(batch) for batch in windows.split(BATCH)) / len(windows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--recipe", choices=["mxfp8", "nvfp4", "fp8", "int8"], help="of the matmuls (default: dense)")
    parser.add_argument("--state-bits", type=int, choices=[8, 4], help="of AdamW's moments (default: float32)")
    parser.add_argument("--wire", metavar="FORMAT", help="in which gradients travel, such as q8_0; needs torchrun")
    parser.add_argument("--fsdp", action="store_true", help="use FSDP2 and not DDP; needs torchrun")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    ranks = int(os.environ.get("WORLD_SIZE", "0"))
    if (options.wire or options.fsdp) and not ranks:
        parser.error("--wire and --fsdp need several ranks; start the script with torchrun")
    if options.steps < 1 or not ranks <= BATCH:
        parser.error(f"use at least one step, and at most {BATCH} ranks")
    if ranks:
        dist.init_process_group("gloo")
    say = print if not ranks or dist.get_rank() == 0 else lambda *_: None

    text, held_out = texts()
    model = build(options.recipe, options.wire, options.fsdp, options.seed)
    if options.state_bits:
        optimizer = train.AdamW(model.parameters(), state_bits=options.state_bits, **ADAM)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    for step, loss in enumerate(steps_of(model, optimizer, text, options.steps, options.seed), 1):
        if step % 50 == 0:
            say(f"step {step}: loss {loss:.3f}")
    say(f"held-out loss: {held_out_loss(model, held_out):.3f} nats per byte")
    if ranks:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
    # gloo's threads outlive the process group, and can abort the interpreter's shutdown (see docs/sharding.md).
    sys.stdout.flush()
    os._exit(0)
