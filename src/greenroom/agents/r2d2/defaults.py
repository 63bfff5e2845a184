"""Chooses the settings that the user left out, from the environment's spec and the step budget."""

from typing import Any

from greenroom.agents import defaults
from greenroom.agents.definition import Budget
from greenroom.agents.r2d2.config import PRESETS, R2D2Config
from greenroom.core.errors import InputError
from greenroom.core.specs import EnvironmentSpec, image_layouts

_COMMON: dict[str, Any] = {
    "memory": "lstm",
    "dueling": True,
    "stored_state": True,
    "value_transform": True,
    "reward_clip": None,
    "n_step": 5,
    "prioritized": True,
    "priority_exponent": 0.9,
    "importance_exponent": 0.6,
    "importance_anneal_updates": None,
    "priority_max_weight": 0.9,
    "adam_epsilon": 1e-5,
    "max_gradient_norm": 40,
    "epsilon_mode": "ladder",
    "epsilon_end": 0.05,
}
_SMALL_INPUTS: dict[str, Any] = {
    "memory_size": 64,
    "head_sizes": (64,),
    "discount": 0.99,
    "burn_in": 8,
    "trace_length": 32,
    "batch_size": 32,
    "samples_per_insert": 16,
    "learning_rate": 2e-3,
    "target_update_period": 25,
}
_IMAGES: dict[str, Any] = {
    "memory_size": 256,
    "head_sizes": (256,),
    "discount": 0.99,
    "burn_in": 4,
    "trace_length": 16,
    "batch_size": 8,
    "samples_per_insert": 4,
    "learning_rate": 5e-4,
    "target_update_period": 125,
}
_LONG_RUN_IMAGES = {name: PRESETS["paper"][name] for name in (*_IMAGES, "adam_epsilon")}
_RECIPES = {"small inputs": _SMALL_INPUTS, "images": _IMAGES, "long run on images": _LONG_RUN_IMAGES}

# A seat meets only the positions that its opponents lead it to, so they must keep making mistakes.
_GAMES: dict[str, Any] = {"n_step": 1, "epsilon_mode": "shared", "epsilon_end": 0.3}


def with_defaults(config: R2D2Config, spec: EnvironmentSpec, budget: Budget, custom: bool) -> R2D2Config:
    """`custom` says that a user's module reads the observations."""
    scale = defaults.scale_of(spec, budget)
    if "epsilon_end" in config.given():  # the other modes would ignore it
        config = config.fill(epsilon_mode="shared")
    config = defaults.with_torso(config, spec, budget)
    config = config.fill(**_COMMON | _RECIPES[scale] | (_GAMES if spec.players > 1 else {}))
    config = config.fill(
        **defaults.replay_sizes(config, spec, budget) | defaults.epsilons(spec, budget),
        hidden_sizes=() if custom or _has_papers_torso(config, spec) else (config.memory_size,),
        sequence_period=max(1, config.trace_length // 2),
        center_images=scale != "small inputs" and not custom,
        demonstration_ratio=0.25 if budget.demonstrations else None,
    )
    if config.sequence_period > config.trace_length:
        raise InputError(
            f"sequence_period={config.sequence_period} exceeds trace_length={config.trace_length}, so some steps "
            "would never be learned from. Lower the first or raise the second."
        )
    return config


def _has_papers_torso(config: R2D2Config, spec: EnvironmentSpec) -> bool:
    """DQN's convolutions feed the memory directly."""
    nature = all(getattr(config, name) == value for name, value in defaults.NATURE_CONVOLUTIONS.items())
    return nature and config.torso_type in ("conv", "nature") and bool(image_layouts(spec.observations))
