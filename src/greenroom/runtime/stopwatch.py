"""Where a collector's time goes, episode by episode."""

import time

from greenroom.core.protocols import Record

_ACTIVITIES = ("acting", "storing", "stepping", "observing")


class Stopwatch:
    def __init__(self) -> None:
        self._spent, self._ticks = dict.fromkeys(_ACTIVITIES, 0.0), 0
        self._lapped_at = time.perf_counter()
        self._origin = self._reading()
        self._starts: dict[int, tuple[float, int, dict[str, float]]] = {}  # by environment: when its episode began

    def _reading(self) -> tuple[float, int, dict[str, float]]:
        return time.perf_counter(), self._ticks, dict(self._spent)

    def begin_tick(self) -> None:
        self._ticks += 1
        self.skip()

    def skip(self) -> None:
        self._lapped_at = time.perf_counter()

    def totals(self) -> dict[str, float]:
        spent = self._spent
        return {"environment": spent["stepping"], "acting": spent["acting"], "replay": spent["storing"]}

    def lap(self, activity: str) -> None:
        before, self._lapped_at = self._lapped_at, time.perf_counter()
        self._spent[activity] += self._lapped_at - before

    def end_episode(self, number: int) -> Record:
        """Its environment's pace, and the mean times of a step of all environments together."""
        began, ticks_before, spent = self._starts.get(number, self._origin)
        now, ticks, _ = self._starts[number] = self._reading()
        ticks -= ticks_before
        means = {f"{name}_seconds": round((self._spent[name] - spent[name]) / ticks, 7) for name in _ACTIVITIES}
        return {"steps_per_second": round(ticks / (now - began), 1)} | means
