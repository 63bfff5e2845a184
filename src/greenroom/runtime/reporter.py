"""Tells the logs, the summary and the terminal how a run is going."""

import time
from collections import deque
from statistics import fmean
from typing import Any

from greenroom.core.protocols import Logger, Record
from greenroom.runs.folder import RunFolder, versions
from greenroom.runs.logs import RunLogs
from greenroom.runs.snapshots import SnapshotKeeper
from greenroom.runtime.program import Program

_DISPLAY_EVERY_SECONDS = 0.25
_SUMMARY_EVERY_SECONDS = 2.0


class Reporter:
    def __init__(
        self,
        program: Program,
        folder: RunFolder,
        logs: RunLogs,
        keeper: SnapshotKeeper,
        display: Logger | None,
        earlier_seconds: float,
    ) -> None:
        self._program, self._folder, self._keeper, self._display = program, folder, keeper, display
        self.logs = logs
        self._origin = time.monotonic() - earlier_seconds
        self._versions = versions()
        self._recent_returns: deque[float] = deque(maxlen=20)
        self._status: Record = {}
        self._rate_from = (self._steps, self.wall_seconds)
        self._displayed_at = self._summarised_at = 0.0

    @property
    def _steps(self) -> int:
        return self._program.collector.env_steps

    @property
    def wall_seconds(self) -> float:
        return time.monotonic() - self._origin

    def _write(self, role: str, record: Record) -> None:
        self.logs.write(role, self._steps, record | {"wall_seconds": round(self.wall_seconds, 3)})

    def episode(self, record: Record) -> None:
        self._recent_returns.append(record["episode_return"])
        self._write("actor", record)

    def evaluation(self, record: Record) -> None:
        self._status["test"] = record["return_mean"]
        self._write("evaluator", record)

    def learning(self) -> None:
        (steps, seconds), self._rate_from = self._rate_from, (self._steps, self.wall_seconds)
        self._status["steps/s"] = rate = (self._steps - steps) / (self.wall_seconds - seconds)
        metrics = self._program.take_metrics() | self._program.collector.metrics()
        self._write("learner", metrics | {"steps_per_second": round(rate, 1)})

    def tick(self) -> None:
        """Cheap enough to call on every step."""
        now = time.monotonic()
        if now - self._displayed_at >= _DISPLAY_EVERY_SECONDS:
            self._show()
            if now - self._summarised_at >= _SUMMARY_EVERY_SECONDS:
                self.summary("running")

    def _show(self) -> None:
        self._displayed_at = time.monotonic()
        if self._display is None:
            return
        status: Record = {"steps": self._steps}
        limiters = [replay.limiter for replay in self._program.replays.values()]
        if pretraining := self._program.pretraining():
            status["pre-training"] = f"{pretraining[0].updates / pretraining[0].learner.pretrain_updates:.0%}"
        elif warming := [limiter.steps / limiter.min_size for limiter in limiters if not limiter.warm]:
            status["warm-up"] = f"{min(warming):.0%}"
        if self._recent_returns:
            status["train"] = fmean(self._recent_returns)
        self._display.write(status | self._status)

    def summary(self, status: str) -> dict[str, Any]:
        self._show()
        self._summarised_at = time.monotonic()
        summary = {
            "status": status,
            "env_steps": self._steps,
            "episodes": self._program.collector.episodes,
            "updates": self._program.updates,
            "wall_seconds": round(self.wall_seconds, 3),
            "actor_restarts": 0,  # one process has no actors to restart
            "checkpoint": max(self._folder.checkpoints.numbers(), default=None),
            "best": self._keeper.best,
            "versions": self._versions,
        }
        self._folder.write_summary(summary)
        return summary
