"""Chooses the settings that the user left out, from the environment's spec and the step budget."""

import math
from typing import Any

import numpy as np

from greenroom.agents.definition import Budget
from greenroom.agents.dqn.config import CPU_RECIPE, NATURE_CONVOLUTIONS, SMALL_CONVOLUTIONS, DQNConfig
from greenroom.core.errors import InputError
from greenroom.core.specs import EnvironmentSpec, GameScore, has_large_images, image_layouts

_LONG_RUN_STEPS = 2_000_000  # beyond this, the larger network and the slower schedule repay their cost

_COMMON: dict[str, Any] = {
    "discount": 0.99,
    "double": True,
    "dueling": True,
    "td_loss": "huber",
    "adam_epsilon": 1e-5,
    "max_gradient_norm": 10,
    "prioritized": False,
    "priority_exponent": 0.6,
    "importance_exponent": 0.4,
    "noisy": False,
    "noisy_sigma": 0.5,
    "head": "scalar",
    "num_atoms": 51,
    "num_quantiles": 50,
}
_SMALL_INPUTS: dict[str, Any] = {
    "hidden_sizes": (128, 128),
    "n_step": 3,
    "batch_size": 128,
    "samples_per_insert": 32,
    "learning_rate": 1e-3,
    "target_update_period": 50,
    "epsilon_end": 0.05,
}
_LONG_RUN_IMAGES: dict[str, Any] = NATURE_CONVOLUTIONS | {
    "hidden_sizes": (512,),
    "n_step": 3,
    "batch_size": 64,
    "samples_per_insert": 8,
    "learning_rate": 1e-4,
    "target_update_period": 1_000,
    "epsilon_end": 0.01,
}


def with_defaults(config: DQNConfig, spec: EnvironmentSpec, budget: Budget, custom: bool) -> DQNConfig:
    """`custom` says that a user's module reads the observations."""
    horizon, large = budget.horizon(spec), has_large_images(spec.observations)
    recipe = _SMALL_INPUTS if not large else CPU_RECIPE if horizon <= _LONG_RUN_STEPS else _LONG_RUN_IMAGES
    game = isinstance(spec.rewards, GameScore)
    config = config.fill(**_COMMON | recipe | _convolutions(spec, recipe))
    warm_up = min(horizon // 10, 10_000 if large else 1_000, config.given().get("max_replay_size", horizon))
    config = config.fill(
        min_replay_size=max(1, warm_up),
        reward_clip=1 if game else None,
        center_images=large and not custom,
        epsilon_start=1,
        epsilon_decay_steps=min(horizon // 5, max(50_000, horizon // 20), 1_000_000),
        eval_epsilon=0.001 if game else 0,
        updates_per_round=_updates_per_round(config, budget, large),
        importance_anneal_updates=math.ceil(horizon * config.samples_per_insert / config.batch_size),
    )
    kept = min(max(horizon // 10, 100_000) if large else max(horizon, 100_000), 1_000_000)
    low, high = _value_range(config, spec)
    config = config.fill(max_replay_size=max(kept, config.min_replay_size), min_value=low, max_value=high)
    _check(config)
    return config


def _convolutions(spec: EnvironmentSpec, recipe: dict[str, Any]) -> dict[str, Any]:
    """All images share one design, so the smallest decides."""
    side = min((min(each.height, each.width) for each in image_layouts(spec.observations)), default=0)
    if side >= 36:
        return {name: recipe[name] for name in SMALL_CONVOLUTIONS}
    if side >= 16 or has_large_images(spec.observations):
        return {"conv_filters": (16, 32), "conv_kernels": (4, 3), "conv_strides": (2, 2)}
    return {"conv_filters": (16,), "conv_kernels": (3,), "conv_strides": (1,)}


def _updates_per_round(config: DQNConfig, budget: Budget, large: bool) -> int:
    """As many as one step of all environments earns. Small updates come in fours, to share their overhead."""
    earned = int(budget.num_envs * config.samples_per_insert / config.batch_size)
    return max(1, min(earned, 256 // config.batch_size)) if large else max(4, min(earned, 64))


def _value_range(config: DQNConfig, spec: EnvironmentSpec) -> tuple[float, float]:
    """Room for the largest reward on every step. Rewards of unknown size are taken to be 1."""
    steps = 1 / max(1 - config.discount, 1e-3)
    if config.reward_clip is not None and isinstance(spec.rewards, GameScore):
        return -10 * config.reward_clip, 10 * config.reward_clip  # rewards in games are sparse
    declared = np.abs([getattr(spec.rewards, end, np.inf) for end in ("minimum", "maximum")]).max()
    reward = config.reward_clip or (float(declared) if 0 < declared < np.inf else 1.0)
    return -round(reward * steps, 6), round(reward * steps, 6)


def _check(config: DQNConfig) -> None:
    if not len(config.conv_filters) == len(config.conv_kernels) == len(config.conv_strides):
        raise InputError(
            f"conv_filters {config.conv_filters}, conv_kernels {config.conv_kernels} and conv_strides "
            f"{config.conv_strides} must each have one value per layer. Give all three."
        )
    if config.min_value >= config.max_value:
        raise InputError(f"min_value={config.min_value:g} must be below max_value={config.max_value:g}.")
    if min(config.num_atoms, config.num_quantiles) < 2:
        raise InputError("num_atoms and num_quantiles must be at least 2. For one value, use head=scalar.")
