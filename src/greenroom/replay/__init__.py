"""Replay: storage, a selector and a rate limiter, composed by `Replay`."""

from greenroom.replay.base import BaseReplay
from greenroom.replay.design import ReplayDesign
from greenroom.replay.disk.replay import DiskOptions, DiskReplay
from greenroom.replay.layout import POSITION, STATE, Windows
from greenroom.replay.limiter import QueueLimiter, RateLimiter
from greenroom.replay.mixed import MixedReplay
from greenroom.replay.replay import Replay
from greenroom.replay.selectors import ConsumeOnce, Prioritized, Uniform

__all__ = [
    "POSITION",
    "STATE",
    "BaseReplay",
    "ConsumeOnce",
    "DiskOptions",
    "DiskReplay",
    "MixedReplay",
    "Prioritized",
    "QueueLimiter",
    "RateLimiter",
    "Replay",
    "ReplayDesign",
    "Uniform",
    "Windows",
]
