"""Agent57's settings, its presets, and the defaults that follow from the environment and the budget."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from greenroom.agents import defaults, sequence_defaults
from greenroom.agents.definition import Budget
from greenroom.agents.settings import AutoNormalization, SequenceSettings
from greenroom.core.errors import InputError
from greenroom.core.settings import Count, Counts, Fraction, Natural, NonNegative, Positive, setting
from greenroom.core.specs import EnvironmentSpec


@dataclass(frozen=True, kw_only=True)
class Agent57Config(AutoNormalization, SequenceSettings):
    """Agent57's settings. One that is left out comes from the preset, or else from the environment and the budget."""

    discount: Fraction = setting("gamma of mixture 0, which only exploits")
    min_discount: Fraction = setting("gamma of the last mixture, which explores most")
    discount_ladder: Literal["ngu", "agent57"] = setting("how the gammas between are spaced")
    num_mixtures: Count = setting("pairs of an intrinsic weight and a discount", architecture=True)
    max_beta: NonNegative = setting("weight of the intrinsic reward in the last mixture", architecture=True)
    relative_beta: bool = setting("max_beta is a share of the task's return, and the betas follow", architecture=True)
    separate_networks: bool = setting("a Q network for each reward; NGU has one for their sum", architecture=True)
    combine: Literal["transformed", "sum"] = setting("add the two values as returns, or as outputs", architecture=True)
    trace_decay: Fraction = setting("Retrace's lambda; 0 gives one-step targets")
    target_epsilon: Fraction = setting("epsilon of the policy whose value is learned")
    base_epsilon: Fraction = setting("environment l of L explores with this to the power 1 + spread * l / (L - 1)")
    epsilon_spread: NonNegative = setting("that spread")
    eval_epsilon: Fraction = setting("chance of a random action in evaluation")

    episodic_novelty: bool = setting("reward what is new within the episode", architecture=True)
    learned_embedding: bool = setting("train the embedding to tell actions apart; else it stays random")
    embedding_size: Count = setting("numbers that an observation is remembered by", architecture=True)
    novelty_sizes: Counts = setting("hidden widths of the embedding and distillation networks", architecture=True)
    episodic_capacity: Count = setting("observations in each environment's episodic memory", fixed=True)
    num_neighbours: Count = setting("nearest embeddings that a new one is compared with")
    kernel_epsilon: Positive = setting("relative squared distance at which a neighbour counts half")
    cluster_distance: NonNegative = setting("relative squared distance below which a neighbour is the same state")
    max_similarity: Positive = setting("above this, the episodic reward is 0")
    lifelong_novelty: bool = setting("scale that reward by random network distillation", architecture=True)
    max_modulator: Positive = setting("the largest such scale")
    novelty_steps: Count = setting("last steps of each sequence that train the embedding and the predictor")
    novelty_learning_rate: NonNegative = setting("their step size")
    weight_decay: NonNegative = setting("their decoupled weight decay")
    embedding_l2: NonNegative = setting("weight of the embedding's squared parameters in its loss")

    bandit: bool = setting("a bandit picks each episode's mixture; else each environment keeps one, and 0 is evaluated")
    bandit_window: Count = setting("episodes that an environment's bandit remembers", fixed=True)
    bandit_epsilon: Fraction = setting("its chance of a random mixture")
    bandit_bonus: NonNegative = setting("weight of its bonus for rarely played mixtures")
    eval_bandit_episodes: Natural = setting("unreported trials before each evaluation, to find the best mixture")
    eval_bandit_window: Count = setting("episodes that the evaluator's bandit remembers", fixed=True)
    eval_bandit_epsilon: Fraction = setting("its chance of a random mixture")

    def overridden(self, values: Mapping[str, Any]) -> Self:
        """A given `max_beta` is a plain weight here too, unless `relative_beta` comes with it."""
        implied = {"relative_beta": False} if "max_beta" in values else {}
        return super().overridden({**implied, **values})


# The published tables count replay in sequences; each stands for `sequence_period` steps here.
_NGU_TABLE: dict[str, Any] = {
    "torso_type": "nature",
    "center_images": False,
    "hidden_sizes": (512,),
    "memory_size": 512,
    "head_sizes": (512,),
    "num_mixtures": 32,
    "max_beta": 0.3,
    "discount": 0.997,
    "min_discount": 0.99,
    "burn_in": 0,
    "trace_length": 80,
    "sequence_period": 40,
    "batch_size": 64,
    "learning_rate": 1e-4,
    "novelty_learning_rate": 5e-4,
    "adam_epsilon": 1e-4,
    "max_gradient_norm": 40,
    "target_update_period": 1_500,
    "weights_every": 100,
    "min_replay_size": 6_250 * 40,
    "max_replay_size": 5_000_000,
    "samples_per_insert": 2,
    "episodic_capacity": 30_000,
    "embedding_size": 32,
    "weight_decay": 0,
    "embedding_l2": 1e-5,
    "bandit_window": 160,
    "eval_bandit_window": 64,  # the published 3,600 is for an evaluator that never stops playing
    "eval_bandit_episodes": 5,
}

