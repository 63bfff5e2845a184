"""`train` and `resume`."""

import contextlib
import logging
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from greenroom.api.assembly import Assembly
from greenroom.api.plan import Plan, layered
from greenroom.core.errors import InputError, RunError
from greenroom.core.settings import AUTO, Natural, Settings, check
from greenroom.core.spec_json import spec_from_json, spec_to_json
from greenroom.core.specs import require_compatible
from greenroom.networks.custom import load_weights
from greenroom.runs import config_file, files, snapshots
from greenroom.runs.curves import draw_curves
from greenroom.runs.folder import RunFolder
from greenroom.runs.logs import RunLogs
from greenroom.runs.progress import ProgressDisplay
from greenroom.runtime import device
from greenroom.runtime.config import DeviceConfig
from greenroom.runtime.evaluator import Evaluator
from greenroom.runtime.interrupts import StopRequest
from greenroom.runtime.local import LocalRunner
from greenroom.runtime.reporter import Reporter

log = logging.getLogger("greenroom")

PathLike = str | os.PathLike[str]

# Scores from before a change to one of these cannot be compared with those after it.
_JUDGING = (
    "eval_env",
    "best_metric",
    "best_mode",
    "max_episode_steps",
    "eval_max_steps",
    "eval_epsilon",
    "eval_sampling",
)


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    dir: Path
    env_steps: int
    episodes: int
    updates: int
    wall_seconds: float
    best_score: float | None  # the best evaluation's `best_metric`
    curves: Path | None
    video: Path | None


def train(
    agent: Any,
    env: Any = AUTO,
    *,
    dir: PathLike | None = None,
    config: PathLike | Settings | None = None,
    resume: bool = False,
    **settings: Any,
) -> TrainResult:
    """Trains `agent` (a name such as "dqn", or a config) on `env` (an id, code, a factory or an environment).

    `settings` are the command's flags with underscores, such as `steps`, `seed`, `preset` and `discount`. They
    win over `config`, which wins over the preset. `network`, `observers` and the like also take objects.
    With `resume`, a run that `dir` already holds is continued. SIGINT and SIGTERM write a checkpoint, and then
    raise KeyboardInterrupt and SystemExit.
    """
    given = settings if env is AUTO else settings | {"env": env}
    given = layered(config, layered(agent, given) if isinstance(agent, Settings) else given)
    in_file = given.pop("dir", None)
    dir = in_file if dir is None else dir
    if resume and dir is None:
        raise InputError("--resume needs the --dir of the run to continue.")
    if resume and dir is not None and RunFolder(Path(dir)).holds_run():
        return _resume(RunFolder(Path(dir)), None, given | {"agent": agent})
    plan = Plan.create(agent, given)
    folder = RunFolder(_default_dir(plan) if dir is None else Path(dir))
    folder.require_vacant()
    with contextlib.ExitStack() as stack:
        assembly = Assembly(plan, stack)
        assembly.start_afresh()
        evaluator = assembly.make_evaluator(folder.snapshots)
        stack.enter_context(folder.locked())
        folder.require_vacant()  # another process may have been quicker
        tuned = [name for name in DeviceConfig.names() if name not in plan.values]
        try:
            return _run(assembly, evaluator, folder, {"tuned": tuned, "changes": []}, None)
        except Exception:
            if assembly.program.collector.env_steps == assembly.program.updates == 0:
                folder.discard()
            raise


def resume(dir: PathLike, *, checkpoint: int | None = None, **settings: Any) -> TrainResult:
    """Continues a run from its newest checkpoint, or from the one at step `checkpoint`.

    `steps` is the total, earlier steps included. Other `settings` change from here on, and are recorded. This
    imports the code that the run's config names. Objects that were passed from Python must be passed again.
    """
    checkpoint = check("checkpoint", checkpoint, Natural | None)
    return _resume(RunFolder(Path(dir)), checkpoint, layered(settings.pop("config", None), settings))


def _default_dir(plan: Plan) -> Path:
    env = plan.code["env"]
    label = re.sub(r"[^\w.-]+", "-", env.rpartition(":")[2] if isinstance(env, str) else "custom")
    stem = f"runs/{plan.agent.name}-{label[:60]}-seed{plan.values['seed']}-{time.strftime('%Y%m%d-%H%M%S')}"
    return next(path for n in range(1000) if not (path := Path(f"{stem}-{n}" if n else stem)).exists())


