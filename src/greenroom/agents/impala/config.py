"""IMPALA's settings, its presets, and the defaults that follow from the environment and the budget."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from greenroom.agents import defaults
from greenroom.agents.definition import Budget
from greenroom.agents.settings import LearnerSettings, MemorySettings, with_decay_steps
from greenroom.core.errors import InputError
from greenroom.core.settings import Count, Fraction, NonNegative, Positive, setting
from greenroom.core.specs import EnvironmentSpec, has_large_images
from greenroom.learning.schedules import Schedule


@dataclass(frozen=True, kw_only=True)
class IMPALAConfig(MemorySettings, LearnerSettings):
    """IMPALA's settings. One that is left out comes from the preset, or else from the environment and the budget."""

    unroll_length: Count = setting("steps in an unroll", fixed=True)
    sequence_period: Count = setting("steps between the starts of unrolls; fewer makes them overlap", fixed=True)
    queue_size: Count = setting("unrolls that may wait before acting pauses")

    baseline_cost: NonNegative = setting("weight of the value loss")
    entropy_cost: NonNegative = setting("weight of the entropy bonus")
    trace_decay: Fraction = setting("V-trace's lambda")
    rho_clip: Positive = setting("limit on the ratio that weights each error")
    trace_clip: Positive = setting("limit on the ratio that carries errors back")
    advantage_clip: Positive = setting("limit on the ratio that weights the advantage")
    loss_reduction: Literal["mean", "sum"] = setting("over a batch's steps")

    optimizer_type: Literal["adam", "rmsprop"] = setting("RMSProp has no momentum", fixed=True)
    adam_beta1: Fraction = setting("decay of Adam's mean gradient")
    adam_beta2: Fraction = setting("decay of the mean squared gradient, in RMSProp too")
    rmsprop_epsilon: Positive = setting("RMSProp's epsilon, added outside the square root")
    learning_rate_decay: bool = setting("let the learning rate fall linearly, if learning_rate_schedule is none")
    learning_rate_schedule: Literal["constant", "linear", "cosine"] | None = setting(  # type: ignore[assignment]
        "how the learning rate falls; none leaves that to learning_rate_decay", None
    )
    learning_rate_decay_steps: Count = setting("steps over which it does; by default the run's budget")
    eval_sampling: bool = setting("sample actions in evaluation, instead of taking the likeliest")

    def declared_schedule(self) -> Schedule:
        schedule = super().declared_schedule()
        if self.learning_rate_schedule is None and self.learning_rate_decay is True:
            return replace(schedule, shape="linear")
        return schedule


_ACME: dict[str, Any] = {
    "torso_type": "residual",
    "residual_norm": True,
    "center_images": False,
    "hidden_sizes": (256,),
    "memory": "gru",
    "memory_size": 256,
    "head_sizes": (),
    "discount": 0.99,
    "unroll_length": 20,
    "batch_size": 32,
    "learning_rate": 2e-4,
    "learning_rate_decay": False,
    "adam_beta1": 0,
    "adam_beta2": 0.99,
    "adam_epsilon": 1e-8,
    "max_gradient_norm": 40,
    "baseline_cost": 0.5,
    "entropy_cost": 0.01,
    "reward_clip": None,
    "weights_every": 20,
}

PRESETS: dict[str, dict[str, Any]] = {
    # The paper's rate, epsilon and norm limit are for a summed loss. On a mean they would barely move the weights.
    "paper": _ACME
    | {
        "residual_norm": False,
        "memory": "lstm",
        "optimizer_type": "rmsprop",
        "rmsprop_epsilon": 0.1,  # TensorFlow adds its 0.01 inside the square root, and PyTorch outside
        "baseline_cost": 0.25,  # the authors halve the squared error before weighting it by 0.5
        "loss_reduction": "sum",
        "learning_rate": 6e-4,
        "learning_rate_decay": True,
        "reward_clip": 1,
    },
    "acme": _ACME,
    "acme-atari": _ACME
    | {"learning_rate_decay": True, "entropy_cost": 0.005, "reward_clip": 1, "weights_every": 1_000},
}


# The defaults.

_COMMON: dict[str, Any] = {
    "memory": "lstm",
    "head_sizes": (),
    "discount": 0.99,
    "unroll_length": 20,
    "baseline_cost": 0.5,
    "entropy_cost": 0.01,
    "trace_decay": 1,
    "rho_clip": 1,
    "trace_clip": 1,
    "advantage_clip": 1,
    "loss_reduction": "mean",
    "optimizer_type": "adam",
    "adam_beta1": 0,
    "adam_beta2": 0.99,
    "adam_epsilon": 1e-8,
    "rmsprop_epsilon": 0.01,
    "max_gradient_norm": 40,
    "learning_rate_decay": False,
    "eval_sampling": False,
}
_SMALL_INPUTS: dict[str, Any] = {
    "hidden_sizes": (64,),
    "memory_size": 64,
    "batch_size": 8,
    "learning_rate": 2e-3,
    "baseline_cost": 0.05,  # rewards are unclipped and often dense, so the value's error would rule the shared layers
}
_IMAGES: dict[str, Any] = {"hidden_sizes": (256,), "memory_size": 256, "batch_size": 8, "learning_rate": 5e-4}
_ACME_STEPS = 50_000_000  # 200 million frames


def _recipe(spec: EnvironmentSpec, budget: Budget) -> dict[str, Any]:
    """On large images, the batch and the learning rate approach Acme's as the budget does."""
    if not has_large_images(spec.observations):
        return _SMALL_INPUTS
    between = partial(defaults.interpolate, steps=budget.horizon(spec), published_steps=_ACME_STEPS)
    return _IMAGES | {
        "batch_size": int(between(_IMAGES["batch_size"], _ACME["batch_size"])),
        "learning_rate": between(_IMAGES["learning_rate"], _ACME["learning_rate"]),
    }


def with_defaults(config: IMPALAConfig, spec: EnvironmentSpec, budget: Budget, custom: bool) -> IMPALAConfig:
    """Fills in the settings that were left out, and refuses values that cannot work together.

    Args:
        config: The user's settings, on top of any preset.
        spec: The environment's.
        budget: The run's steps, environments and demonstrations.
        custom: Whether a user's module reads the observations.
    """
    if custom:
        config = config.fill(hidden_sizes=())
    recipe = _recipe(spec, budget)
    # Each environment has unrolls on their way. The more updates those make, the staler the policy that they show.
    batch_size = min(max(recipe["batch_size"], budget.num_envs // 2), _ACME["batch_size"])
    config = defaults.with_torso(config, spec, budget)
    config = config.fill(**_COMMON | recipe | {"batch_size": batch_size})
    config = with_decay_steps(config, budget).fill(
        sequence_period=config.unroll_length,
        center_images=defaults.centers_images(spec, custom),
        queue_size=2 * config.batch_size,
        reward_clip=1 if defaults.is_arcade(spec) else None,
        learning_rate_decay_steps=budget.horizon(spec),
    )
    _check(config)
    return config


def _check(config: IMPALAConfig) -> None:
    if config.sequence_period > config.unroll_length:
        raise InputError(
            f"sequence_period={config.sequence_period} exceeds unroll_length={config.unroll_length}, so some steps "
            "would never be learned from. Lower the first or raise the second."
        )
    if config.queue_size < config.batch_size:
        raise InputError(f"queue_size={config.queue_size} cannot hold a batch of {config.batch_size}. Raise it.")
    if max(config.adam_beta1, config.adam_beta2) == 1:
        raise InputError("adam_beta1 and adam_beta2 must be below 1.")
