"""One stream of a batched policy, stepped by hand."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from greenroom.core.protocols import PREVIOUS_ACTION, Policy, PolicyState
from greenroom.core.rows import Extras, Rows, TimeStep
from greenroom.core.specs import EnvironmentSpec, first_action, is_discrete


@dataclass(frozen=True)
class Stream:
    policy: Policy
    spec: EnvironmentSpec
    state: PolicyState  # with room for every seat of a game
    seat: int = 0

    @classmethod
    def start(cls, policy: Policy, spec: EnvironmentSpec, seed: int | None, seat: int = 0) -> Self:
        return cls(policy, spec, PolicyState(np.random.default_rng(seed), policy.initial_memory(spec.players)), seat)

    def rows(self, step: TimeStep) -> Rows:
        return Rows.stack([step], self.seat)

    def act(self, step: TimeStep) -> tuple[Any, Extras]:
        """The environment's own action."""
        actions, extras = self.policy.act(self.state, self.rows(step))
        if is_discrete(self.spec.actions):
            return self.spec.actions.dtype.type(actions[0] + first_action(self.spec.actions)), extras
        return actions[0], extras

    def note_executed(self, action: np.ndarray) -> None:
        if PREVIOUS_ACTION in self.state.memory:
            self.state.memory[PREVIOUS_ACTION][self.seat] = action
