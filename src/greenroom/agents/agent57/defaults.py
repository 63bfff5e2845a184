"""Chooses the settings that the user left out, from the environment's spec and the step budget."""

from typing import Any

from greenroom.agents import defaults, sequence_defaults
from greenroom.agents.agent57.config import Agent57Config
from greenroom.agents.definition import Budget
from greenroom.core.errors import InputError
from greenroom.core.specs import EnvironmentSpec

_COMMON: dict[str, Any] = {
    "discount_ladder": "ngu",
    "num_mixtures": 8,
    "max_beta": 0.3,
    "separate_networks": True,
    "combine": "transformed",
    "trace_decay": 0.95,
    "target_epsilon": 0.01,
    "base_epsilon": 0.4,
    "epsilon_spread": 8,
    "eval_epsilon": 0.01,
    "episodic_novelty": True,
    "learned_embedding": True,
    "embedding_size": 32,
    "episodic_capacity": 1_500,
    "num_neighbours": 10,
    "kernel_epsilon": 1e-4,
    "cluster_distance": 0.008,
    "max_similarity": 8,
    "lifelong_novelty": True,
    "max_modulator": 5,
    "novelty_steps": 5,
    "novelty_learning_rate": 5e-4,
    "weight_decay": 1e-5,
    "embedding_l2": 0,
    "bandit": True,
    "bandit_window": 160,
    "bandit_epsilon": 0.3,
    "bandit_bonus": 1,
    "eval_bandit_epsilon": 0.01,
    "demonstration_ratio": None,
}


def with_defaults(config: Agent57Config, spec: EnvironmentSpec, budget: Budget, custom: bool) -> Agent57Config:
    if config.discount_ladder == "agent57":
        config = config.fill(num_mixtures=32, discount=0.9999, min_discount=0.99)
    config = sequence_defaults.with_defaults(config.fill(**_COMMON), spec, budget, custom)
    config = config.fill(
        min_discount=max(0.0, 1 - (1 - config.discount) * 10 / 3),  # the ratio of NGU's horizons
        novelty_sizes=(128,) if defaults.scale_of(spec, budget) == "small inputs" else (),
        eval_bandit_episodes=config.num_mixtures,
        eval_bandit_window=4 * config.num_mixtures,  # older returns would be those of a worse policy
    )
    if config.min_discount > config.discount:
        raise InputError(f"min_discount={config.min_discount:g} must not exceed discount={config.discount:g}.")
    if config.discount_ladder == "agent57" and (
        config.num_mixtures != 32 or not config.min_discount <= 0.997 <= config.discount
    ):
        raise InputError(
            "discount_ladder=agent57 is for 32 mixtures, with 0.997 between min_discount and discount. For others, "
            "use discount_ladder=ngu."
        )
    if config.max_modulator < 1:
        raise InputError(f"max_modulator={config.max_modulator:g} must be at least 1.")
    return config
