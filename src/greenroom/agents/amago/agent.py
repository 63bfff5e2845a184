"""The AMAGO agent, which builds its network, policy, replay and learner."""

from collections.abc import Mapping
from typing import Any, ClassVar

from greenroom.agents.amago.config import PRESETS, AMAGOConfig, with_defaults
from greenroom.agents.amago.learner import AMAGOLearner
from greenroom.agents.amago.networks import AMAGONetwork
from greenroom.agents.amago.policy import AMAGOPolicy
from greenroom.agents.definition import Budget, Compute, Mode
from greenroom.core.actions import ActionLayout, require_continuous
from greenroom.core.errors import InputError
from greenroom.core.settings import Settings
from greenroom.core.specs import EnvironmentSpec, count_actions, is_continuous
from greenroom.replay import RateLimiter, ReplayDesign, Uniform, Windows

_WIDE_PRODUCTS = 2**29


def _is_wide(config: AMAGOConfig) -> bool:
    """Whether the trajectory encoder's pass over a batch has enough multiplications to gain from threads or a GPU."""
    weights = config.memory_layers * 12 * config.memory_size**2  # of a transformer
    return config.batch_size * config.max_seq_len * weights >= _WIDE_PRODUCTS


class AMAGOAgent:
    """An off-policy actor-critic on long sequences (Grigsby et al. 2024)."""

    name: ClassVar[str] = "amago"
    config_type: ClassVar[type[Settings]] = AMAGOConfig
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = PRESETS
    code_settings: ClassVar[Mapping[str, str]] = {
        "torso": "reads the whole observation; the last reward and action, the memory and the heads are added",
        "optimizer": "a function from parameters to a torch.optim.Optimizer, in place of Adam",
        "exploration": "a function from (steps within the episode, env_steps) to epsilon",
    }
    default_num_envs: ClassVar[int] = 16
    loop_defaults: ClassVar[Mapping[str, Any]] = {"subtract_backgrounds": False}
    enumerates_actions: ClassVar[bool] = True
    default_storage: ClassVar[str] = "disk"
    not_in_snapshots: ClassVar[str] = "critics"

    def __init__(self, spec: EnvironmentSpec, config: AMAGOConfig, budget: Budget, parts: Mapping[str, Any]) -> None:
        if is_continuous(spec.actions):
            require_continuous(spec.actions, "AMAGO")
        else:
            count_actions(spec.actions, "AMAGO")
        if spec.players > 1:
            raise InputError(f"AMAGO is for tasks with one player, and this game has {spec.players}. Use r2d2.")
        self.spec = spec
        self.config = with_defaults(config, spec, budget, custom="torso" in parts)
        self.wide = _is_wide(self.config)
        self._parts = parts
        self._demonstrations = budget.demonstrations

    def make_network(self, compute: Compute) -> AMAGONetwork:
        return AMAGONetwork(self.spec, self.config, compute, self._parts.get("torso"))

    def make_policy(self, network: AMAGONetwork, mode: Mode) -> AMAGOPolicy:
        return AMAGOPolicy(
            network, self.config, mode, ActionLayout.of(self.spec.actions).shape, self._parts.get("exploration")
        )

    def replay_design(self) -> ReplayDesign:
        config, length = self.config, self.config.max_seq_len
        return ReplayDesign(
            spec=self.spec,
            capacity=config.max_replay_size,
            windows=Windows(steps=length, period=max(1, length // 4), slides=True),
            selector=Uniform(),
            limiter=RateLimiter(
                min_size=config.min_replay_size,
                samples_per_insert=config.samples_per_insert,
                batch_size=config.batch_size,
            ),
            demonstrations=self._demonstrations,
        )

    def make_learner(self, network: AMAGONetwork, compute: Compute, seed: int) -> AMAGOLearner:
        return AMAGOLearner(network, self.config, compute, seed, self._parts.get("optimizer"))
