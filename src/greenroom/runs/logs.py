"""A run's logs: one CSV file per role, TensorBoard, and the user's own loggers."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from greenroom.core.protocols import Logger, Record
from greenroom.runs.loggers import CSVLogger, TensorBoardLogger

PREFIXES = {"actor": "train", "evaluator": "test", "learner": "learner"}


class RunLogs:
    def __init__(self, directory: Path, loggers: Sequence[Logger], position: dict[str, Any] | None) -> None:
        """Trims the files back to `position`, which a checkpoint took; to nothing if there is none."""
        position = position or {"rows": {}, "event_bytes": {}}
        self._events = directory / "tensorboard"
        self._tables = {role: CSVLogger(directory / f"{role}.csv") for role in PREFIXES}
        for role, table in self._tables.items():
            table.trim(position["rows"].get(role, 0))
        for name, size in self._event_bytes().items():
            if name in position["event_bytes"]:
                os.truncate(self._events / name, min(size, position["event_bytes"][name]))
            else:
                (self._events / name).unlink()
        self._loggers: list[Logger] = [TensorBoardLogger(self._events), *loggers]

    def _event_bytes(self) -> dict[str, int]:
        return {path.name: path.stat().st_size for path in self._events.glob("events.out.tfevents.*")}

    def write(self, role: str, env_steps: int, record: Record) -> None:
        self._tables[role].write({"env_steps": env_steps} | record)
        prefixed = {f"{PREFIXES[role]}/{name}": value for name, value in record.items()}
        for logger in self._loggers:
            logger.write({"env_steps": env_steps} | prefixed)

    def position(self) -> dict[str, Any]:
        rows = {role: table.rows for role, table in self._tables.items()}
        return {"rows": rows, "event_bytes": self._event_bytes()}

    def close(self) -> None:
        with contextlib.ExitStack() as stack:  # one that fails must not cost the others their last records
            for logger in self._loggers:
                stack.callback(logger.close)
