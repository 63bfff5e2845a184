"""Chooses the settings that the user left out, from the environment's spec and the step budget."""

from typing import Any

from greenroom.agents import defaults, sequence_defaults
from greenroom.agents.definition import Budget
from greenroom.agents.r2d2.config import R2D2Config
from greenroom.core.specs import EnvironmentSpec

_ONE_PLAYER: dict[str, Any] = {"n_step": 5, "epsilon_mode": "ladder", "epsilon_end": 0.05}

# A seat meets only the positions that its opponents lead it to, so they must keep making mistakes.
_GAMES: dict[str, Any] = {"n_step": 1, "epsilon_mode": "shared", "epsilon_end": 0.3}


def with_defaults(config: R2D2Config, spec: EnvironmentSpec, budget: Budget, custom: bool) -> R2D2Config:
    if "epsilon_end" in config.given():  # the other modes would ignore it
        config = config.fill(epsilon_mode="shared")
    return sequence_defaults.with_defaults(config, spec, budget, custom).fill(
        **(_GAMES if spec.players > 1 else _ONE_PLAYER) | defaults.epsilons(spec, budget),
        demonstration_ratio=0.25 if budget.demonstrations else None,
    )
