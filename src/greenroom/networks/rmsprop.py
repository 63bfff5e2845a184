"""Centred RMSProp as TensorFlow 1 computes it, which published DQN learning rates assume."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn


class CentredRMSProp(torch.optim.Optimizer):
    """Epsilon is inside the root, and the mean square starts at 1. PyTorch's first step is some 400 times larger."""

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float, decay: float = 0.95, eps: float = 1e-5) -> None:
        super().__init__(parameters, {"lr": lr, "decay": decay, "eps": eps})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is None:
                    continue
                if not (state := self.state[parameter]):
                    state |= {"mean": torch.zeros_like(parameter), "square": torch.ones_like(parameter)}
                mean, square = state["mean"], state["square"]
                mean.lerp_(gradient, 1 - group["decay"])
                square.mul_(group["decay"]).addcmul_(gradient, gradient, value=1 - group["decay"])
                if (count := state.setdefault("count", 0)) % 100 == 0:  # dead units decay into slow denormal numbers
                    mean.masked_fill_(mean.abs() < 1e-15, 0)
                    square.clamp_(min=1e-20)
                state["count"] = count + 1
                spread = torch.addcmul(square, mean, mean, value=-1).clamp_(min=0).add_(group["eps"]).sqrt_()
                parameter.addcdiv_(gradient, spread, value=-group["lr"])
