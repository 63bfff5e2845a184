"""Judges the policy during a run, and keeps its snapshots and videos."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from greenroom.core import seeding
from greenroom.core.protocols import BatchedEnvironment, Policy, Record
from greenroom.envs.source import EnvSource
from greenroom.runs.snapshots import Snapshot, SnapshotKeeper
from greenroom.runtime import evaluate
from greenroom.runtime.config import EVAL_MAX_STEPS, RunConfig
from greenroom.runtime.episodes import add_columns


@dataclass(frozen=True, kw_only=True)
class Evaluator:
    """Its seeds follow from the run's seed and the step, so it has no state to save."""

    config: RunConfig
    source: EnvSource
    env: BatchedEnvironment | None  # None where evaluation is off
    policy: Policy
    observers: Sequence[Any]
    custom: Sequence[Callable[[], Record]]  # the user's evaluators
    snapshot: Callable[[], Snapshot]
    keeper: SnapshotKeeper

    def evaluate(self, env_steps: int, on_rows: Callable[[], None]) -> Record:
        assert self.env is not None
        seed = seeding.derive(self.config.seed, "evaluation", env_steps)
        episodes = evaluate.judge(
            self.env,
            self.policy,
            episodes=self.config.eval_episodes,
            seed=seed,
            max_steps=self.config.eval_max_steps,
            observers=self.observers,
            on_rows=on_rows,
            # A policy that never ends an episode would otherwise spend most of the run here.
            until_cut=self.source.episode_limit is None and self.config.eval_max_steps == EVAL_MAX_STEPS,
        )
        record = evaluate.summarise(episodes)
        for function in self.custom:
            with seeding.isolated(seed):
                add_columns(record, function(), "An evaluator")
        self.keeper.save_if_best(self.snapshot(), record)
        return record

    def save_latest(self) -> None:
        self.keeper.save("latest", self.snapshot())

    def film(self, path: Path, policy: Policy, on_rows: Callable[[], None] = lambda: None) -> None:
        seed = seeding.derive(self.config.seed, "video")
        with seeding.isolated(seed):
            evaluate.film(self.source, policy, path, seed=seed, max_steps=self.config.video_max_steps, on_rows=on_rows)
