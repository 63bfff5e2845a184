"""Draws actions from the network's Gaussian in training, and takes its mean otherwise."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from greenroom.agents.dmpo.networks import PolicyNetwork
from greenroom.agents.exportable import Row, State
from greenroom.core import nest
from greenroom.core.errors import Diverged, InputError
from greenroom.core.nest import Nest
from greenroom.core.protocols import PolicyState, Record
from greenroom.core.rows import Extras, Rows
from greenroom.networks.inputs import to_tensors

Exploration = Callable[[np.ndarray, np.ndarray, int, np.random.Generator], Any]
"""(mean [B, D], std [B, D], env_steps, rng) -> canonical actions [B, D]"""

_QUEUE = "delayed_actions"


def sample(mean: np.ndarray, std: np.ndarray, env_steps: int, rng: np.random.Generator) -> np.ndarray:
    return mean + std * rng.standard_normal(mean.shape, np.float32)


class DMPOPolicy:
    reads_reward = False

    def __init__(
        self,
        network: PolicyNetwork,
        action_shape: tuple[int, ...],
        *,
        delay: int,
        exploration: Exploration | None = None,
        callback: Callable[[Nest], Nest] | None = None,
    ) -> None:
        self._network, self._shape, self._delay = network, action_shape, delay
        self._exploration, self._callback = exploration, callback

    def initial_memory(self, num_streams: int) -> dict[str, Any]:
        shape = (num_streams, self._delay, self._network.num_actions)
        return {_QUEUE: np.zeros(shape, np.float32)} if self._delay else {}

    def act(self, state: PolicyState, rows: Rows) -> tuple[np.ndarray, Extras]:
        observation = rows.observation
        if self._callback is not None:
            if (changed := self._callback(nest.apply(np.copy, observation))) is None:
                raise InputError("observation_callback must return the observations.")
            observation = nest.apply(np.array, changed)
        with torch.inference_mode():
            mean, std = self._network.forward(to_tensors(observation, self._network.device))
        actions = mean.numpy(force=True)
        if not np.isfinite(actions).all():
            raise Diverged("the policy's mean")
        if self._exploration is not None:
            drawn = self._exploration(actions, std.numpy(force=True), state.env_steps, state.rng)
            actions = np.asarray(drawn, np.float32)
            if actions.shape != mean.shape or not np.isfinite(actions).all():
                raise InputError(f"exploration must return finite actions of shape {list(mean.shape)}: {actions}")
        if self._delay:
            waiting = np.where(rows.first[:, None, None], np.float32(0), state.memory[_QUEUE][rows.stream])
            state.memory[_QUEUE][rows.stream] = np.concatenate([waiting[:, 1:], actions[:, None]], 1)
            actions = waiting[:, 0]
        return actions.reshape(len(actions), *self._shape), {}

    def metrics(self, state: PolicyState, stream: int | None) -> Record:
        return {}


class ExportableDMPO(torch.nn.Module):
    def __init__(self, network: PolicyNetwork, *, delay: int) -> None:
        super().__init__()
        self.network, self._delay = network, delay

    def initial_state(self) -> State:
        return {_QUEUE: torch.zeros(1, self._delay, self.network.num_actions)} if self._delay else {}

    def forward(self, row: Row, state: State) -> tuple[torch.Tensor, State]:
        mean = self.network.forward(row.observation).mean
        if not self._delay:
            return mean, state
        waiting = torch.cat([state[_QUEUE], mean[:, None]], 1)
        return waiting[:, 0], {_QUEUE: waiting[:, 1:]}
