"""The DMPO agent, which builds its network, policy, replay and learner."""

import itertools
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

from greenroom.agents.control_networks import users_modules
from greenroom.agents.definition import Budget, Compute, Mode, has_custom_network
from greenroom.agents.dmpo.config import LONG_RUN, PRESETS, DMPOConfig, with_defaults
from greenroom.agents.dmpo.learner import DMPOLearner, cost_function
from greenroom.agents.dmpo.networks import PolicyNetwork
from greenroom.agents.dmpo.policy import DMPOPolicy, DMPOPolicyWithCallback
from greenroom.agents.off_policy import replay_design
from greenroom.core.actions import ActionLayout, require_continuous
from greenroom.core.settings import Settings
from greenroom.core.specs import EnvironmentSpec
from greenroom.replay import ReplayDesign, Windows

_WIDE_PRODUCTS = 2**29  # some ten milliseconds of one core


def _is_wide(config: DMPOConfig) -> bool:
    """Whether the critic's pass over the sampled actions has enough multiplications to gain from threads or a GPU."""
    weights = sum(inputs * outputs for inputs, outputs in itertools.pairwise(config.critic_sizes))
    return config.num_samples * config.batch_size * weights >= _WIDE_PRODUCTS


class DMPOAgent:
    """Maximum a posteriori policy optimisation with a distributional critic, for continuous actions."""

    name: ClassVar[str] = "dmpo"
    config_type: ClassVar[type[Settings]] = DMPOConfig
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = PRESETS
    code_settings: ClassVar[Mapping[str, str]] = {
        "network": "modules named torso, policy and critic, in a dict or a module; or a function from the spec to them",
        "torso": "the observation network that policy and critic share",
        "optimizer": "a function from parameters to a torch.optim.Optimizer, for the policy and for the critic",
        "loss": "a function from Candidates to the policy's loss in each state",
        "action_cost": "a function from real actions [N, B, D] to costs [N, B], in place of action_penalty",
        "exploration": "a function from (mean, std, env_steps, rng) to canonical actions",
        "observation_callback": "changes a batch of observations before an actor's policy reads it, but not in replay",
    }
    default_num_envs: ClassVar[int] = 1
    loop_defaults: ClassVar[Mapping[str, Any]] = LONG_RUN
    not_in_snapshots: ClassVar[str] = "critic and duals"

    def __init__(self, spec: EnvironmentSpec, config: DMPOConfig, budget: Budget, parts: Mapping[str, Any]) -> None:
        self._bounds = require_continuous(spec.actions, "DMPO")
        has_custom_network(parts)  # refuses a network and a torso together
        self.spec = spec
        self.config = with_defaults(config, spec, budget)
        self.wide = _is_wide(self.config)
        self._parts, self._demonstrations = parts, budget.demonstrations

    def make_network(self, compute: Compute) -> PolicyNetwork:
        users = users_modules(self.spec, network=self._parts.get("network"), torso=self._parts.get("torso"))
        return PolicyNetwork(self.spec, self.config, compute, users)

    def make_policy(self, network: PolicyNetwork, mode: Mode) -> DMPOPolicy:
        training = mode == "train"
        callback = self._parts.get("observation_callback") if training else None
        make = DMPOPolicy if callback is None else partial(DMPOPolicyWithCallback, callback)
        return make(
            network,
            ActionLayout.of(self.spec.actions).shape,
            delay=self.config.action_delay,
            sample=training,
            exploration=self._parts.get("exploration") if training else None,
        )

    def replay_design(self) -> ReplayDesign:
        windows = Windows(steps=self.config.n_step, observed=(0, self.config.n_step))
        return replay_design(self.spec, self.config, windows, demonstrations=self._demonstrations)

    def make_learner(self, network: PolicyNetwork, compute: Compute, seed: int) -> DMPOLearner:
        parts = self._parts
        return DMPOLearner(
            network,
            self.spec,
            self.config,
            compute,
            seed=seed,
            cost=cost_function(self.config.action_penalty, parts.get("action_cost"), self._bounds, compute.device),
            loss=parts.get("loss"),
            optimizer=parts.get("optimizer"),
        )
