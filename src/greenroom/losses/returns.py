"""Discounted sums over windows of rows."""

import torch
from torch import Tensor


def n_step_return(*, reward: Tensor, discount: Tensor, valid: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """The reward sum R and the factor D for the value at a window's end, so that a target is R + D * value.

    All three are [B, T] rows, where row t + 1 holds what the action at row t earned. Results are [B].
    """
    valid = valid[:, 1:]
    weight = torch.where(valid, gamma * discount[:, 1:], 1.0).cumprod(1)  # [B, T-1]
    reward = torch.where(valid, reward[:, 1:], 0.0)
    return reward[:, 0] + (weight[:, :-1] * reward[:, 1:]).sum(1), weight[:, -1]
