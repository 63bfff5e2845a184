"""Rules for choosing which items to learn from. Both sample with replacement."""

import math
from typing import Any, Protocol

import numpy as np

from greenroom.core.errors import RunError
from greenroom.replay.index import RowIndex
from greenroom.replay.sum_tree import SumTree

PRIORITY_FLOOR = 1e-6


class Selector(Protocol):
    bytes_per_slot: int

    def attach(self, index: RowIndex) -> None: ...

    def refresh(self, ids: list[int]) -> None:
        """These items have just been published or withdrawn; the index says which."""

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray | None]:
        """Item ids, and their probabilities unless all are equal."""

    def update(self, ids: np.ndarray, priorities: np.ndarray) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Uniform:
    """Draws rows and keeps those that are items, so it has no state of its own."""

    bytes_per_slot = 0

    def attach(self, index: RowIndex) -> None:
        self._index = index

    def refresh(self, ids: list[int]) -> None:
        pass

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, None]:
        index = self._index
        tries = math.ceil((1.1 * count + 8) * (index.end - index.oldest) / index.items)
        ids = np.empty(0, np.int64)
        while len(ids) < count:
            rows = rng.integers(index.oldest, index.end, tries)
            ids = np.concatenate([ids, rows[index.is_item(rows)]])
        return ids[:count], None

    def update(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class Prioritized:
    """P(i) is proportional to priority ** exponent. A new item gets the largest priority seen so far."""

    bytes_per_slot = 9

    def __init__(self, exponent: float) -> None:
        self.exponent = exponent
        self._largest = 1.0

    def attach(self, index: RowIndex) -> None:
        self._index = index
        self._tree = SumTree(index.slots)

    def refresh(self, ids: list[int]) -> None:
        changed = np.array(ids, np.int64)
        live = self._index.is_item(changed)
        slots = changed % self._index.slots
        self._tree.set(slots[~live], 0.0)  # first, because a new item may have taken the slot
        self._tree.set(slots[live], self._largest**self.exponent)

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        slots = self._tree.find(rng.random(count))
        oldest = self._index.oldest
        return oldest + (slots - oldest) % self._index.slots, self._tree.get(slots) / self._tree.total()

    def update(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        raw = np.abs(priorities.astype(np.float64)) + PRIORITY_FLOOR
        if not np.isfinite(raw).all():
            raise RunError("Learning diverged: a priority is not finite. Try a lower learning_rate.")
        live = self._index.is_item(ids)  # an item may have been evicted since it was drawn
        self._largest = float(raw[live].max(initial=self._largest))
        self._tree.set(ids[live] % self._index.slots, raw[live] ** self.exponent)

    def state_dict(self) -> dict[str, Any]:
        ids = self._index.item_ids()
        return {"largest": self._largest, "ids": ids, "weights": self._tree.get(ids % self._index.slots)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._largest = state["largest"]
        self.attach(self._index)
        ids = self._index.item_ids()
        self._tree.set(ids % self._index.slots, state["weights"][np.searchsorted(state["ids"], ids)])
