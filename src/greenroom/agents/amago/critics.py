"""The ensemble of E critics, for G discounts."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from greenroom.agents.amago.config import AMAGOConfig
from greenroom.losses.two_hot import bin_centres, expected_value


def discounts_of(config: AMAGOConfig) -> Tensor:
    return torch.tensor([*config.extra_discounts, config.discount])


class Critics(nn.Module):
    """States [N, D] and actions [..., N, G, A] -> [E, ..., N, G], with a further axis of logits for `multitask`.

    With discrete actions, `agent` has an output for each action and discount, and `action` may be a distribution.
    Otherwise the action and the discount are inputs.
    """

    centres: Tensor | None
    horizons: Tensor

    def __init__(self, config: AMAGOConfig, actions: int, continuous: bool) -> None:
        super().__init__()
        discounts, classes = discounts_of(config), config.agent_type == "multitask"
        self._continuous, self._tabular, self._width = continuous, not (continuous or classes), config.memory_size
        inputs = config.memory_size + (0 if self._tabular else actions + 1)
        outputs = len(discounts) * actions if self._tabular else config.num_bins if classes else 1
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for before, after in itertools.pairwise((inputs, *config.head_sizes, outputs)):
            self.weights.append(torch.empty(config.num_critics, before, after).uniform_(-1, 1) / before**0.5)
            self.biases.append(torch.empty(config.num_critics, 1, after).uniform_(-1, 1) / before**0.5)
        if not self._tabular:
            # As one small input among the state's many, the action would be ignored until the policy had settled.
            self.weights[0].detach()[:, self._width : -1] *= (inputs / (actions if continuous else 1)) ** 0.5
        self.register_buffer("centres", bin_centres(config.num_bins, config.max_value) if classes else None, False)
        self.register_buffer("horizons", (1 + 1 / (1 - discounts)).log()[:, None], persistent=False)

    def forward(self, state: Tensor, action: Tensor, *, frozen: bool = False) -> Tensor:
        """`frozen` lets a gradient reach the inputs alone."""
        (weight, bias), *rest = (
            (w.detach(), b.detach()) if frozen else (w, b) for w, b in zip(self.weights, self.biases, strict=True)
        )
        count = len(weight)
        hidden = torch.baddbmm(bias, state.expand(count, -1, -1), weight[:, : self._width])  # once for all actions
        if not self._tabular:
            action = action.clamp(-0.999, 0.999) if self._continuous else action
            told = torch.cat([action, self.horizons.expand(*action.shape[:-1], 1)], -1)
            own = (told.flatten(0, -2) @ weight[:, self._width :]).view(count, -1, *told.shape[-3:-1], hidden.shape[2])
            hidden = (own + hidden[:, None, :, None]).flatten(1, 3)
        for weight, bias in rest:
            hidden = torch.baddbmm(bias, F.leaky_relu_(hidden), weight)
        if self._tabular:
            table = hidden.view(count, *[1] * (action.ndim - 3), *action.shape[-3:])
            return (table * action).sum(-1)
        return hidden.view(count, *action.shape[:-1], *([] if self.centres is None else [-1]))

    def decode(self, logits: Tensor) -> Tensor:
        assert self.centres is not None
        return expected_value(logits.softmax(-1), self.centres)
