"""DQN's settings, its presets, and the defaults that follow from the environment and the budget."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from greenroom.agents import defaults
from greenroom.agents.defaults import NATURE_CONVOLUTIONS, SMALL_CONVOLUTIONS
from greenroom.agents.definition import Budget
from greenroom.agents.settings import EpsilonSettings, ReplaySettings, TorsoSettings
from greenroom.core.errors import InputError
from greenroom.core.settings import Count, Fraction, Natural, NonNegative, Positive, Real, setting
from greenroom.core.specs import EnvironmentSpec


@dataclass(frozen=True, kw_only=True)
class DQNConfig(TorsoSettings, EpsilonSettings, ReplaySettings):
    """DQN's settings. One that is left out comes from the preset, or else from the environment and the budget."""

    n_step: Count = setting("rewards summed before bootstrapping", fixed=True)
    double: bool = setting("the online network chooses the next action")
    td_loss: Literal["huber", "squared"] = setting("loss on the error of a scalar head")
    target_update_period: Count = setting("updates between copies to the target network")
    target_update_tau: Fraction = setting("share of the online weights that such a copy blends in")
    optimizer_type: Literal["adam", "rmsprop"] = setting("RMSProp is centred, as in TensorFlow 1", fixed=True)
    updates_per_round: Count = setting("updates made in a row, from batches that are drawn together")

    noisy: bool = setting("explore through noisy dense layers", architecture=True)
    noisy_sigma: Positive = setting("their initial noise scale", fixed=True)
    dueling: bool = setting("separate streams for value and advantages", architecture=True)
    head: Literal["scalar", "c51", "quantile"] = setting("what is learned for each action", architecture=True)
    num_atoms: Count = setting("atoms of a c51 head", architecture=True)
    min_value: Real = setting("lowest atom of a c51 head", architecture=True)
    max_value: Real = setting("highest atom of a c51 head", architecture=True)
    num_quantiles: Count = setting("quantiles of a quantile head", architecture=True)
    log_rewards: bool = setting("learn from sign(r) * ln(1 + |r|), after any clipping")

    cql_weight: NonNegative = setting("of CQL's term, which lowers the values of actions that the data did not take")

    pretrain_updates: Natural = setting("updates on demonstrations alone, before the first step", fixed=True)
    margin: NonNegative = setting("with demonstrations: the lead that a demonstrated action should have")
    margin_weight: NonNegative = setting("with demonstrations: weight of the margin loss")
    n_step_weight: NonNegative = setting("with demonstrations: weight of the n-step loss beside the one-step loss")
    l2_weight: NonNegative = setting("with demonstrations: weight of the squared parameters")
    demonstration_priority_bonus: NonNegative = setting("with demonstrations: added to their priorities")
    agent_priority_bonus: NonNegative = setting("with demonstrations: added to the other items' priorities")


_PUBLISHED: dict[str, Any] = NATURE_CONVOLUTIONS | {
    "hidden_sizes": (512,),
    "center_images": False,
    "discount": 0.99,
    "batch_size": 32,
    "samples_per_insert": 8,
    "reward_clip": 1,
    "adam_epsilon": 1e-8,
    "max_gradient_norm": None,
}
_PAPER = _PUBLISHED | {
    "learning_rate": 5e-5,
    "n_step": 1,
    "double": False,
    "dueling": True,
    "td_loss": "squared",
    "target_update_period": 2_000,
    "min_replay_size": 20_000,
    "max_replay_size": 1_000_000,
    "epsilon_end": 0.01,
    "epsilon_decay_steps": 0,
    "eval_epsilon": 0,
}

# What learns from large images soonest on a CPU. Short runs on such images default to it.
_CPU_RECIPE: dict[str, Any] = SMALL_CONVOLUTIONS | {
    "hidden_sizes": (256,),
    "n_step": 5,
    "batch_size": 64,
    "samples_per_insert": 8,
    "learning_rate": 5e-4,
    "target_update_period": 250,
    "epsilon_end": 0.02,
}

# Hester et al. (2018). A run with demonstrations defaults to these.
_DQFD: dict[str, Any] = {
    "prioritized": True,
    "priority_exponent": 0.4,
    "importance_exponent": 0.6,
    "importance_anneal_updates": None,
    "epsilon_end": 0.01,
    "epsilon_decay_steps": 0,
}

# Several steps of another policy would bias a return. DQfD's terms, which take the data for an expert's, stay off if
# the run goes on online.
_OFFLINE: dict[str, Any] = {"cql_weight": 1, "n_step": 1, "margin_weight": 0, "l2_weight": 0}

PRESETS: dict[str, dict[str, Any]] = {
    "paper": _PAPER,
    # Acme's example explores with 0.01 / 32. In DQN Zoo, that is Adam's epsilon.
    "qr": _PAPER | {"head": "quantile", "num_quantiles": 200, "n_step": 3, "adam_epsilon": 0.01 / 32},
    "acme": _PAPER
    | {
        "batch_size": 256,
        "learning_rate": 1e-3,
        "n_step": 5,
        "double": True,
        "td_loss": "huber",
        "target_update_period": 100,
        "min_replay_size": 1_000,
        "samples_per_insert": 32,
        "epsilon_end": 0.05,
        "prioritized": True,
        "priority_exponent": 0.6,
        "importance_exponent": 0.2,
        "importance_anneal_updates": None,
    },
    "nature": _PUBLISHED
    | {
        "learning_rate": 1e-4,
        "n_step": 1,
        "double": False,
        "dueling": False,
        "max_gradient_norm": 10,
        "target_update_period": 250,
        "epsilon_end": 0.01,
    },
    "rainbow": _PAPER
    | {
        "learning_rate": 6.25e-5,
        "adam_epsilon": 0.005 / 32,
        "max_gradient_norm": 10,
        "n_step": 3,
        "double": True,
        "head": "c51",
        "num_atoms": 51,
        "min_value": -10,
        "max_value": 10,
        "noisy": True,
        "noisy_sigma": 0.1,
        "epsilon_end": 0,
        "prioritized": True,
        "priority_exponent": 0.5,
        "importance_exponent": 0.4,
    },
    "dqfd": _PAPER
    | _DQFD
    | {
        "n_step": 10,
        "double": True,
        "td_loss": "huber",
        "target_update_period": 10_000,
        "pretrain_updates": 750_000,
        "reward_clip": None,
        "log_rewards": True,
    },
    "cpu": _CPU_RECIPE | {"min_replay_size": 10_000, "max_replay_size": 100_000, "epsilon_decay_steps": 50_000},
}


