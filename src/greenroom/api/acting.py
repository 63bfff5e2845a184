"""One stream of a batched policy, stepped by hand."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from greenroom.core.actions import ActionMap
from greenroom.core.protocols import PREVIOUS_ACTION, Policy, PolicyState, perceive
from greenroom.core.rows import Extras, Rows, TimeStep
from greenroom.core.specs import EnvironmentSpec


class Choice(NamedTuple):
    own: Any  # the environment's own action
    action: np.ndarray  # as rows hold it
    extras: Extras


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

    @cached_property
    def actions(self) -> ActionMap:
        return ActionMap(self.spec.actions)

    @property
    def perceives(self) -> bool:
        """Most policies do not, and are spared a copy of each observation."""
        return hasattr(self.policy, "perceive")

    def perceive(self, step: TimeStep) -> Extras:
        """Once for each step, as it arrives."""
        return perceive(self.policy, self.state, self.rows(step)) if self.perceives else {}

    def act(self, step: TimeStep) -> Choice:
        actions, extras = self.policy.act(self.state, self.rows(step))
        return Choice(self.actions.to_environment(actions).astype(self.spec.actions.dtype)[0], actions[0], extras)

    def note_executed(self, action: np.ndarray) -> None:
        if PREVIOUS_ACTION in self.state.memory:
            self.state.memory[PREVIOUS_ACTION][self.seat] = action
