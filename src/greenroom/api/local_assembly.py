"""Builds a run whose parts all live in this process."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from greenroom.api.assembly import Assembly
from greenroom.api.plan import Plan
from greenroom.core import machine, seeding
from greenroom.networks.custom import load_weights
from greenroom.runs import trees
from greenroom.runs.snapshots import Snapshot
from greenroom.runtime import device
from greenroom.runtime.collect import Collector
from greenroom.runtime.interrupts import StopRequest
from greenroom.runtime.learn import Learning
from greenroom.runtime.ledger import Ledger
from greenroom.runtime.local import LocalRunner
from greenroom.runtime.program import Program
from greenroom.runtime.replays import Replays


class LocalAssembly(Assembly):
    def __init__(self, plan: Plan, stack: contextlib.ExitStack) -> None:
        super().__init__(plan, stack)
        stack.enter_context(seeding.isolated(seeding.derive(self.config.seed, "globals")))
        env = self.source.batched(seed=seeding.derive(self.config.seed, "env"), role="actor")
        stack.callback(env.close)
        self._lay_out(env.spec, env.num_streams // env.spec.players)
        blueprint, lineup = self.blueprint, self.lineup
        self.tuning = tuning = device.tune(blueprint.device, lineup)
        stack.enter_context(device.threads(tuning.threads))
        machine.keep_freed_memory()
        compute = device.compute_for(tuning)

        replays = Replays()
        for i, (name, design) in enumerate(self.designs.items()):
            design.require_limiter()
            replays[name] = design.build(blueprint.seed("replay") + i)
        lineup.make_networks(compute)
        learnings = {}
        for name, learner in blueprint.learners(lineup, compute).items():
            learnings[name] = Learning(name, learner, replays[name], compute.device, tuning.prefetch)
            stack.callback(learnings[name].feed.close)
        sink, seed = lineup.sink([replay.add for replay in replays.values()]), blueprint.seed("collector")
        collector = Collector(env, lineup.policy("train"), sink, seed=seed, observers=blueprint.observers)
        self.progress = self.program = Program(collector, replays, learnings)
        self._evaluator = blueprint.evaluator(lineup, stack)
        self._settle_video(self._evaluator.obstacle_to_video())

    @property
    def restricts_moves(self) -> bool:
        return self.program.collector.restricts_moves

    def start_afresh(self) -> None:
        self._check_budget(self.program.learnings[self.lineup.names[0]].learner)
        self._load_origin({name: learning.learner for name, learning in self.program.learnings.items()})
        self.program.collector.start()
        # An environment's state may hold something that cannot be saved: better to learn that now.
        trees.split(self.program.collector.state_dict(), lambda _: "")
        for replay in self.program.replays.mixed().values():
            self._load_demonstrations(replay)

    def start_from(self, load: Callable[..., dict[str, Any]]) -> None:
        self.program.load_parts(load())  # only now, when replay has judged its room

    def run(self, ledger: Ledger, stop: StopRequest) -> dict[str, Any]:
        return LocalRunner(self.program, self._evaluator, ledger, stop).run()

    def film(self, path: Path, snapshot: Snapshot, stop: StopRequest) -> None:
        """Borrows the live network, which may be the user's own module, and gives it its weights back."""
        network = self.lineup.network
        trained = {name: tensor.clone() for name, tensor in network.state_dict().items()}
        load_weights(network, snapshot.weights)
        try:
            self._evaluator.film(path, {}, stop.check)
        finally:
            load_weights(network, trained)
