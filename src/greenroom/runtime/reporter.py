"""Tells the logs, the summary and the terminal how a run is going."""

import re
import time
from collections import deque
from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any, Protocol

from greenroom.core import files
from greenroom.core.protocols import Logger, Record
from greenroom.runs.folder import RunFolder, versions
from greenroom.runs.logs import PREFIXES, RunLogs
from greenroom.runs.snapshots import SnapshotKeeper
from greenroom.runs.video import Clip

_DISPLAY_EVERY_SECONDS = 0.25
_SUMMARY_EVERY_SECONDS = 2.0
_ACTIVITIES = ("environment", "acting", "replay", "learning", "evaluation")


class Progress(Protocol):
    """How far a run has come, wherever its parts live."""

    @property
    def env_steps(self) -> int: ...

    @property
    def episodes(self) -> int: ...

    @property
    def updates(self) -> int: ...

    def phase(self) -> dict[str, float]:
        """The share done of "pre-training" or "warm-up", while one is under way."""

    def take_metrics(self) -> Record:
        """The columns of learner.csv, as means since the last call."""


def by_learner(metrics: Mapping[str, Record]) -> Record:
    """With several learners, each one's columns carry its name."""
    return {
        f"{name}/{column}" if len(metrics) > 1 else column: value
        for name, columns in metrics.items()
        for column, value in columns.items()
    }


class Reporter:
    def __init__(
        self,
        progress: Progress,
        folder: RunFolder,
        logs: RunLogs,
        keeper: SnapshotKeeper,
        display: Logger | None,
        state: dict[str, Any] | None,
    ) -> None:
        """`state` is the "runner" part of the checkpoint that the run continues from."""
        self._progress, self._folder, self._keeper, self._display = progress, folder, keeper, display
        self.logs, state = logs, state or {}
        self.restarts = {"actor": 0, "evaluator": 0, "learner": 0} | state.get("restarts", {})
        self._origin = time.monotonic() - state.get("wall_seconds", 0.0)
        self._versions = versions()
        self._recent_returns: deque[float] = deque(maxlen=20)
        self._status: Record = {}
        self.totals: Record = {}  # further counts for the summary
        self.spent: Callable[[], Mapping[str, float]] | None = None  # a runner that times its activities sets this
        self._spent_before = state.get("seconds", {})
        self._rate_from = (progress.env_steps, self.wall_seconds)
        self._displayed_at = self._summarised_at = 0.0

    @property
    def wall_seconds(self) -> float:
        return time.monotonic() - self._origin

    def seconds(self) -> dict[str, float]:
        """The wall time by activity, where the runner knows it."""
        if self.spent is None:
            return {}
        now = self.spent()
        spent = {name: round(self._spent_before.get(name, 0) + now.get(name, 0), 3) for name in _ACTIVITIES}
        return spent | {"other": round(max(0.0, self.wall_seconds - sum(spent.values())), 3)}

    def rewind(self, position: dict[str, Any] | None) -> None:
        self.logs.rewind(position)
        self._rate_from = (self._progress.env_steps, self.wall_seconds)

    def _write(self, role: str, env_steps: int, record: Record) -> None:
        saved = {k: self._save(role, env_steps, record, k) for k, v in record.items() if isinstance(v, Clip)}
        self.logs.write(role, env_steps, record | saved | {"wall_seconds": round(self.wall_seconds, 3)})

    def _save(self, role: str, env_steps: int, record: Record, column: str) -> str:
        author = (
            f"actor-{record.get('actor', 0)}-episode-{record['episodes']}" if role == "actor" else f"{role}-{env_steps}"
        )
        author += f"-{record['member']}" if role == "members" else ""
        path = self._folder.videos / (re.sub(r"[^\w-]+", "-", f"{author}-{column}") + ".mp4")
        files.write_bytes(path, record[column].mp4)
        self.logs.show_video(f"{PREFIXES[role]}/{column}", env_steps, path)
        return path.name

    def row(self, role: str, env_steps: int, record: Record) -> None:
        if role == "actor":
            self._recent_returns.append(record["episode_return"])
        self._write(role, env_steps, record)

    def episode(self, env_steps: int, record: Record) -> None:
        self.row("actor", env_steps, record)

    def evaluation(self, env_steps: int, record: Record) -> None:
        self._status["test"] = record["return_mean"]
        self._write("evaluator", env_steps, record)

    def learning(self) -> None:
        metrics, now = self._progress.take_metrics(), self._progress.env_steps
        (steps, seconds), self._rate_from = self._rate_from, (now, self.wall_seconds)
        self._status["steps/s"] = rate = (now - steps) / (self.wall_seconds - seconds)
        self._write("learner", now, metrics | {"steps_per_second": round(rate, 1)})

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
        status: Record = {"steps": self._progress.env_steps}
        status |= {name: f"{share:.0%}" for name, share in self._progress.phase().items()}
        if self._recent_returns:
            status["train"] = fmean(self._recent_returns)
        self._display.write(status | self._status)

    def summary(self, status: str) -> dict[str, Any]:
        self._show()
        self._summarised_at = time.monotonic()
        summary = {
            "status": status,
            "env_steps": self._progress.env_steps,
            "episodes": self._progress.episodes,
            "updates": self._progress.updates,
            **self.totals,
            "wall_seconds": round(self.wall_seconds, 3),
            **({"seconds": self.seconds()} if self.spent else {}),
            **{f"{role}_restarts": count for role, count in self.restarts.items()},
            "checkpoint": max(self._folder.checkpoints.numbers(), default=None),
            "best": self._keeper.best,
            "versions": self._versions,
        }
        self._folder.write_summary(summary)
        return summary
