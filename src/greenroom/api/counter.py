"""Counts that several loops and learners share."""

import threading


class Counter:
    """A child adds its counts to its parent's, under `prefix_name`. All report the parent's totals."""

    def __init__(self, parent: "Counter | None" = None, prefix: str = "") -> None:
        self._root: Counter = parent._root if parent else self
        self._prefix: str = (parent._prefix if parent else "") + (f"{prefix}_" if prefix else "")
        self._counts: dict[str, float] = {}
        self._lock = threading.Lock()

    def increment(self, **counts: float) -> dict[str, float]:
        root = self._root
        with root._lock:
            for name, count in counts.items():
                root._counts[self._prefix + name] = root._counts.get(self._prefix + name, 0) + count
            return dict(root._counts)

    def get_counts(self) -> dict[str, float]:
        return self.increment()

    def state_dict(self) -> dict[str, float]:
        return self.get_counts()

    def load_state_dict(self, state: dict[str, float]) -> None:
        with self._root._lock:
            self._root._counts = dict(state)