PRESETS: dict[str, dict[str, Any]] = {
    "paper": _NGU_TABLE
    | {
        "discount": 0.9999,
        "discount_ladder": "agent57",
        "combine": "sum",
        "trace_length": 160,
        "sequence_period": 80,
        "min_replay_size": 6_250 * 80,
        "importance_exponent": 0,
        "bandit_epsilon": 0.5,
    },
    "ngu": _NGU_TABLE | {"separate_networks": False, "bandit": False},
    "atari": _NGU_TABLE
    | {
        "atari_protocol": "drlearner",
        "target_update_period": 400,
        "weights_every": 800,
        "max_replay_size": 100_000 * 40,
        "episodic_capacity": 1_500,
        "weight_decay": 1e-5,
        "embedding_l2": 0,
        "reward_clip": 1,
    },
}


# The defaults.

_COMMON: dict[str, Any] = {
    "normalize_observations": False,
    "observation_clip": None,
    "normalize_rewards": False,
    "discount_ladder": "ngu",
    "num_mixtures": 8,
    "max_beta": 0.5,
    "separate_networks": True,
    "combine": "transformed",
    "trace_decay": 0.95,
    "target_epsilon": 0.01,
    "base_epsilon": 0.4,
    "epsilon_spread": 8,
    "eval_epsilon": 0.01,
    "episodic_novelty": True,
    "learned_embedding": True,
    "embedding_size": 32,
    "episodic_capacity": 1_500,
    "num_neighbours": 10,
    "kernel_epsilon": 1e-4,
    "cluster_distance": 0.008,
    "max_similarity": 8,
    "lifelong_novelty": True,
    "max_modulator": 5,
    "novelty_steps": 5,
    "novelty_learning_rate": 5e-4,
    "weight_decay": 1e-5,
    "embedding_l2": 0,
    "bandit": True,
    "bandit_window": 160,
    "bandit_epsilon": 0.3,
    "bandit_bonus": 1,
    "eval_bandit_epsilon": 0.01,
}
# How many times as far mixture 0 looks ahead as the last. Small tasks tend to have short episodes.
_NGU_HORIZON_RATIO = 10 / 3
_SMALL_INPUTS_HORIZON_RATIO = 10


def with_defaults(config: Agent57Config, spec: EnvironmentSpec, budget: Budget, custom: bool) -> Agent57Config:
    """Fills in the settings that were left out, and refuses values that cannot work together.

    Args:
        config: The user's settings, on top of any preset.
        spec: The environment's.
        budget: The run's steps, environments and demonstrations.
        custom: Whether a user's module reads the observations.
    """
    if budget.dataset:
        config = _for_dataset(config)
    if config.discount_ladder == "agent57":
        config = config.fill(num_mixtures=32, discount=0.9999, min_discount=0.99)
    config = config.fill(relative_beta="max_beta" not in config.given())  # a given one is a plain weight
    if not config.relative_beta:
        config = config.fill(max_beta=_NGU_TABLE["max_beta"])
    has_small_inputs = defaults.scale_of(spec, budget) == "small inputs"
    if has_small_inputs:
        config = config.fill(samples_per_insert=_samples_per_insert(budget.horizon(spec)))
    # A preset states max_beta. So does a run that was saved before normalisation existed, and both read raw numbers.
    if has_small_inputs and config.relative_beta and not (custom or budget.dataset):
        config = config.fill(normalize_observations=True, observation_clip=10)
    config = sequence_defaults.with_defaults(config.fill(**_COMMON), spec, budget, custom)
    horizon_ratio = _SMALL_INPUTS_HORIZON_RATIO if has_small_inputs else _NGU_HORIZON_RATIO
    config = config.fill(
        min_discount=max(0.0, 1 - (1 - config.discount) * horizon_ratio),
        novelty_sizes=(128,) if has_small_inputs else (),
        demonstration_ratio=0.25 if budget.demonstrations else None,
        eval_bandit_episodes=config.num_mixtures,
        eval_bandit_window=4 * config.num_mixtures,  # older returns would be those of a worse policy
    )
    _check(config)
    return config


def _samples_per_insert(steps: int) -> float:
    """Falls from 16 to 4 between 250,000 and a million steps. A search for a rare reward needs new steps most."""
    return round(min(max(4_000_000 / steps, 4), 16), 1)


def _for_dataset(config: Agent57Config) -> Agent57Config:
    """Offline there is nothing to explore, and recorded episodes train only mixture 0."""
    needed = {"num_mixtures": 1, "episodic_novelty": False, "lifelong_novelty": False}
    config = config.fill(**needed)
    for name, value in needed.items():
        if getattr(config, name) != value:
            raise InputError(f"A data set holds no mixtures and no intrinsic rewards, so it needs {name}={value}.")
    return config


def _check(config: Agent57Config) -> None:
    if config.min_discount > config.discount:
        raise InputError(f"min_discount={config.min_discount:g} must not exceed discount={config.discount:g}.")
    fits_agent57_ladder = config.num_mixtures == 32 and config.min_discount <= 0.997 <= config.discount
    if config.discount_ladder == "agent57" and not fits_agent57_ladder:
        raise InputError(
            "discount_ladder=agent57 is for 32 mixtures, with 0.997 between min_discount and discount. For others, "
            "use discount_ladder=ngu."
        )
    if config.max_modulator < 1:
        raise InputError(f"max_modulator={config.max_modulator:g} must be at least 1.")