def _resume(folder: RunFolder, number: int | None, changes: dict[str, Any]) -> TrainResult:
    folder.require_run()
    with contextlib.ExitStack() as stack:
        stack.enter_context(folder.locked())
        record, saved = folder.read_record(), config_file.read(folder.config)
        # A tuned value that the user now sets is theirs, and one machine's choice of device decides the rest.
        record["tuned"] = [name for name in record["tuned"] if changes.get(name, "auto") in ("auto", AUTO)]
        moved = record["machine"] != device.fingerprint()
        other_device = changes.get("device", "auto") not in ("auto", AUTO, saved.get("device"))
        plan = Plan.for_resume(saved, changes, record["tuned"] if moved or other_device else [])
        parts = _load_checkpoint(folder, number, ("runner", "collector"))
        state = parts["runner"] if parts else None
        env_steps = parts["collector"]["env_steps"] if parts else 0
        if state:
            plan.require_resumable(state["settings"], plan.values | plan.code_names())
        steps = plan.values["steps"]
        if steps is not None and steps < env_steps and steps != saved.get("steps"):
            raise InputError(f"steps={steps:,} is the run's total, and it has taken {env_steps:,} already.")

        assembly = Assembly(plan, stack)
        evaluator = assembly.make_evaluator(folder.snapshots)
        if state:
            require_compatible(assembly.lineup.spec, spec_from_json(state["spec"]), assembly.source.name)
            assembly.program.load_parts(_load_checkpoint(folder, number))  # only now, when replay has judged its room
            changed = _differences(state["settings"], assembly.settings(), env_steps, record["changes"])
            record["changes"] += changed
            if any(each["setting"] in _JUDGING for each in changed):
                state["score"] = None
                evaluator.keeper.retire_best(f"best-until-{env_steps}")
        else:
            assembly.start_afresh()
        if aside := folder.checkpoints.abandon_after(env_steps):
            log.warning("Moved the checkpoints after step %s to %s.", f"{env_steps:,}", aside)
        log.info("Resuming from step %s.", f"{env_steps:,}")
        return _run(assembly, evaluator, folder, record, state)


def _load_checkpoint(folder: RunFolder, number: int | None, only: tuple[str, ...] = ()) -> dict[str, Any]:
    """Empty if the run was killed before its first."""
    numbers = folder.checkpoints.numbers()
    if number is not None and number not in numbers:
        raise InputError(f"{folder.path} has no checkpoint at step {number}. It has: {numbers}.")
    if not numbers:
        if folder.had_checkpoint():
            raise InputError(
                f"The checkpoints of {folder.path} are gone, and starting again there would replace its logs. Put them "
                "back, or start a new run with --init-from."
            )
        return {}
    number = numbers[-1] if number is None else number
    try:
        return folder.checkpoints.load(number, only)
    except files.DamagedFile as error:
        earlier = [each for each in numbers if each < number]
        way_out = f" Try an earlier one: {folder.command('resume')} --checkpoint {earlier[-1]}" if earlier else ""
        raise InputError(f"{error} The checkpoint at step {number} cannot be used.{way_out}") from None


def _differences(
    before: dict[str, Any], after: dict[str, Any], env_steps: int, known: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    def entry(name: str) -> dict[str, Any]:
        return {"env_steps": env_steps, "setting": name, "from": before.get(name), "to": after.get(name)}

    changed = [entry(name) for name in before | after if before.get(name) != after.get(name)]
    return [each for each in changed if each not in known]


def _run(
    assembly: Assembly,
    evaluator: Evaluator,
    folder: RunFolder,
    record: dict[str, Any],
    state: dict[str, Any] | None,
) -> TrainResult:
    config, program, settings = assembly.config, assembly.program, assembly.settings()
    try:
        with StopRequest() as stop, contextlib.ExitStack() as stack:
            loggers = assembly.make_loggers(folder.path)
            folder.write_settings(settings, record | {"machine": device.fingerprint()})
            logs = stack.enter_context(contextlib.closing(RunLogs(folder.logs, loggers, state and state["logs"])))
            log.info("Training %s on %s, in %s", assembly.plan.agent.name, assembly.source.name, folder.path)
            display = ProgressDisplay(config.steps) if config.progress else None
            if display:
                stack.callback(display.close)
            seconds = state["wall_seconds"] if state else 0.0
            summary = LocalRunner(
                program,
                config,
                folder=folder,
                evaluator=evaluator,
                reporter=Reporter(program, folder, logs, evaluator.keeper, display, seconds),
                stop=stop,
                identity={"settings": settings, "spec": spec_to_json(assembly.lineup.spec)},
                state=state,
            ).run()
        if config.curves:
            draw_curves(folder.logs, folder.curves, f"{assembly.plan.agent.name} on {assembly.source.name}")
        if stop.signal is not None:
            log.warning("Stopped with a checkpoint. To continue: %s", folder.command("resume"))
            stop.pass_on()
        video = _film_best(assembly, evaluator, folder) if config.video else None
    except OSError as error:
        if not files.is_disk_full(error):
            raise
        advice = f"Make room, then run: {folder.command('resume')}" if program.collector.env_steps else "Make room."
        raise RunError(f"Cannot write to {folder.path}: {error.strerror}. {advice}") from error
    if not program.updates:
        log.warning("The run ended before its first update, so nothing was learned. Give it a larger budget.")
    return TrainResult(
        dir=folder.path,
        **{name: summary[name] for name in ("env_steps", "episodes", "updates", "wall_seconds")},
        best_score=summary["best"] and summary["best"]["value"],
        curves=folder.curves if config.curves else None,
        video=video,
    )


def _film_best(assembly: Assembly, evaluator: Evaluator, folder: RunFolder) -> Path | None:
    """Borrows the live network, which may be the user's own module, and gives it its weights back."""
    trained = {name: tensor.clone() for name, tensor in assembly.lineup.network.state_dict().items()}
    load_weights(assembly.lineup.network, snapshots.read(snapshots.find(folder.path, "best")).weights)
    try:
        evaluator.film(path := folder.videos / "best.mp4", evaluator.policy)
    except Exception as error:  # the user's renderer; the run itself is complete and saved
        log.warning("There is no video: %s: %s", type(error).__name__, error)
        return None
    finally:
        load_weights(assembly.lineup.network, trained)
    return path
