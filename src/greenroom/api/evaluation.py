"""`evaluate`."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from greenroom.api.policy import rebuild, saved_source
from greenroom.core import code, seeding
from greenroom.core.errors import InputError
from greenroom.core.settings import Count, Natural, check
from greenroom.core.specs import require_compatible
from greenroom.runs import config_file, snapshots
from greenroom.runs.folder import RunFolder
from greenroom.runs.video import window
from greenroom.runtime import device
from greenroom.runtime import evaluate as evaluation
from greenroom.runtime.config import EVAL_MAX_STEPS


@dataclass(frozen=True, kw_only=True)
class EvalResult:
    episodes: int
    return_mean: float
    return_std: float
    returns: list[float]
    metrics: dict[str, float]  # the columns that evaluator.csv would get, observers' included
    env_steps: int  # how long the policy had been trained


def evaluate(
    dir: str | os.PathLike[str],
    *,
    episodes: int = 10,
    env: Any = None,
    which: str = "best",
    seed: int = 0,
    video: str | os.PathLike[str] | None = None,
    render: bool = False,
    max_steps: int | None = None,
    network: Any = None,
    agent: Any = None,
    observers: Sequence[Any] | None = None,
) -> EvalResult:
    """Plays a run's "best" or "latest" snapshot. `video` films one more episode to an MP4 file.

    This imports the code that the run names. What was passed from Python must be passed again.
    """
    episodes, seed = check("episodes", episodes, Count), check("seed", seed, Natural)
    max_steps = check("max_steps", max_steps, Count | None)
    if video is not None and Path(video).suffix.lower() != ".mp4":
        raise InputError(f"Videos are MP4 files, so {video} must end in .mp4.")
    snapshot = snapshots.read(snapshots.find(Path(dir), which))
    description, folder = snapshot.description, RunFolder(Path(dir))
    saved = config_file.read(folder.config) if folder.holds_run() else {}
    if network is None and description["custom"]:
        network = _named(saved.get(description["custom"][0]))
    if observers is None:
        observers = list(filter(_named, saved.get("observers", ())))
    built, module = rebuild(snapshot, network, agent or _named(description["agent"]))
    policy = built.make_policy(module, "evaluate")
    source = saved_source(description, env)
    if max_steps is None and env is None:
        max_steps = saved.get("eval_max_steps")

    with (
        seeding.isolated(seeding.derive(seed, "globals")),
        device.threads(1),
        contextlib.ExitStack() as stack,
    ):
        seed = seeding.derive(seed, "evaluate")
        envs = stack.enter_context(contextlib.closing(source.batched(seed=seed, role=evaluation.ROLE, limit=episodes)))
        require_compatible(envs.spec, built.spec, source.name)
        options: dict[str, Any] = {
            "seed": seed,
            "max_steps": max_steps or source.episode_limit or EVAL_MAX_STEPS,
        }
        if video is not None:
            try:
                evaluation.film(source, policy, Path(video), **options)
            except OSError as error:
                raise InputError(f"Cannot write {video}: {error.strerror}.") from None
        options |= {"episodes": episodes, "observers": observers}
        if render:
            shown = stack.enter_context(evaluation.open_for_rendering(source, seed))
            records = evaluation.watch(shown, policy, stack.enter_context(window(source.frame_rate(shown))), **options)
        else:
            records = evaluation.play(envs, policy, **options)
    metrics = evaluation.summarise(records)
    return EvalResult(
        episodes=episodes,
        return_mean=metrics["return_mean"],
        return_std=metrics["return_std"],
        returns=[record["episode_return"] for record in records],
        metrics=metrics,
        env_steps=description["env_steps"],
    )


def _named(name: str | None) -> str | None:
    return None if name == code.UNNAMED else name
