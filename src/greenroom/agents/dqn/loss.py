"""The built-in losses, in the form that a user's own loss takes."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from greenroom.agents.dqn.config import DQNConfig
from greenroom.losses import value


class Transitions(NamedTuple):
    """A batch of n-step transitions. Outputs are [B, A], or [B, A, M] with a c51 or quantile head."""

    output: Tensor  # the online network's, at the start; the only one with a gradient
    action: Tensor  # [B]
    reward: Tensor  # [B] the discounted sum over the window
    discount: Tensor  # [B] the factor for the next value, gamma included; 0 after termination
    next_output: Tensor  # the target network's, at the end
    next_action: Tensor  # [B] the best legal action there


Loss = Callable[[Transitions], tuple[Tensor, Tensor]]
"""Returns each item's loss [B] and its new priority [B]."""


def built_in_loss(config: DQNConfig, atoms: Tensor | None) -> Loss:
    def loss(batch: Transitions) -> tuple[Tensor, Tensor]:
        taken = value.of_action(batch.output, batch.action)
        following = value.of_action(batch.next_output, batch.next_action)
        reward, discount = batch.reward, batch.discount
        if config.head == "scalar":
            error = value.td_error(value=taken, reward=reward, discount=discount, next_value=following)
            return value.huber(error) if config.td_loss == "huber" else 0.5 * error**2, error.detach().abs()
        if atoms is None:
            each = value.quantile_loss(quantiles=taken, reward=reward, discount=discount, next_quantiles=following)
        else:
            each = value.categorical_loss(
                atoms=atoms, logits=taken, reward=reward, discount=discount, next_logits=following
            )
        return each, each.detach()

    return loss
