"""Immutable data that several owners can share."""

from dataclasses import dataclass

import numpy as np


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
