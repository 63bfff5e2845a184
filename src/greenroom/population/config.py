"""A population's settings and presets."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from greenroom.agents.defaults import NATURE_CONVOLUTIONS
from greenroom.agents.dqn.config import DQNConfig
from greenroom.core.errors import InputError
from greenroom.core.settings import (
    Count,
    FilePath,
    Fraction,
    Keywords,
    Names,
    Natural,
    NonNegative,
    Numbers,
    Positive,
    Settings,
    setting,
)
from greenroom.envs.source import EnvSource
from greenroom.population.selection import Rule

NAME = "population"
DRAWN = ("architecture", "learning_rate", "epsilon_decay_steps")

_ROUND_EPISODES = 10  # as published
_LEAST_ROUNDS = 100  # that a budget should allow for, if the bandit is to find the best member
_ATARI_GAME_STEPS = 2_000  # roughly, once a game is being learned

_RuleName = Annotated[str, AfterValidator(lambda name: Rule.parse(name) and name)]
_Weight = Annotated[Positive, Field(le=1)]


@dataclass(frozen=True, kw_only=True)
class PopulationConfig(Settings):
    """A population's settings. The agent's are given beside these, and hold wherever a member has none of its own."""

    scheme: Literal["independent", "pbt", "abps", "abps-pbt"] = setting("how members train", "independent", fixed=True)
    size: Count = setting("members; a pool file decides this itself", fixed=True)
    pool: FilePath | None = setting("JSON file with each member's settings; none draws them", None)
    create_pool: bool = setting("if that file does not exist, draw a pool and save it there", False)
    draw: Names = setting(f"what a drawn pool differs in, of: {' '.join(DRAWN)}", fixed=True)
    architect_prob: Numbers = setting("chances of the deep, normal, wide and small networks", fixed=True)
    learning_rate_range: Numbers = setting("least and greatest rate, drawn log-uniformly", fixed=True)
    vary: Keywords = setting("further settings to draw, each from a list, as in n_step=[1,3,5]", fixed=True)
    train_members: Names = setting("train only these; none trains all", ())

    iterations: Count | None = setting("stop after this many", None)
    iteration_steps: Count = setting("training steps between evaluations: of each member, or with ABPS of all together")

    mutate: Names = setting("settings that a PBT copy changes")
    pbt_rule: Literal["uniform", "weighted"] = setting("how parents and replacements are drawn", "uniform")
    pbt_period: Count = setting("least episodes of each member between exploits; with ABPS, rounds", 10)
    pbt_min_steps: Natural = setting("least steps between exploits, counted as iteration_steps are")
    pbt_percent_low: Fraction = setting("share of the pool that may be replaced")
    pbt_percent_top: Fraction = setting("share of the pool that may be copied")

    select_policy_way: _RuleName = setting("ABPS: the rule that picks who acts", "bandit_ucb")
    round_episodes: Count = setting("ABPS: episodes before the next pick")
    bandit_buffer_size: Count = setting("ABPS: rounds that the bandit remembers", 80)
    bandit_ucb_coeff: NonNegative = setting("ABPS: c in the bonus sqrt(c ln T / n)", 5.0)
    bandit_scale_bonus: bool = setting("ABPS: multiply that bonus by the standard deviation of the scores")
    bandit_discount: _Weight = setting("ABPS: weight per round of age, in `discount` rules", 1.0)
    ucb_coeff: NonNegative = setting("ABPS: weight of the deviation in best_online_ucb", 5.0)
    epsilon_decay_selection: Count = setting("ABPS: rounds over which the chance of a random pick falls", 400)
    online_eval_episodes: Count = setting("ABPS: episodes of every member in every round, in best_online rules", 50)
    online_eval_use_train: bool = setting("ABPS: those episodes explore as training does; else they are greedy", True)

    @property
    def shares(self) -> bool:
        """Whether the members share one actor and one replay, as under ABPS."""
        return self.scheme.startswith("abps")

    @property
    def evolves(self) -> bool:
        """Whether poor members are replaced by copies of better ones, as under PBT."""
        return self.scheme.endswith("pbt")

    @property
    def num_collectors(self) -> int:
        """The actors that collect steps: the shared one, or one for each member that is trained."""
        return 1 if self.shares else len(self.train_members) or self.size

    def with_defaults(self) -> "PopulationConfig":
        """Fills in and checks all that depends on neither the members nor the budget."""
        low, top = (0.2, 0.4) if self.shares else (0.4, 0.6)
        config = self.fill(architect_prob=(0.2, 0.2, 0.2, 0.4), vary={}, pbt_percent_low=low, pbt_percent_top=top)
        if len(config.architect_prob) != 4 or abs(sum(config.architect_prob) - 1) > 1e-6:
            raise InputError(f"architect_prob must be four numbers that sum to 1, not {config.architect_prob}.")
        if config.create_pool and config.pool is None:
            raise InputError("create_pool needs pool, the file to save it in.")
        if config.evolves and config.pbt_percent_low + config.pbt_percent_top > 1 + 1e-9:
            raise InputError("pbt_percent_low and pbt_percent_top sum to more than 1, so the two groups would overlap.")
        if config.evolves and config.pbt_percent_low and not config.pbt_percent_top:
            raise InputError("pbt_percent_top is 0, so there is nobody to copy. Raise it, or set pbt_percent_low to 0.")
        return config

    def with_rounds(self, env: EnvSource, steps: int | None) -> tuple["PopulationConfig", EnvSource]:
        """Fills in the length of ABPS's rounds, for a budget of `steps`.

        A round lasts at least one episode of every environment. Atari games are long, so a short run on one gets fewer
        environments by default, and fewer episodes in a round.
        """
        if not (self.shares and env.game and steps):
            return self.fill(round_episodes=_ROUND_EPISODES), env
        games_per_round = max(1, steps // (_LEAST_ROUNDS * _ATARI_GAME_STEPS))
        config = self.fill(round_episodes=min(games_per_round, _ROUND_EPISODES))
        return config, dataclasses.replace(env, default_num_envs=min(games_per_round, env.default_num_envs))

    def sized(self, size: int) -> "PopulationConfig":
        """These settings for a population of `size` members."""
        if self.evolves and size < 2:
            raise InputError(f"{self.scheme} needs at least 2 members.")
        return dataclasses.replace(self, size=size)

    def for_agent(self, common: Any) -> "PopulationConfig":
        """Fills in the defaults that follow from `common`, the agent's config."""
        rate = getattr(common, "learning_rate", 0) or 1e-3
        rates = (1e-5, 5e-3) if isinstance(common, DQNConfig) else (rate / 10, rate * 10)
        mutated = [name for name in ("learning_rate", "epsilon_decay_steps") if name in common.names()]
        return self.fill(draw=(), learning_rate_range=rates, mutate=mutated if self.evolves else ())


_ATARI: dict[str, Any] = NATURE_CONVOLUTIONS | {
    "atari_protocol": "dopamine",
    "num_envs": 1,
    "iterations": 200,
    "iteration_steps": 1_000_000 // 4,
    "eval_steps": 500_000 // 4,
    "eval_episodes": 1,
    "eval_num_envs": 10,
    "pbt_min_steps": 0,
    "round_episodes": _ROUND_EPISODES,
    "bandit_scale_bonus": False,
    "hidden_sizes": (512,),
    "center_images": False,
    "dueling": False,
    "double": False,
    "n_step": 1,
    "discount": 0.99,
    "td_loss": "huber",
    "reward_clip": 1,
    "optimizer_type": "rmsprop",
    "learning_rate": 2.5e-4,
    "max_gradient_norm": None,
    "batch_size": 32,
    "samples_per_insert": 8,
    "target_update_period": 2_000,
    "min_replay_size": 20_000,
    "max_replay_size": 400_000,
    "epsilon_end": 0.01,
    "epsilon_decay_steps": 250_000,
    "eval_epsilon": 0,
}
PRESETS = {"atari": _ATARI, "paper": _ATARI}  # of DQN members, which also keep DQN's other presets
