"""Two ways from a batch to the gradients of its loss: autograd, and a faster one for small dense networks."""

from typing import NamedTuple

import torch
from torch import Tensor

from greenroom.agents.definition import Compute
from greenroom.agents.dqn.config import DQNConfig
from greenroom.agents.dqn.loss import Loss, Transitions, built_in_loss, scalar_loss
from greenroom.agents.dqn.networks import QNetwork
from greenroom.core.errors import InputError
from greenroom.core.nest import Nest
from greenroom.losses.value import greedy, of_action, td_error
from greenroom.networks.dense_backprop import DenseBackprop


class Items(NamedTuple):
    """B n-step transitions, with their observations encoded."""

    start: Nest
    end: Nest
    action: Tensor
    reward: Tensor
    discount: Tensor
    legal: Tensor | None  # at the end
    probability: Tensor | None


class Outcome(NamedTuple):
    transitions: Transitions
    losses: Tensor  # [B], before weighting
    priorities: Tensor  # [B]


class Autograd:
    def __init__(self, network: QNetwork, config: DQNConfig, loss: Loss | None) -> None:
        self._network, self._double = network, config.double
        self._parameters = list(network.parameters())
        self._loss = loss or built_in_loss(config, network.atoms)

    def __call__(self, items: Items, next_output: Tensor, weights: Tensor | None) -> Outcome:
        network = self._network
        with torch.no_grad():
            next_action = greedy(network.values(network(items.end) if self._double else next_output), items.legal)
        if network.custom:
            network.train()  # dropout and batch norm act on this pass alone
        output = network(items.start)
        if network.custom:
            network.eval()
        transitions = Transitions(output, items.action, items.reward, items.discount, next_output, next_action)
        result = self._loss(transitions)
        if not isinstance(result, tuple) or [part.shape for part in result] != [items.reward.shape] * 2:
            raise InputError(f"loss must return two tensors of shape [{len(output)}]: losses and priorities.")
        losses, priorities = result
        for parameter in self._parameters:
            parameter.grad = None
        (losses if weights is None else losses * weights).mean().backward()
        return Outcome(transitions, losses.detach(), priorities.detach())


class Dense:
    def __init__(self, network: QNetwork, config: DQNConfig) -> None:
        assert network.head is not None
        self._features, self._backprop, self._config = network.body.forward, DenseBackprop(network.head), config

    def __call__(self, items: Items, next_output: Tensor, weights: Tensor | None) -> Outcome:
        chooser = self._backprop.forward(self._features(items.end)) if self._config.double else next_output
        next_action = greedy(chooser, items.legal)
        output = self._backprop.forward(self._features(items.start))
        error = td_error(
            value=of_action(output, items.action),
            reward=items.reward,
            discount=items.discount,
            next_value=of_action(next_output, next_action),
        )
        slope = error.clamp(-1, 1) if self._config.td_loss == "huber" else error
        slope = (slope if weights is None else slope * weights) * (-1 / len(error))
        self._backprop.backward(torch.zeros_like(output).scatter_(1, items.action.unsqueeze(1), slope.unsqueeze(1)))
        transitions = Transitions(output, items.action, items.reward, items.discount, next_output, next_action)
        return Outcome(transitions, *scalar_loss(error, self._config.td_loss))


def gradients_for(network: QNetwork, config: DQNConfig, compute: Compute, loss: Loss | None) -> Autograd | Dense:
    plain_head = config.head == "scalar" and config.hidden_sizes and not config.noisy and not compute.bfloat16
    if plain_head and loss is None and not network.custom and not list(network.body.parameters()):
        return Dense(network, config)
    return Autograd(network, config, loss)
