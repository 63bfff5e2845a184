"""A picture of a run's returns, drawn from its CSV logs."""

from pathlib import Path

import numpy as np

from greenroom.core import files
from greenroom.runs.loggers import read_csv

_MAX_POINTS = 5_000


def _series(path: Path, column: str) -> np.ndarray:
    """[2, N]: steps, and the column's values."""
    header, *rows = read_csv(path) or [["env_steps", column]]
    steps, values = header.index("env_steps"), header.index(column)
    return np.array([(row[steps], row[values]) for row in rows], float).reshape(-1, 2).T


def draw_curves(logs: Path, out: Path, title: str) -> None:
    from matplotlib.figure import Figure  # a second to import, and needed only when a run ends

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    episodes = _series(logs / "actor.csv", "episode_return")
    episodes = episodes[:, :: 1 + episodes.shape[1] // _MAX_POINTS]
    axes.plot(*episodes, ".", markersize=3, alpha=0.4, label="training episodes")
    axes.plot(*_series(logs / "evaluator.csv", "return_mean"), "o-", markersize=4, label="evaluation mean")
    axes.set(xlabel="environment steps", ylabel="return")
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    with files.replacing(out) as scratch:
        figure.savefig(scratch, format="png", dpi=110)
