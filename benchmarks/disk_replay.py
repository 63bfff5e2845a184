"""Windows of 80 steps from Atari trajectories on disk, beside compressed npz files. `make bench-disk`."""

import multiprocessing
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from greenroom.core import machine
from greenroom.envs.config import AtariConfig, EnvConfig
from greenroom.envs.source import EnvSource
from greenroom.replay import DiskOptions, RateLimiter, ReplayDesign, Uniform, Windows
from greenroom.replay.base import Draw
from greenroom.replay.disk.trajectories import END, START

GAMES = "Pong Boxing Breakout Gopher MsPacman ChopperCommand CrazyClimber BattleZone Qbert Seaquest"
LENGTH, BATCH, STEPS_PER_GAME = 80, 24, 2_500


def build(spec, folder):
    limiter = RateLimiter(min_size=1, samples_per_insert=1, batch_size=BATCH)
    disk, windows = DiskOptions(folder=folder, file_steps=1), Windows(steps=LENGTH, period=20, slides=True)
    return ReplayDesign(
        spec=spec, capacity=10**9, windows=windows, selector=Uniform(), limiter=limiter, disk=disk
    ).build(0)


def collect(folder):
    """Random play, with a trajectory in each file. Returns the spec."""
    ids, rng = [f"ALE/{game}-v5" for game in GAMES.split()], np.random.default_rng(0)
    env = EnvSource.create(ids, EnvConfig(num_envs=10), AtariConfig(atari_protocol="amago")).batched(
        seed=0, role="actor"
    )
    replay, rows = build(env.spec, folder), env.reset(0)
    for _ in range(STEPS_PER_GAME):
        replay.add(rows, actions := rng.integers(18, size=10), {})
        rows = env.step(actions)
    return env.spec


def write_npz(spec, ours, theirs):
    """The same trajectories, in the original's layout."""
    catalog, lengths = (replay := build(spec, ours))._catalog, []
    for number, name in enumerate(catalog.names):
        [segment] = catalog.open(name).segments
        lengths.append(steps := int(segment[END] - segment[START] - 1))
        whole = replay.read(
            Draw(catalog.edges[[number]] * LENGTH, None), windows=Windows(steps=steps, period=20, slides=True)
        )
        actions = np.eye(18, dtype=np.float32)[whole.action[0]]
        columns = {"image": whole.observation[0], "rl2s": np.c_[whole.reward[0], actions], "actions": actions[:-1]}
        columns |= {"time_idxs": whole.extras["position"][0], "rews": whole.reward[0, 1:], "dones": whole.last[0, 1:]}
        np.savez_compressed(theirs / f"{number}.npz", **columns)
    return statistics.fmean(lengths)


def npz_windows(paths, rng):
    """They are neither padded nor stacked, which ours are."""
    for path in rng.choice(paths, BATCH):
        with np.load(path) as file:
            arrays = dict(file)
        start = rng.integers(max(1, len(arrays["rews"]) - LENGTH + 1))
        yield {name: each[start : start + LENGTH + 1] for name, each in arrays.items()}


def seconds(function, repeats):
    started = time.perf_counter()
    for _ in range(repeats):
        function()
    return (time.perf_counter() - started) / repeats


def resident(spec, folder):
    machine.keep_freed_memory()
    replay = build(spec, folder)
    took, held = seconds(lambda: replay.sample(BATCH), 100), psutil.Process().memory_info().rss
    print(
        f"{replay.size:,} steps, {replay.nbytes / 1e9:.2f} GB on disk: {held / 1e6:.0f} MB "
        f"resident after 100 batches of {1000 * took:.0f} ms."
    )


def main():
    machine.keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        ours, theirs = Path(scratch, "ours"), Path(scratch)
        spec, rng = collect(ours), np.random.default_rng(0)
        print(f"Trajectories have {write_npz(spec, ours, theirs):.0f} steps on average.")
        replay, paths = build(spec, ours), list(theirs.glob("*.npz"))

        def sample():
            replay._catalog.open.cache_clear()  # as in a buffer of many thousand files
            replay.sample(BATCH)

        pairs = [(seconds(sample, 10), seconds(lambda: list(npz_windows(paths, rng)), 2)) for _ in range(9)]
        ratios, (fast, slow) = sorted(b / a for a, b in pairs), np.median(pairs, 0) * 1000
        print(
            f"A batch of {BATCH}: {fast:.1f} ms, and {slow:.0f} ms from npz: "
            f"{ratios[4]:.1f}x ({ratios[0]:.1f} to {ratios[-1]:.1f})."
        )
        print(
            f"On disk: {replay.nbytes / 1e6:.0f} MB, "
            f"and {sum(each.stat().st_size for each in paths) / 1e6:.0f} MB as npz."
        )
        originals = list((ours / "fifo").iterdir())
        for copies in (range(1, 4), range(4, 40)):
            for path in originals:
                for copy in copies:
                    shutil.copyfile(path, path.with_stem(f"{path.stem}-{copy}"))
            (process := multiprocessing.get_context("spawn").Process(target=resident, args=(spec, ours))).start()
            process.join()


if __name__ == "__main__":
    main()
