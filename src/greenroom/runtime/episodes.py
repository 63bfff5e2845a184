"""Follows each stream's episode, and makes a record of it when it ends."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from greenroom.core import code
from greenroom.core.errors import InputError
from greenroom.core.protocols import BatchedEnvironment, Observer, Record, require_methods
from greenroom.core.rows import Rows
from greenroom.core.specs import first_action


def make_observer(given: Any, *, original: bool = True) -> Observer:
    """`given` is an observer or a factory for one. Streams cannot share an observer, so others get copies."""
    given = code.resolve(given)
    if isinstance(given, type) or (callable(given) and not hasattr(given, "observe")):
        given = code.call(given, {})
    elif not original:
        given = copy.deepcopy(given)
    require_methods(given, Observer)
    return given


def add_columns(record: Record, columns: Any, source: Any) -> None:
    """Adds the user's columns, which may not take the place of others."""
    name = source if isinstance(source, str) else getattr(source, "__name__", type(source).__name__)
    if not hasattr(columns, "keys"):
        raise InputError(f"{name} must give its metrics as a dict, not as {type(columns).__name__}.")
    if taken := [key for key in columns if key in record or key == "env_steps"]:
        raise InputError(f"{name} reports {', '.join(taken)}, which is a column already. Use another name.")
    record.update(columns)


class EpisodeTracker:
    def __init__(self, env: BatchedEnvironment, observers: Sequence[Any], *, use_originals: bool) -> None:
        streams = range(env.num_streams)
        self._env = env
        self._returns = [0.0 for _ in streams]
        self._lengths = [0 for _ in streams]
        self._observers = [
            [make_observer(given, original=use_originals and stream == 0) for given in observers] for stream in streams
        ]
        self._watched = bool(observers)
        self._actions: dict[int, Any] = {}
        self._offset = first_action(env.spec.actions)

    def note_actions(self, rows: Rows, actions: np.ndarray) -> None:
        if self._watched:
            self._actions.update(zip(rows.stream.tolist(), actions + self._offset, strict=True))

    def note_rows(self, rows: Rows, limit: int | None = None) -> list[tuple[int, Record]]:
        """The episodes that these rows end, with their streams. One that reaches `limit` steps counts too."""
        ended = []
        columns = (rows.stream.tolist(), rows.reward.tolist(), rows.first.tolist(), rows.last.tolist())
        for index, (stream, reward, first, last) in enumerate(zip(*columns, strict=True)):
            self._returns[stream] = 0.0 if first else self._returns[stream] + reward
            self._lengths[stream] = 0 if first else self._lengths[stream] + 1
            for observer in self._observers[stream]:
                if first:
                    observer.observe_first(self._env.member(stream), rows.time_step(index))
                else:
                    observer.observe(self._env.member(stream), rows.time_step(index), self._actions[stream])
            if last or self._lengths[stream] == limit:
                record = {"episode_return": self._returns[stream], "episode_length": self._lengths[stream]}
                for observer in self._observers[stream]:
                    add_columns(record, observer.get_metrics(), observer)
                ended.append((stream, record))
        return ended

    def state_dict(self) -> dict[str, Any]:
        observers = [
            [each.state_dict() if hasattr(each, "state_dict") else None for each in stream]
            for stream in self._observers
        ]
        return {"returns": list(self._returns), "lengths": list(self._lengths), "observers": observers}

    def load_state_dict(self, state: dict[str, Any], rows: Rows) -> None:
        """An observer that saved no state of its own starts watching at `rows`."""
        self._returns, self._lengths = state["returns"], state["lengths"]
        for index, stream in enumerate(rows.stream.tolist()):
            saved = dict(enumerate(state["observers"][stream]))
            for position, observer in enumerate(self._observers[stream]):
                if saved.get(position) is not None and hasattr(observer, "load_state_dict"):
                    observer.load_state_dict(saved[position])
                else:
                    observer.observe_first(self._env.member(stream), rows.time_step(index))
