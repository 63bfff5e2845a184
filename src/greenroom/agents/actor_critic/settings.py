"""The settings that SAC and D4PG share, and their defaults."""

import itertools
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from greenroom.agents import defaults
from greenroom.agents.definition import Budget
from greenroom.agents.settings import AutoNormalization, ReplaySettings, TorsoSettings
from greenroom.core.errors import InputError
from greenroom.core.settings import Count, Counts, Fraction, Natural, NonNegative, setting
from greenroom.core.specs import EnvironmentSpec, has_large_images

NetworkType = Literal["residual", "relu", "layer_norm"]


@dataclass(frozen=True, kw_only=True)
class ActorCriticSettings(AutoNormalization, TorsoSettings, ReplaySettings):
    """A policy and its critics, which share a torso."""

    network_type: NetworkType = setting(
        "of policy and critics: residual (SimBa's), relu (plain layers) or layer_norm (Acme's)", architecture=True
    )
    hidden_sizes: Counts = setting(
        "widths of the policy's layers; if residual, between the blocks and then inside each", architecture=True
    )
    critic_sizes: Counts = setting("the same for each critic", architecture=True)
    num_critics: Count = setting("critics; targets take the lowest of their values", architecture=True)
    embedding_size: Count = setting("features that each image is reduced to", architecture=True)

    n_step: Count = setting("rewards summed before bootstrapping", fixed=True)
    random_steps: Natural = setting("first steps of the run, whose actions are uniformly random")
    policy_update_period: Count = setting("updates of the critics for each one of the policy")
    target_update_period: Count = setting("updates between moves of the target networks")
    target_update_tau: Fraction = setting("share of the way to the online weights that such a move goes")
    updates_per_round: Count = setting("updates made in a row, whose batches are drawn and given targets together")
    critic_learning_rate: NonNegative | None = setting("the critics' step size; none is learning_rate")
    weight_decay: NonNegative = setting("decoupled, as in AdamW")


Config = TypeVar("Config", bound=ActorCriticSettings)

_RECIPE: dict[str, Any] = {
    "network_type": "residual",
    "embedding_size": 64,
    "center_images": False,
    "normalize_observations": True,
    "observation_clip": 10,
    "normalize_rewards": False,
    "discount": 0.99,
    "reward_clip": None,
    "batch_size": 128,
    "target_update_period": 8,
    "target_update_tau": 0.1,
    "critic_learning_rate": None,
    "weight_decay": 0.01,
    "adam_epsilon": 1e-8,
    "max_gradient_norm": None,
    "prioritized": False,
    "priority_exponent": 0.6,
    "importance_exponent": 0.4,
    "importance_anneal_updates": None,
}
_SMALL_NETWORKS = {"hidden_sizes": (64, 128), "critic_sizes": (128, 256), "learning_rate": 1e-3}
_LARGE_NETWORKS = {"hidden_sizes": (128, 256), "critic_sizes": (256, 512), "learning_rate": 3e-4}
_SHORT_RUN_STEPS = 300_000
_WIDE_PRODUCTS = 2**25  # in one pass of the critics, as with the large networks

CLASSIC: dict[str, Any] = {
    "network_type": "relu",
    "hidden_sizes": (256, 256),
    "critic_sizes": (256, 256),
    "num_critics": 2,
    "normalize_observations": False,
    "discount": 0.99,
    "n_step": 1,
    "batch_size": 256,
    "samples_per_insert": 256,
    "max_replay_size": 1_000_000,
    "updates_per_round": 1,
    "policy_update_period": 1,
    "target_update_period": 1,
    "target_update_tau": 0.005,
    "learning_rate": 3e-4,
    "weight_decay": 0,
    "precision": "float32",
}
"""What the published settings of SAC and TD3 have in common. The presets say how each differs from it."""


def with_shared_defaults(config: Config, spec: EnvironmentSpec, budget: Budget) -> Config:
    """Fills in those of `ActorCriticSettings` that were left out, and refuses values that cannot work.

    Args:
        config: The user's settings, on top of any preset and of the agent's own defaults.
        spec: The environment's.
        budget: The run's steps, environments and demonstrations.
    """
    is_small = defaults.observes_few_numbers(spec) and budget.horizon(spec) <= _SHORT_RUN_STEPS
    config = config.fill(**_RECIPE, **_SMALL_NETWORKS if is_small else _LARGE_NETWORKS)
    config = defaults.with_convolutions(config, spec, budget)
    config = config.fill(**defaults.replay_sizes(config, spec, budget))
    config = config.fill(
        random_steps=0 if budget.dataset else config.min_replay_size,
        updates_per_round=1 if has_large_images(spec.observations) else min(8, config.target_update_period),
        demonstration_ratio=0.25 if budget.demonstrations else None,
    )
    if not (config.hidden_sizes and config.critic_sizes):
        raise InputError("hidden_sizes and critic_sizes each need at least one width.")
    if config.target_update_tau == 0:
        raise InputError("With target_update_tau=0 the target networks would never move. Try 0.005, or 1 for copies.")
    return config


def is_wide(config: ActorCriticSettings) -> bool:
    """Whether a pass of the critics has enough multiplications to gain from threads, bfloat16 or a GPU."""
    if config.network_type == "residual":
        width, *inner_widths = config.critic_sizes
        weights = 2 * width * sum(inner_widths)
    else:
        weights = sum(inputs * outputs for inputs, outputs in itertools.pairwise(config.critic_sizes))
    return config.num_critics * config.batch_size * weights >= _WIDE_PRODUCTS
