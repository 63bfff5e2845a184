"""Choosing actions from their values."""

import numpy as np


def linear(start: float, end: float, progress: int, duration: int) -> float:
    return end if progress >= duration else start + (end - start) * progress / duration


def pick(allowed: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One of each row's allowed actions, all equally likely. [B, A] bool -> [B]."""
    return np.where(allowed, rng.random(allowed.shape), -1.0).argmax(1)


def epsilon_greedy(q: np.ndarray, legal: np.ndarray | None, epsilon: float, rng: np.random.Generator) -> np.ndarray:
    """Any legal action with probability epsilon, or else one of the best legal ones. [B, A] -> [B]."""
    if legal is not None:
        q = np.where(legal, q, -np.inf)
    if epsilon == 0:  # no draw, so that a greedy policy is a function of its input
        return q.argmax(1)
    allowed = (q == q.max(1, keepdims=True)) | (rng.random((len(q), 1)) < epsilon)
    return pick(allowed if legal is None else allowed & legal, rng)
