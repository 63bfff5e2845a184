"""PPO's settings, its presets, and the defaults that follow from the environment and the budget."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from greenroom.agents import defaults
from greenroom.agents.definition import Budget
from greenroom.agents.settings import AutoNormalization, MemorySettings, with_decay_steps
from greenroom.core.actions import ActionLayout
from greenroom.core.errors import InputError, notice_once
from greenroom.core.settings import Count, Fraction, NonNegative, Positive, setting
from greenroom.core.specs import EnvironmentSpec, has_large_images, image_layouts


@dataclass(frozen=True, kw_only=True)
class PPOConfig(AutoNormalization, MemorySettings):
    """PPO's settings. One that is left out comes from the preset, or else from the environment and the budget."""

    rollout_steps: Count = setting("steps in a rollout, over all environments and actors")
    epochs: Count = setting("passes over each rollout")
    batch_size: Count = setting("steps in a minibatch")
    sequence_length: Count = setting("with a memory, the consecutive steps that stay together in a minibatch")

    gae_lambda: Fraction = setting("lambda of the advantages")
    ratio_clip: Positive = setting("epsilon: how far from 1 the ratio pi / mu is rewarded for moving")
    value_clip: Positive | None = setting("the same for the value, around its old one")
    baseline_cost: NonNegative = setting("weight of the squared value error")
    entropy_cost: NonNegative = setting("weight of the entropy bonus")
    normalize_advantages: bool = setting("standardise the advantages of each minibatch")
    normalize_values: bool = setting("learn the value in deviations from its targets' mean", architecture=True)

    learning_rate_schedule: Literal["constant", "linear", "cosine", "adaptive"] = setting(  # type: ignore[assignment]
        "linear and cosine fall over learning_rate_decay_steps; adaptive follows target_kl"
    )
    learning_rate_decay_steps: Count = setting("steps over which the rate falls; by default the run's budget")
    learning_rate_floor: Fraction = setting("the share of learning_rate at which the rate stops falling")
    target_kl: Positive = setting("an adaptive rate falls above twice this KL, and rises below half of it")

    share_hidden: bool = setting("policy and value share the layers of hidden_sizes", architecture=True)
    activation: Literal["tanh", "relu"] = setting("of the dense layers that they do not share", architecture=True)
    eval_sampling: bool = setting("sample actions in evaluation, instead of taking the likeliest")


_MLP: dict[str, Any] = {"hidden_sizes": (64, 64), "share_hidden": False, "activation": "tanh"}
_NATURE: dict[str, Any] = {"torso_type": "nature", "hidden_sizes": (512,), "share_hidden": True, "reward_clip": 1}
_PUBLISHED: dict[str, Any] = {
    "discount": 0.99,
    "gae_lambda": 0.95,
    "ratio_clip": 0.2,
    "max_gradient_norm": 0.5,
    "adam_epsilon": 1e-5,
    "learning_rate": 3e-4,
    "center_images": False,
    "normalize_observations": False,
    "normalize_rewards": False,
}
_CLEANRL: dict[str, Any] = _PUBLISHED | {
    "epochs": 4,
    "learning_rate": 2.5e-4,
    "learning_rate_schedule": "linear",
    "learning_rate_floor": 0,
    "value_clip": 0.2,
    "baseline_cost": 0.25,  # CleanRL halves the squared error before weighting it by 0.5
    "entropy_cost": 0.01,
}
_LONG_ROLLOUTS: dict[str, Any] = {"num_envs": 1, "rollout_steps": 2_048, "epochs": 10, "batch_size": 64}

PRESETS: dict[str, dict[str, Any]] = {
    "cleanrl": _CLEANRL | _MLP | {"num_envs": 4, "rollout_steps": 512, "batch_size": 128},
    "cleanrl-atari": _CLEANRL
    | _NATURE
    | {"num_envs": 8, "rollout_steps": 1_024, "batch_size": 256, "ratio_clip": 0.1, "value_clip": 0.1},
    "cleanrl-continuous": _CLEANRL
    | _MLP
    | _LONG_ROLLOUTS
    | {"learning_rate": 3e-4, "entropy_cost": 0}
    | {"normalize_observations": True, "normalize_rewards": True, "reward_clip": 10},
    "sb3": _PUBLISHED
    | _MLP
    | _LONG_ROLLOUTS
    | {"learning_rate_schedule": "constant", "baseline_cost": 0.5, "entropy_cost": 0},
    "rl-games-pong": _PUBLISHED
    | _NATURE
    | {"num_envs": 64, "rollout_steps": 8_192, "epochs": 4, "batch_size": 2_048, "max_gradient_norm": 1}
    | {"learning_rate_schedule": "adaptive", "adam_epsilon": 1e-8, "baseline_cost": 1, "entropy_cost": 0.01}
    | {"center_images": True, "normalize_values": True},
    "acme": _PUBLISHED
    | {"hidden_sizes": (256, 256, 256), "share_hidden": False, "activation": "relu"}
    | {"num_envs": 256, "rollout_steps": 2_048, "epochs": 2, "batch_size": 256, "adam_epsilon": 1e-7}
    | {"learning_rate_schedule": "constant", "baseline_cost": 1, "entropy_cost": 3e-4}
    | {"normalize_observations": True, "normalize_values": True},
}


# The defaults.

