"""Agent57's learner: transformed Retrace for the Q networks, and the losses of the networks that measure novelty."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from greenroom.agents.agent57 import mixtures
from greenroom.agents.agent57.config import Agent57Config
from greenroom.agents.agent57.networks import INTRINSIC_REWARD, MIXTURE, STATISTICS, Agent57Network, Values
from greenroom.agents.agent57.policy import EPSILON, GREEDY
from greenroom.agents.agent57.recorded import with_policy_extras
from greenroom.agents.agent57.reward_sizes import RewardSizes
from greenroom.core import nest
from greenroom.core.errors import InputError
from greenroom.core.nest import Nest
from greenroom.core.protocols import EVALUATORS, Update
from greenroom.core.rows import Batch
from greenroom.learning.learner import LossOutput, WeightedBatch
from greenroom.learning.optimizers import OptimizerFactory
from greenroom.learning.sequences import SequenceLearner
from greenroom.losses.policy import epsilon_greedy_probabilities
from greenroom.losses.returns import clip_rewards, retrace_targets, signed_hyperbolic, signed_parabolic
from greenroom.losses.value import greedy, of_action, sequence_priority, weighted_mean
from greenroom.networks.compute import Compute
from greenroom.networks.sequence import VERSION


class Traces(NamedTuple):
    """B sequences of T rows for one Q network, after their burn-in. Row t + 1 holds what the action at row t earned."""

    q: Tensor  # [B, T, A] the online network's; the only one with a gradient
    target_q: Tensor  # [B, T, A] the target network's
    action: Tensor  # [B, T]
    reward: Tensor  # [B, T] the one that this network values
    discount: Tensor  # [B, T] the mixture's gamma included; 0 at termination
    valid: Tensor  # [B, T] false on padding; step t exists where row t + 1 is valid
    pi: Tensor  # [B, T, A] the policy whose value is learned; the same for both networks
    mu: Tensor  # [B, T] the probability with which the actor took its action


ErrorFunction = Callable[[Traces], Tensor]
"""Returns each step's error [B, T-1]. Half its square is minimised. A user's own loss has this form."""


def retrace_errors(batch: Traces, *, trace_decay: float, transform: bool) -> Tensor:
    """The built-in `ErrorFunction`.

    Args:
        batch: One Q network's outputs for B sequences.
        trace_decay: Retrace's lambda.
        transform: Whether the networks' values are the `signed_hyperbolic` of returns.
    """
    with torch.no_grad():
        target = retrace_targets(
            q=signed_parabolic(batch.target_q) if transform else batch.target_q,
            action=batch.action,
            reward=batch.reward,
            discount=batch.discount,
            valid=batch.valid,
            pi=batch.pi,
            mu=batch.mu,
            decay=trace_decay,
        )
        if transform:
            target = signed_hyperbolic(target)
    return target - of_action(batch.q[:, :-1], batch.action[:, :-1])


def last_rows(valid: Tensor, first: int, steps: int) -> tuple[Tensor, Tensor]:
    """Finds each sequence's last steps.

    Args:
        valid: [B, T].
        first: The first row after the burn-in.
        steps: How many steps are wanted.

    Returns:
        The rows [B, steps + 1] around those steps, and which of the steps [B, steps] exist.
    """
    final = first + valid[:, first:].sum(1, keepdim=True) - 1
    rows = final + torch.arange(-steps, 1, device=valid.device)
    return rows.clamp(min=first), rows[:, :-1] >= first


class Agent57Learner(SequenceLearner):
    """Trains the Q networks, the embedding and the distillation predictor, each with an optimiser of its own.

    Args:
        network: All the online networks.
        config: The agent's settings.
        compute: As `make_learner` was given it.
        loss: The user's, in place of `retrace_errors`.
        optimizer: The user's, in place of each Adam.
    """

    network: Agent57Network
    online: Values
    config: Agent57Config

    def __init__(
        self,
        network: Agent57Network,
        config: Agent57Config,
        compute: Compute,
        *,
        loss: ErrorFunction | None = None,
        optimizer: OptimizerFactory | None = None,
    ) -> None:
        super().__init__(network, config, compute, online=network.values, burn_in=config.burn_in)
        self.target = self.add_target(network.values, period=config.target_update_period)
        retrace = partial(retrace_errors, trace_decay=config.trace_decay, transform=config.value_transform)
        self._errors = self.wrap_loss(loss or retrace)
        self._discounts = torch.tensor(mixtures.discounts(config), dtype=torch.float32, device=compute.device)
        self._reward_sizes = RewardSizes(config, self.ranks).to(compute.device)
        if config.relative_beta:
            self.modules["reward_sizes"] = self._reward_sizes

        self._q_names = ("extrinsic", "intrinsic") if config.separate_networks else ("mixed",)
        for name, q_network in zip(self._q_names, network.values.members, strict=True):
            self.add_optimizer(q_network, name, factory=optimizer)
        add_novelty_optimizer = partial(
            self.add_optimizer,
            factory=optimizer,
            log_norm=False,
            learning_rate=config.novelty_learning_rate,
            weight_decay=config.weight_decay,
        )
        if config.episodic_novelty and config.learned_embedding:
            add_novelty_optimizer(nn.ModuleList([network.embedding, network.classifier]), "embedding")
        if config.lifelong_novelty:
            add_novelty_optimizer(network.predictor, "distillation")

    def minibatches(self, batches: Batch) -> Iterator[Any]:
        return super().minibatches(with_policy_extras(batches, self.network.statistics))

    def loss(self, batch: WeightedBatch) -> LossOutput:
        loss, metrics, priorities = self._value_loss(batch)
        for name, novelty_loss in (("embedding", self._embedding_loss), ("distillation", self._distillation_loss)):
            if name in self.optimizers:
                term = novelty_loss(batch)
                loss = loss + term.loss  # they share no parameter
                metrics = {**metrics, **term.metrics}
        return LossOutput(loss, metrics, priorities)

    def _value_loss(self, batch: WeightedBatch) -> LossOutput:
        """The sum of the Q networks' losses. Priorities come from their errors, mixed as the actor mixed the values."""
        config = self.config
        valid = batch.valid[:, config.burn_in + 1 :]
        losses, errors, metrics = [], [], {}
        for name, q_network, traces in zip(self._q_names, self.online.members, self.traces(batch), strict=True):
            error = self._errors(traces, partial(self.seen_by_loss, batch, q_network), f"{name}_")
            if getattr(error, "shape", None) != valid.shape:
                raise InputError(f"loss must return each step's error, as a tensor of shape {list(valid.shape)}.")
            error = torch.where(valid, error, 0.0)
            sequence_losses = 0.5 * error.square().sum(1)
            losses.append(weighted_mean(sequence_losses, batch.weight))
            errors.append(error.detach())
            with torch.no_grad():
                q = signed_parabolic(traces.q) if config.value_transform else traces.q
                metrics[f"{name}_loss"] = sequence_losses.mean()
                metrics[f"{name}_value"] = self.ranks.masked_mean((traces.pi * q).sum(2)[:, :-1], valid)

        mixed_error = errors[0]
        if config.separate_networks:
            beta = self.online.betas[batch.extras[MIXTURE][:, config.burn_in, None]]
            mixed_error = errors[0] + beta * errors[1]
        priorities = sequence_priority(mixed_error, valid, config.priority_max_weight)
        metrics["priority"] = priorities.mean()
        intrinsic_reward = batch.extras[INTRINSIC_REWARD][:, config.burn_in + 1 :]
        metrics["intrinsic_reward"] = self.ranks.masked_mean(intrinsic_reward, valid)
        return LossOutput(torch.stack(losses).sum(), metrics, priorities)

    def traces(self, batch: Batch) -> list[Traces]:
        """Unrolls the networks, and returns the `Traces` of each Q network."""
        config = self.config
        q, target_q = self.unroll_with_target(self.target, batch)  # [B, T, K, A] for K Q networks
        rows = slice(config.burn_in, None)
        extras = {name: value[:, rows] for name, value in batch.extras.items()}
        action, mixture = batch.action[:, rows], extras[MIXTURE]
        legal = torch.ones_like(q[:, :, 0], dtype=torch.bool) if batch.legal is None else batch.legal[:, rows]

        reward = clip_rewards(batch.reward[:, rows], config.reward_clip)
        if config.separate_networks:
            rewards = [reward, extras[INTRINSIC_REWARD]]
        else:
            rewards = [reward + self.online.betas[mixture] * extras[INTRINSIC_REWARD]]
        discount = self._discounts[mixture] * batch.discount[:, rows]

        best = greedy(self.online.combine(q.detach(), mixture), legal)
        target_epsilon = torch.full_like(reward, config.target_epsilon)
        pi = epsilon_greedy_probabilities(best=best, epsilon=target_epsilon, legal=legal)
        # Worked out here, because the action that was executed need not be the one that the policy drew.
        behaviour = epsilon_greedy_probabilities(best=extras[GREEDY], epsilon=extras[EPSILON], legal=legal)
        mu = of_action(behaviour, action)
        valid = batch.valid[:, rows]
        return [
            Traces(q[:, :, k], target_q[:, :, k], action, own_reward, discount, valid, pi, mu)
            for k, own_reward in enumerate(rewards)
        ]

    def _embedding_loss(self, batch: Batch) -> LossOutput:
        """Inverse dynamics: two consecutive embeddings must tell which action came between them."""
        config, network = self.config, self.network
        rows, is_real = last_rows(batch.valid, config.burn_in, config.novelty_steps)
        shares = is_real / self.ranks.mean(is_real.sum())
        embeddings = network.embedding(self._encoded_rows(batch, rows)).unflatten(0, rows.shape)
        logits = network.classifier(torch.cat([embeddings[:, :-1], embeddings[:, 1:]], 2))
        action = batch.action.gather(1, rows[:, :-1])
        loss = (shares * F.cross_entropy(logits.transpose(1, 2), action, reduction="none")).sum()
        metrics = {"embedding_loss": loss, "embedding_accuracy": (shares * (logits.argmax(2) == action)).sum()}
        if config.embedding_l2:
            squares = sum(parameter.square().sum() for parameter in network.embedding.parameters())
            loss = loss + config.embedding_l2 * squares
        return LossOutput(loss, metrics)

    def _distillation_loss(self, batch: Batch) -> LossOutput:
        """Random network distillation: the predictor must copy a fixed random network."""
        rows, is_real = last_rows(batch.valid, self.config.burn_in, self.config.novelty_steps)
        shares = is_real / self.ranks.mean(is_real.sum())
        errors = self.network.distillation_error(self._encoded_rows(batch, rows[:, 1:]))
        loss = (shares.flatten() * errors).sum()
        return LossOutput(loss, {"distillation_loss": loss})

    def _encoded_rows(self, batch: Batch, rows: Tensor) -> Nest:
        """The encoded observations [B * R, ...] at each sequence's own `rows` [B, R]."""
        sequences = torch.arange(len(rows), device=rows.device)[:, None]
        return self.online.inputs(nest.apply(lambda leaf: leaf[sequences, rows].flatten(0, 1), batch.observation))

    def step(self, batch: Batch) -> Update:
        if self.config.relative_beta:
            self._scale_betas(batch)
        result = super().step(batch)
        result.metrics["last_beta"] = self.online.betas[-1].clone()
        # The networks read the intrinsic reward, so evaluation must scale it as the newest actor in the batch did.
        newest = self.ranks.gather(batch.extras[VERSION][:, -1]).argmax()
        statistics = self.ranks.gather(batch.extras[STATISTICS][:, -1])
        self.network.statistics.copy_(statistics.index_select(0, newest[None])[0])
        return result

    def _scale_betas(self, batch: Batch) -> None:
        rows = slice(self.config.burn_in + 1, None)
        extrinsic = clip_rewards(batch.reward[:, rows], self.config.reward_clip)
        self._reward_sizes.measure(extrinsic, batch.extras[INTRINSIC_REWARD][:, rows], batch.valid[:, rows])
        self.online.betas.copy_(self._reward_sizes.betas())

    def state_dict(self) -> dict[str, Any]:
        """Leaves out the evaluator's weights. The Q networks' optimisers are a list; the others are "novelty"."""
        state = super().state_dict()
        online = {name: value for name, value in state["online"].items() if not name.startswith(EVALUATORS)}
        novelty = state["optimizers"]
        q_optimizers = [novelty.pop(name) for name in self._q_names]
        return state | {"online": online, "optimizers": q_optimizers, "novelty": novelty}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.config.relative_beta and "reward_sizes" not in state:  # it was saved with fixed betas
            state = state | {
                "online": {"values.betas": self.online.betas} | state["online"],
                "target": {"betas": self.online.betas} | state["target"],
                "reward_sizes": self._reward_sizes.state_dict(),
            }
        online = self.network.evaluator.state_dict(prefix=EVALUATORS) | state["online"]
        optimizers = dict(zip(self._q_names, state["optimizers"], strict=False)) | state["novelty"]
        super().load_state_dict(state | {"online": online, "optimizers": optimizers})
