"""Which rows follow which, and which of them start a window that can be sampled."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

BYTES_PER_SLOT = 9


def slots_for(capacity: int) -> int:
    """Capacity counts steps. Final observations take rows as well: one per step, if episodes are that short."""
    return 2 * capacity + 2


@dataclass(slots=True)
class _OpenEpisode:
    recent: deque[int]  # its newest rows, as far back as a frame stack reaches
    waiting: deque[tuple[int, int]]  # (start, oldest row needed) of each window that is not yet complete


class RowIndex:
    """Rows are numbered as they arrive, whatever their stream, and linked within each episode.

    An item is a window's start and has that row's number as its id, so ids are never reused. It is published
    once its window is complete or its episode is over, and withdrawn once a row that it needs is evicted.
    """

    def __init__(self, *, capacity: int, window: int, history: int) -> None:
        self.capacity = capacity
        self.window = window
        self.history = history  # rows before a window that its first frame stack is rebuilt from
        self.slots = slots_for(capacity)
        self.oldest = 0
        self.end = 0
        self.steps = 0  # stored rows that have a successor
        self.items = 0
        # Links are distances, 0 where there is no neighbour. `full` commits the pages, so memory stays flat.
        self._ahead = np.full(self.slots, 0, np.int32)
        self._behind = np.full(self.slots, 0, np.int32)
        self._published = np.full(self.slots, False)
        self._open: dict[int, _OpenEpisode] = {}

    def append(self, stream: np.ndarray, first: np.ndarray, last: np.ndarray) -> tuple[list[int], list[int]]:
        """Takes in rows. Returns the items published and the items withdrawn; one may be in both."""
        published: list[int] = []
        withdrawn: list[int] = []
        for name, starts, ends in zip(stream.tolist(), first.tolist(), last.tolist(), strict=True):
            if starts and name in self._open:  # cut short: the newest row serves as its final observation
                self._close(name, published)
            self._append_row(name, published)
            if ends:
                self._close(name, published)
            self._evict(withdrawn)
        return published, withdrawn

    def _append_row(self, stream: int, published: list[int]) -> None:
        row, slot = self.end, self.end % self.slots
        self.end += 1
        self._ahead[slot] = self._behind[slot] = 0
        episode = self._open.get(stream)
        if episode is None:
            episode = self._open[stream] = _OpenEpisode(deque(maxlen=self.history + 1), deque())
        elif (previous := episode.recent[-1]) >= self.oldest:
            self._behind[slot] = self._ahead[previous % self.slots] = row - previous
            self.steps += 1
        episode.recent.append(row)
        episode.waiting.append((row, episode.recent[0]))
        if len(episode.waiting) == self.window:
            self._publish(*episode.waiting.popleft(), published)

    def _close(self, stream: int, published: list[int]) -> None:
        waiting = self._open.pop(stream).waiting
        waiting.pop()  # no step starts from a final observation
        for start, needed in waiting:
            self._publish(start, needed, published)

    def _publish(self, start: int, needed: int, published: list[int]) -> None:
        if needed >= self.oldest:
            self._published[start % self.slots] = True
            self.items += 1
            published.append(start)

    def _evict(self, withdrawn: list[int]) -> None:
        while self.steps > self.capacity or self.end - self.oldest >= self.slots:
            row = self.oldest
            self.oldest += 1
            self.steps -= bool(self._ahead[row % self.slots])
            for _ in range(self.history + 1):
                slot = row % self.slots
                if self._published[slot]:
                    self._published[slot] = False
                    self.items -= 1
                    withdrawn.append(row)
                row += int(self._ahead[slot])

    def is_item(self, ids: np.ndarray) -> np.ndarray:
        return (ids >= self.oldest) & (ids < self.end) & self._published[ids % self.slots]

    def item_ids(self) -> np.ndarray:
        rows = np.arange(self.oldest, self.end)
        return rows[self.is_item(rows)]

    def windows(self, starts: np.ndarray) -> np.ndarray:
        """[B] -> [B, window] rows. Past the end of an episode its final row repeats."""
        rows = [starts]
        for _ in range(self.window - 1):
            rows.append(rows[-1] + self._ahead[rows[-1] % self.slots])
        return np.stack(rows, axis=-1)

    def histories(self, rows: np.ndarray) -> np.ndarray:
        """[...] -> [..., history + 1] rows, oldest first. Before an episode's start its first row repeats."""
        stack = [rows]
        for _ in range(self.history):
            stack.append(stack[-1] - self._behind[stack[-1] % self.slots])
        return np.stack(stack[::-1], axis=-1)

    def state_dict(self) -> dict[str, Any]:
        slots = np.arange(self.oldest, self.end) % self.slots
        return {
            "oldest": self.oldest,
            "ahead": self._ahead[slots],
            "behind": self._behind[slots],
            "published": self._published[slots],
            "open": {name: (list(e.recent), list(e.waiting)) for name, e in self._open.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.oldest, self.end = state["oldest"], state["oldest"] + len(state["ahead"])
        self.steps = int(np.count_nonzero(state["ahead"]))
        self.items = int(np.count_nonzero(state["published"]))
        # The capacity may have been lowered since: lay out every saved row, evict, then shrink.
        self._lay_out(max(self.slots, self.end - self.oldest + 1), state)
        self._open = {
            name: _OpenEpisode(deque(recent, maxlen=self.history + 1), deque(waiting))
            for name, (recent, waiting) in state["open"].items()
        }
        self._evict([])
        self._lay_out(max(slots_for(self.capacity), self.end - self.oldest + 1), self.state_dict())

    def _lay_out(self, slots: int, state: dict[str, Any]) -> None:
        self.slots = slots
        for name in ("ahead", "behind", "published"):
            ring = np.full(slots, 0, state[name].dtype)
            ring[np.arange(self.oldest, self.end) % slots] = state[name]
            setattr(self, f"_{name}", ring)
