"""Fills replay with real Pong steps, and measures its memory and the cost of sampling.

`make bench-replay`. Emulation takes most of the time; only the last few seconds need an idle machine.
"""

import argparse
import statistics
import time

import numpy as np
import psutil

import greenroom as gr
from greenroom.agents.definition import Budget
from greenroom.agents.dqn.agent import DQNAgent
from greenroom.envs.config import AtariConfig, EnvConfig
from greenroom.envs.source import EnvSource


def resident_gb():
    return psutil.Process().memory_info().rss / 1e9


def sample_ms(replay, rng):
    started = time.perf_counter()
    for _ in range(50):
        draw = replay.draw(32)
        replay.read(draw)
        replay.update_priorities(draw.ids, rng.random(32))
    return (time.perf_counter() - started) / 50 * 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capacity", type=int, default=1_000_000)
    capacity = parser.parse_args().capacity
    env = EnvSource.create("PongNoFrameskip-v4", EnvConfig(), AtariConfig()).batched(seed=0, role="actor")
    rng, rows = np.random.default_rng(0), env.reset(0)

    def make(size, prioritized):
        config = gr.DQNConfig(max_replay_size=size, min_replay_size=1, n_step=1, prioritized=prioritized)
        return (
            DQNAgent(env.spec, config, Budget(steps=None, num_envs=env.num_streams), {}).replay_design().build(seed=0)
        )

    def collect(replays, until_steps):
        nonlocal rows
        while replays[0].limiter.steps < until_steps:
            actions = rng.integers(env.spec.actions.num_values, size=env.num_streams)
            for replay in replays:
                replay.add(rows, actions, {})
            rows = env.step(actions)

    empty = resident_gb()
    large = make(capacity, prioritized=True)
    for share in (0.5, 1.0, 1.1, 1.2, 1.3):
        collect([large], share * capacity)
        print(
            f"{large.limiter.steps:,} steps in, {large.size:,} held: {large.nbytes / 1e9:.3f} GB by replay's count, "
            f"{resident_gb() - empty:.3f} GB more resident memory",
            flush=True,
        )

    state = large.state_dict()
    for prioritized in (False, True):
        pair = [make(size, prioritized) for size in (capacity, capacity // 10)]
        for replay in pair:  # each keeps the newest steps that fit
            replay.load_state_dict(state | {"design": replay.state_dict()["design"]})
        times = [[sample_ms(replay, rng) for replay in pair] for _ in range(15)]
        ratios = [big / small for big, small in times]
        big, small = map(statistics.median, zip(*times, strict=True))
        print(
            f"{'prioritized' if prioritized else 'uniform'} batch of 32: {big:.2f} ms from {pair[0].size:,} steps, "
            f"{small:.2f} ms from {pair[1].size:,}; ratio {statistics.median(ratios):.2f} "
            f"({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()
