"""The cores, memory and display that this process may really use."""

import contextlib
import ctypes
import gc
import math
import os
import platform
import signal
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def _cgroup_numbers(name: str) -> list[int]:
    """A container's limit; empty where there is none."""
    path = _CGROUP / name
    words = path.read_text().split() if path.exists() else []
    return [] if "max" in words else [int(word) for word in words]


def _at_most(variable: str, count: int) -> int:
    value = os.environ.get(variable, "")
    return max(1, min(count, int(value))) if value.isdigit() else count


def allotted_cores() -> int:
    """For the whole job."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    if quota := _cgroup_numbers("cpu.max"):
        limits.append(math.ceil(quota[0] / quota[1]))
    return _at_most("SLURM_CPUS_PER_TASK", min(limits))


def usable_cores(allotted: int | None = None) -> int:
    """For one process's threads."""
    return _at_most("OMP_NUM_THREADS", allotted or allotted_cores())


@contextlib.contextmanager
def variables(values: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables for a block."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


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


@contextlib.contextmanager
def loading_for_good() -> Iterator[None]:
    """What the block makes is never collected. Walking PyTorch's objects would slow both start and exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def adopt_orphans() -> None:
    _prctl(36, 1)  # PR_SET_CHILD_SUBREAPER


def end_with_parent() -> None:
    _prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG


@contextlib.contextmanager
def leaving_no_children() -> Iterator[None]:
    """Terminates the processes that a block started and left running."""
    before = set(psutil.Process().children(recursive=True))
    try:
        yield
    finally:
        for process in set(psutil.Process().children(recursive=True)) - before:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()


def free_memory_bytes() -> int:
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(cap - used for cap in _cgroup_numbers("memory.max"))])
