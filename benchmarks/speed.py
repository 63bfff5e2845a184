"""DQN's steps per second beside Stable-Baselines3's, at the same network, batch, update ratio and loss.

Run it on an idle machine: `make bench-speed`.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import greenroom as gr
from greenroom.runtime import device

TASKS = {
    "pong": {
        "env": "PongNoFrameskip-v4",
        "hidden_sizes": None,  # the Nature network
        "num_envs": 16,
        "batch_size": 32,
        "steps_per_round": 16,
        "updates_per_round": 4,
        "learning_rate": 1e-4,
        "target_period": 250,
        "replay": 10_000,
        "warm_up": 512,
        "timed_from": 768,
        "steps": 2_304,
    },
    "cartpole": {
        "env": "CartPole-v1",
        "hidden_sizes": [256, 256],
        "num_envs": 8,
        "batch_size": 64,
        "steps_per_round": 256,
        "updates_per_round": 128,
        "learning_rate": 2.3e-3,
        "target_period": 128,
        "replay": 100_000,
        "warm_up": 1_024,
        "timed_from": 2_048,
        "steps": 8_192,
    },
}


class Stopwatch:
    def __init__(self):
        self.marks = []

    def write(self, record):
        if "learner/updates" in record:
            self.marks.append((record["env_steps"], record["learner/updates"], time.time()))

    def close(self):
        pass


def run_greenroom(task, precision):
    """Through the public interface, with its logs on and its own tuning. The peer does not evaluate either."""
    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as folder:
        gr.train(
            "dqn",
            task["env"],
            dir=folder,
            preset="nature",
            precision=precision,
            device="cpu",
            hidden_sizes=task["hidden_sizes"] or (512,),
            samples_per_insert=task["batch_size"] * task["updates_per_round"] / task["steps_per_round"],
            target_update_period=task["target_period"],
            min_replay_size=task["warm_up"],
            max_replay_size=task["replay"],
            epsilon_decay_steps=task["warm_up"],
            **{name: task[name] for name in ("steps", "num_envs", "batch_size", "updates_per_round", "learning_rate")},
            loggers=[stopwatch],
            eval_episodes=0,
            video=False,
            curves=False,
            progress=False,
        )
    print(json.dumps(stopwatch.marks))


def measure(command, task):
    """Steady steps per second between the first and last rounds of updates, and seconds until the first."""
    started = time.time()
    marks = json.loads(subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()[-1])
    marks = [mark for mark in marks if mark[0] <= task["steps"]][:-1]  # the closing mark includes a checkpoint
    after_updates = [now for before, now in itertools.pairwise(marks) if now[1] > before[1]]
    first, *_, last = (mark for mark in after_updates if mark[0] >= task["timed_from"])
    steps, updates, seconds = (end - start for start, end in zip(first, last, strict=True))
    # Rates come from the updates made, so that neither side gains from where its marks fall within a round.
    earned_steps = updates * task["steps_per_round"] / task["updates_per_round"]
    assert abs(earned_steps / steps - 1) < 0.05, "the contestants must learn at the same ratio"
    return earned_steps / seconds, after_updates[0][2] - started


def compare(name, task, peer_python, precision, repeats):
    peer = [peer_python, str(Path(__file__).with_name("sb3_dqn.py")), json.dumps(task)]
    options = [["--threads", "1"], ["--threads", "2"]]
    if name == "pong":
        options.append(["--threads", "2", "--subprocesses"])
    trials = [(measure(peer + option, task)[0], option) for option in options]
    print(f"{name}: Stable-Baselines3's options: {[(round(rate), ' '.join(option)) for rate, option in trials]}")
    peer += max(trials)[1]
    ours = [sys.executable, __file__, "--child", json.dumps(task), "--precision", precision]
    pairs = [(measure(ours, task), measure(peer, task)) for _ in range(repeats)]
    ratios = [mine[0] / theirs[0] for mine, theirs in pairs]
    for label, side in (("Greenroom", 0), ("Stable-Baselines3", 1)):
        rate, start_up = (statistics.median(pair[side][i] for pair in pairs) for i in (0, 1))
        print(f"  {label}: {rate:,.0f} steps/s; {start_up:.1f} s from launch to the first updates")
    print(
        f"  ratio in {precision}: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", help="the Python that has Stable-Baselines3")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--num-envs", type=int, help="for both contestants, instead of the task's own number")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--precision", default="float32", help=argparse.SUPPRESS)
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        run_greenroom(arguments.child, arguments.precision)
        return
    print(device.fingerprint())
    for name in arguments.tasks:
        task = TASKS[name] | ({"num_envs": arguments.num_envs} if arguments.num_envs else {})
        compare(name, task, arguments.peer_python, "float32", arguments.repeats)
        if name == "pong" and device.has_native_bfloat16(torch.device("cpu")):
            compare(name, task, arguments.peer_python, "bfloat16", arguments.repeats)


if __name__ == "__main__":
    main()
