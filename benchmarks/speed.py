"""DQN's steps per second beside Stable-Baselines3's or SBX's, at the same network, batch, update ratio and loss."""

import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import greenroom as gr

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
TASKS["sbx"] = TASKS["cartpole"] | {"library": "sbx", "timed_from": 4_096, "steps": 20_480}
TASKS["cuda"] = TASKS["pong"] | {"device": "cuda", "timed_from": 2_048, "steps": 10_240}


class Stopwatch:
    def __init__(self):
        self.marks = []

    def write(self, record):
        if "learner/updates" in record:
            self.marks.append((record["env_steps"], record["learner/updates"], time.time()))

    def close(self):
        pass


def run_greenroom(task, variant):
    """Through the public interface, with its logs on and its own tuning. The peer does not evaluate either."""
    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as folder:
        gr.train(
            "dqn",
            task["env"],
            dir=folder,
            preset="nature",
            device=task.get("device", "cpu"),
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
            **variant,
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


def compare(name, peer_python, variants, repeats):
    """For each variant of our settings, pairs of measurements. The peer gets the best of its options."""
    task = TASKS[name]
    peer = [peer_python, str(Path(__file__).with_name("sb3_dqn.py")), json.dumps(task)]
    options = [["--threads", "1"], ["--threads", "2"]]
    if task["hidden_sizes"] is None:
        options.append(["--threads", "2", "--subprocesses"])
    trials = [(measure(peer + option, task)[0], option) for option in options]
    print(f"{name}: the peer's options: {[(round(rate), ' '.join(option)) for rate, option in trials]}", flush=True)
    ours = [[sys.executable, __file__, json.dumps(task), json.dumps(each)] for each in variants]
    rounds = [[measure(command, task) for command in (*ours, peer + max(trials)[1])] for _ in range(repeats)]
    return [[(each[i], each[-1]) for each in rounds] for i in range(len(ours))]


if __name__ == "__main__":
    run_greenroom(*map(json.loads, sys.argv[1:]))
