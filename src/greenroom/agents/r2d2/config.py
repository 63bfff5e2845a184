"""R2D2's settings and presets."""

from dataclasses import dataclass
from typing import Any

from greenroom.agents.settings import EpsilonSettings, MemorySettings, ReplaySettings
from greenroom.core.settings import Count, Fraction, Natural, setting


@dataclass(frozen=True, kw_only=True)
class R2D2Config(MemorySettings, EpsilonSettings, ReplaySettings):
    """A value that is left out comes from the preset, or else from the environment and the budget."""

    burn_in: Natural = setting("steps before a sequence that only refresh the recurrent state", fixed=True)
    trace_length: Count = setting("steps of a sequence that are learned from", fixed=True)
    sequence_period: Count = setting("steps between the starts of sequences", fixed=True)
    stored_state: bool = setting("start from the actor's recurrent state, and not from the initial one")
    n_step: Count = setting("rewards summed before bootstrapping")
    value_transform: bool = setting("learn values on a square-root scale", architecture=True)
    priority_max_weight: Fraction = setting("eta: weight of the largest error in a priority, against the mean")
    target_update_period: Count = setting("updates between copies to the target network")
    dueling: bool = setting("separate streams for value and advantages", architecture=True)


# The published tables count replay in sequences; each stands for `sequence_period` steps here.
_PAPER: dict[str, Any] = {
    "torso_type": "nature",
    "center_images": False,
    "memory": "lstm",
    "memory_size": 512,
    "head_sizes": (512,),
    "burn_in": 40,
    "trace_length": 80,
    "sequence_period": 40,
    "discount": 0.997,
    "n_step": 5,
    "batch_size": 64,
    "learning_rate": 1e-4,
    "adam_epsilon": 1e-3,
    "max_gradient_norm": None,
    "target_update_period": 2_500,
    "min_replay_size": 50_000 * 40,
    "max_replay_size": 100_000 * 40,
    "samples_per_insert": 4,
    "epsilon_mode": "ladder",
    "epsilon_decay_steps": 0,
    "eval_epsilon": 0,
    "weights_every": 400,
}
_ACME = _PAPER | {
    "torso_type": "residual",
    "residual_norm": True,
    "hidden_sizes": (512,),
    "learning_rate": 1e-3,
    "adam_epsilon": 1e-8,
    "epsilon_mode": "episode",
}

PRESETS: dict[str, dict[str, Any]] = {
    "paper": _PAPER,
    "acme": _ACME,
    "acme-atari": _ACME
    | {
        "burn_in": 8,
        "trace_length": 40,
        "sequence_period": 20,
        "batch_size": 32,
        "learning_rate": 1e-4,
        "target_update_period": 1_200,
        "min_replay_size": 10_000 * 20,
        "max_replay_size": 100_000 * 20,
        "samples_per_insert": 1,
        "weights_every": 100,
        "eval_epsilon": 0.001,
    },
    "acme-tf": _PAPER
    | {
        "discount": 0.99,
        "batch_size": 32,
        "learning_rate": 1e-3,
        "target_update_period": 100,
        "min_replay_size": 1_000 * 40,
        "max_replay_size": 1_000_000 * 40,
        "samples_per_insert": 32,
        "priority_exponent": 0.6,
        "importance_exponent": 0.2,
        "epsilon_mode": "shared",
        "epsilon_end": 0.01,
    },
}
