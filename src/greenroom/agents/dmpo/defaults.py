"""Chooses the settings that the user left out, from the environment's spec and the step budget."""

from typing import Any

from greenroom.agents import defaults
from greenroom.agents.definition import Budget
from greenroom.agents.dmpo.config import DMPOConfig
from greenroom.core.errors import InputError
from greenroom.core.specs import EnvironmentSpec

# The published duals need some ten thousand updates to reach their working range. These start there, and move faster.
_RECIPE: dict[str, Any] = {
    "hidden_sizes": (256, 256),
    "embedding_size": 64,
    "center_images": False,
    "standardize": False,
    "initial_std": 0.7,
    "min_std": 1e-6,
    "fixed_std": False,
    "tanh_mean": False,
    "action_delay": 0,
    "critic_type": "categorical",
    "num_atoms": 51,
    "discount": 0.99,
    "reward_clip": None,
    "n_step": 5,
    "batch_size": 128,
    "num_samples": 12,
    "samples_per_insert": 32,
    "target_policy_period": 25,
    "target_critic_period": 25,
    "learning_rate": 5e-4,
    "critic_learning_rate": None,
    "dual_learning_rate": 1e-2,
    "adam_epsilon": 1e-8,
    "max_gradient_norm": 40,
    "epsilon": 0.1,
    "epsilon_mean": 0.01,
    "epsilon_std": 1e-5,
    "per_dimension": True,
    "action_penalty": "out_of_bounds",
    "epsilon_penalty": 1e-3,
    "initial_temperature": 1,
    "initial_alpha_mean": 1,
    "initial_alpha_std": 10,
    "prioritized": False,
    "priority_exponent": 0.6,
    "importance_exponent": 0.4,
    "importance_anneal_updates": None,
    "demonstration_ratio": None,
    "min_value": None,
    "max_value": None,
}


def with_defaults(config: DMPOConfig, spec: EnvironmentSpec, budget: Budget) -> DMPOConfig:
    config = defaults.with_convolutions(config, spec, budget).fill(**_RECIPE)
    earned = int(budget.num_envs * (config.samples_per_insert or _RECIPE["samples_per_insert"]) / config.batch_size)
    config = config.fill(
        **defaults.replay_sizes(config, spec, budget),
        critic_sizes=config.hidden_sizes,
        updates_per_round=max(1, min(earned, 4)) if defaults.scale_of(spec, budget) != "small inputs" else 4,
    )
    _check(config)
    return config


def _check(config: DMPOConfig) -> None:
    if not (config.hidden_sizes and config.critic_sizes):
        raise InputError("hidden_sizes and critic_sizes each need at least one width.")
    if min(config.num_atoms, config.num_samples) < 2:
        raise InputError("num_atoms and num_samples must be at least 2. For one value, use critic_type=scalar.")
    if (config.min_value is None) != (config.max_value is None):
        raise InputError("Give both min_value and max_value, or set both to none.")
    if config.min_value is not None and config.max_value is not None and config.min_value >= config.max_value:
        raise InputError(f"min_value={config.min_value:g} must be below max_value={config.max_value:g}.")
