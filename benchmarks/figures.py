"""Draws the manual's learning curves from benchmarks/curves, beside the published ones of benchmarks/published.csv.

`make figures`. A published curve is shown only where its protocol is that of ours.
"""

from pathlib import Path
from typing import NamedTuple

import curve_files
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from greenroom.runs.report.curve_files import read_curves

DOCS = Path(__file__).parents[1] / "docs"
PUBLISHED = Path(__file__).with_name("published.csv")
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7")
GREYS = ("#222", "#777", "#aaa")
PANELS_IN_A_ROW = 2


class Panel(NamedTuple):
    title: str
    ours: dict[str, str]  # from a label to the name of a file in benchmarks/curves
    task: str = ""  # its name in files that hold several
    with_published: bool = False
    level: tuple[str, float] | None = None  # a return to compare with, and its label
    action_repeat: int = 1


FIGURES = {
    "atari-curves.png": [
        Panel(
            "PongNoFrameskip-v4",
            {"PPO": "ppo-pong", "IMPALA": "impala-pong", "R2D2": "r2d2-pong", "Agent57": "agent57-pong"},
        ),
        Panel("ALE/Pong-v5, with sticky actions", {"DQN": "dqn-sticky-pong"}, task="Pong", with_published=True),
        Panel("Boxing, one of two games", {"AMAGO": "amago-two-games"}, task="boxing", level=("random", 0.1)),
        Panel("Breakout, the other", {"AMAGO": "amago-two-games"}, task="breakout", level=("random", 1.7)),
    ],
    "breakout-curves.png": [
        Panel(
            "ALE/Breakout-v5",
            {"DQN": "dqn-breakout", "DQN, Nature network": "dqn-breakout-large"},
            task="Breakout",
            with_published=True,
        )
    ],
    "control-curves.png": [
        Panel(
            "fly/walk_on_ball", {"SAC": "sac-fly", "DMPO": "dmpo-fly"}, level=("standing still", 166.7), action_repeat=5
        ),
        Panel("Pendulum-v1", {"SAC": "sac-pendulum", "DMPO": "dmpo-pendulum"}),
        Panel(
            "walker-walk",
            {"SAC": "sac-walker", "D4PG": "d4pg-walker", "TD3": "td3-walker"},
            task="walker-walk",
            with_published=True,
        ),
        Panel("cheetah-run", {"SAC": "sac-cheetah"}, task="cheetah-run", with_published=True),
    ],
    "exploration-curves.png": [
        Panel("MultiRoom-N4-S5-v1", {"Agent57": "agent57-maze"}),
        Panel("DoorKey-6x6", {"Agent57": "agent57-small-door-key"}),
    ],
    "population-curves.png": [
        Panel("The best of four on PongNoFrameskip-v4", {"ABPS": "abps-pong", "Independent": "independent-pong"})
    ],
}


def draw_ours(axes, panel):
    """A line for each seed."""
    for (label, name), colour in zip(panel.ours.items(), COLOURS, strict=False):
        curves = read_curves(curve_files.FOLDER / f"{name}.csv")
        evaluations = [curve for curve in curves if curve.description.kind == "evaluation"]
        [curve] = [curve for curve in evaluations if curve.description.task.lower() in ("", panel.task.lower())]
        for index, (steps, returns, *_) in enumerate(curve.points):
            simulator_steps = panel.action_repeat * steps
            axes.plot(simulator_steps, returns, color=colour, linewidth=1.3, label=None if index else label)


def draw_published(axes, panel):
    curves = [curve for curve in read_curves(PUBLISHED) if curve.description.task == panel.task]
    for curve, grey in zip(curves, GREYS, strict=False):
        [(steps, returns, *_)] = curve.points
        label = f"{curve.description.agent}, published"
        axes.plot(steps, returns, color=grey, linestyle=":", marker="o", markersize=4, label=label)


def draw_panel(axes, panel):
    draw_ours(axes, panel)
    if panel.with_published:
        draw_published(axes, panel)
    if panel.level:
        label, level = panel.level
        axes.axhline(level, color=GREYS[1], linestyle="--", linewidth=1, label=label)
    axes.set_title(panel.title, fontsize=10)
    axes.set_xlabel("steps")
    axes.set_ylabel("return")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(fontsize=8, frameon=False)


def main(folder=DOCS):
    for name, panels in FIGURES.items():
        columns = min(len(panels), PANELS_IN_A_ROW)
        rows = len(panels) // columns
        figure = Figure(figsize=(4.5 * columns, 3.1 * rows), dpi=100, layout="constrained")
        for axes, panel in zip(figure.subplots(rows, columns, squeeze=False).flat, panels, strict=True):
            draw_panel(axes, panel)
        figure.savefig(folder / name)


if __name__ == "__main__":
    main()
