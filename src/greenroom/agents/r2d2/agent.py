"""Puts R2D2's parts together."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

from torch import Tensor

from greenroom.agents import recurrent
from greenroom.agents.definition import Budget, Compute, Mode, has_custom_network
from greenroom.agents.exploration import Explorer
from greenroom.agents.off_policy import replay_design
from greenroom.agents.r2d2.config import PRESETS, R2D2Config
from greenroom.agents.r2d2.defaults import with_defaults
from greenroom.agents.r2d2.learner import R2D2Learner
from greenroom.agents.r2d2.policy import R2D2Policy
from greenroom.core.errors import InputError
from greenroom.core.settings import Settings
from greenroom.core.specs import EnvironmentSpec, count_actions
from greenroom.networks.custom import describe_output
from greenroom.networks.heads import QHead
from greenroom.networks.sequence import SequenceNetwork
from greenroom.replay import ReplayDesign, Windows


class R2D2Agent:
    name: ClassVar[str] = "r2d2"
    config_type: ClassVar[type[Settings]] = R2D2Config
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = PRESETS
    code_settings: ClassVar[Mapping[str, str]] = {
        "network": "the whole recurrent network: a module, or a function from the spec to one",
        "torso": "the network up to its features; the memory and the head are added",
        "optimizer": "a function from parameters to a torch.optim.Optimizer, in place of Adam",
        "loss": "a function from Sequences to each one's loss and priority",
        "exploration": "a function from (values, legal, env_steps, rng) to actions",
    }
    default_num_envs: ClassVar[int] = 16

    def __init__(self, spec: EnvironmentSpec, config: R2D2Config, budget: Budget, parts: Mapping[str, Any]) -> None:
        self._actions = count_actions(spec.actions, "R2D2")
        self.spec = spec
        self.config = with_defaults(config, spec, budget, has_custom_network(parts))
        self._parts, self._demonstrations = parts, budget.demonstrations

    def make_network(self, compute: Compute) -> SequenceNetwork:
        config = self.config
        head = partial(
            QHead,
            hidden_sizes=config.head_sizes,
            actions=self._actions,
            outputs=1,
            dueling=config.dueling,
            noise_sigma=None,
        )
        join = partial(_values, actions=self._actions)
        network = recurrent.make_network(self.spec, config, compute, self._parts, head=head, join=join)
        if config.memory is not None and not network.has_memory:
            raise InputError(
                "The network has no initial_state, so R2D2 would remember nothing. Pass it as torso to have a memory "
                "added, or set memory to none."
            )
        return network

    def make_policy(self, network: SequenceNetwork, mode: Mode) -> R2D2Policy:
        return R2D2Policy(network, Explorer(self.config, mode, self.spec.players, self._parts.get("exploration")))

    def replay_design(self) -> ReplayDesign:
        config = self.config
        windows = Windows(steps=config.trace_length, period=config.sequence_period, lead=config.burn_in)
        return replay_design(self.spec, config, windows, demonstrations=self._demonstrations)

    def make_learner(self, network: SequenceNetwork, compute: Compute, seed: int) -> R2D2Learner:
        loss, optimizer = self._parts.get("loss"), self._parts.get("optimizer")
        return R2D2Learner(network, self.config, compute, loss=loss, optimizer=optimizer)


def _values(output: Any, actions: int) -> Tensor:
    if not isinstance(output, Tensor) or output.shape[-1:] != (actions,):
        raise InputError(
            f"The network's output is {describe_output(output)}, but R2D2 needs a value for each of "
            f"{actions} actions. To have the memory and the head added, pass it as torso."
        )
    return output
