"""Scales the mixtures' betas to the task, so that novelty neither outbids its goal nor drowns in its rewards."""

import torch
from torch import Tensor, nn

from greenroom.agents.agent57 import mixtures
from greenroom.agents.agent57.config import Agent57Config
from greenroom.core.ranks import Ranks

_RATE = 0.001  # of the running means, for each update
_LONGEST_HORIZON = 10_000  # steps, where the discount is 1
_LEAST_INTRINSIC_MEAN = 0.1  # where nothing is ever new, a beta would otherwise grow without bound


class RewardSizes(nn.Module):
    """Running measures of the two rewards, and the betas that follow from them.

    A mixture's beta makes its intrinsic return a fixed share of the extrinsic return that is at stake. That is the
    largest reward where rewards are sparse, and the mean reward over the mixture's horizon where they are dense.

    Args:
        config: Its `max_beta` is the last mixture's share.
        ranks: The learners whose batches all count.
    """

    shares: Tensor  # [mixtures]
    discounts: Tensor  # [mixtures]
    batches: Tensor  # how many have been measured
    largest_reward: Tensor  # extrinsic; 0 until one is positive
    extrinsic_mean: Tensor  # of the absolute values
    intrinsic_mean: Tensor

    def __init__(self, config: Agent57Config, ranks: Ranks) -> None:
        super().__init__()
        self._ranks = ranks
        shares = mixtures.betas(config.num_mixtures, config.max_beta)
        discounts = mixtures.discounts(config)
        self.register_buffer("shares", torch.tensor(shares, dtype=torch.float32), persistent=False)
        self.register_buffer("discounts", torch.tensor(discounts, dtype=torch.float32), persistent=False)
        for name in ("batches", "largest_reward", "extrinsic_mean", "intrinsic_mean"):
            self.register_buffer(name, torch.zeros(()))

    def measure(self, extrinsic: Tensor, intrinsic: Tensor, valid: Tensor) -> None:
        """Takes in a batch's `extrinsic` and `intrinsic` rewards, where `valid` is true. All are [B, T]."""
        ranks = self._ranks
        largest = ranks.gather(torch.where(valid, extrinsic, 0).amax(1)).amax()
        self.largest_reward.clamp_(min=largest)

        self.batches += 1
        rate = self.batches.reciprocal().clamp(min=_RATE)
        self.extrinsic_mean.lerp_(ranks.mean(ranks.masked_mean(extrinsic.abs(), valid)), rate)
        self.intrinsic_mean.lerp_(ranks.mean(ranks.masked_mean(intrinsic, valid)), rate)

    def betas(self) -> Tensor:
        """Each mixture's weight on the intrinsic reward. A goal that has not been found yet is taken to pay 1."""
        goal = torch.where(self.largest_reward > 0, self.largest_reward, 1.0)
        goal_per_step = goal * (1 - self.discounts).clamp(min=1 / _LONGEST_HORIZON)
        extrinsic_per_step = torch.maximum(goal_per_step, self.extrinsic_mean)
        return self.shares * extrinsic_per_step / self.intrinsic_mean.clamp(min=_LEAST_INTRINSIC_MEAN)
