"""Agent57's settings and presets."""

from dataclasses import dataclass
from typing import Any, Literal

from greenroom.agents.settings import SequenceSettings
from greenroom.core.settings import Count, Counts, Fraction, Natural, NonNegative, Positive, setting


@dataclass(frozen=True, kw_only=True)
class Agent57Config(SequenceSettings):
    """A value that is left out comes from the preset, or else from the environment and the budget."""

    discount: Fraction = setting("gamma of mixture 0, which only exploits")
    min_discount: Fraction = setting("gamma of the last mixture, which explores most")
    discount_ladder: Literal["ngu", "agent57"] = setting("how the gammas between are spaced")
    num_mixtures: Count = setting("pairs of an intrinsic weight and a discount", architecture=True)
    max_beta: NonNegative = setting("weight of the intrinsic reward in the last mixture", architecture=True)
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
    eval_bandit_episodes: Natural = setting("unreported episodes before each evaluation, to find the best mixture")
    eval_bandit_window: Count = setting("episodes that the evaluator's bandit remembers", fixed=True)
    eval_bandit_epsilon: Fraction = setting("its chance of a random mixture")


# The published tables count replay in sequences; each stands for `sequence_period` steps here.
_NGU_TABLE: dict[str, Any] = {
    "torso_type": "nature",
    "center_images": False,
    "hidden_sizes": (512,),
    "memory_size": 512,
    "head_sizes": (512,),
    "num_mixtures": 32,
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
