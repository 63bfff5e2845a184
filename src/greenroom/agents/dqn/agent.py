"""Puts DQN's parts together."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

from greenroom.agents.definition import Budget, Compute, Mode
from greenroom.agents.dqn.config import PRESETS, DQNConfig
from greenroom.agents.dqn.defaults import with_defaults
from greenroom.agents.dqn.learner import DQNLearner
from greenroom.agents.dqn.networks import QNetwork
from greenroom.agents.dqn.policy import DQNPolicy
from greenroom.core.errors import InputError
from greenroom.core.settings import Settings
from greenroom.core.specs import EnvironmentSpec, count_actions
from greenroom.replay import Prioritized, RateLimiter, Replay, Uniform


class DQNAgent:
    name: ClassVar[str] = "dqn"
    config_type: ClassVar[type[Settings]] = DQNConfig
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = PRESETS
    code_settings: ClassVar[Mapping[str, str]] = {
        "network": "the whole network: a module, or a function from the spec to one",
        "torso": "the network up to its features; the dense layers and the head are added",
        "optimizer": "a function from parameters to a torch.optim.Optimizer, in place of Adam",
        "loss": "a function from Transitions to each item's loss and priority",
        "exploration": "a function from (values, legal, env_steps, rng) to actions",
    }

    def __init__(self, spec: EnvironmentSpec, config: DQNConfig, budget: Budget, parts: Mapping[str, Any]) -> None:
        count_actions(spec.actions, "DQN")
        if "network" in parts:
            if "torso" in parts:
                raise InputError("Give network or torso, not both: a network includes its torso.")
            if config.noisy is True:
                raise InputError("noisy needs the built-in head. Pass your module as torso, or turn noisy off.")
            config = dataclasses.replace(config, dueling=False)  # the head is the user's too
        self.spec = spec
        self.config = with_defaults(config, spec, budget, custom="network" in parts or "torso" in parts)
        self._parts = parts

    def make_network(self, compute: Compute) -> QNetwork:
        network, torso = self._parts.get("network"), self._parts.get("torso")
        return QNetwork(self.spec, self.config, compute, network=network, torso=torso)

    def make_policy(self, network: QNetwork, mode: Mode) -> DQNPolicy:
        return DQNPolicy(network, self.config, mode=mode, exploration=self._parts.get("exploration"))

    def make_replay(self, seed: int) -> Replay:
        config = self.config
        return Replay(
            self.spec,
            capacity=config.max_replay_size,
            window=config.n_step + 1,
            ends_only=True,
            selector=Prioritized(config.priority_exponent) if config.prioritized else Uniform(),
            limiter=RateLimiter(
                min_size=config.min_replay_size,
                samples_per_insert=config.samples_per_insert,
                batch_size=config.batch_size,
            ),
            seed=seed,
        )

    def make_learner(self, network: QNetwork, compute: Compute, seed: int) -> DQNLearner:
        loss, optimizer = self._parts.get("loss"), self._parts.get("optimizer")
        return DQNLearner(network, self.config, compute, seed=seed, loss=loss, optimizer=optimizer)
