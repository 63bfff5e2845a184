"""The PPO agent, which builds its network, policy, rollout buffer and learner."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

from greenroom.agents import sequence_networks
from greenroom.agents.definition import Budget, Compute, Mode, has_custom_network
from greenroom.agents.policy_gradient import join_outputs
from greenroom.agents.ppo import by_hand
from greenroom.agents.ppo.config import PRESETS, PPOConfig, with_defaults
from greenroom.agents.ppo.learner import PPOLearner
from greenroom.agents.ppo.policy import PPOPolicy
from greenroom.core.actions import require_factored
from greenroom.core.errors import InputError
from greenroom.core.settings import Settings
from greenroom.core.specs import EnvironmentSpec
from greenroom.networks.actor_critic import ActorCriticHead, init_orthogonal
from greenroom.networks.moments import RunningMoments
from greenroom.networks.sequence import ComposedNetwork, SequenceNetwork
from greenroom.replay import RolloutDesign


class PPOAgent:
    """Proximal policy optimisation (Schulman et al. 2017), for any action space."""

    name: ClassVar[str] = "ppo"
    config_type: ClassVar[type[Settings]] = PPOConfig
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = PRESETS
    code_settings: ClassVar[Mapping[str, str]] = {
        "network": "the whole network, whose output is (logits, value): a module, or a function from the spec to one",
        "torso": "the network up to its features; any memory and the heads are added",
        "optimizer": "a function from parameters to a torch.optim.Optimizer",
        "loss": "a function from RolloutSteps to each step's loss",
    }
    default_num_envs: ClassVar[int] = 32
    loop_defaults: ClassVar[Mapping[str, Any]] = {"center_images": False}

    def __init__(self, spec: EnvironmentSpec, config: PPOConfig, budget: Budget, parts: Mapping[str, Any]) -> None:
        self._layout = require_factored(spec.actions, "PPO")
        self.spec = spec
        self.config = with_defaults(config, spec, budget, has_custom_network(parts))
        self._parts = parts

    def make_network(self, compute: Compute) -> SequenceNetwork:
        """A network whose output is the policy's parameters, and then the value."""
        config = self.config
        own_sizes = config.head_sizes  # of the layers that the policy and the value do not share
        if not config.share_hidden:
            own_sizes = config.hidden_sizes + config.head_sizes
            config = dataclasses.replace(config, hidden_sizes=())
        head = partial(ActorCriticHead, layout=self._layout, hidden_sizes=own_sizes, activation=config.activation)
        join = partial(join_outputs, layout=self._layout, agent="PPO")
        network = sequence_networks.make_network(self.spec, config, compute, self._parts, head=head, join=join)

        if isinstance(network, ComposedNetwork) and not network.custom:
            init_orthogonal(network.body)
        if config.memory is not None and not network.has_memory:
            raise InputError(
                "The network has no initial_state, so it would remember nothing. Pass it as torso to have a memory "
                "added, or set memory to none."
            )
        if config.normalize_values:  # they say what the value's output means, so they go wherever the weights go
            network.value_moments = RunningMoments(()).to(compute.device)
        return network

    def make_policy(self, network: SequenceNetwork, mode: Mode) -> PPOPolicy:
        if mode == "train" and by_hand.applies(network):
            return by_hand.NumpyPPOPolicy(network)
        return PPOPolicy(network, sample=mode == "train" or self.config.eval_sampling)

    def replay_design(self) -> RolloutDesign:
        return RolloutDesign.of(self.spec, self.config.rollout_steps)

    def make_learner(self, network: SequenceNetwork, compute: Compute, seed: int) -> PPOLearner:
        loss, optimizer = self._parts.get("loss"), self._parts.get("optimizer")
        is_eager = not (compute.compile or compute.cuda_graphs)
        if loss is None and is_eager and by_hand.applies(network):
            return by_hand.ByHandPPOLearner(network, self.config, compute, seed=seed, optimizer=optimizer)
        return PPOLearner(network, self.config, compute, seed=seed, loss=loss, optimizer=optimizer)
