"""Draws a pool of members that differ at random."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from greenroom.core.errors import InputError, unknown
from greenroom.core.specs import EnvironmentSpec, has_large_images, image_layouts
from greenroom.population.config import DRAWN, PopulationConfig
from greenroom.population.recipe import Recipe

# For large images: filters, kernels and strides of the convolutions, and the dense widths.
FAMILIES = {
    "agent_deep": ((32, 64, 64), (8, 4, 3), (4, 2, 1), (512,)),
    "agent_normal": ((16, 32), (8, 4), (4, 2), (256,)),
    "agent_wide": ((32, 64), (5, 3), (4, 1), (1024,)),
    "agent_small": ((8, 8), (8, 4), (4, 2), (32,)),
}
# For all else: a factor on the default filters, and the dense widths.
_SMALL_FAMILIES = {
    "agent_deep": (1, (128, 128, 128)),
    "agent_normal": (1, (128, 128)),
    "agent_wide": (2, (512,)),
    "agent_small": (0.5, (32, 32)),
}


def _log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _architecture(family: str, spec: EnvironmentSpec, common: Any, rng: np.random.Generator) -> dict[str, Any]:
    def near(sizes: Sequence[float]) -> tuple[int, ...]:
        return tuple(max(1, int(size * rng.uniform(0.95, 1.05))) for size in sizes)

    if has_large_images(spec.observations):
        filters, kernels, strides, widths = FAMILIES[family]
        convolutions = {"conv_filters": near(filters), "conv_kernels": kernels, "conv_strides": strides}
        return convolutions | {"hidden_sizes": near(widths)}
    factor, dense = _SMALL_FAMILIES[family]
    scaled = {"conv_filters": near([factor * each for each in common.conv_filters])}
    return (scaled if image_layouts(spec.observations) else {}) | {"hidden_sizes": near(dense)}


def _check(config: PopulationConfig) -> None:
    for name in config.draw:
        if name not in DRAWN:
            raise unknown("draw", name, DRAWN)
    if len(rates := config.learning_rate_range) != 2 or not 0 < rates[0] <= rates[1]:
        raise InputError(f"learning_rate_range must be the least and the greatest rate, both above 0, not {rates}.")
    for name, choices in config.vary.items():
        if not (isinstance(choices, list | tuple) and choices):
            raise InputError(f"vary needs a list of values for {name}, as in n_step=[1,3,5].")


def draw_pool(config: PopulationConfig, spec: EnvironmentSpec, common: Any, seed: int) -> dict[str, Recipe]:
    """`common` is the agent's config. A larger pool with the same seed begins with the same members."""
    _check(config)
    pool = {}
    for slot in range(config.size):
        rng, settings = np.random.default_rng([seed, slot]), dict[str, Any]()
        chances = np.array(config.architect_prob) / sum(config.architect_prob)
        family = str(rng.choice(list(FAMILIES), p=chances)) if "architecture" in config.draw else "agent"
        if "learning_rate" in config.draw:
            settings["learning_rate"] = _log_uniform(config.learning_rate_range[0], config.learning_rate_range[1], rng)
        if "epsilon_decay_steps" in config.draw:
            settings["epsilon_decay_steps"] = int(
                getattr(common, "epsilon_decay_steps", 0) * _log_uniform(0.25, 4, rng)
            )
        if "architecture" in config.draw:
            settings |= _architecture(family, spec, common, rng)
        settings |= {name: choices[rng.integers(len(choices))] for name, choices in config.vary.items()}
        pool[f"worker_{slot}"] = Recipe(settings=settings, family=family, id=slot)
    return pool
