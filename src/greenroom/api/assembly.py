"""Builds the parts of a run from its plan. Bad input shows here, before anything is written."""

import contextlib
import dataclasses
import logging
from functools import partial
from pathlib import Path
from typing import Any

from greenroom.agents.definition import Budget
from greenroom.api.lineup import Lineup, Seating
from greenroom.api.plan import DEMONSTRATIONS, Plan, require_named
from greenroom.api.policy import TrainedPolicy, describe_policy
from greenroom.core import code, machine, seeding
from greenroom.core.errors import InputError, unknown
from greenroom.core.protocols import Logger, require_methods
from greenroom.core.spec_json import spec_from_json
from greenroom.core.specs import require_compatible
from greenroom.envs.config import AtariConfig, EnvConfig
from greenroom.envs.source import EnvSource
from greenroom.networks.custom import load_weights
from greenroom.runs import snapshots, trees
from greenroom.runs.snapshots import Snapshot, SnapshotKeeper
from greenroom.runtime import device, evaluate
from greenroom.runtime.collect import Collector
from greenroom.runtime.config import DeviceConfig, RunConfig
from greenroom.runtime.demonstrations import load_demonstrations, require_support
from greenroom.runtime.evaluator import Evaluator
from greenroom.runtime.learn import Learning
from greenroom.runtime.program import Program

log = logging.getLogger("greenroom")


