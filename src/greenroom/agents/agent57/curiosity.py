"""An actor's intrinsic reward: episodic novelty, scaled by lifelong novelty."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from greenroom.agents.agent57.config import Agent57Config
from greenroom.agents.agent57.episodic import Array, EpisodicMemories, empty_memories, episodic_reward
from greenroom.agents.agent57.networks import Agent57Network
from greenroom.core import nest
from greenroom.core.nest import Nest
from greenroom.core.rows import Rows

DISTANCE, DISTANCES_SEEN, ERROR_MEAN, ERROR_VARIANCE = range(4)  # the columns of a stream's running statistics

_RATE, _LEAST_VARIANCE = 0.001, 1e-12
_MOST_PINNED = 3


def modulator(statistics: Array, error: Array, library: Any = np) -> Array:
    """Updates the running mean and variance in place, and gives alpha before clipping."""
    surprise = error - statistics[:, ERROR_MEAN]
    statistics[:, ERROR_VARIANCE] = (1 - _RATE) * (statistics[:, ERROR_VARIANCE] + _RATE * surprise**2)
    statistics[:, ERROR_MEAN] += _RATE * surprise
    return 1 + (error - statistics[:, ERROR_MEAN]) / library.sqrt(statistics[:, ERROR_VARIANCE].clip(_LEAST_VARIANCE))


def note_distances(statistics: Array, distances: Array, library: Any = np) -> None:
    found = library.isfinite(distances)
    statistics[:, DISTANCES_SEEN] += found.sum(1)
    excess = library.where(found, distances - statistics[:, DISTANCE, None], 0).sum(1)
    statistics[:, DISTANCE] += excess / statistics[:, DISTANCES_SEEN].clip(1)


class Curiosity:
    """With `pin`, an episode keeps the embedding that it began with, so that its memory stays comparable.

    Streams share a few pinned versions, each of which takes one batched pass.
    """

    def __init__(self, network: Agent57Network, config: Agent57Config, *, pin: bool) -> None:
        self._network, self._config, self._pin = network, config, pin and config.learned_embedding
        self._copies: dict[
            int, tuple[dict[str, Tensor], nn.Module]
        ] = {}  # by version: its weights, and a module of them

    def initial_memory(self, num_streams: int) -> dict[str, Any]:
        if not self._config.episodic_novelty:
            return {}
        memories = empty_memories(num_streams, self._config.episodic_capacity, self._config.embedding_size)
        return memories | {"versions": np.full(num_streams, -1), "pinned": {}}

    def reward(
        self, memory: dict[str, Any], statistics: np.ndarray, rows: Rows, encoded: Nest
    ) -> tuple[np.ndarray, ...]:
        """For arriving at each row, and the clipped alpha. `statistics` are the rows' own, and are updated."""
        config, arrived = self._config, ~rows.first
        alpha = np.ones(len(arrived))
        if config.lifelong_novelty:
            error, own = self._network.distillation_error(encoded).numpy(force=True), statistics[arrived]
            alpha[arrived] = modulator(own, error[arrived]).clip(1, config.max_modulator)
            statistics[arrived] = own
        if not config.episodic_novelty:
            return alpha - 1, alpha  # a floor of 1 would pay for staying alive
        memories = EpisodicMemories(memory, config.episodic_capacity)
        memories.clear(rows.stream[rows.first])
        embeddings = self._embed(memory, rows, encoded)
        distances = memories.nearest(rows.stream, embeddings, config.num_neighbours)
        memories.store(rows.stream, embeddings)
        note_distances(statistics, distances)
        return np.where(arrived, episodic_reward(distances, statistics[:, DISTANCE], config) * alpha, 0), alpha

    def _embed(self, memory: dict[str, Any], rows: Rows, encoded: Nest) -> np.ndarray:
        if not self._pin:
            return self._network.embedding(encoded).numpy(force=True)
        if rows.first.any() or not memory["pinned"]:
            self._pin_newest(memory, rows.stream[rows.first])
        versions = memory["versions"][rows.stream]
        embeddings = np.empty((len(versions), self._config.embedding_size), np.float32)
        for version, weights in memory["pinned"].items():
            if (where := versions == version).any():
                some = encoded if where.all() else nest.apply(lambda leaf, where=where: leaf[where], encoded)
                embeddings[where] = self._module(version, weights)(some).numpy(force=True)
        return embeddings

    def _pin_newest(self, memory: dict[str, Any], streams: np.ndarray) -> None:
        versions, newest = memory["versions"], self._network.version
        versions[streams] = -1
        memory["pinned"] = pinned = {each: weights for each, weights in memory["pinned"].items() if each in versions}
        if newest not in pinned and len(pinned) < _MOST_PINNED:
            pinned[newest] = {name: each.clone() for name, each in self._network.embedding.state_dict().items()}
        versions[versions < 0] = max(pinned)
        self._copies = {version: each for version, each in self._copies.items() if version in pinned}

    def _module(self, version: int, weights: dict[str, Tensor]) -> nn.Module:
        if version not in self._copies or self._copies[version][0] is not weights:
            with torch.inference_mode(False):
                module = copy.deepcopy(self._network.embedding)
            module.load_state_dict(weights)
            self._copies[version] = weights, module
        return self._copies[version][1]
