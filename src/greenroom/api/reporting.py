"""`report`."""

import os
from collections.abc import Iterable
from pathlib import Path

from greenroom.core import files
from greenroom.core.errors import InputError
from greenroom.runs.report import page
from greenroom.runs.report.folders import read_runs

PathLike = str | os.PathLike[str]


def report(*dirs: PathLike | Iterable[PathLike], out: PathLike = "report.html") -> Path:
    """Writes one HTML file that compares the runs in `dirs`, and returns its path.

    Each is a run folder, a folder that holds some, or a list of such. No code that a run names is imported.
    """
    given = [
        each for dir in dirs for each in (dir if isinstance(dir, Iterable) and not isinstance(dir, str) else [dir])
    ]
    if not given:
        raise InputError("Name at least one run folder, or a folder that holds some.")
    folders, path = [_path("A run folder", each) for each in given], _path("out", out)
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"A report is an HTML file, so out must end in .html, which {path} does not.")
    try:
        _require_replaceable(path)
        files.write_bytes(path, page.render(read_runs(folders)).encode(errors="replace"))
    except OSError as error:
        raise InputError(f"Cannot write the report {path}: {error.strerror} ({error.filename or path}).") from None
    return path


def _path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{name} must be a path, not {type(value).__name__}.")
    return Path(os.path.expanduser(value))


def _require_replaceable(path: Path) -> None:
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            if page.MARK.encode() not in file.read(1024):
                raise InputError(f"{path} exists and is not a Greenroom report. Move it, or choose another --out.")
