"""Loggers for experiment trackers."""

import logging
import os
import sys
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from greenroom.core import files
from greenroom.core.errors import InputError, import_extra
from greenroom.runs.loggers import plain

log = logging.getLogger("greenroom")

_STEPS = "env_steps"


class WandbLogger:
    """Logs to one Weights & Biases run, on a thread of its own. A later logger with the same `dir` continues that run.

    Columns named `group/name` share the step axis `group/env_steps`, since roles do not report in step order.
    `project` is NAME or ENTITY/NAME, and `options` go to `wandb.init`.
    """

    def __init__(
        self, project: str, *, dir: str | os.PathLike[str], config: Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        self._wandb = wandb = import_extra("wandb", "wandb", "Logging to Weights & Biases")
        folder, (entity, _, project) = Path(dir), project.rpartition("/")
        marker = folder / "wandb" / "run-id"
        identity = marker.read_text().strip() if marker.exists() else uuid.uuid4().hex[:12]
        folder.mkdir(parents=True, exist_ok=True)
        settings = {"console": "off", "silent": True, "disable_git": True}
        defaults = {"entity": entity or None, "name": folder.resolve().name, "id": identity, "settings": settings}
        try:
            self._run = wandb.init(
                project=project, dir=folder, resume="allow", reinit="create_new", **defaults | options
            )
        except wandb.Error as error:
            raise InputError(
                f"Weights & Biases refused the run: {error} "
                "If it needs a key, run `wandb login` or set WANDB_MODE=offline."
            ) from None
        files.write_bytes(marker, self._run.id.encode())
        self._run.config.update(dict(config or {}), allow_val_change=True)
        self._groups: set[str] = set()
        self._thread, self._failed = ThreadPoolExecutor(1, "greenroom-wandb"), False

    def write(self, record: Mapping[str, Any]) -> None:
        numbers = {name: number for name, value in record.items() if not isinstance(number := plain(value), str)}
        self._thread.submit(self._send, lambda: numbers)

    def add_video(self, name: str, env_steps: int, path: Path) -> None:
        self._thread.submit(self._send, lambda: {_STEPS: env_steps, name: self._wandb.Video(str(path), format="mp4")})

    def _send(self, build: Callable[[], dict[str, Any]]) -> None:
        try:
            record = build()
            if _STEPS in record and (groups := {name.partition("/")[0] for name in record if "/" in name}):
                for group in groups - self._groups:
                    self._run.define_metric(f"{group}/*", step_metric=f"{group}/{_STEPS}")
                self._groups |= groups
                record |= dict.fromkeys((f"{group}/{_STEPS}" for group in groups), record.pop(_STEPS))
            self._run.log(record)
        except Exception as error:  # the run folder has every record, so training goes on
            if not self._failed:
                log.warning("Weights & Biases lost a record, and may lose more: %s", error)
            self._failed = True

    def close(self) -> None:
        self._thread.shutdown()
        self._run.finish(exit_code=int(isinstance(sys.exception(), Exception)))  # a failing run closes its loggers too
