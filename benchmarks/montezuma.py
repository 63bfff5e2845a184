"""An hour of the Agent57 example with two actors: its memory, rooms and score. `make bench-montezuma`."""

import argparse
import contextlib
import csv
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil

EXAMPLE = Path(__file__).parents[1] / "examples" / "agent57_atari.py"


class Rooms:
    """The emulator's memory is out of reach, so a room is a screen that differs from all before in a tenth of it."""

    def observe_first(self, env, timestep):
        self.screens = [timestep.observation.ravel().copy()]

    def observe(self, env, timestep, action):
        screen = timestep.observation.ravel()
        if all(np.count_nonzero(screen != each) > 0.1 * screen.size for each in self.screens):
            self.screens.append(screen.copy())

    def get_metrics(self):
        return {"rooms": len(self.screens)}


def shared_fairly(process):
    """The bytes of a process tree, with each shared page counted once."""
    total = 0
    for each in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += each.memory_full_info().pss
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--out", type=Path, default=Path("runs") / time.strftime("montezuma-%Y%m%d-%H%M%S"))
    arguments = parser.parse_args()
    flags = ["--processes=2", f"--exp_path={arguments.out.parent}", f"--exp_name={arguments.out.name}", "--no-progress"]
    flags.append(f"--observer={__file__}:Rooms")
    run, peak, deadline = psutil.Popen([sys.executable, EXAMPLE, *flags]), 0, time.monotonic() + 60 * arguments.minutes
    while time.monotonic() < deadline and run.poll() is None:
        peak = max(peak, shared_fairly(run))
        time.sleep(3)
    run.send_signal(signal.SIGINT)
    run.wait()
    with open(arguments.out / "logs" / "actor.csv", newline="") as file:
        returns, rooms = zip(
            *((float(row["episode_return"]), int(row["rooms"])) for row in csv.DictReader(file)), strict=True
        )
    print((arguments.out / "summary.json").read_text())
    print(
        f"Peak memory {peak / 1e9:.1f} GB. {len(returns)} episodes: mean {np.mean(returns):.2f}, best {max(returns)}."
    )
    print("Episodes by the rooms that they saw:", dict(Counter(rooms)))


if __name__ == "__main__":
    main()
