"""The backend that trains a population, whether its members live in this process or in Ray actors."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from statistics import fmean
from typing import Any, cast

from greenroom.agents.definition import Budget
from greenroom.core import files, machine, seeding
from greenroom.core.chunks import REPLAY
from greenroom.core.errors import InputError, WorkerLost
from greenroom.core.protocols import Record
from greenroom.population import checks, pool_file
from greenroom.population.abps import ABPS, collector_state, shared_replay_design
from greenroom.population.collector import CollectorLink, LocalCollector
from greenroom.population.config import PopulationConfig
from greenroom.population.hyperparameters import Hyperparameters, Pool
from greenroom.population.members import Call, LongCall, Member, MemberEvaluation, MemberGroup, WorkerPool, member_spec
from greenroom.population.pbt import PBT
from greenroom.population.population import Population
from greenroom.replay import ReplayDesign
from greenroom.runs.folder import RunFolder
from greenroom.runs.snapshots import Snapshot, SnapshotKeeper, member_folder
from greenroom.runtime import build, checkpoint, device, probing
from greenroom.runtime.backend import Backend, Evaluation, Heartbeat, LogRow, completed
from greenroom.runtime.checkpoint import Checkpoint, EvaluatorWeights, State
from greenroom.runtime.evaluator import Evaluator
from greenroom.runtime.interrupts import StopRequest
from greenroom.runtime.request import RunRequest
from greenroom.runtime.spec import resolve

log = logging.getLogger("greenroom")


class PopulationBackend(Backend):
    """Runs a `Population`. Its steps are those of all members together, and its snapshot is of the best member."""

    def __init__(self, request: RunRequest, folder: RunFolder, stack: contextlib.ExitStack, stop: StopRequest) -> None:
        super().__init__(request, folder, stack, stop)
        config = pool_file.with_size(cast(PopulationConfig, request.population).with_defaults())
        checks.check_request(request, config)
        stack.enter_context(seeding.isolated(self._seed("globals")))
        steps = _steps_per_replay(request.run.steps, config)
        config, source = config.with_rounds(request.env_source(), steps)
        if request.run.actors:
            env = probing.probe(request, source, self._seed("env"))
        else:
            self._env = build.build_env(source, self._seed("env"), stack)
            env = probing.EnvFacts(self._env.spec, self._env.num_streams, self._env.reset(0).legal is not None)
        self.restricts_moves = env.restricts_moves
        if env.spec.players > 1:
            raise InputError(f"A population is for tasks with one player, and this game has {env.spec.players}.")

        budget = Budget(steps=steps, num_envs=env.num_envs)
        spec = resolve(request, folder, source, env.spec, env.num_envs, budget)
        cluster = spec.cluster.for_budget(budget.horizon(env.spec), 1, env.num_envs)
        self.spec = dataclasses.replace(spec, cluster=cluster)
        self.config = config.for_agent(spec.agent.config)
        self._is_new = True

    def _resolve_schedule(self, pool: Pool, idle_steps: int) -> None:
        """Turns one member's schedule into the whole run's. `idle_steps` were taken by members not trained now."""
        asked, of_one = self.request.run, self.spec.run
        config = self.config.sized(len(pool))
        collectors = config.num_collectors
        if "eval_every" in asked.given():
            config = dataclasses.replace(config, iteration_steps=max(1, asked.eval_every // collectors))
        config = config.fill(iteration_steps=of_one.eval_every)
        self.config = config.fill(pbt_min_steps=config.iteration_steps)

        iteration_steps = config.iteration_steps * collectors
        limits = [asked.steps, config.iterations and config.iterations * iteration_steps + idle_steps]
        log_every = of_one.log_every and of_one.log_every * collectors
        changes = asked.fill(checkpoint_every=iteration_steps, log_every=log_every).given()
        changes |= {"steps": min(filter(None, limits), default=None), "eval_every": iteration_steps}
        self.spec = dataclasses.replace(self.spec, run=dataclasses.replace(of_one, **changes))

    def _build_population(self, pool: Pool, scheme_state: State) -> Population:
        """Builds all but the members themselves. `scheme_state` is empty unless the run is resumed."""
        trained = self.config.train_members or pool
        idle_steps = sum(steps for name, steps in scheme_state.get("spent", {}).items() if name not in trained)
        self._resolve_schedule(pool, idle_steps)
        checks.check_members(self.config, pool, self.spec, stays_here=self.request.stays_here)
        design = None
        if self.config.shares:
            design = shared_replay_design(self.spec, pool, scheme_state.get("window_steps"))
        machine.keep_freed_memory()
        start_workers = self._start_on_ray if self.spec.run.actors else self._start_here
        workers, collector = start_workers(list(pool), design)
        self.tuning = workers.tuning
        common = (self.spec, self.config, pool, workers, self._add_row)
        if collector and design:
            return ABPS(*common, collector=collector, window_steps=design.windows.steps)
        return PBT(*common)

    def _start_here(self, names: list[str], shared: ReplayDesign | None) -> tuple[WorkerPool, CollectorLink | None]:
        """Makes room for the members in this process. Under ABPS, `shared` is the replay of them all."""
        self._give_up_video(Evaluator(self.spec, None).obstacle_to_video())
        spec, stack = self.spec, self._stack
        group = stack.enter_context(MemberGroup(spec, spec.device, 0 if shared else len(names)))
        stack.enter_context(device.threads(group.tuning.threads))
        return group, LocalCollector(spec, shared, self._env, group.compute) if shared else None

    def _start_on_ray(self, names: list[str], shared: ReplayDesign | None) -> tuple[WorkerPool, CollectorLink | None]:
        """As `_start_here`, but this process is left with no environment and no replay."""
        from greenroom.distributed import session, shipping  # they need the `ray` extra
        from greenroom.population.remote import RemoteWorkerPool

        spec, stack, given = self.spec, self._stack, self.spec.cluster.given()
        stack.enter_context(device.threads(1))
        is_private = stack.enter_context(
            session.connected(self.request.address, dashboard=given.get("dashboard", False))
        )
        with contextlib.chdir(self.request.cwd):
            package = shipping.prepare(spec, given.get("ship", ()), same_disk=is_private)
        workers = RemoteWorkerPool(spec, names, package, shared_replay=shared, restarts=self.restarts)
        stack.callback(workers.close)
        workers.start()
        self._give_up_video(workers.obstacle_to_video())
        return workers, workers.collector

    def _add_row(self, row: LogRow) -> None:
        self.rows.append(row)

    def settings(self) -> dict[str, Any]:
        """`eval_every` follows from `iteration_steps`, and `steps` is saved as it was given."""
        values = super().settings() | self.config.given() | {"steps": self.request.run.steps}
        del values["eval_every"]
        return values

    # How far the run has come

    @property
    def env_steps(self) -> int:
        return self._population.env_steps

    @property
    def episodes(self) -> int:
        return self._population.episodes

    @property
    def updates(self) -> int:
        return self._population.updates

    def take_metrics(self) -> Record:
        return self._population.take_metrics()

    def totals(self) -> Record:
        return {"eval_steps": self._population.eval_steps, "selection_steps": self._population.selection_steps}

    def describe_stall(self) -> str:
        absent = [name for name in self._population.trained if name not in self._population.workers.present()]
        cause = "the collector or a member" if self.config.shares else "a member's step, update or checkpoint"
        if absent:
            cause = f"a process for {', '.join(absent)}"
        return f"at step {self.env_steps:,}, the population waits for {cause}."

    # Training

    def start(self) -> None:
        checks.warn_of_unused(cast(PopulationConfig, self.request.population))
        # A coefficient of the user's own is in the units of the scores already.
        has_usual_coefficient = self.config.bandit_ucb_coeff == PopulationConfig.bandit_ucb_coeff
        self.config = self.config.fill(bandit_scale_bonus=has_usual_coefficient)
        pool = pool_file.read_or_draw(self.config, self.spec)
        with seeding.isolated(0):
            agents = build.build_agents(member_spec(self.spec, {}))
            [learner] = build.build_learners(agents, build.CPU, 0).values()
        self._require_first_update(learner)
        self._population = population = self._build_population(pool, {})
        for name, hyperparameters in pool.items():
            population.workers.install(name, hyperparameters, None)
        population.start()
        self._leader = population.trained[0]

    def resume(self, number: int) -> None:
        saved = checkpoint.load(self.folder.checkpoints, number, lazy=bool(self.request.run.actors))
        assert saved.population is not None
        assert saved.runner is not None
        was_scaled = saved.runner.settings.get("bandit_scale_bonus", False)  # the first release had no such setting
        self.config = self.config.fill(bandit_scale_bonus=was_scaled)
        # The saved state of a member that was lost is older than the population's, and so are its hyperparameters.
        stored = saved.population["recipes"] | {name: state["recipe"] for name, state in saved.members.items()}
        pool = {name: Hyperparameters.from_stored(each) for name, each in stored.items()}
        checks.check_changes(saved.runner.settings, self.config, self.spec.agent.config, pool)

        self._population = population = self._build_population(pool, saved.population["scheme"])
        population.load_state_dict(saved.collector)
        for name, hyperparameters in pool.items():
            population.workers.install(name, hyperparameters, _member_state(saved, name))
        population.load_scheme(saved.population["scheme"], saved.shared_replay)
        seeding.restore_globals(saved.generators)
        self._leader, self._is_new = saved.population["leader"], False

    def begin(self) -> None:
        run, names = self.spec.run, self._population.pool
        folders = {name: member_folder(self.folder.snapshots, name) for name in names}
        self._keepers = {name: SnapshotKeeper(folders[name], run.best_metric, run.best_mode) for name in names}
        if self._is_new:
            self._save_pool(0)
            for name in names:
                self._population.log_lineage("born", name)

    def advance(self, until: float, heartbeat: Heartbeat) -> None:
        if self._population.advance(self.spec.run.steps or math.inf, heartbeat):
            heartbeat()
        else:
            time.sleep(0.05)
        self._restore_lost_members()
        self._restore_lost_collector()

    def _restore_lost_members(self) -> None:
        population = self._population
        names = population.workers.vacant()
        saved = checkpoint.load_newest(self.folder.checkpoints) if names else None
        for name in names:
            state = _member_state(saved, name)
            if state:
                population.pool[name] = Hyperparameters.from_stored(state["recipe"])
            population.workers.install(name, population.pool[name], state)
            population.log_lineage("restored", name)
            population.forget_scores(name)

    def _restore_lost_collector(self) -> None:
        """Its replay goes back to the last checkpoint. The members keep what they have learned since."""
        population = self._population
        if isinstance(population, ABPS) and population.collector.is_vacant():
            with contextlib.suppress(WorkerLost):  # the next one is given the same
                population.load_collector(self._saved_collector())

    def _saved_collector(self) -> State:
        saved = checkpoint.load_newest(self.folder.checkpoints)
        if saved is None:
            return {}
        assert saved.population is not None
        return collector_state(saved.population["scheme"], saved.shared_replay, with_round=False)

    @property
    def is_between_steps(self) -> bool:
        return self._population.is_between_steps()

    # Evaluating

    def evaluate(self, evaluator_weights: EvaluatorWeights, heartbeat: Heartbeat) -> Future[Evaluation | None]:
        """Evaluates every member, and gives the best one's result. Each keeps its own evaluator's weights."""
        population, run = self._population, self.spec.run
        population.finish_updates()
        names = population.active() if run.eval_episodes else []
        calls = {name: LongCall(Member.evaluate, self._describe_member(name)) for name in names}
        evaluations = dict(population.call(calls, heartbeat))

        iteration = self.env_steps // run.eval_every
        for name, evaluation in evaluations.items():
            population.eval_steps += evaluation.steps
            population.note_evaluation(name, evaluation.record)
        for name in population.active():
            row = {"member": name, "iteration": iteration} | population.score_columns(name)
            row |= population.member_columns(name)
            if name in evaluations:
                self._keepers[name].save_if_best(evaluations[name].snapshot, evaluations[name].record)
                row |= evaluations[name].record
            population.log("members", row)
        if self.env_steps and self.config.evolves:
            self._save_pool(math.ceil(self.env_steps / run.eval_every))
        return completed(self._choose_leader(evaluations, iteration) if evaluations else None)

    def _choose_leader(self, evaluations: dict[str, MemberEvaluation], iteration: int) -> Evaluation:
        """Returns the best member's evaluation, with columns about the whole population."""
        scores = {name: self._keepers[name].score(evaluation.record) for name, evaluation in evaluations.items()}
        ranked = sorted(scores, key=scores.__getitem__, reverse=self.spec.run.best_mode == "max")
        self._leader, top_quartile = ranked[0], ranked[: math.ceil(len(ranked) / 4)]
        best = evaluations[self._leader]
        record = best.record | {"member": self._leader, "iteration": iteration}
        record |= {"top_quartile": fmean(scores[name] for name in top_quartile), "pool_mean": fmean(scores.values())}
        return Evaluation(best.snapshot, record | self.totals(), {})

    def record_video(self, snapshot: Snapshot, heartbeat: Heartbeat) -> Future[bytes]:
        return completed(self._population.workers.record_video(snapshot, heartbeat))

    # Saving

    def _describe_member(self, name: str) -> dict[str, Any]:
        """The description of a member's snapshot. One that has its own environments adds their statistics itself."""
        description = member_spec(self.spec, self._population.pool[name].settings).describe(
            env=self.spec.eval_env,
            restricts_moves=self.restricts_moves,
            env_steps=self.env_steps,
            env_statistics=self._population.env_statistics(),
        )
        return {"member": name} | description

    def _snapshots(self, names: list[str]) -> dict[str, Snapshot]:
        """The snapshots of those members that can be reached and have not diverged."""
        population = self._population
        population.finish_updates()
        names = [name for name in names if name not in population.diverged]
        return dict(population.call({name: Call(Member.snapshot, self._describe_member(name)) for name in names}))

    def snapshot(self) -> Snapshot | None:
        return self._snapshots([self._leader]).get(self._leader)

    def _save_pool(self, iteration: int) -> None:
        text = pool_file.to_json(self._population.pool, self.spec.agent.config)
        files.write_bytes(self.folder.pools / f"hparam-{iteration}.json", text)

    @property
    def can_save(self) -> bool:
        """After an error, the members are no longer in step with the counts."""
        return False

    def save(self, write: Callable[[Checkpoint, Snapshot], None], *, last: bool) -> None:
        while True:
            with contextlib.suppress(WorkerLost):  # while its chunks were fetched; the next attempt does without it
                return self._try_to_save(write)

    def _try_to_save(self, write: Callable[[Checkpoint, Snapshot], None]) -> None:
        population, with_replay = self._population, self.spec.run.keep_replays > 0
        snapshots = self._snapshots(list(population.pool))
        states = population.call_each(list(population.pool), Call(Member.state_dict, with_replay))
        lost = population.pool.keys() - states.keys()
        earlier = checkpoint.load_newest(self.folder.checkpoints) if lost else None
        for name in lost:
            state = _member_state(earlier, name)
            if state:
                states[name] = state
        if not snapshots:
            log.warning("No member could be reached, so the last checkpoint stands.")
            return
        if self._leader not in snapshots:
            self._leader = next(iter(snapshots))

        replays = {name: state.pop(REPLAY) for name, state in states.items() if REPLAY in state}
        stored = {name: hyperparameters.to_stored() for name, hyperparameters in population.pool.items()}
        saved = Checkpoint(collector=population.state_dict(), generators=seeding.global_state(), members=states)
        scheme = population.scheme_state()
        if isinstance(population, ABPS):
            try:
                scheme |= population.collector.state_dict(with_replay)
            except WorkerLost:
                scheme |= self._saved_collector()
        shared_replay = scheme.pop(REPLAY, None)
        saved.population = {"recipes": stored, "leader": self._leader, "scheme": scheme}
        if with_replay:
            saved.replays, saved.shared_replay = replays, shared_replay
        write(saved, snapshots[self._leader])
        population.workers.release()
        for name, snapshot in snapshots.items():
            self._keepers[name].save("latest", snapshot)


def _steps_per_replay(total: int | None, config: PopulationConfig) -> int | None:
    """The steps that one replay will see, for which the members' defaults are chosen."""
    limits = [total and max(1, total // config.num_collectors)]
    if config.iterations and "iteration_steps" in config.given():
        limits.append(config.iterations * config.iteration_steps)
    return min(filter(None, limits), default=None)


def _member_state(saved: Checkpoint | None, name: str) -> State | None:
    """A member's saved state, with its replay if that was kept. None if it was lost before it was ever saved."""
    if saved is None or name not in saved.members:
        return None
    replay = (saved.replays or {}).get(name)
    return saved.members[name] | {REPLAY: replay} if replay else saved.members[name]
