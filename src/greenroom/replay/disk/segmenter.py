"""Cuts each stream's rows into segments, none of which spans two episodes."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from greenroom.replay.disk.trajectories import Row, Segment
from greenroom.replay.layout import Windows

_LEAST_STEPS = 64  # of a segment, or its context would take much of the room


@dataclass
class _Open:
    limit: int  # steps after which it is cut
    rows: list[Row] = field(default_factory=list)
    history: int = 0
    position: int = 0


class Segmenter:
    """A segment is cut only once a whole window follows, so an episode's end never lies in a stump."""

    def __init__(self, windows: Windows, history: int, rng: np.random.Generator) -> None:
        self._windows, self._history, self._rng = windows, history, rng
        self._open: dict[int, _Open] = {}

    def _limit(self) -> int:
        """Sliding windows stay inside a segment, so random lengths let them cover every stretch of an episode."""
        steps, period = self._windows.steps, self._windows.period or 1
        if self._windows.slides:
            return int(self._rng.integers(2 * steps, 4 * steps + 1))
        return -(-max(_LEAST_STEPS, 3 * steps) // period) * period

    def append(self, stream: int, row: Row, first: bool, last: bool) -> list[Segment]:
        closed = self.cut(range(stream, stream + 1)) if first and stream in self._open else []
        if stream not in self._open:
            self._open[stream] = _Open(self._limit())
        each = self._open[stream]
        each.rows.append(row)
        if last:
            return closed + self._close(stream)
        if len(each.rows) > (end := each.history + each.limit) + self._windows.steps:
            rows = each.rows[: end + 1] if self._windows.slides else each.rows
            closed.append(Segment(rows, each.history, each.limit, each.position))
            history = min(self._history, end)
            self._open[stream] = _Open(self._limit(), each.rows[end - history :], history, each.position + each.limit)
        return closed

    def _close(self, stream: int) -> list[Segment]:
        each = self._open.pop(stream)
        steps = len(each.rows) - each.history - 1
        return [Segment(each.rows, each.history, steps, each.position)] if steps else []

    def cut(self, streams: range | None) -> list[Segment]:
        return [
            each for stream in list(self._open) if streams is None or stream in streams for each in self._close(stream)
        ]

    def open_steps(self) -> dict[int, int]:
        return {stream: each.position + len(each.rows) - each.history - 1 for stream, each in self._open.items()}

    def state_dict(self) -> dict[int, Any]:
        return {stream: vars(each) | {"rows": joined(each.rows)} for stream, each in self._open.items()}

    def load_state_dict(self, state: dict[int, Any]) -> None:
        self._open = {stream: _Open(**each | {"rows": separated(each["rows"])}) for stream, each in state.items()}


def joined(rows: list[Row]) -> tuple[bytes, np.ndarray]:
    """A checkpoint would otherwise hold an array for every row."""
    return b"".join(part for row in rows for part in row), np.array([list(map(len, row)) for row in rows], np.int64)


def separated(state: tuple[bytes, np.ndarray]) -> list[Row]:
    data, lengths = state
    ends = lengths.cumsum().reshape(lengths.shape)
    return [
        tuple(data[end - n : end] for n, end in zip(*row, strict=True))
        for row in zip(lengths.tolist(), ends.tolist(), strict=True)
    ]
