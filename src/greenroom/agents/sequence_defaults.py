"""Defaults of the agents that learn values from replayed sequences."""

from functools import partial
from typing import Any, TypeVar

from greenroom.agents import defaults
from greenroom.agents.definition import Budget
from greenroom.agents.settings import SequenceSettings
from greenroom.core.errors import InputError
from greenroom.core.specs import EnvironmentSpec, image_layouts

Config = TypeVar("Config", bound=SequenceSettings)

_COMMON: dict[str, Any] = {
    "memory": "lstm",
    "dueling": True,
    "stored_state": True,
    "value_transform": True,
    "reward_clip": None,
    "prioritized": True,
    "priority_exponent": 0.9,
    "importance_exponent": 0.6,
    "importance_anneal_updates": None,
    "priority_max_weight": 0.9,
    "adam_epsilon": 1e-5,
    "max_gradient_norm": 40,
}
_SMALL_INPUTS: dict[str, Any] = {
    "memory_size": 64,
    "head_sizes": (64,),
    "discount": 0.99,
    "burn_in": 8,
    "trace_length": 32,
    "batch_size": 32,
    "samples_per_insert": 16,
    "learning_rate": 2e-3,
    "target_update_period": 25,
}
_IMAGES: dict[str, Any] = {
    "memory_size": 256,
    "head_sizes": (256,),
    "discount": 0.99,
    "burn_in": 4,
    "trace_length": 16,
    "batch_size": 8,
    "samples_per_insert": 4,
    "learning_rate": 5e-4,
    "target_update_period": 125,
}
R2D2_PAPER: dict[str, Any] = {
    "memory_size": 512,
    "head_sizes": (512,),
    "discount": 0.997,
    "burn_in": 40,
    "trace_length": 80,
    "batch_size": 64,
    "samples_per_insert": 4,
    "learning_rate": 1e-4,
    "adam_epsilon": 1e-3,
    "target_update_period": 2_500,
}
_PAPER_STEPS = 2_500_000_000  # 10 billion frames


def _long_run_recipe(config: SequenceSettings, steps: int) -> dict[str, Any]:
    """The paper's network and discount, with a schedule that approaches the paper's as the budget does."""
    between = partial(defaults.interpolate, steps=steps, published_steps=_PAPER_STEPS)
    recipe = dict(R2D2_PAPER)
    for name in ("burn_in", "trace_length", "batch_size"):
        recipe[name] = int(between(_IMAGES[name], R2D2_PAPER[name]))
    # The trace makes room for any period that the paper's would have.
    given_period = min(config.given().get("sequence_period", 0), R2D2_PAPER["trace_length"])
    recipe["trace_length"] = max(recipe["trace_length"], given_period)
    recipe["learning_rate"] = between(_IMAGES["learning_rate"], R2D2_PAPER["learning_rate"])
    recipe["adam_epsilon"] = between(_COMMON["adam_epsilon"], R2D2_PAPER["adam_epsilon"])

    sequences = steps / (recipe["trace_length"] // 2)
    updates = sequences * recipe["samples_per_insert"] / recipe["batch_size"]
    recipe["target_update_period"] = defaults.target_update_period(
        updates, shortest=_IMAGES["target_update_period"], longest=R2D2_PAPER["target_update_period"]
    )
    return recipe


def _recipe(config: SequenceSettings, spec: EnvironmentSpec, budget: Budget) -> dict[str, Any]:
    scale = defaults.scale_of(spec, budget)
    if scale == "small inputs":
        return _SMALL_INPUTS
    if scale == "images":
        return _IMAGES
    return _long_run_recipe(config, budget.horizon(spec))


def with_defaults(config: Config, spec: EnvironmentSpec, budget: Budget, custom: bool) -> Config:
    """Fills in the settings that R2D2 and Agent57 share, and refuses sequences that would skip steps.

    Args:
        config: The user's settings, on top of any preset.
        spec: The environment's.
        budget: The run's steps, environments and demonstrations.
        custom: Whether a user's module reads the observations.
    """
    config = defaults.with_torso(config, spec, budget)
    config = config.fill(**_COMMON | _recipe(config, spec, budget))
    config = config.fill(
        **defaults.replay_sizes(config, spec, budget),
        hidden_sizes=() if custom or _has_papers_torso(config, spec) else (config.memory_size,),
        sequence_period=max(1, config.trace_length // 2),
        center_images=defaults.centers_images(spec, custom),
    )
    if config.sequence_period > config.trace_length:
        raise InputError(
            f"sequence_period={config.sequence_period} exceeds trace_length={config.trace_length}, so some steps "
            "would never be learned from. Lower the first or raise the second."
        )
    return config


def _has_papers_torso(config: SequenceSettings, spec: EnvironmentSpec) -> bool:
    """Whether images pass through DQN's convolutions, which in the paper feed the memory directly."""
    nature = all(getattr(config, name) == value for name, value in defaults.NATURE_CONVOLUTIONS.items())
    return nature and config.torso_type in ("conv", "nature") and bool(image_layouts(spec.observations))
