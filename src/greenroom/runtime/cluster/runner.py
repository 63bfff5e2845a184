"""Runs a team of Ray actors, from the process that holds the run folder."""

import contextlib
import logging
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import Any

import torch

from greenroom.core import files
from greenroom.core.errors import InputError, RunError
from greenroom.runs.snapshots import Snapshot
from greenroom.runtime.cluster.messages import Lost, Weights
from greenroom.runtime.cluster.posts import summary_of
from greenroom.runtime.cluster.stalls import describe_stall
from greenroom.runtime.cluster.team import Team
from greenroom.runtime.evaluator import Kept
from greenroom.runtime.interrupts import Stopping, StopRequest
from greenroom.runtime.ledger import Ledger
from greenroom.runtime.watchdog import Watchdog

log = logging.getLogger("greenroom")

_POLL_SECONDS = 0.2


class ClusterRunner:
    def __init__(
        self, team: Team, ledger: Ledger, stop: StopRequest, *, initial: dict[str, Any] | None, max_failures: int
    ) -> None:
        """`initial` is what a new run goes back to if it loses its learner before its first checkpoint."""
        self._team, self._ledger, self._stop = team, ledger, stop
        self._initial, self._max_failures = initial, max_failures
        self._job: tuple[Future[Any], Callable[[Any], None]] | None = None  # the evaluator's
        self._losses, self._counts = 0, (-1, -1)
        self._watchdog = Watchdog(ledger.config.stall_seconds, lambda: describe_stall(team, self._job is not None))
        self.weights: dict[str, torch.Tensor] | None = None  # of the last checkpoint
        team.on_episode, team.on_restart = ledger.reporter.episode, self._count_restart
        team.stop_requested = lambda: stop.signal is not None

    def _count_restart(self, role: str) -> None:
        self._ledger.reporter.restarts[role] += 1
        if role != "actor":
            self._job = None

    def run(self) -> dict[str, Any]:
        """Trains until the budget is spent or a stop is requested. Returns the summary."""
        self._ledger.note_if_over()
        with self._watchdog:
            try:
                return self._run_through_losses()
            except Exception as error:
                self._ledger.salvage(error, self._salvage)
                raise

    def _run_through_losses(self) -> dict[str, Any]:
        lost = False
        while True:
            try:
                if lost:
                    self._restart()
                self._team.begin()
                with contextlib.suppress(Stopping):
                    self._train()
                self._team.ask("close")
                self._checkpoint(last=True)
                return self._ledger.finish("finished" if self._stop.signal is None else "stopped")
            except Lost as error:
                if self._stop.signal is not None:  # as when a scheduler signals every process of a job
                    log.warning("The learner or replay is gone, so nothing more is saved. %s", summary_of(error))
                    return self._ledger.reporter.summary("stopped")
                lost, self._losses = True, self._losses + 1
                if self._losses >= self._max_failures:
                    raise RunError(
                        f"The learner or replay was lost {self._losses} times with no checkpoint in between. The last "
                        f"time:\n{error}"
                    ) from None
                log.warning("The learner or replay was lost. %s", summary_of(error))

    def _restart(self) -> None:
        store = self._ledger.folder.checkpoints
        parts = store.load(store.numbers()[-1], deferred=True) if store.numbers() else self._initial
        assert parts is not None
        self._count_restart("learner")
        self._team.start(parts)
        self._ledger.rewind(parts.get("runner"))
        log.warning("Going on from step %s.", f"{self._team.env_steps:,}")

    def _train(self) -> None:
        team, ledger = self._team, self._ledger
        while not ledger.limit_reached():
            self._evaluate_if_due()
            before = team.updates
            self._wait(min(map(ledger.due_at, ("log", "checkpoint"))), collecting=True)
            pretrained = "pre-training" in team.phase() and ledger.log_is_due_in_pretraining(before)
            if pretrained or (ledger.due("log") and not ledger.limit_reached()):
                ledger.log()
            if ledger.due("checkpoint") and not ledger.limit_reached():
                self._checkpoint()
        team.ask("close")
        if ledger.limit_reached() == "stop_at":
            return
        while team.poll().owed or not team.report.settled:  # the last steps have earned updates too
            self._wait(for_settling=not team.paused)
        if ledger.due("log"):
            ledger.log()
        while self._job or (ledger.config.eval_episodes and ledger.done_at["evaluation"] < team.env_steps):
            self._evaluate_if_due(final=True)
            self._wait()

    def _wait(self, env_steps: float = float("inf"), *, for_settling: bool = False, collecting: bool = False) -> None:
        """Until something may need doing."""
        team, config = self._team, self._ledger.config
        limit = min(env_steps, config.steps or env_steps) if collecting else env_steps
        events = [team.watch(limit, for_settling), *([self._job[0]] if self._job else [])]
        futures.wait(events, _POLL_SECONDS, futures.FIRST_COMPLETED)
        team.poll()
        if self._job and self._job[0].done() and not self._job[0].exception():
            (future, finish), self._job = self._job, None
            finish(future.result())
            if team.evaluator and team.evaluator.life:
                team.evaluator.life.useful = True
        self._stop.check()
        team.supervise(collecting=collecting)
        self._note_progress()

    def _note_progress(self) -> None:
        """Without a limiter, steps go on being counted behind a learner that is stuck."""
        report = self._team.report
        counts, self._counts = self._counts, (report.env_steps, report.updates)
        if counts != self._counts and report.learner_silent < self._ledger.config.stall_seconds / 2:
            self._watchdog.note_progress()
        self._ledger.reporter.tick()

    def _evaluate_if_due(self, *, final: bool = False) -> None:
        """One at a time. Those that fall due in the meantime become one."""
        team, ledger, steps = self._team, self._ledger, self._team.env_steps
        life = team.evaluator and team.evaluator.life
        evaluating = bool(ledger.config.eval_episodes) and (final or ledger.due("evaluation"))
        if not life or self._job or not (evaluating or ledger.due("video")):
            return
        weights = team.ask("weights")
        if evaluating and (final or ledger.due_at("evaluation") <= ledger.due_at("video")):
            snapshot = ledger.save_latest(team.tensors(weights))
            life.work = life.remote.call("evaluate", weights, ledger.kept, snapshot.description)
            self._job = life.work, lambda outcome: self._evaluated(snapshot, weights, *outcome)
        else:
            life.work = life.remote.call("film", weights, ledger.kept)
            self._job = life.work, lambda video: self._filmed(steps, video)

    def _evaluated(self, snapshot: Snapshot, weights: Weights, record: dict[str, Any], kept: Kept) -> None:
        self._ledger.evaluated(snapshot, record | {"weights_age": max(0, self._team.updates - weights.updates)}, kept)

    def _filmed(self, env_steps: int, video: bytes) -> None:
        files.write_bytes(self._ledger.folder.video_at(env_steps), video)
        self._ledger.filmed(env_steps)

    def _checkpoint(self, *, last: bool = False) -> None:
        """The learner rests only while its state is copied, and actors only if the limiter says so."""
        team, config = self._team, self._ledger.config
        team.ask("hold", True)
        while not team.poll().settled:
            team.check_learner()
            if (last or self._stop.signal is not None) and team.report.learner_silent > config.stall_seconds:
                raise Lost("It has stopped answering.")
            futures.wait([team.watch(float("inf"), True)], _POLL_SECONDS)
        weights = team.tensors(team.ask("weights"))
        parts = team.capture(with_replay=config.keep_replays > 0)
        team.ask("hold", last)
        self._ledger.checkpoint(parts, weights)
        team.ask("release_chunks")
        self.weights, self._losses = weights, 0

    def _salvage(self) -> None:
        with contextlib.suppress(Lost, InputError):
            self._team.ask("close")
            self._checkpoint(last=True)
