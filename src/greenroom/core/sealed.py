"""Immutable data that several owners can share."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

REPLAY = "replay"  # the part of a checkpoint that holds most such data, and that older checkpoints give up


@dataclass(eq=False)
class Sealed:
    """Arrays that never change. Copies of a replay share them, and checkpoints write them only once."""

    arrays: dict[str, np.ndarray]
    digest: str | None = None  # names the file, once one has been written

    def __post_init__(self) -> None:
        for array in self.arrays.values():
            array.flags.writeable = False

    def __deepcopy__(self, memo: dict[int, object]) -> "Sealed":
        return self


@dataclass(eq=False)
class Deferred:
    """Sealed arrays that lie elsewhere. A replay larger than this machine's memory passes through one at a time."""

    fetch: Callable[[], Sealed]
    digest: str | None = None


Chunk = Sealed | Deferred
