"""V-trace (Espeholt et al. 2018), and the distribution of a softmax policy."""

from typing import NamedTuple

import torch
from torch import Tensor

_ILLEGAL_LOGIT = -1e9  # finite, or the entropy would hold 0 * -inf


def log_policy(logits: Tensor, legal: Tensor | None) -> Tensor:  # [..., A] -> [..., A]
    return (logits if legal is None else logits.masked_fill(~legal, _ILLEGAL_LOGIT)).log_softmax(-1)


def entropy(log_probabilities: Tensor) -> Tensor:  # [..., A] -> [...]
    return -(log_probabilities.exp() * log_probabilities).sum(-1)


class VTrace(NamedTuple):
    target: Tensor  # [B, T-1] for the value
    advantage: Tensor  # [B, T-1] for the policy; 0 on padding


@torch.no_grad()
def vtrace(
    *,
    value: Tensor,
    reward: Tensor,
    discount: Tensor,
    valid: Tensor,
    ratio: Tensor,
    lambda_: float = 1.0,
    rho_clip: float = 1.0,
    trace_clip: float = 1.0,
    advantage_clip: float = 1.0,
) -> VTrace:
    """`ratio` is pi / mu of each step's action, [B, T-1]. The rest are [B, T] rows; `discount` includes gamma."""
    reward, discount, start = reward[:, 1:], discount[:, 1:], value[:, :-1]
    ratio = torch.where(valid[:, 1:], ratio, 0.0)  # so nothing flows back from beyond the final observation
    error = torch.addcmul(reward, discount, value[:, 1:]) - start
    deltas, traces = ratio.clamp(max=rho_clip) * error, discount * lambda_ * ratio.clamp(max=trace_clip)
    corrections = [torch.zeros_like(value[:, 0])]  # v - V, from the last row backwards
    for delta, trace in zip(reversed(deltas.unbind(1)), reversed(traces.unbind(1)), strict=True):
        corrections.append(torch.addcmul(delta, trace, corrections[-1]))
    correction = torch.stack(corrections[::-1], 1)
    advantage = ratio.clamp(max=advantage_clip) * (error + discount * lambda_ * correction[:, 1:])
    return VTrace(start + correction[:, :-1], advantage)


def epsilon_greedy_probabilities(*, best: Tensor, epsilon: Tensor, legal: Tensor) -> Tensor:
    """[...], [...] and [..., A] -> [..., A]. All are 0 where no move is legal."""
    chances = (epsilon / legal.sum(-1).clamp(min=1))[..., None].expand(legal.shape)
    return chances.scatter_add(-1, best[..., None], 1 - epsilon[..., None]) * legal
