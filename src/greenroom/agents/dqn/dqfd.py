"""The loss of Deep Q-learning from Demonstrations (Hester et al. 2018)."""

import torch
from torch import Tensor

from greenroom.agents.dqn.config import DQNConfig
from greenroom.agents.dqn.gradients import Autograd, Items, Outcome
from greenroom.agents.dqn.loss import Loss, Transitions
from greenroom.agents.dqn.networks import QNetwork
from greenroom.losses.value import margin_loss


class DQfD(Autograd):
    """One-step loss + n-step loss + margin loss on demonstrations + L2. Priorities come from the first."""

    def __init__(self, network: QNetwork, target: QNetwork, config: DQNConfig, loss: Loss | None) -> None:
        super().__init__(network, config, loss)
        self._target, self._config = target, config

    def __call__(self, items: Items, next_output: Tensor, weights: Tensor | None) -> Outcome:
        outcome = super().__call__(items, next_output, weights)
        for parameter in self._parameters:
            if parameter.grad is not None:
                parameter.grad.add_(parameter.detach(), alpha=2 * self._config.l2_weight)
        return outcome

    def _losses(self, items: Items, transitions: Transitions) -> tuple[Tensor, Tensor]:
        config, shown, output = self._config, items.shown, transitions.output
        assert shown is not None
        with torch.no_grad():
            next_output = self._target(shown.end)
        next_action = self._next_action(shown.end, next_output, shown.legal)
        first_step = Transitions(output, items.action, shown.reward, shown.discount, next_output, next_action)
        one_step, priorities = super()._losses(items, first_step)
        n_step, _ = super()._losses(items, transitions)
        q = self._network.values(output)
        margin = margin_loss(q=q, action=items.action, legal=shown.start_legal, margin=config.margin)
        losses = one_step + config.n_step_weight * n_step + config.margin_weight * margin * shown.demonstration
        bonus = torch.where(shown.demonstration, config.demonstration_priority_bonus, config.agent_priority_bonus)
        return losses, priorities + bonus
