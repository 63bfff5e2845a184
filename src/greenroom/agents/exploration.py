"""Choosing actions from their values."""

from collections.abc import Callable
from typing import Any

import numpy as np

from greenroom.agents.definition import Mode
from greenroom.agents.settings import EpsilonSettings
from greenroom.core.errors import InputError
from greenroom.core.protocols import PolicyState, Record
from greenroom.core.rows import Rows

Exploration = Callable[[np.ndarray, np.ndarray, int, np.random.Generator], Any]
"""(values [B, A], legal [B, A], env_steps, rng) -> actions [B]"""

_FINAL = "final_epsilon"
_PER_EPISODE = np.logspace(-1, -3, 256)


def linear(start: Any, end: Any, progress: int, duration: int) -> Any:
    return end if progress >= duration else start + (end - start) * progress / duration


def ladder(count: int) -> np.ndarray:
    """Ape-X's epsilons (Horgan et al. 2018), for two or more environments."""
    return 0.4 ** np.linspace(1, 8, count)


def pick(allowed: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One of each row's allowed actions, all equally likely. [B, A] bool -> [B]."""
    return np.where(allowed, rng.random(allowed.shape), -1.0).argmax(1)


def epsilon_greedy(q: np.ndarray, legal: np.ndarray | None, epsilon: Any, rng: np.random.Generator) -> np.ndarray:
    """Any legal action with probability epsilon, one number or [B], or else a best legal one. [B, A] -> [B]."""
    if legal is not None:
        q = np.where(legal, q, -np.inf)
    if not isinstance(epsilon, np.ndarray) and epsilon == 0:  # no draw: a greedy policy is a function of its input
        return q.argmax(1)
    allowed = (q == q.max(1, keepdims=True)) | (rng.random(len(q)) < epsilon)[:, None]
    return pick(allowed if legal is None else allowed & legal, rng)


class Explorer:
    """Epsilon-greedy as the settings say. In training, the user's `custom` rule takes its place."""

    def __init__(self, config: EpsilonSettings, mode: Mode, players: int, custom: Exploration | None) -> None:
        self._config, self._mode, self._players = config, mode, players
        self._custom = custom if mode == "train" else None

    def initial_memory(self, num_streams: int) -> dict[str, Any]:
        kind, envs = self._config.epsilon_mode, num_streams // self._players
        if self._mode != "train" or kind == "shared" or (kind == "ladder" and envs < 2):
            return {}
        return {_FINAL: ladder(envs).repeat(self._players) if kind == "ladder" else np.full(num_streams, 0.1)}

    def _epsilon(self, state: PolicyState, streams: Any) -> Any:
        config = self._config
        if self._mode != "train":
            return config.eval_epsilon if self._mode == "evaluate" else 0.0
        final = state.memory[_FINAL][streams] if _FINAL in state.memory else config.epsilon_end
        return linear(config.epsilon_start, final, state.env_steps, config.epsilon_decay_steps)

    def choose(self, state: PolicyState, rows: Rows, q: np.ndarray) -> np.ndarray:
        if self._custom is None:
            if self._config.epsilon_mode == "episode" and self._mode == "train" and rows.first.any():
                state.memory[_FINAL][rows.stream[rows.first]] = state.rng.choice(_PER_EPISODE, rows.first.sum())
            return epsilon_greedy(q, rows.legal, self._epsilon(state, rows.stream), state.rng)
        legal = np.ones(q.shape, bool) if rows.legal is None else rows.legal | rows.last[:, None]
        actions = np.asarray(self._custom(q, legal, state.env_steps, state.rng))
        chosen = np.arange(q.shape[1]) == actions.reshape(-1, 1)
        if actions.shape != rows.last.shape or not (chosen & legal).any(1).all():
            raise InputError(f"exploration must return one legal action for each of {len(q)} rows: {actions}")
        return actions.astype(np.int64)

    def metrics(self, state: PolicyState, stream: int | None) -> Record:
        streams = slice(None) if stream is None else stream
        return {} if self._custom else {"epsilon": float(np.mean(self._epsilon(state, streams)))}
