"""DMPO's learner: a distributional critic, and MPO's policy loss with the duals that keep each step within bounds."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from greenroom.agents.dmpo.config import DMPOConfig
from greenroom.agents.dmpo.networks import PolicyNetwork, make_critic
from greenroom.core import nest, seeding
from greenroom.core.errors import InputError
from greenroom.core.nest import Nest
from greenroom.core.ranks import Ranks
from greenroom.core.rows import Batch
from greenroom.core.specs import EnvironmentSpec
from greenroom.learning.learner import BaseLearner, LossOutput
from greenroom.learning.optimizers import OptimizerFactory
from greenroom.learning.targets import Target
from greenroom.learning.transitions import NStepTransitions, n_step_transitions
from greenroom.learning.values import CategoricalValues, ScalarValues, categorical_values
from greenroom.losses import mpo
from greenroom.losses.mpo import Gaussian
from greenroom.losses.value import weighted_mean
from greenroom.networks.compute import Compute
from greenroom.networks.custom import require_finite, training_mode

_LEAST_RAW_DUAL = -18.0  # keeps a dual that has been idle for long within reach of its working range


class Candidates(NamedTuple):
    """N actions for each of B states, drawn from the target policy."""

    online: Gaussian  # the only one with a gradient
    target: Gaussian
    noise: Tensor  # [N, B, D]
    actions: Tensor  # [N, B, D] canonical and unclipped: target.mean + target.std * noise
    q: Tensor  # [N, B] the target critic's values


LossFunction = Callable[[Candidates], Tensor]
"""A user's own policy loss. It returns each state's loss [B]."""

ActionCost = Callable[[Tensor], Tensor]
"""Unclipped actions [N, B, D] -> costs [N, B]. A higher cost makes an action less likely."""


def cost_function(
    kind: str | None, users: ActionCost | None, bounds: tuple[np.ndarray, np.ndarray], device: torch.device
) -> ActionCost | None:
    """Returns the cost of canonical actions, or None if there is no penalty.

    Args:
        kind: The `action_penalty` setting.
        users: The user's cost of actions in the environment's units, which replaces it.
        bounds: The environment's lowest and highest action.
        device: Where the actions will be.
    """
    low, high = (torch.tensor(end.ravel(), dtype=torch.float32, device=device) for end in bounds)
    middle, reach = (high + low) / 2, (high - low) / 2

    def users_cost(actions: Tensor) -> Tensor:
        assert users is not None
        cost = users(torch.addcmul(middle, reach, actions))
        if getattr(cost, "shape", None) != actions.shape[:2]:
            raise InputError(f"action_cost must turn a tensor of {list(actions.shape)} into {list(actions.shape[:2])}.")
        return cost

    built_in: dict[str | None, ActionCost] = {
        "real": lambda actions: torch.addcmul(middle, reach, actions).norm(dim=-1),
        "canonical": lambda actions: actions.norm(dim=-1),
        "out_of_bounds": lambda actions: (actions - actions.clamp(-1, 1)).norm(dim=-1),
    }
    return built_in.get(kind) if users is None else users_cost


class MPOLoss(nn.Module):
    """MPO's policy loss, plus the losses of its duals. The duals are its parameters, before softplus.

    Args:
        config: Gives the bounds, and where the duals start.
        num_actions: D.
        cost: Of canonical actions. It gives the samples a second set of weights, as in multi-objective MPO.
    """

    def __init__(self, config: DMPOConfig, num_actions: int, cost: ActionCost | None) -> None:
        super().__init__()
        self._config = config
        self._cost = cost
        width = num_actions if config.per_dimension else 1
        self.temperature = nn.Parameter(torch.tensor(config.initial_temperature))
        self.penalty_temperature = nn.Parameter(torch.tensor(config.initial_temperature))
        self.alpha_mean = nn.Parameter(torch.full((width,), config.initial_alpha_mean))
        self.alpha_std = nn.Parameter(torch.full((width,), config.initial_alpha_std))

    def forward(self, candidates: Candidates, wants_metrics: bool = True) -> LossOutput:
        config = self._config
        online, target, noise, actions, q = candidates
        temperature, alpha_mean, alpha_std = _dual(self.temperature), _dual(self.alpha_mean), _dual(self.alpha_std)

        # The E-step weights the samples.
        value_weights, temperature_loss = mpo.mpo_weights(q=q, temperature=temperature, epsilon=config.epsilon)
        weights, cost_weights = value_weights, None
        if self._cost is not None:
            cost_weights, penalty_loss = mpo.mpo_weights(
                q=-self._cost(actions), temperature=_dual(self.penalty_temperature), epsilon=config.epsilon_penalty
            )
            weights = value_weights + cost_weights  # they sum to 2
            temperature_loss = temperature_loss + penalty_loss

        # The M-step fits the policy to them, within a KL bound on its mean and another on its std.
        fit_loss = mpo.fit_loss(online=online, target=target, noise=noise, weights=weights).mean()
        kl_mean, kl_std = mpo.decoupled_kl(online=online, target=target)
        if config.per_dimension:
            kl_mean, kl_std = kl_mean.mean(0), kl_std.mean(0)
        else:
            kl_mean, kl_std = kl_mean.sum(1).mean(), kl_std.sum(1).mean()
        mean_penalty, alpha_mean_loss = mpo.kl_penalty(kl=kl_mean, alpha=alpha_mean, epsilon=config.epsilon_mean)
        std_penalty, alpha_std_loss = mpo.kl_penalty(kl=kl_std, alpha=alpha_std, epsilon=config.epsilon_std)
        alpha_loss = alpha_mean_loss + alpha_std_loss
        loss = fit_loss + mean_penalty + std_penalty + alpha_loss + temperature_loss
        if not wants_metrics:
            return LossOutput(loss)

        with torch.no_grad():
            metrics = {
                "loss_alpha": alpha_loss,
                "loss_temperature": temperature_loss,
                "dual_temperature": temperature,
                "dual_alpha_mean": alpha_mean.mean(),
                "dual_alpha_stddev": alpha_std.mean(),
                "kl_q_rel": mpo.kl_from_uniform(value_weights) / config.epsilon,
                "kl_mean_rel": kl_mean / config.epsilon_mean,
                "kl_stddev_rel": kl_std / config.epsilon_std,
            }
            if cost_weights is not None:
                metrics["penalty_kl_q_rel"] = mpo.kl_from_uniform(cost_weights) / config.epsilon_penalty
        return LossOutput(loss, metrics)


def _dual(raw: Tensor) -> Tensor:
    """A dual's positive value. It also raises the parameter to its floor."""
    raw.detach().clamp_(min=_LEAST_RAW_DUAL)
    return F.softplus(raw) + 1e-8


