"""Replay: storage, a selector and a rate limiter, composed by `Replay`."""

from greenroom.replay.design import ReplayDesign
from greenroom.replay.layout import STATE, Windows
from greenroom.replay.limiter import QueueLimiter, RateLimiter
from greenroom.replay.mixed import MixedReplay
from greenroom.replay.replay import Replay
from greenroom.replay.selectors import ConsumeOnce, Prioritized, Uniform

__all__ = [
    "STATE",
    "ConsumeOnce",
    "MixedReplay",
    "Prioritized",
    "QueueLimiter",
    "RateLimiter",
    "Replay",
    "ReplayDesign",
    "Uniform",
    "Windows",
]
