"""Steps per second and peak memory of R2D2 and IMPALA on Pong with their `paper` presets.

`make bench-paper`, on an idle machine. R2D2's warm-up of two million steps is shortened; nothing else changes.
"""

import csv
import os
import subprocess
import sys
import tempfile
from pathlib import Path

STEPS_PER_UPDATE = 640  # in both presets
RUNS = {"r2d2": "--steps 8320 --min-replay-size 2560", "impala": "--steps 7680"}
COMMON = (
    "--env PongNoFrameskip-v4 --preset paper --eval-episodes 0 --log-every 640 --no-video --no-curves --no-progress"
)

for agent, flags in RUNS.items():
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "greenroom", "train", agent, *f"{COMMON} {flags}".split(), "--dir", folder]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=sys.stderr).pid, 0)
        if status:
            sys.exit(f"{agent} failed")
        with open(Path(folder) / "logs" / "learner.csv") as file:
            first, *_, last = (row for row in csv.DictReader(file) if row.get("loss"))
    updates, seconds = (float(last[name]) - float(first[name]) for name in ("updates", "wall_seconds"))
    print(
        f"{agent}: {updates * STEPS_PER_UPDATE / seconds:.0f} steps/s over {updates:.0f} updates after the first; peak "
        f"resident memory {usage.ru_maxrss / 1e6:.1f} GB; loss {float(first['loss']):.3f} to {float(last['loss']):.3f}",
        flush=True,
    )
