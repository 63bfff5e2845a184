"""Turns batches of n-step windows into updates of the Q-network."""

import copy
import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor

from greenroom.agents.definition import Compute
from greenroom.agents.dqn.config import DQNConfig
from greenroom.agents.dqn.loss import Loss, Transitions, built_in_loss
from greenroom.agents.dqn.networks import QNetwork
from greenroom.agents.exploration import linear
from greenroom.core import nest
from greenroom.core.errors import InputError
from greenroom.core.nest import Nest
from greenroom.core.protocols import Update
from greenroom.core.rows import Batch
from greenroom.losses.returns import n_step_return
from greenroom.losses.value import greedy, importance_weights
from greenroom.networks.custom import load_weights
from greenroom.networks.noisy import set_noise
from greenroom.networks.optimizers import GradientStep, OptimizerFactory

log = logging.getLogger("greenroom")


def _part(values: Nest, span: slice) -> Nest:
    return nest.apply(lambda leaf: leaf[span], values)


class DQNLearner:
    def __init__(
        self,
        network: QNetwork,
        config: DQNConfig,
        compute: Compute,
        *,
        seed: int,
        loss: Loss | None = None,
        optimizer: OptimizerFactory | None = None,
    ) -> None:
        self.batch_size = config.batch_size
        self.updates_per_round = config.updates_per_round
        self._config = config
        self._online = network
        set_noise(network.noisy_layers, None)
        self._target = copy.deepcopy(network).requires_grad_(False)
        self._loss = loss or built_in_loss(config, network.atoms)
        self._rng = np.random.default_rng(seed)
        self._warned_of_support = False
        self._step = GradientStep(
            network.parameters(),
            learning_rate=config.learning_rate,
            adam_epsilon=config.adam_epsilon,
            max_norm=config.max_gradient_norm,
            fused=compute.fused_optimizer,
            factory=optimizer,
        )

    def update(self, batches: Batch) -> Update:
        config, size = self._config, self.batch_size
        start = nest.apply(lambda leaf: leaf[:, 0], batches.observation)
        end = nest.apply(lambda leaf: leaf[:, -1], batches.observation)
        if self._step.steps == 0:
            self._online.inputs.fit(start)
            self._copy_to_target()
        clip = config.reward_clip
        reward, discount = n_step_return(
            reward=batches.reward if clip is None else batches.reward.clamp(-clip, clip),
            discount=batches.discount,
            valid=batches.valid,
            gamma=config.discount,
        )
        legal = None if batches.legal is None else batches.legal[:, -1]
        if legal is not None:
            discount = discount * legal.any(-1)  # no move left, so nothing to bootstrap from
        action = batches.action[:, 0]
        next_outputs: list[Tensor] = []
        priorities = []
        for first in range(0, len(reward), size):
            span = slice(first, first + size)
            if not next_outputs:
                next_outputs = self._target_outputs(_part(end, slice(first, None)))
            next_output = next_outputs.pop(0)
            set_noise(self._online.noisy_layers, self._rng)
            with torch.no_grad():
                chooser = self._online(_part(end, span)) if config.double else next_output
                next_action = greedy(self._online.values(chooser), _part(legal, span))
            output = self._forward_for_training(_part(start, span))
            step = Transitions(output, action[span], reward[span], discount[span], next_output, next_action)
            loss, priority = self._batch_loss(step, _part(batches.probability, span))
            norm = self._step(loss)
            priorities.append(priority)
            if self._step.steps % config.target_update_period == 0:
                self._copy_to_target()
                self._check_support(step)
        return Update(self._metrics(step, loss, priority, norm), torch.cat(priorities))

    @torch.no_grad()
    def _target_outputs(self, observations: Nest) -> list[Tensor]:
        """For as many batches at once as the target network stays the same for."""
        period = self._config.target_update_period
        batches = 1 if self._target.noisy_layers else period - self._step.steps % period
        set_noise(self._target.noisy_layers, self._rng)
        output = self._target(_part(observations, slice(batches * self.batch_size)))
        return list(output.split(self.batch_size))

    def _forward_for_training(self, observation: Nest) -> Tensor:
        if not self._online.custom:
            return self._online(observation)
        self._online.train()  # dropout and batch norm act on this pass alone
        try:
            return self._online(observation)
        finally:
            self._online.eval()

    def _batch_loss(self, step: Transitions, probability: Tensor | None) -> tuple[Tensor, Tensor]:
        result = self._loss(step)
        if not isinstance(result, tuple) or [part.shape for part in result] != [step.reward.shape] * 2:
            raise InputError(f"loss must return two tensors of shape [{self.batch_size}]: losses and priorities.")
        losses, priority = result
        if probability is not None:
            beta, duration = self._config.importance_exponent, self._config.importance_anneal_updates
            beta = beta if duration is None else linear(beta, 1.0, self._step.steps, duration)
            losses = losses * importance_weights(probability, beta)
        return losses.mean(), priority.detach()

    @torch.no_grad()
    def _metrics(self, step: Transitions, loss: Tensor, priority: Tensor, norm: Tensor | None) -> dict[str, Tensor]:
        """Of a round's last update."""
        best = self._online.values(step.output).amax(1).mean()
        metrics = {"loss": loss.detach(), "priority": priority.mean(), "q_value": best}
        return metrics if norm is None else metrics | {"gradient_norm": norm}

    def _check_support(self, step: Transitions) -> None:
        """A c51 head clips returns to its atoms without any sign in the loss."""
        atoms = self._online.atoms
        if atoms is None or self._warned_of_support:
            return
        following = self._online.values(step.next_output).gather(1, step.next_action[:, None])[:, 0]
        target = step.reward + step.discount * following
        if ((target < atoms[0]) | (target > atoms[-1])).float().mean() > 0.05:
            self._warned_of_support = True
            log.warning(
                "Returns reach beyond the c51 head's range of %g to %g, and are being clipped. Start again with "
                "a wider min_value and max_value, or with head=quantile.",
                *atoms[[0, -1]].tolist(),
            )

    def _copy_to_target(self) -> None:
        self._target.load_state_dict(self._online.state_dict())

    def weights(self) -> dict[str, Tensor]:
        return self._online.state_dict()

    def state_dict(self) -> dict[str, Any]:
        return {
            "online": self._online.state_dict(),
            "target": self._target.state_dict(),
            "optimizer": self._step.state_dict(),
            "rng": self._rng.bit_generator.state,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        load_weights(self._online, state["online"])
        load_weights(self._target, state["target"])
        self._step.load_state_dict(state["optimizer"])
        self._rng.bit_generator.state = state["rng"]
