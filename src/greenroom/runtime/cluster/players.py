"""The roles that step environments: actors and the evaluator. Each follows the learner with a network of its own."""

import contextlib
import dataclasses
import signal
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

from greenroom.core import machine, seeding
from greenroom.core.protocols import Record
from greenroom.core.settings import AUTO
from greenroom.core.specs import require_compatible
from greenroom.runtime import device
from greenroom.runtime.blueprint import Blueprint
from greenroom.runtime.cluster.config import ClusterConfig
from greenroom.runtime.cluster.courier import Courier, follow
from greenroom.runtime.cluster.messages import Remote, Weights
from greenroom.runtime.collect import Collector
from greenroom.runtime.evaluator import Kept
from greenroom.runtime.lineup import Lineup


def acting_lineup(blueprint: Blueprint, *, gpu: bool = False) -> Lineup:
    return place_for_acting(blueprint.lineup(), blueprint, gpu=gpu)


def place_for_acting(lineup: Lineup, blueprint: Blueprint, *, gpu: bool = False) -> Lineup:
    wanted = dataclasses.replace(blueprint.device, device="cuda" if gpu else "cpu", threads=AUTO)
    lineup.make_networks(device.compute_for(device.tune(wanted, lineup)))
    return lineup


def settle_in(seed: int) -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # or an environment could not end its children
    seeding.seed_globals(seed)
    torch.set_num_threads(machine.usable_cores())
    machine.keep_freed_memory()


def _settled_lineup(blueprint: Blueprint, config: ClusterConfig, role: str, seed: int) -> Lineup:
    settle_in(seed)
    return acting_lineup(blueprint, gpu=bool(config.resources(role).get("GPU")))


class ActorRole:
    def __init__(
        self, blueprint: Blueprint, config: ClusterConfig, exchange: Remote, session: int, index: int, env_steps: int
    ) -> None:
        seed = partial(blueprint.seed, "actor", session, env_steps)  # no life repeats another's episodes
        lineup = _settled_lineup(blueprint, config, "actor", seed("globals"))
        self._env = blueprint.source.batched(seed=seed("env"), role="actor")
        require_compatible(self._env.spec, blueprint.spec, blueprint.source.name)
        self._courier, self._index = Courier(exchange, session, lineup, config), index
        self._collector = Collector(
            self._env,
            lineup.policy("train"),
            self._courier.sink,
            seed=seed("collector"),
            observers=blueprint.observers,
            share=(index, blueprint.config.actors),
        )

    def run(self) -> None:
        courier, collector = self._courier, self._collector
        with contextlib.closing(self._env):
            courier.join(self._index)
            collector.start(courier.ask_for_predecessors())
            courier.lasting = collector.lasting
            ended: list[Record] = []
            while courier.status == "open":
                collector.env_steps = courier.env_steps
                if courier.block_is_new:
                    courier.metrics = collector.metrics()
                # Each call stores the rows that the call before it returned records for.
                stored, ended = ended, collector.collect()
                courier.end_tick(stored)


class EvaluatorRole:
    def __init__(self, blueprint: Blueprint, config: ClusterConfig, exchange: Remote, session: int) -> None:
        self._lineup = _settled_lineup(blueprint, config, "evaluator", blueprint.seed("evaluator"))
        self._stack = contextlib.ExitStack()
        self._evaluator = blueprint.evaluator(self._lineup, self._stack)
        self._exchange, self._session = exchange, session
        self._beat_every, self._beaten_at = min(1.0, config.actor_timeout / 4), 0.0

    def obstacle_to_video(self) -> str | None:
        self._beat()
        obstacle = self._evaluator.obstacle_to_video()
        self._rest()
        return obstacle

    def _beat(self) -> None:
        if time.monotonic() - self._beaten_at >= self._beat_every:
            self._exchange.call("beat", self._session, True).result()
            self._beaten_at = time.monotonic()

    def _rest(self) -> None:
        self._exchange.call("beat", self._session, False).result()
        self._beaten_at = 0.0

    def _take(self, weights: Weights) -> None:
        follow(self._lineup, weights, self._exchange.fetch(weights.handle).result())
        self._beat()

    def evaluate(self, weights: Weights, kept: Kept, description: dict[str, Any]) -> tuple[Record, Kept]:
        started = time.monotonic()
        self._take(weights)
        record, kept = self._evaluator.play(description["env_steps"], kept, self._beat)
        self._rest()  # the user's evaluators may take as long as they like
        self._evaluator.add_custom_columns(record, description)
        return record | {"eval_seconds": round(time.monotonic() - started, 3)}, kept

    def film(self, weights: Weights, kept: Kept) -> bytes:
        """An MP4 file."""
        self._take(weights)
        with tempfile.TemporaryDirectory() as folder:
            self._evaluator.film(path := Path(folder) / "video.mp4", kept, self._beat)
            self._rest()
            return path.read_bytes()

    def close(self) -> None:
        self._stack.close()
