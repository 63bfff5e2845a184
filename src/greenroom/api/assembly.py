"""Builds the parts of a run from its plan. Bad input shows here, before anything is written."""

import contextlib
import dataclasses
import logging
import math
from functools import partial
from pathlib import Path
from typing import Any

from greenroom.agents.definition import Budget
from greenroom.api.plan import Plan
from greenroom.api.policy import TrainedPolicy, describe_policy
from greenroom.core import code, seeding
from greenroom.core.errors import InputError
from greenroom.core.protocols import Logger, require_methods
from greenroom.core.spec_json import spec_from_json
from greenroom.core.specs import has_large_images, require_compatible
from greenroom.envs.config import AtariConfig, EnvConfig
from greenroom.envs.source import EnvSource
from greenroom.networks.custom import load_weights
from greenroom.runs import snapshots, trees
from greenroom.runs.snapshots import Snapshot, SnapshotKeeper
from greenroom.runtime import device, evaluate
from greenroom.runtime.collect import Collector
from greenroom.runtime.config import DeviceConfig, RunConfig
from greenroom.runtime.evaluator import Evaluator
from greenroom.runtime.learn import Learning
from greenroom.runtime.program import Program

log = logging.getLogger("greenroom")

MAIN = "main"  # the name of a single agent's replay and learner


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
        self.source = EnvSource.create(plan.code["env"], EnvConfig.pick(values), AtariConfig.pick(values))
        env = stack.enter_context(contextlib.closing(self.source.batched(seed=seed("env"), role="actor")))
        self.eval_source = self.source.for_evaluation(plan.code.get("eval_env"))

        budget = Budget(steps=config.steps, num_envs=env.num_streams)
        self.agent = plan.agent(env.spec, plan.agent.config_type.pick(values), budget, parts)
        self.config = config.for_budget(
            budget.horizon(env.spec),
            costly_steps=has_large_images(env.spec.observations),
            episode_limit=self.eval_source.episode_limit,
        )
        if self.config.stop_at is not None and not self.config.eval_episodes:
            raise InputError("stop_at needs evaluations, but eval_episodes is 0.")
        self._custom = [name for name in ("network", "torso") if name in parts]
        self.tuning = device.tune(DeviceConfig.pick(values), env.spec, custom_network=bool(self._custom))
        stack.enter_context(device.threads(self.tuning.threads))
        compute = device.compute_for(self.tuning)

        replay = self.agent.make_replay(seed("replay"))
        replay.require_streams(env.num_streams)
        self.network = self.agent.make_network(compute)
        learner = self.agent.make_learner(self.network, compute, seed("learner"))
        self._learning = Learning(MAIN, learner, replay, compute.device, self.tuning.prefetch)
        stack.callback(self._learning.feed.close)
        policy, observers = self.agent.make_policy(self.network, "train"), plan.code.get("observers", ())
        collector = Collector(env, policy, replay.add, seed=seed("collector"), observers=observers)
        self.program = Program(collector, {MAIN: replay}, {MAIN: self._learning})
        self._lag_steps = replay.window_steps * env.num_streams

    def settings(self) -> dict[str, Any]:
        """Every value in force."""
        configs = (self.config, self.source.config, self.source.atari, self.agent.config, self.tuning)
        values = {name: value for config in configs for name, value in config.given().items()}
        return {"agent": self.plan.agent_name} | self.plan.code_names() | values

    def start_afresh(self) -> None:
        needed = math.ceil(self._learning.steps_before_first_update()) + self._lag_steps
        if self.config.steps is not None and self.config.steps < needed:
            raise InputError(
                f"Learning would never start: steps={self.config.steps:,}, but the first update may need {needed:,} "
                f"(min_replay_size={self._learning.replay.limiter.min_size:,}, and then enough to earn a round of "
                "batches). Raise steps or lower min_replay_size."
            )
        if self.config.init_from is not None:
            snapshot = snapshots.read(snapshots.find(Path(self.config.init_from), "best"))
            require_compatible(self.agent.spec, spec_from_json(snapshot.description["spec"]), self.source.name)
            load_weights(self.network, snapshot.weights)
        self.program.collector.start()
        # An environment's state may hold something that cannot be saved: better to learn that now.
        trees.split(self.program.collector.state_dict(), lambda _: "")

    def snapshot(self) -> Snapshot:
        collector = self.program.collector
        description = describe_policy(
            self.agent,
            agent_name=self.plan.agent_name,
            custom=self._custom,
            source=self.eval_source,
            needs_legal=collector.restricts_moves,
            env_steps=collector.env_steps,
        )
        return Snapshot(self._learning.learner.weights(), description)

    def make_evaluator(self, snapshots_directory: Path) -> Evaluator:
        config, source, env = self.config, self.eval_source, None
        seed = seeding.derive(config.seed, "evaluation env")
        with seeding.isolated(seed):
            if config.eval_episodes:
                env = source.batched(seed=seed, role=evaluate.ROLE, limit=config.eval_episodes)
                self._stack.callback(env.close)
                require_compatible(env.spec, self.agent.spec, source.name)
            if config.video or config.video_every:
                try:
                    evaluate.open_for_rendering(source, seed).close()
                except InputError as error:
                    log.warning("There will be no video. %s", error)
                    self.config = config = dataclasses.replace(config, video=False, video_every=None)

        def run_custom(function: Any) -> Any:
            return function(TrainedPolicy(self.agent, self.network, self.snapshot().description, seed, source))

        return Evaluator(
            config=config,
            source=source,
            env=env,
            policy=self.agent.make_policy(self.network, "evaluate"),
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
