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
    """The folder of a run's checkpoints stands for the newest."""
    path = Path(source)
    store = CheckpointStore(path.parent if path.name.isdecimal() else path)
    numbers = [each for each in store.numbers() if not path.name.isdecimal() or each == int(path.name)]
    if numbers and store.parts_of(numbers[-1]):
        return _from_checkpoint(store, numbers[-1])
    snapshot = snapshots.read(snapshots.find(path, "best"))
    told = snapshot.description
    return Origin(
        agent=told["agent"],
        settings=told["settings"],
        spec=spec_from_json(told["spec"]),
        self_play=told["seating"] == "shared",
        weights=snapshot.weights,
    )


def _from_checkpoint(store: CheckpointStore, number: int) -> Origin:
    if "runner" not in store.parts_of(number):
        raise InputError(f"{store.directory} is a Checkpointer's, not a run's. Restore it with one.")
    parts = store.load(number, ("runner", "learners"))
    settings = parts["runner"]["settings"]
    return Origin(
        agent=settings["agent"],
        settings=settings,
        spec=spec_from_json(parts["runner"]["spec"]),
        self_play=settings["self_play"],
        learners={name: each["learner"] for name, each in parts["learners"].items()},
    )
