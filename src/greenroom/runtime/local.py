"""Runs a program in this process. What it computes depends on step counts alone, never on the clock."""

import contextlib
import logging
import time
from typing import Any

from greenroom.core.errors import InputError, RunError
from greenroom.runs.files import is_disk_full
from greenroom.runs.folder import RunFolder
from greenroom.runs.snapshots import require_finite
from greenroom.runtime.config import RunConfig
from greenroom.runtime.evaluator import Evaluator
from greenroom.runtime.interrupts import Stopping, StopRequest
from greenroom.runtime.program import Program
from greenroom.runtime.reporter import Reporter
from greenroom.runtime.watchdog import Watchdog

log = logging.getLogger("greenroom")

_COLLECTING = "the learner waits for the environments to step"
_LEARNING = "the environments wait for the learner to finish an update"
_EVALUATING = "training waits for an evaluation episode to step"
_WRITING = "training waits for logs or a checkpoint to be written"


class LocalRunner:
    def __init__(
        self,
        program: Program,
        config: RunConfig,
        *,
        folder: RunFolder,
        evaluator: Evaluator,
        reporter: Reporter,
        stop: StopRequest,
        identity: dict[str, Any],
        state: dict[str, Any] | None,
    ) -> None:
        """`identity` goes into each checkpoint as it is. `state` is the "runner" part of an earlier one."""
        self._program, self._config, self._folder = program, config, folder
        self._evaluator, self._reporter, self._stop, self._identity = evaluator, reporter, stop, identity
        self._done_at = state["done_at"] if state else {"evaluation": -1, "video": 0, "log": 0, "checkpoint": 0}
        self._score: float | None = state["score"] if state else None
        self._checkpointed_at = time.monotonic()
        self._saved = (self._steps, program.updates) if state else None
        self._activity = _WRITING
        self._watchdog = Watchdog(config.stall_seconds, self._describe)

    @property
    def _steps(self) -> int:
        return self._program.collector.env_steps

    def run(self) -> dict[str, Any]:
        """Trains until the budget is spent or a stop is requested. Returns the summary."""
        with self._watchdog:
            try:
                with contextlib.suppress(Stopping):
                    self._train()
                self._checkpoint()
                self._log_remainder()
            except Exception as error:
                self._salvage(error)
                raise
        return self._reporter.summary("finished" if self._stop.signal is None else "stopped")

    def _train(self) -> None:
        if limit := self._limit_reached():
            log.warning("This run has reached its %s already. To go on, change that or set it to none.", limit)
        self._pretrain()
        self._program.learn()  # learners earn samples from here on
        while True:
            self._periodic_work()
            if self._limit_reached():
                break
            self._progress()
            self._activity = _COLLECTING
            episodes = self._program.collector.collect()
            self._activity = _LEARNING
            self._program.learn()
            self._activity = _WRITING
            for record in episodes:
                self._reporter.episode(record)
        if self._done_at["evaluation"] < self._steps:
            self._evaluate()

    def _pretrain(self) -> None:
        program, period = self._program, self._config.log_every
        while learnings := program.pretraining():
            self._progress()
            self._activity, before = _LEARNING, program.updates
            learnings[0].pretrain()
            self._activity = _WRITING
            if program.updates // period > before // period:
                self._log()
            if self._checkpoint_is_overdue():
                self._checkpoint()

    def _checkpoint_is_overdue(self) -> bool:
        return time.monotonic() - self._checkpointed_at >= self._config.checkpoint_every_seconds

    def _limit_reached(self) -> str | None:
        config = self._config
        score, target = self._score, config.stop_at
        if score is not None and target is not None and self._evaluator.keeper.reaches(score, target):
            return "stop_at"
        if config.steps is not None and self._steps >= config.steps:
            return "steps"
        return (
            "episodes" if config.episodes is not None and self._program.collector.episodes >= config.episodes else None
        )

    def _progress(self) -> None:
        self._watchdog.note_progress()
        self._reporter.tick()
        self._stop.check()

    def _due(self, task: str, period: int | None) -> bool:
        return period is not None and self._steps // period > self._done_at[task] // period

    def _periodic_work(self) -> None:
        config = self._config
        if self._due("log", config.log_every):
            self._log()
        if self._due("evaluation", config.eval_every):
            self._evaluate()
        if self._due("video", config.video_every):
            self._activity = _EVALUATING
            path = self._folder.videos / f"{self._steps:010d}.mp4"
            self._evaluator.film(path, self._evaluator.policy, self._progress)
            self._done_at["video"] = self._steps
        if self._checkpoint_is_overdue() or self._due("checkpoint", config.checkpoint_every):
            self._checkpoint()

    def _log(self) -> None:
        self._require_finite()
        self._reporter.learning()
        self._done_at["log"] = self._steps

    def _log_remainder(self) -> None:
        """Comes after the last checkpoint, so that resuming drops this off-schedule row again."""
        if self._done_at["log"] < self._steps:
            self._reporter.learning()

    def _evaluate(self) -> None:
        if self._config.eval_episodes:
            self._activity = _EVALUATING
            self._evaluator.save_latest()
            record = self._evaluator.evaluate(self._steps, self._progress)
            self._score = self._evaluator.keeper.score(record)
            self._reporter.evaluation(record)
        self._done_at["evaluation"] = self._steps

    def _require_finite(self) -> None:
        for learning in self._program.learnings.values():
            require_finite(learning.learner.weights())

    def _checkpoint(self) -> None:
        self._activity = _WRITING
        self._require_finite()
        store, config = self._folder.checkpoints, self._config
        self._done_at["checkpoint"] = self._steps
        if self._saved != (self._steps, self._program.updates):
            state = self._identity | {
                "done_at": self._done_at,
                "score": self._score,
                "wall_seconds": self._reporter.wall_seconds,
                "logs": self._reporter.logs.position(),
            }
            store.save(self._steps, self._program.parts(with_replay=config.keep_replays > 0) | {"runner": state})
            self._saved = (self._steps, self._program.updates)
            store.prune(keep=config.keep_checkpoints, keep_replays=config.keep_replays)
        self._evaluator.save_latest()
        self._checkpointed_at = time.monotonic()

    def _salvage(self, error: Exception) -> None:
        """Saves what a failure left intact. Half an update is not, and a full disk takes nothing more."""
        with contextlib.suppress(OSError, RunError, InputError):
            if (self._steps or self._program.updates) and self._activity != _LEARNING and not is_disk_full(error):
                self._checkpoint()
        with contextlib.suppress(Exception):  # the first error is the one to report
            self._log_remainder()
        with contextlib.suppress(OSError):
            self._reporter.summary("failed")

    def _describe(self) -> str:
        counts = [
            f"Replay {name} has {replay.limiter.inserts:,} inserts and {replay.limiter.samples:,} samples."
            for name, replay in self._program.replays.items()
        ]
        return " ".join([f"at step {self._steps:,}, {self._activity}.", *counts])
