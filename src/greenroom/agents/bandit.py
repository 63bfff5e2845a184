"""Sliding-window upper-confidence bandits (Garivier and Moulines 2008), which follow a best arm that changes."""

from collections.abc import Mapping, Sequence

import numpy as np

_EMPTY = -1


def empty_windows(count: int, length: int) -> dict[str, np.ndarray]:
    return {
        "arms": np.full((count, length), _EMPTY, np.int16),
        "returns": np.zeros((count, length), np.float32),
        "played": np.zeros(count, np.int64),
    }


class Bandit:
    """A view of one of the `windows`, which it changes in place."""

    def __init__(self, windows: Mapping[str, np.ndarray], index: int, num_arms: int) -> None:
        self._arms, self._returns = windows["arms"][index], windows["returns"][index]
        self._played, self._num_arms = windows["played"][index : index + 1], num_arms

    @property
    def played(self) -> int:
        return int(self._played[0])

    def credit(self, arm: int, episode_return: float) -> None:
        slot = self.played % len(self._arms)
        self._arms[slot], self._returns[slot] = arm, episode_return
        self._played += 1

    def _statistics(self) -> tuple[np.ndarray, np.ndarray]:
        used = self._arms != _EMPTY
        counts = np.bincount(self._arms[used], minlength=self._num_arms)
        return counts, np.bincount(self._arms[used], self._returns[used], self._num_arms) / np.maximum(counts, 1)

    def scores(self, bonus: float, pending: Sequence[int] = ()) -> np.ndarray:
        counts, means = self._statistics()
        counts = counts + np.bincount(np.array(pending, int), minlength=self._num_arms)
        return np.where(counts > 0, means + bonus / np.sqrt(np.maximum(counts, 1)), np.inf)

    def choose(
        self, rng: np.random.Generator, *, epsilon: float, bonus: float, start: int = 0, pending: Sequence[int] = ()
    ) -> int:
        """First each arm once, from `start` on. `pending` arms are being played, and have no return yet."""
        if (turn := self.played + len(pending)) < self._num_arms:
            return (start + turn) % self._num_arms
        if rng.random() < epsilon:
            return int(rng.integers(self._num_arms))
        return int(self.scores(bonus, pending).argmax())

    def best(self) -> int:
        """The arm with the highest mean; of equals, the first."""
        counts, means = self._statistics()
        return int(np.where(counts > 0, means, -np.inf).argmax())