class DMPOBatch(NamedTuple):
    """The input of one step."""

    transitions: NStepTransitions  # with actions [B, D], clipped to the canonical bounds
    noise: Tensor  # [N, B, D] standard normal
    weight: Tensor | None  # [B] importance weights


class DMPOLearner(BaseLearner):
    """Trains the critic, the policy and the duals on n-step windows.

    Args:
        network: The one that acts, which in MPO is the target policy and observation network. The learner makes the
            online copy.
        spec: The environment's. Its reward bounds say where a categorical critic's atoms start.
        config: The agent's settings.
        compute: As `make_learner` was given it.
        seed: Of the critic's first weights, and of the sampled actions.
        cost: From `cost_function`.
        loss: The user's policy loss, in place of `MPOLoss`.
        optimizer: The user's, for the policy and for the critic.
    """

    network: PolicyNetwork
    config: DMPOConfig
    updates_targets_first = True

    def __init__(
        self,
        network: PolicyNetwork,
        spec: EnvironmentSpec,
        config: DMPOConfig,
        compute: Compute,
        *,
        seed: int,
        cost: ActionCost | None,
        loss: LossFunction | None = None,
        optimizer: OptimizerFactory | None = None,
    ) -> None:
        super().__init__(network, config, compute)
        self.online = copy.deepcopy(network).to(compute.device)
        with seeding.isolated(seed):
            self.critic = make_critic(network, config, compute)
        self.duals = MPOLoss(config, network.num_actions, cost).to(compute.device)
        self.values = _critic_values(config, spec, compute)
        self.modules |= {"online": self.online, "target": network, "duals": self.duals, "critic": self.critic}
        self._trained = nn.ModuleList([self.online, self.critic])
        self._users_loss = None if loss is None else self.wrap_loss(loss)
        self._rng = np.random.default_rng(seed)

        self.target_critic = self.add_target(self.critic, "target_critic", period=config.target_critic_period)
        self.targets.append(Target(network.torso, self.online.torso, config.target_critic_period))
        self.targets.append(Target(network.policy, self.online.policy, config.target_policy_period))

        clips = config.max_gradient_norm is not None
        critic_rate = config.learning_rate if config.critic_learning_rate is None else config.critic_learning_rate
        torso_and_critic = nn.ModuleList([self.online.torso, self.critic])
        self.add_optimizer(self.online.policy, "policy", factory=optimizer, log_norm=clips)
        self.add_optimizer(torso_and_critic, "critic", factory=optimizer, log_norm=clips, learning_rate=critic_rate)
        if loss is None:
            dual_rate = config.dual_learning_rate
            self.add_optimizer(self.duals, "duals", log_norm=False, learning_rate=dual_rate, max_norm=None)

    def loss(self, batch: DMPOBatch) -> LossOutput:
        transitions = batch.transitions
        with torch.no_grad():
            next_features = self.network.features(transitions.next_observation)
            target_policy = self.network.distribution(next_features)
            actions = torch.addcmul(target_policy.mean, target_policy.std, batch.noise)  # [N, B, D]
            next_outputs = self.target_critic.of_samples(next_features, actions.clamp(-1, 1))
            q, bootstrap = self.values.of_samples(next_outputs)
        with training_mode(self._trained) if self.online.users else contextlib.nullcontext():
            output = self.critic.forward(self.online.features(transitions.observation), transitions.action)
            online_policy = self.online.distribution(next_features)

        critic_losses, critic_target = self.values.loss(output, transitions.reward, transitions.discount, bootstrap)
        critic_loss = weighted_mean(critic_losses, batch.weight)
        candidates = Candidates(online_policy, target_policy, batch.noise, actions, q)
        policy = self._policy_loss(candidates, transitions.next_observation)

        metrics = {}
        if self.wants_metrics:
            with torch.no_grad():
                metrics = {"critic_loss": critic_loss, "policy_loss": policy.loss, "loss_policy": policy.loss}
                metrics["q_value"] = self.values.expectation(output).mean()
                metrics |= self.values.metrics(critic_target) | _candidate_metrics(candidates, self.ranks)
                metrics |= policy.metrics
        return LossOutput(critic_loss + policy.loss, metrics, critic_losses)  # the two share no parameter

    def _policy_loss(self, candidates: Candidates, observation: Nest) -> LossOutput:
        if self._users_loss is None:
            return self.duals.forward(candidates, self.wants_metrics)
        losses = self._users_loss(candidates, partial(self.online.seen_by_loss, observation))
        size = len(candidates.online.mean)
        if getattr(losses, "shape", None) != (size,) or not losses.requires_grad:
            raise InputError(f"loss must return a tensor of shape [{size}] that depends on the online policy.")
        return LossOutput(losses.mean())

    def fit_inputs(self, batches: Batch) -> None:
        super().fit_inputs(batches)
        self.online.load_state_dict(self.network.state_dict())  # with weights that may be another run's by now

    def minibatches(self, batches: Batch) -> Iterator[DMPOBatch]:
        config = self.config
        whole = n_step_transitions(batches, gamma=config.discount, reward_clip=config.reward_clip)
        whole = whole._replace(action=whole.action.reshape(len(whole.action), -1).clamp(-1, 1))
        for transitions, probability in nest.split((whole, batches.probability), self.batch_size):
            if self.updates % config.target_critic_period == 0:  # the atoms move only when the target critic does
                self.values.fit_atoms(transitions.reward, transitions.discount)
            yield DMPOBatch(transitions, self.draw_noise(transitions.action), self.importance_weights(probability))

    def draw_noise(self, like: Tensor) -> Tensor:
        """Standard normal noise [N, B, D], for actions `like` these [B, D]."""
        size, num_actions = like.shape
        return self.normal_noise(self.config.num_samples * size, num_actions).view(-1, size, num_actions)

    def seeded(self) -> contextlib.AbstractContextManager[None]:
        """Takes each round's seed from a generator that checkpoints hold."""
        self.shared_generator.manual_seed(int(self._rng.integers(2**63)))
        return contextlib.nullcontext()

    def warn_of_problems(self) -> None:
        self.values.warn_of_clipping()

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        for name in self.modules:  # the runner checks only the target policy, which lags behind a divergence
            require_finite(state[name])
        return state | {"values": self.values.state_dict(), "rng": self._rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.values.load_state_dict(state["values"])
        self._rng.bit_generator.state = state["rng"]


def _critic_values(config: DMPOConfig, spec: EnvironmentSpec, compute: Compute) -> ScalarValues | CategoricalValues:
    if config.critic_type == "scalar":
        return ScalarValues()
    return categorical_values(config, spec, compute)


def _candidate_metrics(candidates: Candidates, ranks: Ranks) -> dict[str, Tensor]:
    size, std = ranks.gather(candidates.online.mean.abs()), ranks.gather(candidates.online.std)
    narrowest, widest = std.aminmax(dim=1)
    return {
        "q_min": candidates.q.amin(0).mean(),
        "q_max": candidates.q.amax(0).mean(),
        "pi_stddev_min": narrowest.mean(),
        "pi_stddev_max": widest.mean(),
        "pi_stddev_cond": (widest / narrowest).mean(),
        "pi_mean_abs_mean": size.mean(),
        "pi_mean_abs_std": size.std(correction=0),
        "pi_stddev_mean": std.mean(),
        "pi_stddev_std": std.std(correction=0),
    }
