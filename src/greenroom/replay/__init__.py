"""Replay: storage, a selector and a rate limiter, composed by `Replay`."""

from greenroom.replay.limiter import RateLimiter
from greenroom.replay.replay import Replay
from greenroom.replay.selectors import Prioritized, Uniform

__all__ = ["Prioritized", "RateLimiter", "Replay", "Uniform"]
