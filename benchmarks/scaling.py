"""How much faster 8 actors collect than one, where a step sleeps 10 ms and no limiter holds them back.

`make bench-scaling`, on an idle machine. The learner updates as fast as it can all the while.
"""

import statistics
import tempfile
import time

from sleepy import Sleepy

import greenroom as gr
from greenroom.runtime import device

SECONDS, REPEATS = 10, 5
QUIET = {"eval_episodes": 0, "video": False, "curves": False, "progress": False}


def rates(actors):
    """Steps and updates a second, once learning has begun."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"dir": folder, "actors": actors, "samples_per_insert": None, "min_replay_size": 100}
        with gr.DistributedProgram("dqn", Sleepy, **settings, **QUIET).start() as run:
            while not run.updates:
                time.sleep(0.1)
            marks = []
            for pause in (1, SECONDS):
                time.sleep(pause)
                steps = run.env_steps
                while run.env_steps == steps:  # a block has just arrived
                    time.sleep(0.01)
                marks.append((run.env_steps, run.updates, time.monotonic()))
    steps, updates, seconds = (end - start for start, end in zip(*marks, strict=True))
    return steps / seconds, updates / seconds


if __name__ == "__main__":
    print(device.fingerprint())
    pairs = [{actors: rates(actors) for actors in (1, 8)} for _ in range(REPEATS)]
    for actors in (1, 8):
        steps, updates = (statistics.median(pair[actors][i] for pair in pairs) for i in (0, 1))
        print(f"actors={actors}: {steps:.0f} steps/s, {updates:.0f} updates/s")
    ratios = [pair[8][0] / pair[1][0] for pair in pairs]
    print(f"ratio: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
