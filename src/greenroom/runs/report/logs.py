"""Reads a CSV log of any length, which may be growing or have been cut off."""

import csv
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from greenroom.core import files
from greenroom.runs.report.statistics import Curve

CLOCKS = ("env_steps", "wall_seconds")
_KEPT_ROWS = 20_000
_CELLS_AT_ONCE = 200_000
_LARGEST = 1e100  # sums and axes of anything smaller stay finite


@dataclass(frozen=True)
class Log:
    """NaN stands for a cell that is empty, text or not finite."""

    columns: dict[str, np.ndarray] = field(default_factory=dict)
    last: dict[str, str] = field(default_factory=dict)  # the newest row, as it was written
    not_finite: set[str] = field(default_factory=set)  # the columns that hold such a number

    def curve(self, name: str) -> Curve | None:
        if name not in self.columns:
            return None
        table = np.stack([self.columns[each] for each in (*CLOCKS, name)])
        table = table[:, ~np.isnan(table).any(0)]
        return Curve(*table[:, np.argsort(table[0], kind="stable")]) if table.size else None


def read_log(path: Path, *, split_by: str | None = None, thin: bool = False) -> dict[str, Log]:
    """A log for each value of the column `split_by`, or without that column one under "".

    With `thin`, neighbouring rows of a long file are averaged as they are read.
    """
    try:
        with path.open("rb") as raw:
            lines = sum(block.count(b"\n") for block in iter(partial(raw.read, 1 << 20), b""))
        return _read(path, split_by, 1 + lines // _KEPT_ROWS if thin else 1)
    except FileNotFoundError:
        return {}
    except (OSError, csv.Error) as error:
        raise files.damaged(path, error) from None


def _read(path: Path, split_by: str | None, together: int) -> dict[str, Log]:
    blocks, last, not_finite = defaultdict(list), {}, defaultdict[str, set[str]](set)
    with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
        reader = csv.reader(line for line in file if line.endswith("\n"))  # any other was torn
        if not (header := [_text(cell) for cell in next(reader, [])]):
            return {}
        if missing := [name for name in CLOCKS if name not in header]:
            raise files.damaged(path, f"it has no column {missing[0]}")
        key_at = header.index(split_by) if split_by in header else None
        while chunk := list(islice(reader, together * (1 + _CELLS_AT_ONCE // len(header) // together))):
            parts = defaultdict(list)
            for row in chunk:
                if len(row) == len(header):
                    parts["" if key_at is None else row[key_at]].append(row)
            for key, rows in parts.items():
                table = np.stack([_numbers(cells) for cells in zip(*rows, strict=True)])  # [columns, rows]
                not_finite[key].update(header[i] for i in np.flatnonzero(np.isinf(table).any(1)))
                blocks[key].append(_means(table, together))
                last[key] = dict(zip(header, map(_text, rows[-1]), strict=True))
    return {
        _text(key): Log(dict(zip(header, np.concatenate(own, axis=1), strict=True)), last[key], not_finite[key])
        for key, own in blocks.items()
    }


def _text(cell: str) -> str:
    """Without the quote that the logger puts before a spreadsheet's formula."""
    return cell[1:] if cell.startswith(("'=", "'+", "'-", "'@")) else cell


def _numbers(cells: Sequence[str]) -> np.ndarray:
    """NaN for a cell that holds no number, and infinity for a number that cannot be drawn."""
    try:
        values = np.array(cells, float)
    except ValueError:
        known = {cell: _number(cell) for cell in set(cells)}
        return np.array([known[cell] for cell in cells])
    return np.where(np.abs(values) < _LARGEST, values, np.inf)


def _number(cell: str) -> float:
    try:
        return value if abs(value := float(cell)) < _LARGEST else np.inf
    except ValueError:
        return np.nan


def _means(table: np.ndarray, together: int) -> np.ndarray:
    finite, starts = np.isfinite(table), np.arange(0, table.shape[1], together)
    sums, counts = (np.add.reduceat(each, starts, axis=1) for each in (np.where(finite, table, 0), finite))
    return sums / np.where(counts, counts, np.nan)