_COMMON: dict[str, Any] = {
    "memory": None,
    "activation": "tanh",
    "discount": 0.99,
    "gae_lambda": 0.95,
    "ratio_clip": 0.2,
    "value_clip": None,
    "baseline_cost": 0.5,
    "entropy_cost": 0.01,
    "normalize_advantages": True,
    "normalize_values": False,
    "observation_clip": 10,
    "adam_epsilon": 1e-5,
    "max_gradient_norm": 0.5,
    "learning_rate_floor": 0.1,
    "target_kl": 0.01,
    "eval_sampling": False,
}
_DISCRETE: dict[str, Any] = {"rollout_steps": 1_024, "epochs": 8, "batch_size": 256, "learning_rate": 1e-3}
_CONTINUOUS: dict[str, Any] = _DISCRETE | {"rollout_steps": 2_048, "epochs": 10, "batch_size": 512, "entropy_cost": 0}
_IMAGES: dict[str, Any] = {"rollout_steps": 1_024, "epochs": 4, "batch_size": 256, "learning_rate": 5e-4}

_SEQUENCE_LENGTH = 32
_LEAST_STEPS_PER_STREAM = 32  # in a rollout; with fewer, advantages would rest on the value more than on rewards
_FEW_STEPS_PER_ENV = 8  # the least of any published setting
_LEAST_ROLLOUTS = 8  # in a run
_MOST_MINIBATCHES = 16  # in an epoch


def _network(config: PPOConfig, spec: EnvironmentSpec, budget: Budget) -> dict[str, Any]:
    """Convolutions and a memory are too costly to have twice. Without them, policy and value share nothing."""
    if has_large_images(spec.observations):
        width = 256 if defaults.scale_of(spec, budget) == "images" else 512
        return {"hidden_sizes": (width,), "share_hidden": True, "head_sizes": (), "memory_size": width}
    if config.memory is not None or image_layouts(spec.observations):
        return {"hidden_sizes": (64,), "share_hidden": True, "head_sizes": (64,), "memory_size": 64}
    return _MLP | {"head_sizes": (), "memory_size": 64}


def _with_sizes(config: PPOConfig, recipe: dict[str, Any], spec: EnvironmentSpec, budget: Budget) -> PPOConfig:
    """With many environments the rollout grows, and so does the minibatch. Each makes room for the other, if given."""
    given = config.given()
    streams = budget.num_envs * (spec.players if spec.simultaneous else 1)
    rollout_steps = max(recipe["rollout_steps"], _LEAST_STEPS_PER_STREAM * streams)
    rollout_steps = min(rollout_steps, budget.horizon(spec) // (_LEAST_ROLLOUTS * spec.players))
    config = config.fill(rollout_steps=max(rollout_steps, budget.num_envs, given.get("batch_size", 1)))
    minibatches = min(max(config.rollout_steps // recipe["batch_size"], 1), _MOST_MINIBATCHES)
    batch_size = config.rollout_steps // minibatches
    length = given.get("sequence_length", _SEQUENCE_LENGTH)
    if batch_size > length:
        batch_size -= batch_size % length
    config = config.fill(batch_size=batch_size)
    return config.fill(sequence_length=math.gcd(config.batch_size, _SEQUENCE_LENGTH))


def with_defaults(config: PPOConfig, spec: EnvironmentSpec, budget: Budget, custom: bool) -> PPOConfig:
    """Fills in the settings that were left out, and refuses values that cannot work together.

    Args:
        config: The user's settings, on top of any preset.
        spec: The environment's.
        budget: The run's steps, environments and demonstrations.
        custom: Whether a user's module reads the observations.
    """
    if custom:
        config = config.fill(hidden_sizes=())
    has_end = bool(budget.steps) or "learning_rate_decay_steps" in config.given()
    recipe = _CONTINUOUS if ActionLayout.of(spec.actions).num_continuous else _DISCRETE
    if has_large_images(spec.observations):
        recipe = recipe | _IMAGES
    config = _with_sizes(config, recipe, spec, budget)
    config = defaults.with_torso(config, spec, budget).fill(**_COMMON | recipe)
    config = config.fill(
        **_network(config, spec, budget),
        # A user's module may rely on the raw numbers. A board's are flags, of which the rare ones would become huge.
        normalize_observations=not custom and (spec.players == 1 or spec.simultaneous),
        center_images=defaults.centers_images(spec, custom),
        normalize_rewards=not defaults.is_arcade(spec),
        learning_rate_schedule="linear" if has_end else "constant",
    )
    config = with_decay_steps(config, budget).fill(learning_rate_decay_steps=budget.horizon(spec))
    if config.normalize_rewards:
        config = config.fill(reward_clip=10)
    config = config.fill(reward_clip=1 if defaults.is_arcade(spec) else None)
    _check(config, budget)
    return config


def _check(config: PPOConfig, budget: Budget) -> None:
    steps_each = config.rollout_steps / budget.num_envs
    if steps_each < _FEW_STEPS_PER_ENV:
        problem = (
            f"rollout_steps={config.rollout_steps:,} counts the steps of all {budget.num_envs:,} environments, so each "
            f"takes only {steps_each:.2g} in a rollout. Raise it, or lower num_envs."
        )
        if steps_each < 1:
            raise InputError(problem)
        notice_once(problem)
    if config.batch_size > config.rollout_steps:
        raise InputError(
            f"rollout_steps={config.rollout_steps:,} cannot fill a minibatch of batch_size={config.batch_size:,}. "
            "Raise the first or lower the second."
        )