# The defaults.

_COMMON: dict[str, Any] = {
    "discount": 0.99,
    "double": True,
    "dueling": True,
    "td_loss": "huber",
    "optimizer_type": "adam",
    "target_update_tau": 1,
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
    "log_rewards": False,
    "epsilon_mode": "shared",
    "cql_weight": 0,
    "demonstration_ratio": None,
    "pretrain_updates": 0,
    "margin": 0.8,
    "margin_weight": 1,
    "n_step_weight": 1,
    "l2_weight": 1e-5,
    "demonstration_priority_bonus": 1,
    "agent_priority_bonus": 1e-3,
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
_LONG_RUN_IMAGES: dict[str, Any] = {
    "hidden_sizes": (512,),
    "n_step": 3,
    "batch_size": 64,
    "samples_per_insert": 8,
    "learning_rate": 1e-4,
    "target_update_period": 1_000,
    "epsilon_end": 0.01,
}
_RECIPES = {"small inputs": _SMALL_INPUTS, "images": _CPU_RECIPE, "long run on images": _LONG_RUN_IMAGES}

# A seat meets only the positions that its opponents lead it to, so they must keep making mistakes. Its own
# random moves would then bias any return longer than one step.
_GAMES: dict[str, Any] = {"n_step": 1, "epsilon_end": 0.3}


def with_defaults(config: DQNConfig, spec: EnvironmentSpec, budget: Budget, custom: bool) -> DQNConfig:
    """Fills in the settings that were left out, and refuses values that cannot work together.

    Args:
        config: The user's settings, on top of any preset.
        spec: The environment's.
        budget: The run's steps, environments and demonstrations.
        custom: Whether a user's module reads the observations.
    """
    horizon = budget.horizon(spec)
    scale = defaults.scale_of(spec, budget)
    large_images = scale != "small inputs"
    # Each `fill` sets only what is still open, so the most specific defaults come first.
    if budget.demonstrations:
        config = config.fill(**_DQFD, pretrain_updates=min(horizon // 5, 10_000))
    if budget.dataset:
        config = config.fill(**_OFFLINE)
    if spec.players > 1:
        config = config.fill(**_GAMES)
    if scale == "long run on images":
        config = config.fill(target_update_period=_long_run_target_period(horizon))
    config = defaults.with_convolutions(config, spec, budget)
    config = config.fill(**_COMMON | _RECIPES[scale])

    samples_per_insert = config.samples_per_insert or _RECIPES[scale]["samples_per_insert"]
    config = config.fill(
        **defaults.replay_sizes(config, spec, budget),
        **defaults.epsilons(spec, budget),
        reward_clip=1 if defaults.is_arcade(spec) else None,
        center_images=defaults.centers_images(spec, custom),
        updates_per_round=_updates_per_round(config, budget.num_envs * samples_per_insert, large_images),
        importance_anneal_updates=math.ceil(horizon * samples_per_insert / config.batch_size / spec.players),
    )
    largest = _largest_value(config, spec)
    config = config.fill(min_value=-largest, max_value=largest)
    _check(config)
    return config


def _long_run_target_period(steps: int) -> int:
    updates = steps * _LONG_RUN_IMAGES["samples_per_insert"] / _LONG_RUN_IMAGES["batch_size"]
    return defaults.target_update_period(
        updates, shortest=_CPU_RECIPE["target_update_period"], longest=_LONG_RUN_IMAGES["target_update_period"]
    )


def _updates_per_round(config: DQNConfig, samples_per_step: float, large_images: bool) -> int:
    """As many as one step of all environments earns. Small updates come in fours, to share their overhead."""
    earned = int(samples_per_step / config.batch_size)
    if large_images:
        return max(1, min(earned, 256 // config.batch_size))
    return max(4, min(earned, 64))


def _largest_value(config: DQNConfig, spec: EnvironmentSpec) -> float:
    """The return of the largest reward on every step. Rewards of unknown size are taken to be 1."""
    if config.reward_clip is not None and defaults.is_arcade(spec):
        return 10 * config.reward_clip  # rewards in games are sparse
    bounds = [getattr(spec.rewards, end, np.inf) for end in ("minimum", "maximum")]
    declared = float(np.abs(bounds).max())
    if config.reward_clip is not None:
        reward = config.reward_clip
    elif 0 < declared < np.inf:
        reward = declared
    else:
        reward = 1.0
    effective_horizon = 1 / max(1 - config.discount, 1e-3)
    return round(reward * effective_horizon, 6)


def _check(config: DQNConfig) -> None:
    if config.min_value >= config.max_value:
        raise InputError(f"min_value={config.min_value:g} must be below max_value={config.max_value:g}.")
    if min(config.num_atoms, config.num_quantiles) < 2:
        raise InputError("num_atoms and num_quantiles must be at least 2. For one value, use head=scalar.")
