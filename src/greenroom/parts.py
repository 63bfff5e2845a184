"""The parts that an agent of your own is built from. docs/own-agent.md describes them."""

from greenroom.core.settings import Count, Settings, setting
from greenroom.replay import ConsumeOnce, Prioritized, QueueLimiter, RateLimiter, ReplayDesign, Uniform, Windows

__all__ = [
    "ConsumeOnce",
    "Count",
    "Prioritized",
    "QueueLimiter",
    "RateLimiter",
    "ReplayDesign",
    "Settings",
    "Uniform",
    "Windows",
    "setting",
]
