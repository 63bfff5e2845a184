"""The IMPALA agent, which builds its network, policy, replay and learner."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

from torch import nn

from greenroom.agents import sequence_networks
from greenroom.agents.definition import Budget, Compute, Mode, has_custom_network
from greenroom.agents.impala.config import PRESETS, IMPALAConfig, with_defaults
from greenroom.agents.impala.learner import IMPALALearner
from greenroom.agents.impala.policy import IMPALAPolicy
from greenroom.agents.policy_gradient import join_outputs
from greenroom.core.actions import require_factored
from greenroom.core.settings import Settings
from greenroom.core.specs import EnvironmentSpec
from greenroom.networks.actor_critic import ActorCriticHead
from greenroom.networks.sequence import SequenceNetwork
from greenroom.networks.torsos import dense_layers
from greenroom.replay import ConsumeOnce, QueueLimiter, ReplayDesign, Windows

log = logging.getLogger("greenroom")


class IMPALAAgent:
    """An actor-critic that corrects for policy lag with V-trace (Espeholt et al. 2018)."""

    name: ClassVar[str] = "impala"
    config_type: ClassVar[type[Settings]] = IMPALAConfig
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = PRESETS
    code_settings: ClassVar[Mapping[str, str]] = {
        "network": "the whole network, whose output is (logits, value): a module, or a function from the spec to one",
        "torso": "the network up to its features; the memory and the heads are added",
        "optimizer": "a function from parameters to a torch.optim.Optimizer",
        "loss": "a function from Unrolls to each step's loss",
    }
    default_num_envs: ClassVar[int] = 16
    loop_defaults: ClassVar[Mapping[str, Any]] = {"center_images": False}

    def __init__(self, spec: EnvironmentSpec, config: IMPALAConfig, budget: Budget, parts: Mapping[str, Any]) -> None:
        self._layout = require_factored(spec.actions, "IMPALA")
        self.spec = spec
        self.config = with_defaults(config, spec, budget, has_custom_network(parts))
        self._parts = parts

    def make_network(self, compute: Compute) -> SequenceNetwork:
        """A network whose output is the policy's parameters, and then the value."""
        join = partial(join_outputs, layout=self._layout, agent="IMPALA")
        network = sequence_networks.make_network(
            self.spec, self.config, compute, self._parts, head=self._head, join=join
        )
        if self.config.memory is not None and not network.has_memory:
            log.warning(
                "The network has no initial_state, so it remembers nothing. If you mean that, set memory to none."
            )
        return network

    def _head(self, features: int) -> nn.Module:
        sizes = self.config.head_sizes
        width = sizes[-1] if sizes else features
        layers = dense_layers(features, sizes)
        if self._layout.num_continuous:
            return nn.Sequential(*layers, ActorCriticHead(width, self._layout))
        return nn.Sequential(*layers, nn.Linear(width, self._layout.mask_size + 1))

    def make_policy(self, network: SequenceNetwork, mode: Mode) -> IMPALAPolicy:
        return IMPALAPolicy(network, sample=mode == "train" or self.config.eval_sampling)

    def replay_design(self) -> ReplayDesign:
        config = self.config
        return ReplayDesign(
            spec=self.spec,
            capacity=(config.queue_size + config.batch_size) * config.unroll_length,
            windows=Windows(steps=config.unroll_length, period=config.sequence_period),
            selector=ConsumeOnce(),
            limiter=QueueLimiter(size=config.queue_size),
        )

    def make_learner(self, network: SequenceNetwork, compute: Compute, seed: int) -> IMPALALearner:
        loss, optimizer = self._parts.get("loss"), self._parts.get("optimizer")
        return IMPALALearner(network, self.config, compute, loss=loss, optimizer=optimizer)
