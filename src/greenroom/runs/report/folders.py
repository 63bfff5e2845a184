"""Finds run folders, and reads what a report needs from each."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from greenroom.core import files
from greenroom.core.errors import InputError
from greenroom.runs import config_file
from greenroom.runs.report.logs import Log, read_log

_FORMAT = 1  # of run.json and summary.json
_Model = TypeVar("_Model", bound=BaseModel)


class Change(BaseModel):
    env_steps: int
    setting: str
    before: Any = Field(alias="from")
    to: Any


class _Record(BaseModel):
    machine: str
    tuned: list[str]
    changes: list[Change]


class Summary(BaseModel):
    status: str = "starting"
    env_steps: int = 0
    updates: int = 0
    wall_seconds: FiniteFloat = 0
    seconds: dict[str, FiniteFloat] = {}


@dataclass(frozen=True, kw_only=True, eq=False)
class Run:
    name: str
    path: Path
    settings: dict[str, Any]
    machine: str
    tuned: list[str]
    changes: list[Change]
    summary: Summary
    evaluator: Log
    learner: Log
    episodes: dict[str, Log]  # by task; a lone task is ""
    members: dict[str, Log]


def in_natural_order(text: object) -> list[Any]:
    """A sort key that puts seed-2 before seed-10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(text)))]


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """Each run once, named by its path from the folder that holds them all."""
    found: dict[Path, Path] = {}
    for folder in folders:
        if not os.path.isdir(folder):
            raise InputError(f"{folder} is not a folder. Give a run folder, or one that holds some.")
        if not (paths := _find(Path(os.path.abspath(folder)))):
            raise InputError(f"There is no run in {folder}. Give a folder that `greenroom train` wrote, or its parent.")
        for path in paths:
            found.setdefault(path.resolve(), path)
    root = os.path.commonpath([path.parent for path in found.values()])
    return [_read(path, str(path.relative_to(root))) for path in found.values()]


def _find(top: Path) -> list[Path]:
    """Follows links, and never looks inside a run, where its collectors have folders like its own."""
    runs, seen = [], set()
    for folder, inner, names in os.walk(top, followlinks=True):
        is_run, real = {"config.toml", "run.json"} <= set(names), os.path.realpath(folder)
        runs += [Path(folder)] * is_run
        inner[:] = [] if is_run or real in seen else sorted(name for name in inner if not name.startswith("."))
        seen.add(real)
    return sorted(runs, key=in_natural_order)


def _parsed(model: type[_Model], path: Path) -> _Model:
    try:
        return model.model_validate(files.read_json(path, _FORMAT, ()))
    except ValidationError as error:
        raise files.damaged(path, f"its {error.errors()[0]['loc'][0]} is missing or malformed") from None


def _is_private(setting: str) -> bool:
    """A report gets passed around, and environment variables may hold secrets."""
    return setting.endswith("_env_vars")


def _read(path: Path, name: str) -> Run:
    settings, record = config_file.read(path / "config.toml"), _parsed(_Record, path / "run.json")
    if missing := [key for key in ("agent", "env", "seed") if key not in settings]:
        raise files.damaged(path / "config.toml", f"it lacks {', '.join(missing)}")
    summary, logs = path / "summary.json", path / "logs"
    return Run(
        name=name,
        path=path,
        settings={key: value for key, value in settings.items() if not _is_private(key)},
        machine=record.machine,
        tuned=record.tuned,
        changes=[change for change in record.changes if not _is_private(change.setting)],
        summary=_parsed(Summary, summary) if summary.exists() else Summary(),
        evaluator=read_log(logs / "evaluator.csv").get("", Log()),
        learner=read_log(logs / "learner.csv", thin=True).get("", Log()),
        episodes=read_log(
            logs / "actor.csv", split_by="task" if isinstance(settings["env"], list) else None, thin=True
        ),
        members=read_log(logs / "members.csv", split_by="member"),
    )
