"""SAC's learner: soft targets for the critics, a policy that trades value for entropy, and the rate of that trade."""

import math

import torch
from torch import Tensor, nn

from greenroom.agents.actor_critic.learner import ActorCriticLearner, CriticBatch, LossFunction, Proposals
from greenroom.agents.sac.config import SACConfig
from greenroom.agents.sac.networks import SACNetwork
from greenroom.learning.learner import LossOutput
from greenroom.learning.optimizers import OptimizerFactory
from greenroom.networks.compute import Compute


def soft_policy_loss(proposals: Proposals) -> Tensor:
    """Each state's loss [B]: alpha * log pi(a), less the lowest of the critics' values of a."""
    assert proposals.alpha is not None
    assert proposals.log_probability is not None
    return proposals.alpha * proposals.log_probability - proposals.q.amin(0)


class Temperature(nn.Module):
    """Alpha, the weight of the entropy. Its logarithm is learned, so it stays positive."""

    def __init__(self, initial_alpha: float) -> None:
        super().__init__()
        self.log_alpha = nn.Parameter(torch.tensor(math.log(initial_alpha)))

    def forward(self) -> Tensor:
        return self.log_alpha.exp()


class SACLearner(ActorCriticLearner):
    """Trains the critics, the policy and alpha on n-step windows.

    Args:
        network: The torso and the policy.
        config: The agent's settings.
        compute: As `make_learner` was given it.
        seed: Of the critics' first weights, and of the sampled actions.
        loss: The user's policy loss, in place of `soft_policy_loss`.
        optimizer: The user's, for the policy and for the critics.
    """

    network: SACNetwork
    config: SACConfig

    def __init__(
        self,
        network: SACNetwork,
        config: SACConfig,
        compute: Compute,
        *,
        seed: int,
        loss: LossFunction | None = None,
        optimizer: OptimizerFactory | None = None,
    ) -> None:
        super().__init__(network, config, compute, seed=seed, loss=loss or soft_policy_loss, optimizer=optimizer)
        self.temperature = self.modules["temperature"] = Temperature(config.initial_alpha).to(compute.device)
        rate = config.learning_rate if config.alpha_learning_rate is None else config.alpha_learning_rate
        period = config.policy_update_period
        self.add_optimizer(self.temperature, "alpha", log_norm=False, period=period, learning_rate=rate, max_norm=None)

    def critic_targets(self, reward: Tensor, discount: Tensor, next_features: Tensor) -> Tensor:
        """Only the state that is bootstrapped from adds its entropy, however many steps the window has."""
        action, log_probability = self.network.sample(next_features, self.draw_noise(len(reward)))
        next_q = self.expectation(self.target_critics.forward(next_features, action))  # [E, N]
        soft_value = next_q.amin(0) - self.temperature.forward() * log_probability
        return torch.addcmul(reward, discount, soft_value)

    def policy_loss(self, features: Tensor, batch: CriticBatch) -> LossOutput:
        action, log_probability = self.network.sample(features, self.draw_noise(len(features)))
        q = self.expectation(self.frozen_critics.forward(features, action))
        alpha = self.temperature.forward()
        policy_loss = self.loss_of(Proposals(action, q, batch.action, log_probability, alpha.detach()), batch)

        entropy = -log_probability.detach().mean()
        alpha_loss = alpha * (entropy - self._target_entropy() * self.network.num_actions)
        return LossOutput(policy_loss + alpha_loss, {"policy_loss": policy_loss, "entropy": entropy, "alpha": alpha})

    def _target_entropy(self) -> Tensor | float:
        """For one dimension. The late one is chosen by a tensor, so that a recorded graph also changes to it."""
        config = self.config
        if config.late_target_entropy is None or config.late_entropy_updates is None:
            return config.target_entropy
        is_late = self.updates_tensor >= config.late_entropy_updates
        return torch.where(is_late, config.late_target_entropy, config.target_entropy)
