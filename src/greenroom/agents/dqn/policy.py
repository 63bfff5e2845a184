"""Acts on the network's values."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from greenroom.agents.definition import Mode
from greenroom.agents.dqn.config import DQNConfig
from greenroom.agents.dqn.networks import QNetwork
from greenroom.agents.exploration import epsilon_greedy, linear
from greenroom.core.errors import InputError
from greenroom.core.protocols import PolicyState, Record
from greenroom.core.rows import Extras, Rows
from greenroom.networks.inputs import to_tensors
from greenroom.networks.noisy import set_noise

Exploration = Callable[[np.ndarray, np.ndarray, int, np.random.Generator], Any]
"""(values [B, A], legal [B, A], env_steps, rng) -> actions [B]"""


class DQNPolicy:
    def __init__(self, network: QNetwork, config: DQNConfig, *, mode: Mode, exploration: Exploration | None) -> None:
        self._network = network
        self._config = config
        self._mode = mode
        self._exploration = exploration if mode == "train" else None

    def initial_memory(self, num_streams: int) -> dict[str, Any]:
        return {}

    def _epsilon(self, state: PolicyState) -> float:
        config = self._config
        if self._mode != "train":
            return config.eval_epsilon if self._mode == "evaluate" else 0.0
        return linear(config.epsilon_start, config.epsilon_end, state.env_steps, config.epsilon_decay_steps)

    def values(self, rows: Rows, noise: np.random.Generator | None = None) -> np.ndarray:
        network = self._network
        set_noise(network.noisy_layers, noise)
        with torch.inference_mode():
            encoded = network.inputs.forward(to_tensors(rows.observation, network.device))
            return network.values(network.forward(encoded)).numpy(force=True)

    def act(self, state: PolicyState, rows: Rows) -> tuple[np.ndarray, Extras]:
        q = self.values(rows, state.rng if self._mode == "train" else None)
        if self._exploration is None:
            return epsilon_greedy(q, rows.legal, self._epsilon(state), state.rng), {}
        legal = np.ones(q.shape, bool) if rows.legal is None else rows.legal
        actions = np.asarray(self._exploration(q, legal, state.env_steps, state.rng))
        chosen = np.arange(q.shape[1]) == actions.reshape(-1, 1)
        if actions.shape != rows.last.shape or not ((chosen & legal).any(1) | rows.last).all():
            raise InputError(f"exploration must return one legal action for each of {len(q)} rows: {actions}")
        return actions.astype(np.int64), {}

    def metrics(self, state: PolicyState) -> Record:
        return {} if self._exploration else {"epsilon": self._epsilon(state)}
