"""A policy whose schedules follow another count than its collector's steps."""

from collections.abc import Callable
from typing import Any

import numpy as np

from greenroom.core.protocols import Policy, PolicyState, Record
from greenroom.core.rows import Extras, Rows


class Clocked:
    def __init__(self, policy: Policy, clock: Callable[[int], int]) -> None:
        """`clock` is given the collector's steps."""
        self._policy, self._clock = policy, clock
        self.reads_reward, self.initial_memory = policy.reads_reward, policy.initial_memory

    def __getattr__(self, name: str) -> Any:
        return getattr(self._policy, name)

    def _timed(self, state: PolicyState) -> PolicyState:
        return PolicyState(state.rng, state.memory, self._clock(state.env_steps))

    def act(self, state: PolicyState, rows: Rows) -> tuple[np.ndarray, Extras]:
        return self._policy.act(self._timed(state), rows)

    def metrics(self, state: PolicyState, stream: int | None) -> Record:
        return self._policy.metrics(self._timed(state), stream)
