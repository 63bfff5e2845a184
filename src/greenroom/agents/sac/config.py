"""SAC's settings, its presets, and the defaults that follow from the environment and the budget."""

from dataclasses import dataclass
from typing import Any

from greenroom.agents.actor_critic.settings import CLASSIC, ActorCriticSettings, with_shared_defaults
from greenroom.agents.definition import Budget
from greenroom.core.errors import InputError
from greenroom.core.settings import Count, NonNegative, Positive, Real, setting
from greenroom.core.specs import EnvironmentSpec
from greenroom.learning.values import possible_values

MAX_LOG_STD = 2


@dataclass(frozen=True, kw_only=True)
class SACConfig(ActorCriticSettings):
    """SAC's settings. One that is left out comes from the preset, or else from the environment and the budget."""

    min_log_std: Real = setting("the policy's log std lies between this and 2", architecture=True)
    target_entropy: Real = setting("for each dimension of the action; alpha rises while the entropy is below it")
    late_target_entropy: Real | None = setting("takes its place after late_entropy_updates; none keeps it throughout")
    late_entropy_updates: Count | None = setting("updates until late_target_entropy holds")
    initial_alpha: Positive = setting("the entropy's weight at the start", fixed=True)
    alpha_learning_rate: NonNegative | None = setting("step size of ln alpha; 0 fixes alpha; none is learning_rate")


PRESETS: dict[str, dict[str, Any]] = {
    # Haarnoja et al. (2018), with CleanRL's rates and warm-up.
    "paper": CLASSIC
    | {
        "min_replay_size": 5_000,
        "critic_learning_rate": 1e-3,
        "min_log_std": -5,
        "target_entropy": -1,
        "initial_alpha": 1,
        "alpha_learning_rate": 1e-3,
    },
    # Lee et al. (2025), as on dm_control.
    "simba": CLASSIC
    | {
        "network_type": "residual",
        "hidden_sizes": (128, 512),
        "critic_sizes": (512, 2048, 2048),
        "num_critics": 1,
        "normalize_observations": True,
        "observation_clip": None,
        "samples_per_insert": 512,
        "min_replay_size": 5_000,
        "learning_rate": 1e-4,
        "weight_decay": 0.01,
        "min_log_std": -10,
        "target_entropy": -0.5,
        "initial_alpha": 0.01,
        "alpha_learning_rate": 1e-4,
    },
}

_RECIPE: dict[str, Any] = {"n_step": 3, "samples_per_insert": 96, "min_log_std": -5, "target_entropy": -0.5}
# SimBa's choices for dm_control, whose tasks declare bounds on their rewards.
_FOR_BOUNDED_REWARDS: dict[str, Any] = {"num_critics": 1, "initial_alpha": 0.01, "alpha_learning_rate": None}
# The lower of two critics guards against overestimates. Alpha starts high and moves fast, since one that is too low for
# the rewards' scale lets the policy saturate its tanh.
_FOR_OTHER_REWARDS: dict[str, Any] = {"num_critics": 2, "initial_alpha": 1, "alpha_learning_rate": 3e-3}
_FEW_STEPS = 50_000  # below this, the policy would get too few updates at one in four
_GREATEST_ENTROPY = 0.693  # of one dimension: the uniform distribution's, ln 2
_UNIT_GAUSSIAN_ENTROPY = 1.419


def with_defaults(config: SACConfig, spec: EnvironmentSpec, budget: Budget) -> SACConfig:
    """Fills in the settings that were left out, and refuses values that cannot work.

    Args:
        config: The user's settings, on top of any preset.
        spec: The environment's.
        budget: The run's steps, environments and demonstrations.
    """
    has_bounded_rewards = possible_values(spec, gamma=0, reward_clip=None) is not None
    config = config.fill(**_RECIPE, **_FOR_BOUNDED_REWARDS if has_bounded_rewards else _FOR_OTHER_REWARDS)
    config = config.fill(policy_update_period=2 if budget.horizon(spec) < _FEW_STEPS else 4)
    config = config.fill(late_target_entropy=None, late_entropy_updates=None)
    _check(config)
    return with_shared_defaults(config, spec, budget)


def _check(config: SACConfig) -> None:
    if config.min_log_std >= MAX_LOG_STD:
        raise InputError(f"min_log_std={config.min_log_std:g} must be below the greatest log std, {MAX_LOG_STD}.")
    least_entropy = config.min_log_std + _UNIT_GAUSSIAN_ENTROPY  # only a saturated tanh has less
    for name in ("target_entropy", "late_target_entropy"):
        target = getattr(config, name)
        if target is not None and not least_entropy <= target <= _GREATEST_ENTROPY:
            raise InputError(
                f"{name}={target:g} is for each dimension of the action, and must lie between {least_entropy:.2f} "
                "(set by min_log_std) and ln 2. For the usual total of minus the dimensions, give -1."
            )
    if (config.late_target_entropy is None) != (config.late_entropy_updates is None):
        raise InputError("Give both late_target_entropy and late_entropy_updates, or neither.")
