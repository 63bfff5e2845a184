"""Population based training (Jaderberg et al. 2017): who is replaced by whom, and what the copy changes."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from greenroom.population.config import PopulationConfig
from greenroom.population.selection import softmax

_REPLACING, _MUTATING, _FACTORS = 0.8, 0.8, (0.8, 1.2)


def group_size(size: int, share: float) -> int:
    """At least one, or a small pool would never evolve."""
    return max(1, math.floor(size * share + 1e-9)) if share else 0


def weighted_chance(score: float, scores: list[float]) -> float:
    low, median, high = np.percentile(scores, [25, 50, 75])
    if high == low:
        return _REPLACING if score < median else 1 / (1 + math.exp(0.3))
    return min(_REPLACING, 0.5 + 0.5 * math.tanh(0.15 * ((median - score) / (high - low) - 1)))


def pair_up(scores: Mapping[str, float], config: PopulationConfig, rng: np.random.Generator) -> dict[str, str]:
    """Each replaced member's parent. One that has diverged scores -inf, and is always replaced."""
    ranked = sorted(scores, key=scores.__getitem__)
    sound = [name for name in ranked if scores[name] > -math.inf]
    bottom = ranked[: max(group_size(len(ranked), config.pbt_percent_low), len(ranked) - len(sound))]
    top = [
        name for name in ranked[len(ranked) - group_size(len(ranked), config.pbt_percent_top) :] if name not in bottom
    ]
    if not (top and config.pbt_percent_low):
        return {}
    weighted, parents = config.pbt_rule == "weighted", {}
    for name in bottom:
        chance = weighted_chance(scores[name], [scores[each] for each in sound]) if weighted else _REPLACING
        if name not in sound or rng.random() < chance:
            parents[name] = top[rng.choice(len(top), p=softmax([scores[each] for each in top]) if weighted else None)]
    return parents


def _scaled(name: str, value: float, factor: float) -> float:
    if name.endswith("discount"):  # its horizon is what matters, and 0.99 has no room to grow
        return 1 - (1 - value) * factor
    if isinstance(value, int):  # truncating alone would leave a small count where it is
        return max(int(value * factor), value + 1) if factor > 1 else int(value * factor)
    return value * factor


def mutate(
    values: Mapping[str, Any], rng: np.random.Generator, accepts: Callable[[dict[str, Any]], bool]
) -> dict[str, Any]:
    """The changes to some of `values`. One that the agent would refuse is left out."""
    changes: dict[str, Any] = {}
    for name, value in values.items():
        if rng.random() < _MUTATING and value is not None:
            tried = changes | {name: _scaled(name, value, _FACTORS[rng.integers(2)])}
            changes = tried if accepts(tried) else changes
    return changes
