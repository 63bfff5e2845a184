"""What `init_from` names: a snapshot, or the checkpoint of an agent whose snapshots leave a network out."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from greenroom.core.errors import InputError
from greenroom.core.spec_json import spec_from_json
from greenroom.core.specs import EnvironmentSpec
from greenroom.runs import snapshots
from greenroom.runs.checkpoints import CheckpointStore


@dataclass(frozen=True, kw_only=True)
class Origin:
    agent: str
    settings: dict[str, Any]
    spec: EnvironmentSpec
    self_play: bool
    weights: dict[str, torch.Tensor] | None = None  # a snapshot's
    learners: dict[str, Any] | None = None  # a checkpoint's states, by name


def read_origin(source: str) -> Origin:
    path = Path(source)
    folder = path.parent if path.name.isdecimal() else path
    if folder.name == "checkpoints" and path.is_dir() and not (path / "snapshots").exists():
        return _from_checkpoint(path)
    snapshot = snapshots.read(snapshots.find(path, "best"))
    told = snapshot.description
    return Origin(
        agent=told["agent"],
        settings=told["settings"],
        spec=spec_from_json(told["spec"]),
        self_play=told["seating"] == "shared",
        weights=snapshot.weights,
    )


def _from_checkpoint(path: Path) -> Origin:
    """`path` is one checkpoint, or their folder, which stands for the newest."""
    store = CheckpointStore(path.parent if path.name.isdecimal() else path)
    numbers = [each for each in store.numbers() if not path.name.isdecimal() or each == int(path.name)]
    if not numbers:
        raise InputError(f"{path} holds no complete checkpoint.")
    parts = store.load(numbers[-1], ("runner", "learners"))
    settings = parts["runner"]["settings"]
    return Origin(
        agent=settings["agent"],
        settings=settings,
        spec=spec_from_json(parts["runner"]["spec"]),
        self_play=settings["self_play"],
        learners={name: each["learner"] for name, each in parts["learners"].items()},
    )
