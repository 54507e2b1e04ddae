"""Quantization-aware training: dense weights learn through the straight-through gradient of `quantize`."""

import copy

import torch
from torch import nn
from torch.nn.utils import parametrize

import blocktensor as bt


class Rounded(nn.Module):
    def forward(self, weight):
        return bt.quantize(weight, "mxfp4")


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4))
x = torch.randn(64, 32)
target = model(x).detach()
plain = copy.deepcopy(model)

layers = [model[0], model[2]]
for layer in layers:
    parametrize.register_parametrization(layer, "weight", Rounded())
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)
for _ in range(200):
    nn.functional.mse_loss(model(x), target).backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
for layer in layers:
    parametrize.remove_parametrizations(layer, "weight", leave_parametrized=False)

errors = []
for each in (plain, model):
    bt.quantize_model(each, "mxfp4", scale_rule="published")  # the rule that it was trained with
    errors.append(nn.functional.mse_loss(each(x), target).item())
print(f"squared error: {errors[0]:.1e} by plain rounding, {errors[1]:.1e} after training")
