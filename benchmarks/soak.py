"""Trains DQN for 20 minutes while an actor is killed every 30 seconds, and watches counters and memory.

`make bench-soak`. The weights take 1 MB, so they pass through Ray's object store. Replay is full after a minute or two.
"""

import argparse
import itertools
import tempfile
import time
from collections import Counter

import numpy as np
import psutil
import ray
from ray._private import internal_api
from sleepy import Sleepy
from support import assert_counters_add_up, summary

import greenroom as gr

ACTORS, KILL_EVERY = 3, 30
SETTINGS = {"hidden_sizes": (512, 512), "batch_size": 32, "samples_per_insert": 2, "max_replay_size": 10_000}
SETTINGS |= {"eval_every": 2_000, "eval_episodes": 1, "video": False, "curves": False, "progress": False}
# SPT_NOENV keeps a process's variables readable after Ray has changed its title.
MARKS = {f"{role}_env_vars": {"ROLE": role, "SPT_NOENV": 1} for role in ("actor", "learner", "replay", "evaluator")}


def processes():
    return [(each.environ().get("ROLE", "Ray"), each) for each in psutil.Process().children(recursive=True)]


def megabytes():
    used = Counter({"command": psutil.Process().memory_full_info().uss})
    for role, process in processes():
        used[role] += process.memory_full_info().uss
    state = internal_api.get_state_from_address(ray.get_runtime_context().gcs_address)
    used["object store"] = internal_api.get_memory_info_reply(state).store_stats.object_store_bytes_used
    return {name: size / 1e6 for name, size in used.items()} | {"processes (count)": len(processes())}


def soak(folder, minutes):
    started, samples = time.time(), []
    clock = {"evaluators": [lambda _: {"minutes": (time.time() - started) / 60}], "best_metric": "minutes"}
    settings = SETTINGS | MARKS | clock | {"stop_at": minutes + 1}  # a minute for the first and last actors to start
    with gr.DistributedProgram("dqn", Sleepy, dir=folder, actors=ACTORS, **settings).start() as run:
        for kill in itertools.count(1):
            time.sleep(max(0, started + 10 + kill * KILL_EVERY - time.time()))
            samples.append(megabytes())
            print(f"{run.env_steps:,} steps:", {name: round(size) for name, size in samples[-1].items()}, flush=True)
            min((each for role, each in processes() if role == "actor"), key=psutil.Process.create_time).kill()
            if kill * KILL_EVERY >= minutes * 60:
                break
        run.wait()
    return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    with tempfile.TemporaryDirectory() as folder:
        samples = soak(folder, parser.parse_args().minutes)
        assert_counters_add_up(folder, SETTINGS["batch_size"])
        told = {name: summary(folder)[name] for name in ("status", "env_steps", "updates", "actor_restarts")}
    print(f"{len(samples)} kills; the counters add up: {told}; {len(processes())} processes are left")
    print("Median MB in each quarter of the run:")
    for name in samples[0]:
        quarters = np.array_split([sample.get(name, 0) for sample in samples], 4)
        print(f"  {name}:", *(f"{np.median(quarter):,.1f}" for quarter in quarters))


if __name__ == "__main__":
    main()
