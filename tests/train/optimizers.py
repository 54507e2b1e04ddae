"""Running an optimizer on seeded gradients, and comparing the results bit for bit."""

import torch
from torch import nn

MOMENTS = ("exp_avg", "exp_avg_sq")
# Whole and partial blocks, odd rows, short rows that share blocks, a scalar, and nothing.
SHAPES = [(3, 256), (2, 160), (5, 131), (300,), (4, 20, 3, 3), (40, 5), (1,), (), (0, 40), (3, 0)]


def parameters(shapes=SHAPES, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(1)
    return [nn.Parameter(torch.randn(shape, generator=generator).to(device, dtype)) for shape in shapes]


def gradient(shape, step):
    """Magnitudes differ between elements, and stay alike from step to step, as they do in a model."""
    spread = torch.randn(shape, generator=torch.Generator().manual_seed(0)).mul(0.5).exp()
    return torch.randn(shape, generator=torch.Generator().manual_seed(step + 1)) * spread


def run(optimizer, steps, place=lambda values, parameter: values.to(parameter)):
    for step in steps:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = place(gradient(parameter.shape, step), parameter)
        optimizer.step()
    return optimizer


def snapshot(optimizer, whole=lambda tensor: tensor):
    """Every parameter, with the codes and scales of its moments."""
    found = []
    for parameter in (each for group in optimizer.param_groups for each in group["params"]):
        state = optimizer.state[parameter]
        found.append({"parameter": whole(parameter.detach()).cpu().clone(), "step": state["step"]})
        for name in MOMENTS if parameter.numel() else ():
            moment = whole(state[name])
            found[-1][name] = (moment.codes.cpu().clone(), moment.scale.cpu().clone())
    return found


def assert_same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)
