"""Numbered checkpoints, each a folder that appears by rename.

A checkpoint has one file per named part, and a manifest. Sealed replay chunks lie once in a shared folder,
named by their digest, and are deleted when no manifest lists them.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from greenroom.core.sealed import Sealed
from greenroom.runs import archive, files, trees

FORMAT = 1
REPLAY = "replay"  # the part that older checkpoints give up
_SPARE = ".spare"  # a checkpoint that is being replaced; it counts until its successor is in place


class CheckpointStore:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._chunks = directory / "chunks"
        self._abandoned = directory / "abandoned"
        self._intact: set[str] = set()  # chunks that this process wrote or read; any other file may be damaged

    def numbers(self) -> list[int]:
        names = (path.name.removesuffix(_SPARE) for path in self.directory.glob("*"))
        return sorted({int(name) for name in names if name.isdecimal()})

    def _folder(self, number: int) -> Path:
        folder = self.directory / f"{number:010d}"
        return folder if folder.exists() else folder.with_suffix(_SPARE)

    def save(self, number: int, parts: dict[str, Any]) -> None:
        scratch = self.directory / f".{number}{files.PARTIAL}"
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            manifest = {name: self._write_part(scratch, name, state) for name, state in parts.items()}
            self._write_manifest(scratch, manifest)
            for folder in filter(Path.exists, (self._chunks, scratch)):
                files.sync(folder)
            folder = self.directory / f"{number:010d}"
            if folder.exists():  # pre-training moves on while the step count stands still
                shutil.rmtree(folder.with_suffix(_SPARE), ignore_errors=True)
                folder.rename(folder.with_suffix(_SPARE))
            scratch.rename(folder)
            files.sync(self.directory)
        except BaseException:
            self._sweep()  # on a full disk, give back what this attempt took
            raise

    def _write_part(self, folder: Path, name: str, state: Any) -> list[str]:
        digests = []

        def write_chunk(chunk: Sealed) -> str:
            chunk.digest = chunk.digest or archive.digest(chunk.arrays)
            path = self._chunks / f"{chunk.digest}.safetensors"
            if chunk.digest not in self._intact or not path.exists():
                archive.write(path, chunk.arrays, {"kind": "replay chunk", "format": FORMAT})
                self._intact.add(chunk.digest)
            digests.append(chunk.digest)
            return chunk.digest

        skeleton, arrays = trees.split(state, write_chunk)
        arrays["skeleton"] = np.frombuffer(json.dumps(skeleton).encode(), np.uint8)  # headers have a size limit
        archive.write(folder / f"{name}.safetensors", arrays, {"kind": "checkpoint", "format": FORMAT})
        return digests

    def _write_manifest(self, folder: Path, parts: dict[str, list[str]]) -> None:
        files.write_json(folder / "manifest.json", {"format": FORMAT, "parts": parts})

    def _manifest(self, folder: Path) -> dict[str, list[str]]:
        return files.read_json(folder / "manifest.json", FORMAT, ("parts",))["parts"]

    def load(self, number: int, only: tuple[str, ...] = ()) -> dict[str, Any]:
        folder, parts = self._folder(number), {}
        for name in only or self._manifest(folder):
            arrays, _ = archive.read(folder / f"{name}.safetensors", "checkpoint", FORMAT)
            parts[name] = trees.join(json.loads(arrays["skeleton"].tobytes()), arrays, self._read_chunk)
        return parts

    def _read_chunk(self, digest: str) -> Sealed:
        arrays, _ = archive.read(self._chunks / f"{digest}.safetensors", "replay chunk", FORMAT)
        self._intact.add(digest)
        return Sealed(arrays, digest)

    def prune(self, *, keep: int | None, keep_replays: int | None = None) -> None:
        """Keeps the newest `keep` checkpoints, and the replay of the newest `keep_replays`. None keeps all."""
        for age, number in enumerate(reversed(self.numbers())):
            folder = self._folder(number)
            if keep is not None and age >= keep:
                folder.rename(self.directory / f".old-{number}{files.PARTIAL}")
            elif keep_replays is not None and age >= keep_replays and (folder / f"{REPLAY}.safetensors").exists():
                with contextlib.suppress(files.DamagedFile):
                    self._write_manifest(folder, {k: v for k, v in self._manifest(folder).items() if k != REPLAY})
                (folder / f"{REPLAY}.safetensors").unlink()
        self._sweep()

    def abandon_after(self, number: int) -> Path | None:
        """Moves later checkpoints aside, so that a run which went back does not meet its old future."""
        later = [each for each in self.numbers() if each > number]
        if not later:
            return None
        self._abandoned.mkdir(exist_ok=True)
        aside = Path(tempfile.mkdtemp(prefix=f"after-{number}-", dir=self._abandoned))
        for each in later:  # newest last, so that a kill here leaves the run as it was
            self._folder(each).rename(aside / self._folder(each).name)
        return aside

    def _sweep(self) -> None:
        for scratch in self.directory.glob(f".*{files.PARTIAL}"):
            shutil.rmtree(scratch)
        for spare in self.directory.glob(f"*{_SPARE}"):
            if spare.with_suffix("").exists():
                shutil.rmtree(spare)
        needed: set[str] = set()
        for folder in [*map(self._folder, self.numbers()), *self._abandoned.glob("*/*")]:
            with contextlib.suppress(files.DamagedFile):  # such a checkpoint cannot be loaded anyway
                needed.update(*self._manifest(folder).values())
        for path in self._chunks.glob("*"):
            if path.stem not in needed:
                path.unlink()
                self._intact.discard(path.stem)