class Assembly:
    """`stack` closes the environments and threads, and gives the process its global state back."""

    def __init__(self, plan: Plan, stack: contextlib.ExitStack) -> None:
        self.plan, self._stack = plan, stack
        values, parts = plan.values, plan.parts()
        config = RunConfig.pick(values)
        if config.actors:
            raise InputError("This version trains in one process: use actors=0, with num_envs and env_workers.")
        seed = partial(seeding.derive, config.seed)
        stack.enter_context(seeding.isolated(seed("globals")))
        self.source = EnvSource.create(
            plan.code["env"], EnvConfig.pick(values), AtariConfig.pick(values), plan.agent.default_num_envs
        )
        env = stack.enter_context(contextlib.closing(self.source.batched(seed=seed("env"), role="actor")))
        self.eval_source = self.source.for_evaluation(plan.code.get("eval_env"))
        spec, self._num_envs = env.spec, env.num_streams // env.spec.players

        budget = Budget(steps=config.steps, num_envs=self._num_envs, demonstrations=DEMONSTRATIONS in plan.code)
        if config.self_play and spec.players == 1:
            raise InputError(f"self_play is for games of several players, and {self.source.name} has one.")
        seating: Seating = "single" if spec.players == 1 else "shared" if config.self_play else "per seat"
        self.lineup = lineup = Lineup(plan.agent, spec, plan.agent.config_type.pick(values), budget, parts, seating)
        self.config = config.for_budget(budget.horizon(spec), spec, episode_limit=self.eval_source.episode_limit)
        self._check_evaluation()
        self.tuning = device.tune(DeviceConfig.pick(values), spec, custom_network=bool(lineup.custom))
        stack.enter_context(device.threads(self.tuning.threads))
        machine.keep_freed_memory()
        compute = device.compute_for(self.tuning)

        replays = {name: lineup.agents[i].make_replay(seed("replay") + i) for i, name in enumerate(lineup.names)}
        self._streams_per_replay = env.num_streams // len(replays)
        for replay in replays.values():
            replay.require_streams(self._streams_per_replay)
        self._mixed = require_support(replay, spec, plan.agent.name) if budget.demonstrations else None
        lineup.make_networks(compute)
        learnings = {}
        for i, name in enumerate(lineup.names):
            learner = lineup.agents[i].make_learner(lineup.networks[i], compute, seed("learner") + i)
            learnings[name] = Learning(name, learner, replays[name], compute.device, self.tuning.prefetch)
            stack.callback(learnings[name].feed.close)
        sink, observers = lineup.sink([replay.add for replay in replays.values()]), plan.code.get("observers", ())
        collector = Collector(env, lineup.policy("train"), sink, seed=seed("collector"), observers=observers)
        self.program = Program(collector, replays, learnings)

    def _check_evaluation(self) -> None:
        config, columns = self.config, evaluate.built_in_columns(self.lineup.spec.players)
        if config.stop_at is not None and not config.eval_episodes:
            raise InputError("stop_at needs evaluations, but eval_episodes is 0.")
        if config.best_metric not in columns and not (
            self.plan.code.get("observers") or self.plan.code.get("evaluators")
        ):
            raise unknown("best_metric", config.best_metric, columns, "logs/evaluator.csv")

    def settings(self) -> dict[str, Any]:
        """Every value in force."""
        env_config = self.source.config.fill(num_envs=self._num_envs)
        configs = (self.config, env_config, self.source.atari, self.lineup.agents[0].config, self.tuning)
        values = {name: value for config in configs for name, value in config.given().items()}
        return {"agent": self.plan.agent_name} | self.plan.code_names() | values

    def _check_budget(self) -> None:
        learning, *others = self.program.learnings.values()
        bounds = learning.steps_before_first_update(self._streams_per_replay)
        steps, (least, most) = self.config.steps, (bound * (1 + len(others)) for bound in bounds)
        if steps is None or steps >= most or learning.pretraining:
            return
        warm_up = learning.replay.limiter.min_size
        cause = f"min_replay_size={warm_up:,}, and then enough for a round of batches" if warm_up else "a whole batch"
        reason = (
            f"steps={steps:,}, but the first update may need {most:,} ({cause}). Raise steps, or lower "
            f"{'min_replay_size, ' * bool(warm_up)}batch_size or num_envs."
        )
        if steps < least or learning.replay.windows.period is None:  # only sequences gain much from short episodes
            raise InputError(f"Learning would never start: {reason}")
        log.warning("Learning will start only if episodes are short: %s", reason)

    def start_afresh(self) -> None:
        spec, collector = self.lineup.spec, self.program.collector
        self._check_budget()
        if self.config.init_from is not None:
            snapshot = snapshots.read(snapshots.find(Path(self.config.init_from), "best"))
            require_compatible(spec, spec_from_json(snapshot.description["spec"]), self.source.name)
            if (seating := snapshot.description["seating"]) != self.lineup.seating:
                flag = "with" if seating == "shared" else "without"
                raise InputError(f"The weights in {self.config.init_from} are for a run {flag} self_play.")
            load_weights(self.lineup.network, snapshot.weights)
        collector.start()
        # An environment's state may hold something that cannot be saved: better to learn that now.
        trees.split(collector.state_dict(), lambda _: "")
        if self._mixed is not None:
            source = require_named(DEMONSTRATIONS, self.plan.code[DEMONSTRATIONS])
            load_demonstrations(self._mixed, source, spec, use_legal=collector.restricts_moves)
            self._mixed.require_legal_moves(collector.restricts_moves)

    def snapshot(self) -> Snapshot:
        collector = self.program.collector
        description = describe_policy(
            self.lineup,
            agent_name=self.plan.agent_name,
            source=self.eval_source,
            needs_legal=collector.restricts_moves,
            env_steps=collector.env_steps,
        )
        return Snapshot(self.lineup.network.state_dict(), description)

    def make_evaluator(self, snapshots_directory: Path) -> Evaluator:
        config, source, env = self.config, self.eval_source, None
        seed = seeding.derive(config.seed, "evaluation env")
        with seeding.isolated(seed):
            if config.eval_episodes:
                env = source.batched(seed=seed, role=evaluate.ROLE, limit=config.eval_episodes)
                self._stack.callback(env.close)
                require_compatible(env.spec, self.lineup.spec, source.name)
            if config.video or config.video_every:
                try:
                    evaluate.open_for_rendering(source, seed).close()
                except InputError as error:
                    log.warning("There will be no video. %s", error)
                    self.config = config = dataclasses.replace(config, video=False, video_every=None)

        def run_custom(function: Any) -> Any:
            seats, description = range(self.lineup.spec.players), self.snapshot().description
            policies = [TrainedPolicy(self.lineup, description, seed, seat, source) for seat in seats]
            return function(policies if len(policies) > 1 else policies[0])

        return Evaluator(
            config=config,
            source=source,
            env=env,
            policy=self.lineup.policy("evaluate"),
            observers=self.plan.code.get("observers", ()),
            custom=[partial(run_custom, code.resolve(each)) for each in self.plan.code.get("evaluators", ())],
            snapshot=self.snapshot,
            keeper=SnapshotKeeper(snapshots_directory, config.best_metric, config.best_mode),
        )

    def make_loggers(self, directory: Path) -> list[Logger]:
        """Each is a logger, or a factory that is given `dir` if it asks for it."""
        loggers = []
        for given in map(code.resolve, self.plan.code.get("loggers", ())):
            is_factory = isinstance(given, type) or (callable(given) and not hasattr(given, "write"))
            with seeding.isolated(0):
                loggers.append(code.call(given, {"dir": directory}) if is_factory else given)
            require_methods(loggers[-1], Logger)
        return loggers
