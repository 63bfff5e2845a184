"""IMPALA's trained steps per second on Ray beside RLlib's, with the same actors, environments, network and batch.

Run it on an idle machine: `make bench-rllib`.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import gymnasium as gym

import greenroom as gr
from greenroom.runtime import device

SETTINGS = {
    "actors": 2,
    "num_envs": 16,
    "hidden_sizes": [256, 256],
    "unroll_length": 20,
    "batch_size": 32,
    "learning_rate": 5e-4,
    "baseline_cost": 0.05,
}
TIMES = {"warm_up": 3, "seconds": 12}
MODES = ("sync", "vector_entry_point")  # Gymnasium's CartPole, a copy at a time or all at once in NumPy


def run_greenroom(task):
    """Every step is trained on once, and the queue is bounded, so steps are trained as fast as they are counted."""
    settings = {name: task[name] for name in SETTINGS} | {"memory": None, "eval_episodes": 0}
    env = "CartPole-v1"
    if task["vectorize"] != "sync":
        env = partial(gym.make_vec, env, settings.pop("num_envs"), task["vectorize"])
    quiet, marks = {"video": False, "curves": False, "progress": False}, []
    with (
        tempfile.TemporaryDirectory() as folder,
        gr.DistributedProgram("impala", env, dir=folder, steps=10**7, **settings, **quiet).start() as run,
    ):
        while not marks or marks[-1][1] - marks[0][1] < task["warm_up"] + task["seconds"]:
            time.sleep(1)
            if run.updates:
                marks.append((run.env_steps, time.time()))
    print(json.dumps(marks))


def measure(command):
    """Steady trained steps per second, and seconds until the first were reported."""
    started = time.time()
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    marks = json.loads(next(line for line in lines if line.startswith("[[")))
    first, *_, last = (mark for mark in marks if mark[1] >= marks[0][1] + TIMES["warm_up"])
    return (last[0] - first[0]) / (last[1] - first[1]), marks[0][1] - started


def compare(peer_python, repeats, num_envs=SETTINGS["num_envs"], vectorize="sync", peer_vectorize=None, learners="0"):
    task = json.dumps(SETTINGS | TIMES | {"num_envs": num_envs, "vectorize": vectorize})
    peer = [peer_python, str(Path(__file__).with_name("rllib_impala.py")), task]
    peer += ["--learners", learners, "--vectorize", peer_vectorize or vectorize]
    return [(measure([sys.executable, __file__, "--child", task]), measure(peer)) for _ in range(repeats)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", help="the Python that has RLlib")
    parser.add_argument("--vectorize", choices=MODES, default="sync", help="for both")
    parser.add_argument("--peer-vectorize", choices=MODES, help="for RLlib alone")
    parser.add_argument("--peer-learners", default="0", help="RLlib's learner processes; with 0 its driver learns")
    parser.add_argument("--num-envs", type=int, default=SETTINGS["num_envs"], help="of each actor, for both")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        run_greenroom(arguments.child)
        return
    print(device.fingerprint())
    options = (arguments.num_envs, arguments.vectorize, arguments.peer_vectorize, arguments.peer_learners)
    pairs = compare(arguments.peer_python, arguments.repeats, *options)
    for label, side in (("Greenroom", 0), ("RLlib", 1)):
        rate, start_up = (statistics.median(pair[side][i] for pair in pairs) for i in (0, 1))
        print(f"{label}: {rate:,.0f} trained steps/s; {start_up:.0f} s from launch to the first")
    ratios = [mine[0] / theirs[0] for mine, theirs in pairs]
    print(f"ratio: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
