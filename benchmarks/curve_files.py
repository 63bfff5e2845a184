"""Keeps each learning benchmark's evaluations as a small CSV file, under a comment that gives its command."""

import csv
from pathlib import Path

import greenroom as gr

FOLDER = Path(__file__).with_name("curves")


def read_rows(path):
    """The rows of a curve's file, as dicts of text."""
    lines = path.read_text(encoding="utf-8").splitlines()
    return list(csv.DictReader(line for line in lines if not line.startswith("#")))


def _evaluations(run_folder, seed):
    """A row for each of a run's evaluations. If it has several tasks, a row for each of those, which names it."""
    table = gr.load_results(run_folder).evaluations
    columns = [name for name in table if name.endswith("/return_mean")] or ["return_mean"]
    rows = []
    for column in columns:
        task = column.rpartition("/")[0]
        for steps, score in zip(table["env_steps"], table[column], strict=True):
            row = {"seed": seed, "env_steps": steps, "kind": "evaluation", "return": f"{score:.4g}"}
            rows.append(row | {"task": task} if task else row)
    return rows


def keep(path, command, seed, run_folder):
    """Writes a run's evaluations to `path`. The file's other seeds stay, if they came from the same command."""
    heading = f"# {command}\n"
    rows = []
    if path.exists() and path.read_text(encoding="utf-8").startswith(heading):
        rows = [row for row in read_rows(path) if int(row["seed"]) != seed]

    rows += _evaluations(run_folder, seed)
    rows.sort(key=lambda row: int(row["seed"]))

    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(heading)
        writer = csv.DictWriter(file, rows[0].keys(), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
