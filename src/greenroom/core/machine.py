"""The cores, memory and display that this process may really use."""

import ctypes
import math
import os
import platform
import sys
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def _cgroup_numbers(name: str) -> list[int]:
    """A container's limit; empty where there is none."""
    path = _CGROUP / name
    words = path.read_text().split() if path.exists() else []
    return [] if "max" in words else [int(word) for word in words]


def usable_cores() -> int:
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    if quota := _cgroup_numbers("cpu.max"):
        limits.append(math.ceil(quota[0] / quota[1]))
    for variable in ("SLURM_CPUS_PER_TASK", "OMP_NUM_THREADS"):
        if (value := os.environ.get(variable, "")).isdigit():
            limits.append(int(value))
    return max(1, min(limits))


def has_display() -> bool:
    if driver := os.environ.get("SDL_VIDEODRIVER"):
        return driver != "offscreen"
    return sys.platform != "linux" or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def keep_freed_memory() -> None:
    """Has glibc keep up to 256 MB that was freed. Giving it back costs a page fault per 4 kB of every image batch."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 256 << 20)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


def free_memory_bytes() -> int:
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(cap - used for cap in _cgroup_numbers("memory.max"))])
