"""The V-trace actor-critic loss, and what a user's own loss is given."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from greenroom.agents.impala.config import IMPALAConfig
from greenroom.losses.policy import entropy, vtrace


class Unrolls(NamedTuple):
    """B unrolls of T rows. Row t + 1 holds what the action at row t earned."""

    log_pi: Tensor  # [B, T, A] log-probabilities under the current weights, with a gradient
    value: Tensor  # [B, T] with a gradient
    log_mu: Tensor  # [B, T, A] as the actor recorded them
    action: Tensor  # [B, T]
    reward: Tensor  # [B, T]
    discount: Tensor  # [B, T] gamma included; 0 at termination
    valid: Tensor  # [B, T] false on padding; step t exists where row t + 1 is valid


Loss = Callable[[Unrolls], Tensor]
"""Returns each step's loss [B, T-1]. The learner leaves out padding."""


def step_terms(batch: Unrolls, config: IMPALAConfig) -> dict[str, Tensor]:
    """The loss, its parts and its diagnostics, each [B, T-1]."""
    action = batch.action[:, :-1, None]
    log_pi, log_mu = (each[:, :-1].gather(2, action)[..., 0] for each in (batch.log_pi, batch.log_mu))
    ratio = torch.exp(log_pi.detach() - log_mu)
    target, advantage = vtrace(
        value=batch.value,
        reward=batch.reward,
        discount=batch.discount,
        valid=batch.valid,
        ratio=ratio,
        lambda_=config.trace_decay,
        rho_clip=config.rho_clip,
        trace_clip=config.trace_clip,
        advantage_clip=config.advantage_clip,
    )
    policy_loss, value_loss = -advantage * log_pi, (target - batch.value[:, :-1]).square()
    bonus = entropy(batch.log_pi[:, :-1])
    return {
        "loss": policy_loss + config.baseline_cost * value_loss - config.entropy_cost * bonus,
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": bonus,
        "value": batch.value[:, :-1],
        "ratio": ratio,
        "clipped_share": (ratio > config.rho_clip + 1e-4).to(ratio.dtype),  # beyond mere rounding
    }
