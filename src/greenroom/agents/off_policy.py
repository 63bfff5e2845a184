"""What the agents that sample a replay many times have in common."""

from typing import Any

from torch import Tensor

from greenroom.agents.exploration import linear
from greenroom.agents.settings import ReplaySettings
from greenroom.core.errors import InputError
from greenroom.core.specs import EnvironmentSpec
from greenroom.losses.value import importance_weights
from greenroom.replay import Prioritized, RateLimiter, ReplayDesign, Uniform, Windows


def replay_design(
    spec: EnvironmentSpec, config: ReplaySettings, windows: Windows, *, demonstrations: bool
) -> ReplayDesign:
    if config.demonstration_ratio and not demonstrations:
        raise InputError("demonstration_ratio is set, but there are no demonstrations. Give --demonstrations PATH.")
    return ReplayDesign(
        spec=spec,
        capacity=config.max_replay_size,
        windows=windows,
        selector=Prioritized(config.priority_exponent) if config.prioritized else Uniform(),
        limiter=RateLimiter(
            min_size=config.min_replay_size, samples_per_insert=config.samples_per_insert, batch_size=config.batch_size
        ),
        demonstrations=demonstrations,
        demonstration_ratio=config.demonstration_ratio,
    )


def sample_weights(config: ReplaySettings, probability: Tensor | None, updates: int) -> Tensor | None:
    if probability is None:
        return None
    beta, duration = config.importance_exponent, config.importance_anneal_updates
    return importance_weights(probability, beta if duration is None else linear(beta, 1.0, updates, duration))


def require_losses_and_priorities(result: Any, size: int) -> tuple[Tensor, Tensor]:
    """Checks what a user's loss returned."""
    if not isinstance(result, tuple) or [getattr(part, "shape", None) for part in result] != [(size,)] * 2:
        raise InputError(f"loss must return two tensors of shape [{size}]: losses and priorities.")
    return result
