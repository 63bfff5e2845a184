"""DMPO's settings, its presets, and the defaults that follow from the environment and the budget."""

from dataclasses import dataclass
from typing import Any, Literal

from greenroom.agents import defaults
from greenroom.agents.definition import Budget
from greenroom.agents.settings import ReplaySettings, TorsoSettings
from greenroom.core.errors import InputError
from greenroom.core.settings import Count, Counts, Natural, NonNegative, Positive, Real, setting
from greenroom.core.specs import EnvironmentSpec, has_large_images
from greenroom.learning.values import require_value_range


@dataclass(frozen=True, kw_only=True)
class DMPOConfig(TorsoSettings, ReplaySettings):
    """DMPO's settings. One that is left out comes from the preset, or else from the environment and the budget."""

    hidden_sizes: Counts = setting("widths of the policy's layers, and by default the critic's", architecture=True)
    critic_sizes: Counts = setting("widths of the critic's layers", architecture=True)
    critic_network: Literal["layer_norm", "residual"] = setting(
        "layer_norm is Acme's; residual is SimBa's, whose widths lie between and inside its blocks", architecture=True
    )
    embedding_size: Count = setting("features that each image is reduced to", architecture=True)
    standardize: bool = setting("scale each observed number by its spread in the first batches", architecture=True)
    initial_std: Positive = setting("of a new policy, in canonical actions", architecture=True)
    min_std: Positive = setting("added to the std", architecture=True)
    fixed_std: bool = setting("keep the std at initial_std", architecture=True)
    tanh_mean: bool = setting("keep the mean within the action bounds", architecture=True)
    action_delay: Natural = setting("steps until a chosen action is executed", architecture=True)

    critic_type: Literal["categorical", "scalar"] = setting("scalar gives plain MPO", architecture=True)
    num_atoms: Count = setting("atoms of a categorical critic", architecture=True)
    min_value: Real | None = setting("its lowest atom; none follows the rewards", architecture=True)
    max_value: Real | None = setting("its highest atom; none follows the rewards", architecture=True)
    n_step: Count = setting("rewards summed before bootstrapping", fixed=True)
    num_samples: Count = setting("actions drawn for each state")
    target_policy_period: Count = setting("updates between copies to the target policy, which is the one that acts")
    target_critic_period: Count = setting("updates between copies to the target critic and observation network")
    updates_per_round: Count = setting("updates made in a row, from batches that are drawn together")
    critic_learning_rate: NonNegative | None = setting("the critic's step size; none is learning_rate")
    dual_learning_rate: NonNegative = setting("the temperatures' and alphas' step size")

    epsilon: Positive = setting("bound on the KL of the samples' weights from uniform")
    epsilon_mean: Positive = setting("bound on the KL that the mean moves from the target policy's")
    epsilon_std: Positive = setting("the same for the std")
    per_dimension: bool = setting("those two bounds hold for each dimension, not for their sum", architecture=True)
    action_penalty: Literal["real", "canonical", "out_of_bounds"] | None = setting(
        "the norm that makes a sample less likely: real, canonical, out_of_bounds or none"
    )
    epsilon_penalty: Positive = setting("like epsilon, for the penalty's weights")
    initial_temperature: Real = setting("of both temperatures, before softplus", fixed=True)
    initial_alpha_mean: Real = setting("before softplus", fixed=True)
    initial_alpha_std: Real = setting("before softplus", fixed=True)


# Vaxenburg et al. (2025), as flybody's training script has them.
_PAPER: dict[str, Any] = {
    "hidden_sizes": (256, 256, 256),
    "critic_sizes": (512, 512, 256),
    "standardize": False,
    "min_value": -150,
    "max_value": 150,
    "num_atoms": 51,
    "discount": 0.99,
    "n_step": 5,
    "batch_size": 256,
    "num_samples": 20,
    "samples_per_insert": 15,
    "min_replay_size": 10_000,
    "max_replay_size": 4_000_000,
    "target_policy_period": 101,
    "target_critic_period": 107,
    "learning_rate": 1e-4,
    "dual_learning_rate": 1e-3,
    "adam_epsilon": 1e-8,
    "max_gradient_norm": 40,
    "epsilon": 0.1,
    "epsilon_mean": 0.0025,
    "epsilon_std": 1e-7,
    "action_penalty": "real",
    "epsilon_penalty": 0.1,
    "initial_temperature": 10,
    "initial_alpha_mean": 10,
    "initial_alpha_std": 1_000,
}

PRESETS: dict[str, dict[str, Any]] = {
    "paper": _PAPER,
    "fly": _PAPER
    | {
        "weights_every": 1_000,
        "eval_every": 50_000,
        "eval_episodes": 1,
        "log_every": None,
        "log_every_seconds": 300,
        "checkpoint_every": None,
        "checkpoint_every_seconds": 1_800,
        "keep_checkpoints": None,
        "numbered_snapshots": True,
    },
}


# The defaults.

# The published duals need some ten thousand updates to reach their working range. These start there, and move faster.
_RECIPE: dict[str, Any] = {
    "critic_network": "layer_norm",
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
    "batch_size": 128,
    "num_samples": 12,
    "samples_per_insert": 32,
    "target_policy_period": 25,
    "target_critic_period": 25,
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
    "min_value": None,
    "max_value": None,
}
LONG_RUN: dict[str, Any] = {"n_step": 5, "hidden_sizes": (256, 256), "learning_rate": 5e-4}
# Most of a short run's replay comes from far worse policies, whose later actions would bias a 5-step return.
_SHORT_RUN: dict[str, Any] = {"n_step": 2, "hidden_sizes": (128, 128), "learning_rate": 1e-3}
_SHORT_RUN_STEPS = 50_000


def with_defaults(config: DMPOConfig, spec: EnvironmentSpec, budget: Budget) -> DMPOConfig:
    """Fills in the settings that were left out, and refuses values that cannot work together.

    Args:
        config: The user's settings, on top of any preset.
        spec: The environment's.
        budget: The run's steps, environments and demonstrations.
    """
    config = defaults.with_convolutions(config, spec, budget)
    is_short = defaults.observes_few_numbers(spec) and budget.horizon(spec) <= _SHORT_RUN_STEPS and not budget.dataset
    config = config.fill(**_RECIPE, **_SHORT_RUN if is_short else LONG_RUN)
    config = config.fill(
        **defaults.replay_sizes(config, spec, budget),
        demonstration_ratio=0.25 if budget.demonstrations else None,
        critic_sizes=config.hidden_sizes,
        updates_per_round=_updates_per_round(config, spec, budget),
    )
    _check(config)
    return config


def _updates_per_round(config: DMPOConfig, spec: EnvironmentSpec, budget: Budget) -> int:
    """Four share their overhead. On large images, no more than one step of all environments earns."""
    if not has_large_images(spec.observations):
        return 4
    samples_per_insert = config.samples_per_insert or _RECIPE["samples_per_insert"]
    earned = int(budget.num_envs * samples_per_insert / config.batch_size)
    return max(1, min(earned, 4))


def _check(config: DMPOConfig) -> None:
    if not (config.hidden_sizes and config.critic_sizes):
        raise InputError("hidden_sizes and critic_sizes each need at least one width.")
    if min(config.num_atoms, config.num_samples) < 2:
        raise InputError("num_atoms and num_samples must be at least 2. For one value, use critic_type=scalar.")
    require_value_range(config.min_value, config.max_value)
