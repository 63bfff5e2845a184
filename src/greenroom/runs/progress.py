"""Shows how a run is going: a live bar on a terminal, and a line now and then anywhere else."""

import sys
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column

from greenroom.runs.loggers import TerminalLogger, show

_LINE_EVERY_SECONDS = 10


class ProgressDisplay:
    """A logger for status records, which hold `steps` and whatever else is to be shown."""

    def __init__(self, total_steps: int | None) -> None:
        self._lines = TerminalLogger(every_seconds=_LINE_EVERY_SECONDS)
        self._bar: Progress | None = None
        if sys.stderr.isatty():
            self._bar = Progress(
                BarColumn(bar_width=12),
                TimeElapsedColumn(),
                TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold")),
                console=Console(stderr=True),
                refresh_per_second=4,
                redirect_stdout=sys.stdout.isatty(),
            )
            self._task = self._bar.add_task("starting", total=total_steps)
            self._bar.start()

    def write(self, record: dict[str, Any]) -> None:
        if self._bar is None:
            self._lines.write(record)
        else:
            text = "  ".join(f"{name} {show(value)}" for name, value in record.items())
            self._bar.update(self._task, completed=record["steps"], description=text)

    def close(self) -> None:
        self._lines.close()
        if self._bar is not None:
            self._bar.stop()
