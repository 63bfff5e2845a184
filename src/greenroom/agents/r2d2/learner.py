"""Turns batches of sequences into updates of the recurrent Q-network."""

import itertools
from typing import Any

import torch
from torch import Tensor

from greenroom.agents import recurrent
from greenroom.agents.definition import Compute
from greenroom.agents.off_policy import require_losses_and_priorities, sample_weights
from greenroom.agents.r2d2.config import R2D2Config
from greenroom.agents.r2d2.loss import Loss, Sequences, td_errors
from greenroom.core.protocols import Update
from greenroom.core.rows import Batch
from greenroom.losses.returns import unsquash
from greenroom.losses.value import greedy, sequence_priority
from greenroom.networks.custom import load_weights, training_mode
from greenroom.networks.optimizers import OptimizerFactory
from greenroom.networks.sequence import SequenceNetwork


class R2D2Learner:
    updates_per_round = 1
    pretrain_updates = 0

    def __init__(
        self,
        network: SequenceNetwork,
        config: R2D2Config,
        compute: Compute,
        *,
        loss: Loss | None = None,
        optimizer: OptimizerFactory | None = None,
    ) -> None:
        self.batch_size = config.batch_size
        self._config, self._loss = config, loss
        self._online = network
        self._target = compute.frozen_copy(network)
        self._step = compute.gradient_step(network, config, optimizer)

    def update(self, batches: Batch) -> Update:
        config, batch = self._config, recurrent.without_idle_rows(batches)
        if self._step.steps == 0:
            recurrent.fit_inputs(self._online, batch)
            self._copy_to_target()  # the weights may have been loaded from another run since construction
        sequences = self._unroll(batch)
        valid = sequences.valid[:, 1:]
        errors = td_errors(sequences, n_step=config.n_step, transform=config.value_transform)
        if self._loss is None:
            losses = 0.5 * errors.square().sum(1)
            priorities = sequence_priority(errors, valid, config.priority_max_weight)
        else:
            losses, priorities = require_losses_and_priorities(self._loss(sequences), len(valid))
        weights = sample_weights(config, batch.probability, self._step.steps)
        self._step.backward((losses if weights is None else losses * weights).mean())

        with torch.no_grad():
            best = sequences.q.gather(2, greedy(sequences.q, sequences.legal)[..., None])[:, :-1, 0]
            metrics = {
                "loss": losses.mean(),
                "td_error": errors.abs().sum() / valid.sum(),
                "q_value": ((unsquash(best) if config.value_transform else best) * valid).sum() / valid.sum(),
                "priority": priorities.mean(),
                "policy_lag": recurrent.policy_lag(self._online, batch, config.burn_in),
                "gradient_norm": self._step.measured(),
            }
            if batch.demonstration is not None:
                metrics["demonstration_share"] = batch.demonstration.float().mean()
        self._online.version = self._step.steps
        if self._step.steps % config.target_update_period == 0:
            self._copy_to_target()
        return Update(metrics, priorities.detach())

    def _unroll(self, batch: Batch) -> Sequences:
        config, trace = self._config, slice(self._config.burn_in, None)
        online_state, target_state = self._burn_in(batch)
        steps = recurrent.steps_of(self._online, batch, trace)
        with torch.no_grad():
            target_q, _ = self._target(steps, target_state)
        with training_mode(self._online):
            q, _ = self._online(steps, online_state)
        reward, clip = batch.reward[:, trace], config.reward_clip
        return Sequences(
            q=q,
            target_q=target_q,
            action=batch.action[:, trace],
            reward=reward if clip is None else reward.clamp(-clip, clip),
            discount=config.discount * batch.discount[:, trace],
            valid=batch.valid[:, trace],
            legal=None if batch.legal is None else batch.legal[:, trace],
        )

    @torch.no_grad()
    def _burn_in(self, batch: Batch) -> list[Tensor]:
        """The stored state came from older weights, so each network replays a prefix to refresh its own.

        Near an episode's start that prefix is shorter, by whole periods. It is replayed a period at a time, so
        that each stretch is either all padding or all real, and fused recurrent kernels need no mask.
        """
        config, networks = self._config, (self._online, self._target)
        states = [recurrent.start_state(self._online, batch, stored=config.stored_state)] * 2
        edges = sorted({0, *range(config.burn_in, 0, -config.sequence_period)})
        for start, end in itertools.pairwise(edges):
            real = batch.valid[:, start, None]
            if self._online.has_memory and (not real.is_cpu or real.any()):
                steps = recurrent.steps_of(self._online, batch, slice(start, end))
                states = [torch.where(real, net(steps, old)[1], old) for net, old in zip(networks, states, strict=True)]
        return states

    def _copy_to_target(self) -> None:
        self._target.load_state_dict(self._online.state_dict())

    def weights(self) -> dict[str, Tensor]:
        return self._online.state_dict()

    def state_dict(self) -> dict[str, Any]:
        return {"online": self.weights(), "target": self._target.state_dict(), "optimizer": self._step.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        load_weights(self._online, state["online"])
        load_weights(self._target, state["target"])
        self._step.load_state_dict(state["optimizer"])
        self._online.version = self._step.steps
