"""DQN with and without five demonstrations, on a chain where one wrong move in twenty ends the episode."""

import argparse
import csv
from pathlib import Path

from matplotlib.figure import Figure

import greenroom as gr

ENV = "greenroom/Chain-v0"


class Expert:
    def select_action(self, observation):
        return int(observation).bit_count() % 2

    def observe_first(self, timestep):
        pass

    def observe(self, action, next_timestep):
        pass

    def update(self):
        pass


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=5_000)
parser.add_argument("--dir", type=Path, default=Path("runs/chain"))
args = parser.parse_args()

episodes = gr.record_episodes(ENV, Expert(), 5)
axes = Figure(layout="constrained").subplots()
for name, demonstrations in (("dqfd", episodes), ("dqn", None)):
    run = gr.train("dqn", ENV, steps=args.steps, dir=args.dir / name, demonstrations=demonstrations, video=False)
    print(f"{name}: best evaluation {run.best_score}")
    with open(run.dir / "logs" / "evaluator.csv") as file:
        curve = [(int(row["env_steps"]), float(row["return_mean"])) for row in csv.DictReader(file)]
    axes.plot(*zip(*curve, strict=True), "o-", label=name)
axes.set(xlabel="environment steps", ylabel="evaluation return", title=ENV)
axes.legend()
axes.figure.savefig(args.dir / "comparison.png")
print(f"Curves: {args.dir / 'comparison.png'}")
