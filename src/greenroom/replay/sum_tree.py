"""Draws positions in proportion to their weights."""

import numpy as np

_FAN_OUT = 16  # few levels, so few array operations per draw


class SumTree:
    """Sums are float64, and are recomputed from their children, so rounding never accumulates."""

    def __init__(self, size: int) -> None:
        self._levels: list[np.ndarray] = []  # leaves first; each is [parents, fan-out]
        while not self._levels or size > 1:
            size = -(-size // _FAN_OUT)
            self._levels.append(np.full((size, _FAN_OUT), 0.0))
        self._leaves = self._levels[0].reshape(-1)
        self._stale: list[np.ndarray] = []

    def get(self, positions: np.ndarray) -> np.ndarray:
        return self._leaves[positions]

    def set(self, positions: np.ndarray, weights: np.ndarray | float) -> None:
        self._leaves[positions] = weights
        self._stale.append(positions)
        if len(self._stale) > 256:
            self._refresh()

    def _refresh(self) -> None:
        if self._stale:
            nodes = np.concatenate(self._stale)
            self._stale.clear()
            for children, parents in zip(self._levels, self._levels[1:], strict=False):
                nodes = np.arange(len(children)) if len(nodes) > len(children) else nodes // _FAN_OUT
                parents.reshape(-1)[nodes] = children[nodes].sum(axis=1)

    def total(self) -> float:
        self._refresh()
        return float(self._levels[-1].sum())

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """The position at each fraction of the total weight. It never has weight zero."""
        mass = fractions * self.total()
        nodes = np.zeros(len(fractions), np.int64)
        each = np.arange(len(fractions))
        for level in reversed(self._levels):
            running = level[nodes].cumsum(axis=1)
            mass = np.minimum(mass, np.nextafter(running[:, -1], 0))
            child = (running > mass[:, None]).argmax(axis=1)
            mass = mass - np.where(child > 0, running[each, child - 1], 0)
            nodes = nodes * _FAN_OUT + child
        return nodes
