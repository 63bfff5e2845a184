"""One stream of a batched policy, stepped by hand."""

from typing import Any

import numpy as np

from greenroom.core.protocols import Policy, PolicyState
from greenroom.core.rows import Extras, Rows
from greenroom.core.specs import EnvironmentSpec, first_action, is_discrete


class Stream:
    def __init__(self, policy: Policy, spec: EnvironmentSpec, seed: int | None) -> None:
        self.policy = policy
        self.state = PolicyState(np.random.default_rng(seed), policy.initial_memory(1))
        self._spec = spec

    def act(self, rows: Rows) -> tuple[Any, Extras]:
        """The environment's own action for this one row."""
        actions, extras = self.policy.act(self.state, rows)
        if is_discrete(self._spec.actions):
            return self._spec.actions.dtype.type(actions[0] + first_action(self._spec.actions)), extras
        return actions[0], extras
