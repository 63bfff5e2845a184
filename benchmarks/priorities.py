"""Prints the rate at which a prioritized replay of a million transitions gives 256 and takes their new priorities.

`bench.py` runs this with `ours` in Greenroom's environment, and with `cpprb` in the peers'.
"""

import sys
import time

import numpy as np

SIZE, BATCH, STREAMS, ALPHA, BETA = 1_000_000, 256, 1_000, 0.6, 0.4
rng = np.random.default_rng(0)


def observations(count):
    return rng.random((count, 4), np.float32)


def ours():
    from dm_env import specs

    from greenroom.core.rows import Rows
    from greenroom.core.specs import environment_spec
    from greenroom.replay import Prioritized, RateLimiter, ReplayDesign, Windows

    replay = ReplayDesign(
        spec=environment_spec(specs.Array((4,), np.float32), specs.DiscreteArray(2, np.int64)),
        capacity=SIZE,
        windows=Windows(steps=1),
        selector=Prioritized(ALPHA),
        limiter=RateLimiter(min_size=1, samples_per_insert=1, batch_size=BATCH),
    ).build(0)
    for tick in range(SIZE // STREAMS + 10):
        first, last = (np.full(STREAMS, tick % 200 == step) for step in (0, 199))
        columns = {"observation": observations(STREAMS), "reward": np.ones(STREAMS), "discount": 1.0 - last}
        replay.add(Rows(stream=np.arange(STREAMS), first=first, last=last, **columns), np.zeros(STREAMS, int), {})

    def sample():
        ids, batch = replay.sample(BATCH)
        weights = batch.probability**-BETA  # a learner does this, and cpprb does it here
        weights /= weights.max()
        return ids

    return sample, replay.update_priorities


def cpprb():
    from cpprb import PrioritizedReplayBuffer

    fields = {"obs": {"shape": 4}, "act": {"dtype": np.int64}, "rew": {}, "next_obs": {"shape": 4}, "done": {}}
    replay, ones = PrioritizedReplayBuffer(SIZE, fields, alpha=ALPHA), np.ones(STREAMS)
    for _ in range(SIZE // STREAMS):
        replay.add(obs=observations(STREAMS), act=ones, rew=ones, next_obs=observations(STREAMS), done=0 * ones)
    return lambda: replay.sample(BATCH, BETA)["indexes"], replay.update_priorities


sample, update = {"ours": ours, "cpprb": cpprb}[sys.argv[1]]()
for count in (500, 3_000):  # the first warms up
    priorities, started = rng.random((count, BATCH), np.float32), time.perf_counter()
    for each in priorities:
        update(sample(), each)
print(count / (time.perf_counter() - started))
