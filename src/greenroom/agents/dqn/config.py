"""DQN's settings and presets."""

from dataclasses import dataclass
from typing import Any, Literal

from greenroom.core.settings import (
    Count,
    Counts,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Real,
    Settings,
    setting,
)


@dataclass(frozen=True, kw_only=True)
class DQNConfig(Settings):
    """A value that is left out comes from the preset, or else from the environment and the budget."""

    discount: Fraction = setting("gamma")
    n_step: Count = setting("rewards summed before bootstrapping", fixed=True)
    double: bool = setting("the online network chooses the next action")
    td_loss: Literal["huber", "squared"] = setting("loss on the error of a scalar head")
    reward_clip: Positive | None = setting("bound on each reward in the loss; logs are never clipped")
    target_update_period: Count = setting("updates between copies to the target network")

    learning_rate: NonNegative = setting("Adam's step size")
    adam_epsilon: Positive = setting("Adam's epsilon")
    max_gradient_norm: Positive | None = setting("limit on the global gradient norm")
    batch_size: Count = setting("items per update")
    samples_per_insert: Positive = setting("items learned from per step collected")
    updates_per_round: Count = setting("updates made in a row, from batches that are drawn together")

    min_replay_size: Count = setting("steps collected before learning starts")
    max_replay_size: Count = setting("steps that replay holds")
    prioritized: bool = setting("sample in proportion to each item's error", fixed=True)
    priority_exponent: NonNegative = setting("alpha", fixed=True)
    importance_exponent: Fraction = setting("beta, at the start")
    importance_anneal_updates: Count | None = setting("updates over which beta rises to 1")

    epsilon_start: Fraction = setting("chance of a random action at step 0")
    epsilon_end: Fraction = setting("chance of a random action after the decay")
    epsilon_decay_steps: Natural = setting("steps of linear decay; 0 keeps epsilon_end throughout")
    eval_epsilon: Fraction = setting("chance of a random action in evaluation")
    noisy: bool = setting("explore through noisy dense layers", fixed=True)
    noisy_sigma: Positive = setting("their initial noise scale", fixed=True)

    hidden_sizes: Counts = setting("widths of the dense layers", fixed=True)
    conv_filters: Counts = setting("filters of each convolution on images", fixed=True)
    conv_kernels: Counts = setting("kernel size of each convolution", fixed=True)
    conv_strides: Counts = setting("stride of each convolution", fixed=True)
    center_images: bool = setting("subtract the mean image of warm-up, and amplify the rest", fixed=True)
    dueling: bool = setting("separate streams for value and advantages", fixed=True)
    head: Literal["scalar", "c51", "quantile"] = setting("what is learned for each action", fixed=True)
    num_atoms: Count = setting("atoms of a c51 head", fixed=True)
    min_value: Real = setting("lowest atom of a c51 head", fixed=True)
    max_value: Real = setting("highest atom of a c51 head", fixed=True)
    num_quantiles: Count = setting("quantiles of a quantile head", fixed=True)


NATURE_CONVOLUTIONS = {"conv_filters": (32, 64, 64), "conv_kernels": (8, 4, 3), "conv_strides": (4, 2, 1)}
SMALL_CONVOLUTIONS = {"conv_filters": (16, 32), "conv_kernels": (8, 4), "conv_strides": (4, 2)}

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
CPU_RECIPE: dict[str, Any] = SMALL_CONVOLUTIONS | {
    "hidden_sizes": (256,),
    "n_step": 5,
    "batch_size": 64,
    "samples_per_insert": 8,
    "learning_rate": 5e-4,
    "target_update_period": 250,
    "epsilon_end": 0.02,
}

PRESETS: dict[str, dict[str, Any]] = {
    "paper": _PAPER,
    "qr": _PAPER | {"head": "quantile", "num_quantiles": 200, "n_step": 3, "epsilon_end": 0.01 / 32},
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
        "adam_epsilon": 1.5e-4,
        "n_step": 3,
        "double": True,
        "head": "c51",
        "num_atoms": 51,
        "min_value": -10,
        "max_value": 10,
        "noisy": True,
        "epsilon_end": 0,
        "prioritized": True,
        "priority_exponent": 0.5,
        "importance_exponent": 0.4,
    },
    "cpu": CPU_RECIPE | {"min_replay_size": 10_000, "max_replay_size": 100_000, "epsilon_decay_steps": 50_000},
}
