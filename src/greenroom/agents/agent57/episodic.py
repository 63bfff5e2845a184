"""Each environment's memory of its episode so far, and the reward for being unlike it (Badia et al. 2020)."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from greenroom.agents.agent57.config import Agent57Config
from greenroom.core import machine
from greenroom.core.errors import InputError

Array = Any  # of the `library` that comes with it: NumPy while acting, and torch in an export

_BLOCK = 100  # rows whose least distance is found together


def empty_memories(count: int, capacity: int, width: int) -> dict[str, np.ndarray]:
    rows = -(-capacity // _BLOCK) * _BLOCK
    if (needed := 4 * count * rows * (width + 1)) > machine.free_memory_bytes():
        raise InputError(f"{count} episodic memories would take {needed / 1e9:,.1f} GB. Lower episodic_capacity.")
    return {
        "embeddings": np.zeros((count, width, rows), np.float32),  # this way round, a search reads it fastest
        "squares": np.full((count, rows), np.inf, np.float32),  # of each embedding's norm; infinite where there is none
        "stored": np.zeros(count, np.int64),  # in this episode, those that were overwritten included
    }


class EpisodicMemories:
    """A view of those arrays, which it changes in place."""

    def __init__(self, arrays: Mapping[str, np.ndarray], capacity: int) -> None:
        self._embeddings, self._squares, self._stored = arrays["embeddings"], arrays["squares"], arrays["stored"]
        self._capacity = capacity

    def clear(self, streams: np.ndarray) -> None:
        self._squares[streams], self._stored[streams] = np.inf, 0

    def store(self, streams: np.ndarray, embeddings: np.ndarray) -> None:
        slots = self._stored[streams] % self._capacity
        self._embeddings[streams, :, slots], self._squares[streams, slots] = embeddings, np.square(embeddings).sum(1)
        self._stored[streams] += 1

    def nearest(self, streams: np.ndarray, embeddings: np.ndarray, count: int) -> np.ndarray:
        """Squared distances to each one's `count` nearest, [B, at most count]; infinite where there are fewer."""
        used = -(-max(1, min(int(self._stored.max()), self._capacity)) // _BLOCK) * _BLOCK
        queries = np.zeros((len(self._stored), 1, embeddings.shape[1]), np.float32)
        queries[streams, 0] = embeddings  # searching for every stream costs less than copying out some memories
        squares, stored = (
            torch.from_numpy(self._squares[:, None, :used]),
            torch.from_numpy(self._embeddings[..., :used]),
        )
        ranks = torch.baddbmm(squares, torch.from_numpy(queries), stored, alpha=-2)[:, 0]
        slots, rows = _least(ranks, count).numpy()[streams], streams[:, None]
        # That expansion is good for ranking, but its rounding error would make a repeated state look new.
        exact = np.square(self._embeddings[rows, :, slots] - embeddings[:, None]).sum(2)
        return np.where(np.isinf(self._squares[rows, slots]), np.inf, exact)


def _least(values: Tensor, count: int) -> Tensor:
    """Where each row's `count` least are. Only the `count` blocks with the least minima can hold them."""
    if values.shape[1] <= count * _BLOCK:
        return values.topk(min(count, values.shape[1]), largest=False, sorted=False).indices
    blocks = values.unflatten(1, (-1, _BLOCK)).amin(2).topk(count, largest=False, sorted=False).indices
    candidates = (blocks[..., None] * _BLOCK + torch.arange(_BLOCK)).flatten(1)
    return candidates.gather(1, values.gather(1, candidates).topk(count, largest=False, sorted=False).indices)


def episodic_reward(distances: Array, typical: Array, config: Agent57Config, library: Any = np) -> Array:
    """From squared distances [B, k], and their running mean [B]. An infinite one counts for nothing."""
    relative = (distances / typical.clip(1e-8)[:, None] - config.cluster_distance).clip(0)
    similarity = library.sqrt((config.kernel_epsilon / (relative + config.kernel_epsilon)).sum(1)) + 0.001
    return library.where(similarity > config.max_similarity, 0, 1 / similarity)
