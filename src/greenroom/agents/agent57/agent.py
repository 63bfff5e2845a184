"""The Agent57 agent, which builds its network, policy, replay and learner."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from greenroom.agents import recurrent
from greenroom.agents.agent57.config import PRESETS, Agent57Config, with_defaults
from greenroom.agents.agent57.evaluation import choose_mixture
from greenroom.agents.agent57.learner import Agent57Learner
from greenroom.agents.agent57.networks import MIXTURE, Agent57Network
from greenroom.agents.agent57.policy import Agent57Policy
from greenroom.agents.bandit import Bandit
from greenroom.agents.definition import Budget, Compute, Mode, has_custom_network
from greenroom.agents.off_policy import replay_design
from greenroom.core.errors import InputError
from greenroom.core.protocols import Policy, Record
from greenroom.core.settings import Settings
from greenroom.core.specs import EnvironmentSpec, count_actions
from greenroom.replay import ReplayDesign


class Agent57Agent:
    """Recurrent Q-learning with rewards for novelty, and a bandit that weights them (Badia et al. 2020)."""

    name: ClassVar[str] = "agent57"
    config_type: ClassVar[type[Settings]] = Agent57Config
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = PRESETS
    code_settings: ClassVar[Mapping[str, str]] = {
        "network": "each whole recurrent Q network: a module, or a function from the spec to one",
        "torso": "each Q network up to its features; the memory and the head are added",
        "optimizer": "a function from parameters to a torch.optim.Optimizer, in place of each Adam",
        "loss": "a function from Traces to each step's error, in place of Retrace's",
    }
    default_num_envs: ClassVar[int] = 16
    enumerates_actions: ClassVar[bool] = True
    loop_defaults: ClassVar[Mapping[str, Any]] = {"normalize_observations": False}

    def __init__(self, spec: EnvironmentSpec, config: Agent57Config, budget: Budget, parts: Mapping[str, Any]) -> None:
        self._num_actions = count_actions(spec.actions, "Agent57")
        if spec.players > 1:
            raise InputError(f"Agent57 is for tasks with one player, and this game has {spec.players}. Use r2d2.")
        self.spec, self._parts, self._demonstrations = spec, parts, budget.demonstrations
        self.config = with_defaults(config, spec, budget, has_custom_network(parts))

    def make_network(self, compute: Compute) -> Agent57Network:
        return Agent57Network(self.spec, self.config, compute, self._parts)

    def make_policy(self, network: Agent57Network, mode: Mode) -> Agent57Policy:
        return Agent57Policy(network, self.config, self._num_actions, mode)

    def replay_design(self) -> ReplayDesign:
        return replay_design(
            self.spec, self.config, recurrent.windows(self.config), demonstrations=self._demonstrations
        )

    def make_learner(self, network: Agent57Network, compute: Compute, seed: int) -> Agent57Learner:
        parts = self._parts
        return Agent57Learner(network, self.config, compute, loss=parts.get("loss"), optimizer=parts.get("optimizer"))

    def prepare_evaluation(
        self, network: Agent57Network, play: Callable[[Policy, int], list[Record]], rng: np.random.Generator
    ) -> Record:
        """Chooses the mixture to report, and keeps it and the evaluator's bandit in the network."""

        def play_mixtures(mixtures: Sequence[int]) -> list[float]:
            policy = Agent57Policy(network, self.config, self._num_actions, "evaluate", iter(mixtures))
            return [record["episode_return"] for record in play(policy, len(mixtures))]

        arrays = {name: each.numpy(force=True).copy() for name, each in network.evaluator.state_dict().items()}
        bandit = Bandit(arrays, 0, self.config.num_mixtures)
        mixture = choose_mixture(bandit, int(arrays[MIXTURE]), self.config, play_mixtures, rng)
        arrays[MIXTURE][...] = mixture
        network.evaluator.load_state_dict({name: torch.from_numpy(each) for name, each in arrays.items()})
        return {MIXTURE: mixture}
