"""Two ways from a batch to the gradients of its loss: autograd, and a faster one for small dense networks."""

import contextlib
from typing import NamedTuple

import torch
from torch import Tensor

from greenroom.agents.definition import Compute
from greenroom.agents.dqn.config import DQNConfig
from greenroom.agents.dqn.loss import Loss, Transitions, built_in_loss
from greenroom.agents.dqn.networks import QNetwork
from greenroom.agents.off_policy import require_losses_and_priorities
from greenroom.core.nest import Nest
from greenroom.losses.value import greedy, of_action
from greenroom.networks.custom import training_mode
from greenroom.networks.dense_backprop import DenseBackprop


class Shown(NamedTuple):
    """What learning from demonstrations also needs of each item: its first step alone, and where it came from."""

    end: Nest
    reward: Tensor
    discount: Tensor
    legal: Tensor | None  # at that end
    start_legal: Tensor | None
    demonstration: Tensor


class Items(NamedTuple):
    """B n-step transitions, with their observations encoded."""

    start: Nest
    end: Nest
    action: Tensor
    reward: Tensor
    discount: Tensor
    legal: Tensor | None  # at the end
    probability: Tensor | None
    shown: Shown | None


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
        next_action = self._next_action(items.end, next_output, items.legal)
        with training_mode(network) if network.custom else contextlib.nullcontext():
            output = network(items.start)
        transitions = Transitions(output, items.action, items.reward, items.discount, next_output, next_action)
        losses, priorities = self._losses(items, transitions)
        for parameter in self._parameters:
            parameter.grad = None
        (losses if weights is None else losses * weights).mean().backward()
        return Outcome(transitions._replace(output=output.detach()), losses.detach(), priorities.detach())

    @torch.no_grad()
    def _next_action(self, end: Nest, next_output: Tensor, legal: Tensor | None) -> Tensor:
        return greedy(self._network.values(self._network(end) if self._double else next_output), legal)

    def _losses(self, items: Items, transitions: Transitions) -> tuple[Tensor, Tensor]:
        return require_losses_and_priorities(self._loss(transitions), len(items.action))


class Dense:
    def __init__(self, network: QNetwork, config: DQNConfig) -> None:
        assert network.head is not None
        self._features, self._backprop, self._config = network.body.forward, DenseBackprop(network.head), config

    def __call__(self, items: Items, next_output: Tensor, weights: Tensor | None) -> Outcome:
        chooser = self._backprop.forward(self._features(items.end)) if self._config.double else next_output
        next_action = greedy(chooser, items.legal)
        output, taken = self._backprop.forward(self._features(items.start)), items.action.unsqueeze(1)
        error = torch.addcmul(items.reward, items.discount, of_action(next_output, next_action))
        error.sub_(output.gather(1, taken).squeeze(1))
        slope = error.clamp(-1, 1) if self._config.td_loss == "huber" else error
        losses = error.sub(slope, alpha=0.5).mul_(slope)  # either loss, from its slope
        gradient = torch.zeros_like(output).scatter_(
            1, taken, (slope if weights is None else slope * weights).unsqueeze(1)
        )
        self._backprop.backward(gradient.mul_(-1 / error.shape[0]))
        transitions = Transitions(output, items.action, items.reward, items.discount, next_output, next_action)
        return Outcome(transitions, losses, error.abs())


def gradients_for(network: QNetwork, config: DQNConfig, compute: Compute, loss: Loss | None) -> Autograd | Dense:
    plain_head = config.head == "scalar" and config.hidden_sizes and not config.noisy
    plain_pass = not (compute.bfloat16 or compute.compile or compute.cuda_graphs)
    if plain_head and plain_pass and loss is None and not network.custom and not list(network.body.parameters()):
        return Dense(network, config)
    return Autograd(network, config, loss)
