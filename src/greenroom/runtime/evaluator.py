"""Judges and films the policy during a run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from greenroom.core import seeding
from greenroom.core.errors import InputError
from greenroom.core.protocols import BatchedEnvironment, Record
from greenroom.envs.source import EnvSource
from greenroom.runtime import evaluate
from greenroom.runtime.config import EVAL_MAX_STEPS, RunConfig
from greenroom.runtime.episodes import add_columns
from greenroom.runtime.lineup import Lineup


@dataclass(frozen=True, kw_only=True)
class Evaluator:
    """Its seeds follow from the run's seed and the step, so it has no state to save."""

    config: RunConfig
    source: EnvSource
    env: BatchedEnvironment | None  # None where evaluation is off
    lineup: Lineup
    observers: Sequence[Any]
    custom: Sequence[Callable[[Lineup, dict[str, Any]], Record]]  # the user's evaluators

    def play(self, env_steps: int, on_rows: Callable[[], None]) -> Record:
        assert self.env is not None
        episodes = evaluate.judge(
            self.env,
            self.lineup.policy("evaluate"),
            episodes=self.config.eval_episodes,
            seed=self._seed(env_steps),
            max_steps=self.config.eval_max_steps,
            observers=self.observers,
            on_rows=on_rows,
            # A policy that never ends an episode would otherwise spend most of the run here.
            until_cut=self.source.episode_limit is None and self.config.eval_max_steps == EVAL_MAX_STEPS,
        )
        return evaluate.summarise(episodes)

    def add_custom_columns(self, record: Record, description: dict[str, Any]) -> None:
        for function in self.custom:
            with seeding.isolated(self._seed(description["env_steps"])):
                add_columns(record, function(self.lineup, description), "An evaluator")

    def _seed(self, env_steps: int) -> int:
        return seeding.derive(self.config.seed, "evaluation", env_steps)

    def obstacle_to_video(self) -> str | None:
        """Why the videos that were asked for cannot be made."""
        if self.config.video or self.config.video_every:
            try:
                evaluate.open_for_rendering(self.source, seeding.derive(self.config.seed, "evaluation env")).close()
            except InputError as error:
                return str(error)
        return None

    def film(self, path: Path, on_rows: Callable[[], None] = lambda: None) -> None:
        seed, policy = seeding.derive(self.config.seed, "video"), self.lineup.policy("evaluate")
        with seeding.isolated(seed):
            evaluate.film(self.source, policy, path, seed=seed, max_steps=self.config.video_max_steps, on_rows=on_rows)
