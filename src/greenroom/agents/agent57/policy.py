"""Picks a mixture for each episode, measures each observation's novelty, and acts on the mixture's values."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from greenroom.agents.agent57.config import Agent57Config
from greenroom.agents.agent57.curiosity import Curiosity
from greenroom.agents.agent57.networks import INTRINSIC_REWARD, MIXTURE, STATISTICS, Agent57Network
from greenroom.agents.bandit import Bandit, empty_windows
from greenroom.agents.definition import Mode
from greenroom.agents.exploration import pick
from greenroom.agents.recurrent import SequencePolicy
from greenroom.core.protocols import LASTING, PolicyState, Record
from greenroom.core.rows import Extras, Rows
from greenroom.losses.policy import epsilon_greedy_probabilities
from greenroom.losses.value import greedy
from greenroom.networks.inputs import to_tensors

EPSILON, GREEDY = "epsilon", "greedy"  # the extras that give any action's probability


class Agent57Policy(SequencePolicy):
    """Outside training a stream keeps its mixture: the next of `trials`, or else the evaluator's best."""

    def __init__(
        self, network: Agent57Network, config: Agent57Config, mode: Mode, trials: Iterator[int] | None = None
    ) -> None:
        super().__init__(network.values)
        self._whole, self._config, self._mode, self._trials = network, config, mode, trials
        self._curiosity = Curiosity(network, config, pin=mode == "train")

    def initial_memory(self, num_streams: int) -> dict[str, Any]:
        config, numbers = self._config, np.arange(num_streams)
        memory: dict[str, Any] = super().initial_memory(num_streams) | {
            INTRINSIC_REWARD: np.zeros(num_streams, np.float32),
            "curiosity": self._curiosity.initial_memory(num_streams),
            LASTING: {STATISTICS: np.tile([0.0, 0, 0, 1], (num_streams, 1))},
        }
        if self._mode != "train":
            mixtures = [next(self._trials, 0) if self._trials else 0 for _ in numbers]
            return memory | {MIXTURE: np.array(mixtures)}
        memory[LASTING] |= empty_windows(num_streams, config.bandit_window)
        return memory | {
            MIXTURE: numbers % config.num_mixtures,
            "rungs": np.linspace(0, 1, num_streams),
            "returns": np.zeros(num_streams),
            "numbers": numbers,
            # Without a bandit, too few environments to give each mixture one take them in turn.
            "strides": np.full(num_streams, num_streams if num_streams < config.num_mixtures else 0),
        }

    @torch.inference_mode()
    def perceive(self, state: PolicyState, rows: Rows) -> Extras:
        memory, network, streams = state.memory, self._whole, rows.stream
        if self._mode == "train":
            self._steer(state, rows)
        elif rows.first.any():
            memory[LASTING][STATISTICS][streams[rows.first]] = network.statistics.numpy(force=True)
            if self._trials is None:
                memory[MIXTURE][streams[rows.first]] = int(network.evaluator.get_buffer(MIXTURE))
        encoded = network.values.inputs.forward(to_tensors(rows.observation, network.statistics.device))
        statistics = memory[LASTING][STATISTICS][streams]
        reward, alpha = self._curiosity.reward(memory["curiosity"], statistics, rows, encoded)
        memory[LASTING][STATISTICS][streams], memory[INTRINSIC_REWARD][streams] = statistics, reward
        is_eval = np.full(len(streams), self._mode != "train" and self._trials is None)
        return self._context(state, rows) | {"alpha": alpha, "is_eval": is_eval}

    def _steer(self, state: PolicyState, rows: Rows) -> None:
        """Credits each episode that ends to its mixture, and picks one for each that begins."""
        config, memory = self._config, state.memory
        memory["returns"][rows.stream] = np.where(rows.first, 0, memory["returns"][rows.stream] + rows.reward)
        for stream in rows.stream[rows.last]:
            Bandit(memory[LASTING], stream, config.num_mixtures).credit(
                memory[MIXTURE][stream], memory["returns"][stream]
            )
        for stream in rows.stream[rows.first]:
            bandit, number = Bandit(memory[LASTING], stream, config.num_mixtures), memory["numbers"][stream]
            if config.bandit:
                arm = bandit.choose(state.rng, epsilon=config.bandit_epsilon, bonus=config.bandit_bonus, start=number)
            else:
                arm = (number + bandit.played * memory["strides"][stream]) % config.num_mixtures
            memory[MIXTURE][stream] = arm

    def _epsilon(self, state: PolicyState) -> np.ndarray:
        config = self._config
        if self._mode == "train":
            return config.base_epsilon ** (1 + config.epsilon_spread * state.memory["rungs"])
        return np.full(len(state.memory[MIXTURE]), config.eval_epsilon if self._mode == "evaluate" else 0.0)

    def _context(self, state: PolicyState, rows: Rows) -> Extras:
        return {name: state.memory[name][rows.stream] for name in (MIXTURE, INTRINSIC_REWARD)}

    def _choose(self, state: PolicyState, rows: Rows, output: Tensor) -> tuple[np.ndarray, Extras]:
        extras = self._context(state, rows) | {EPSILON: self._epsilon(state)[rows.stream].astype(np.float32)}
        q = self._whole.values.combine(output, to_tensors(extras[MIXTURE], output.device)).cpu()
        legal = np.ones(q.shape, bool) if rows.legal is None else rows.legal
        best = greedy(q, torch.from_numpy(legal))
        actions = extras[GREEDY] = best.numpy()
        if self._mode != "deploy":
            actions = np.where(state.rng.random(len(q)) < extras[EPSILON], pick(legal, state.rng), actions)
        chances = epsilon_greedy_probabilities(
            best=best, epsilon=torch.from_numpy(extras[EPSILON]), legal=torch.from_numpy(legal)
        )
        extras["mu"] = chances.numpy()[np.arange(len(q)), actions]
        extras[STATISTICS] = state.memory[LASTING][STATISTICS][rows.stream].astype(np.float32)
        return actions, extras

    def metrics(self, state: PolicyState, stream: int | None) -> Record:
        streams = slice(None) if stream is None else stream
        columns = {EPSILON: self._epsilon(state), MIXTURE: state.memory[MIXTURE]}
        return {name: np.mean(values[streams]).item() for name, values in columns.items()}
