"""Defaults that several agents choose in the same way, from the environment's spec and the step budget."""

import math
from typing import Any, Literal, TypeVar

from greenroom.agents.definition import Budget
from greenroom.agents.settings import MemorySettings, TorsoSettings
from greenroom.core import nest
from greenroom.core.errors import InputError
from greenroom.core.settings import Settings
from greenroom.core.specs import EnvironmentSpec, GameScore, has_large_images, image_layouts

NATURE_CONVOLUTIONS = {"conv_filters": (32, 64, 64), "conv_kernels": (8, 4, 3), "conv_strides": (4, 2, 1)}
SMALL_CONVOLUTIONS = {"conv_filters": (16, 32), "conv_kernels": (8, 4), "conv_strides": (4, 2)}

_LONG_RUN_STEPS = 2_000_000  # beyond this, a larger network and a slower schedule repay their cost
_TARGET_COPIES = 1_000  # about as many as a run of that length makes
_FEW_NUMBERS = 64  # in an observation: the width of the smallest default policy

Scale = Literal["small inputs", "images", "long run on images"]
Torso = TypeVar("Torso", bound=TorsoSettings)
Memory = TypeVar("Memory", bound=MemorySettings)


def scale_of(spec: EnvironmentSpec, budget: Budget) -> Scale:
    """Which of an agent's three sets of defaults applies."""
    if not has_large_images(spec.observations):
        return "small inputs"
    return "images" if budget.horizon(spec) <= _LONG_RUN_STEPS else "long run on images"


def centers_images(spec: EnvironmentSpec, custom: bool) -> bool:
    """Whether to subtract the mean image. A `custom` module of the user's gets the pixels as they are."""
    return has_large_images(spec.observations) and not custom


def observes_few_numbers(spec: EnvironmentSpec) -> bool:
    """Whether an observation is small enough for a narrow network."""
    return sum(math.prod(leaf.shape) for leaf in nest.leaves(spec.observations)) <= _FEW_NUMBERS


def interpolate(short_run: float, published: float, *, steps: int, published_steps: int) -> float:
    """Moves a setting from its value for short runs to the published one, in a straight line on log-log axes.

    Switching at once would give a slightly longer run far fewer updates.

    Args:
        short_run: The value for budgets of up to 2M steps.
        published: The value for budgets of `published_steps` or more.
        steps: The run's budget.
        published_steps: The budget that the published value was chosen for.

    Returns:
        The value for `steps`, to three significant digits.
    """
    progress = math.log(steps / _LONG_RUN_STEPS) / math.log(published_steps / _LONG_RUN_STEPS)
    progress = min(max(progress, 0), 1)
    value = short_run * (published / short_run) ** progress
    return float(f"{value:.3g}")


def target_update_period(updates: float, *, shortest: int, longest: int) -> int:
    """The period, within these bounds, at which a run of so many updates makes 1,000 copies to its target network."""
    return min(max(int(updates / _TARGET_COPIES), shortest), longest)


def is_arcade(spec: EnvironmentSpec) -> bool:
    """Whether rewards are the points of an arcade game, whose scale is arbitrary."""
    return isinstance(spec.rewards, GameScore)


def smallest_image_side(spec: EnvironmentSpec) -> int:
    """The least height or width among the observed images, or 0 if there are none."""
    sides = [min(layout.height, layout.width) for layout in image_layouts(spec.observations)]
    return min(sides, default=0)


def with_convolutions(config: Torso, spec: EnvironmentSpec, budget: Budget) -> Torso:
    """Fills in the convolutions. All images share one design, so the smallest decides."""
    scale = scale_of(spec, budget)
    side = smallest_image_side(spec)
    if side >= 36 and scale == "images":
        config = config.fill(**SMALL_CONVOLUTIONS)
    elif side >= 36:
        config = config.fill(**NATURE_CONVOLUTIONS)
    elif side >= 16 or scale != "small inputs":
        config = config.fill(conv_filters=(16, 32), conv_kernels=(4, 3), conv_strides=(2, 2))
    else:
        config = config.fill(conv_filters=(16,), conv_kernels=(3,), conv_strides=(1,))
    if not len(config.conv_filters) == len(config.conv_kernels) == len(config.conv_strides):
        raise InputError(
            f"conv_filters {config.conv_filters}, conv_kernels {config.conv_kernels} and conv_strides "
            f"{config.conv_strides} must each have one value per layer. Give all three."
        )
    return config


def with_torso(config: Memory, spec: EnvironmentSpec, budget: Budget) -> Memory:
    """Fills in the kind of torso and its convolutions, for an agent with a memory."""
    config = config.fill(torso_type="conv", residual_norm=False)
    if config.torso_type == "nature":
        config = config.fill(**NATURE_CONVOLUTIONS)
    return with_convolutions(config, spec, budget)


def replay_sizes(config: Settings, spec: EnvironmentSpec, budget: Budget) -> dict[str, Any]:
    """The defaults of `min_replay_size` and `max_replay_size`. Each makes room for the other, if that was given."""
    horizon = budget.horizon(spec)
    if has_large_images(spec.observations):
        longest_warm_up, capacity = 10_000, horizon // 10
    else:
        longest_warm_up, capacity = 1_000, horizon
    capacity = min(max(capacity, 100_000), 1_000_000)

    given = config.given()
    warm_up = min(horizon // (10 * spec.players), longest_warm_up, given.get("max_replay_size", horizon))
    warm_up = given.get("min_replay_size", max(1, warm_up))
    return {"min_replay_size": warm_up, "max_replay_size": max(capacity, warm_up)}


def epsilons(spec: EnvironmentSpec, budget: Budget) -> dict[str, Any]:
    """Epsilon's defaults. It decays over a fifth of a short run, and a twentieth of a long one up to 1M steps."""
    horizon = budget.horizon(spec)
    return {
        "epsilon_start": 1,
        "epsilon_decay_steps": min(horizon // 5, max(50_000, horizon // 20), 1_000_000),
        "eval_epsilon": 0.001 if is_arcade(spec) else 0,
    }
