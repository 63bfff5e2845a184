"""Trains until an evaluation reaches the target, then checks the best policy on fresh episodes.

`make bench-cartpole` and `make bench-pong`. Further arguments go to `greenroom train`.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import greenroom as gr

TASKS = {
    "cartpole": {
        "flags": "--env CartPole-v1 --steps 100000 --stop-at 475",
        "seeds": [0, 1, 2, 3, 4],
        "fresh_episodes": 30,
    },
    "pong": {
        "flags": "--env PongNoFrameskip-v4 --preset cpu --stop-at 15 --eval-every 20000 --eval-episodes 10",
        "seeds": [0],
        "fresh_episodes": 30,
    },
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--out", type=Path, default=Path("runs") / time.strftime("benchmark-%Y%m%d-%H%M%S"))
    arguments, further = parser.parse_known_args()
    task = TASKS[arguments.task]
    for seed in arguments.seeds or task["seeds"]:
        folder = arguments.out / f"{arguments.task}-{seed}"
        flags = [*task["flags"].split(), "--seed", str(seed), "--dir", str(folder), "--no-progress", *further]
        started = time.monotonic()
        subprocess.run([sys.executable, "-m", "greenroom", "train", "dqn", *flags], check=True, stdout=sys.stderr)
        seconds = time.monotonic() - started
        best = json.loads((folder / "summary.json").read_text())["best"]
        fresh = gr.evaluate(folder, episodes=task["fresh_episodes"], seed=1000 + seed)
        print(
            f"seed {seed}: evaluation mean {best['value']:.1f} at {best['env_steps']:,} steps, {seconds:,.0f} s from "
            f"launch to exit; {fresh.episodes} fresh episodes: {fresh.return_mean:.1f} (std {fresh.return_std:.1f})",
            flush=True,
        )


if __name__ == "__main__":
    main()
