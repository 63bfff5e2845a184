"""Turns SIGINT and SIGTERM into a request to stop at the next safe point."""

import signal
import threading
import time
from types import FrameType
from typing import Any, NoReturn, Self


class Stopping(BaseException):
    """Leaves work that can be done again later, such as an evaluation."""


class StopRequest:
    """A second SIGINT stops at once. The last complete checkpoint stands then."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._before = {each: signal.signal(each, self._handle) for each in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *error: object) -> None:
        for each, handler in self._before.items():
            signal.signal(each, handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # `timeout` and job runners signal a process and then its group; that is one request, not two.
        if self.signal is None:
            self.signal, self._since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._since > 0.5:
            raise KeyboardInterrupt

    def check(self) -> None:
        if self.signal is not None:
            raise Stopping

    def pass_on(self) -> NoReturn:
        """Ends the caller as the signal would have."""
        raise KeyboardInterrupt if self.signal == signal.SIGINT else SystemExit(128 + signal.SIGTERM)
