"""A population's members, and the one way to reach them, whether they live in this process or in others.

calls = {"worker_0": LongCall(Member.train, steps=100), "worker_1": LongCall(Member.train, steps=50)}
for name, turn in workers.call(calls, heartbeat):
    ...
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, Protocol, TypeVar, cast

import numpy as np

from greenroom.agents.definition import with_copied_modules
from greenroom.agents.settings import EpsilonSettings
from greenroom.core import seeding
from greenroom.core.chunks import REPLAY
from greenroom.core.errors import Diverged
from greenroom.core.protocols import LASTING, BatchedEnvironment, Policy, PolicyState, Record
from greenroom.core.rows import Rows
from greenroom.envs.statistics import Statistics, load_statistics
from greenroom.learning.optimizers import without_moments
from greenroom.networks.custom import load_weights, require_finite
from greenroom.population.hyperparameters import Hyperparameters
from greenroom.runs.snapshots import Snapshot
from greenroom.runtime import build, device, rollout
from greenroom.runtime.actor import ClockedPolicy
from greenroom.runtime.backend import Heartbeat, Weights
from greenroom.runtime.checkpoint import ENV_STATISTICS, MAIN, EvaluatorWeights, State
from greenroom.runtime.config import DeviceConfig
from greenroom.runtime.evaluator import Evaluator
from greenroom.runtime.interrupts import Stopping
from greenroom.runtime.learner import LocalLearner, MeteredLearner
from greenroom.runtime.multi_agent import AgentSpec, MultiAgent
from greenroom.runtime.prefetch import Transfer
from greenroom.runtime.replays import on_device
from greenroom.runtime.spec import RunSpec
from greenroom.runtime.training_loop import TrainingLoop

P = ParamSpec("P")
T = TypeVar("T")

Columns = dict[str, Any]  # of one batch


class Turn(NamedTuple):
    """What a member did in one call of `Member.train`."""

    steps: int
    updates: int
    episodes: list[tuple[int, Record]]  # each with the steps that the turn had taken by its end
    had_learned: bool  # the member had made an update before the turn began
    diverged: bool


class MemberEvaluation(NamedTuple):
    """One member's evaluation, and the environment steps that it took."""

    record: Record
    snapshot: Snapshot
    steps: int


def member_spec(spec: RunSpec, settings: Mapping[str, Any]) -> AgentSpec:
    """The run's agent with one member's own `settings`, and with its own copy of any module that the user gave."""
    config = spec.agent.config.overridden(settings)
    return dataclasses.replace(spec.agent, config=config, code=with_copied_modules(spec.agent.code))


def training_policy(agents: MultiAgent, updates: Callable[[], int], *, observed: bool) -> Policy:
    """A member's exploring policy. Epsilon follows its own `updates`, not warm-up or the other members' steps."""
    policy, agent = agents.training_policy(observed=observed), agents.agents[0]
    config = agent.config
    if not isinstance(config, EpsilonSettings):
        return policy
    design = agent.replay_design()
    steps_per_update = config.batch_size * design.windows.steps_per_item / design.limiter.samples_per_insert  # type: ignore[attr-defined]
    return ClockedPolicy(policy, lambda _: int(updates() * steps_per_update))


class Member:
    """One agent of a population. Its methods raise `Diverged` once its weights are no longer finite.

    Args:
        group: The members of this process, whose device and evaluation environments it shares.
        name: Its place in the population, which a PBT copy takes over.
        hyperparameters: Its own settings.
        env: Its own environments, for which it gets an actor and a replay. None under ABPS, where it only learns.
    """

    def __init__(
        self, group: "MemberGroup", name: str, hyperparameters: Hyperparameters, env: BatchedEnvironment | None
    ) -> None:
        self._group, self.hyperparameters = group, hyperparameters
        self.evaluator_weights: EvaluatorWeights = {}
        spec, compute = group.spec, group.compute
        seed = spec.seed("member", name, hyperparameters.id)
        with seeding.isolated(seed):
            self.agents = build.build_agents(member_spec(spec, hyperparameters.settings), compute)
            self.learner = MeteredLearner(build.build_learners(self.agents, compute, seed)[MAIN])
        self.policy = training_policy(self.agents, lambda: self.learner.updates, observed=bool(spec.observers))
        self.loop: TrainingLoop | None = None
        if env is not None:
            designs = self.agents.replay_designs()
            if spec.storage.replay_storage == "device":
                designs = on_device(designs, env.num_streams)
            replays = build.build_replays(designs, seed, group.num_replays, compute)
            self.learner = LocalLearner(MAIN, self.learner.learner, replays[MAIN], compute.device, prefetch=False)
            adder = self.agents.adder([self.learner.add])
            actor = build.build_actor(spec, env, self.policy, adder, seed, copy_observers=True)
            self.loop = TrainingLoop(self.agents, actor, replays, {MAIN: self.learner})

    def train(self, heartbeat: Heartbeat, steps: int) -> Turn:
        """Takes `steps` in its own environments, and learns from them. A request to stop ends the turn early."""
        loop = self.loop
        assert loop is not None
        steps_before, updates_before = loop.actor.env_steps, self.learner.updates
        episodes: list[tuple[int, Record]] = []
        taken, diverged = 0, False
        try:
            loop.learn(heartbeat)
            while taken < steps:
                heartbeat()
                try:
                    loop.step(heartbeat)
                finally:
                    taken = loop.actor.env_steps - steps_before
                    episodes += [(taken, record) for record in loop.take_episodes()]
            self.weights()
        except Stopping:
            pass
        except Diverged:
            diverged = True
        return Turn(taken, self.learner.updates - updates_before, episodes, updates_before > 0, diverged)

    def learn(self, rounds: Iterable[Columns], env_steps: int) -> int:
        """Learns from `rounds` of the shared replay, as columns, at the run's `env_steps`. Returns the updates made."""
        self.learner.clock = lambda: env_steps
        transfer, updates_before = self._group.transfer, self.learner.updates
        for columns in rounds:
            batch = transfer.begin(columns)
            transfer.finish(batch)
            self.learner.update(batch)
        return self.learner.updates - updates_before

    def evaluate(self, heartbeat: Heartbeat, description: dict[str, Any]) -> MemberEvaluation:
        """Plays the run's evaluation, on the same seeds as every other member. `description` is as for `snapshot`."""
        spec = self._group.spec
        env = self._group.evaluation_env(spec.run.eval_episodes)
        description = self.snapshot(description).description
        evaluator = Evaluator(spec, cast(BatchedEnvironment, env))
        record, self.evaluator_weights = evaluator.evaluate(self.agents, description, self.evaluator_weights, heartbeat)
        evaluator.add_custom_columns(record, self.agents, description)
        return MemberEvaluation(record, self.snapshot(description), env.steps)

    def play_trial(
        self, heartbeat: Heartbeat, episodes: int, *, explore: bool, seed: int, env_statistics: Statistics | None
    ) -> tuple[list[float], int]:
        """Plays episodes that only inform ABPS's choice of a member. Returns their returns, and the steps taken.

        Args:
            heartbeat: Called on every step.
            episodes: How many to play.
            explore: Whether to explore as in training; else it acts greedily.
            seed: Of the environments and the policy.
            env_statistics: Those of the training environments' wrappers.
        """
        self.weights()
        env: Any = self._group.evaluation_env(episodes)
        load_statistics(env, env_statistics, frozen=True)
        policy = self.policy if explore else self.agents.policy("deploy")
        max_steps = self._group.spec.run.eval_max_steps
        records = rollout.rollout(env, policy, episodes=episodes, seed=seed, max_steps=max_steps, on_rows=heartbeat)
        return [record["episode_return"] for record in records], env.steps

    def weights(self) -> Weights:
        """Its network's weights, on the device, with those that evaluation has changed."""
        weights = self.agents.network.state_dict()
        require_finite(weights)
        return weights | self.evaluator_weights

    def check_weights(self) -> bool:
        """Finds out whether it has diverged, without sending its weights anywhere."""
        return bool(self.weights())

    def variables(self) -> tuple[Weights, int]:
        """All that a copy of its policy needs: its weights on the CPU, and the count of its updates."""
        return {name: weight.cpu() for name, weight in self.weights().items()}, self.learner.updates

    def snapshot(self, description: dict[str, Any]) -> Snapshot:
        """Its current policy. It adds the statistics of its own environments to `description`, if it has any."""
        statistics = self.loop.actor.env_statistics() if self.loop else None
        if statistics:
            description = description | {"env_statistics": statistics}
        weights, _ = self.variables()
        return Snapshot(weights, description)

    def take_metrics(self) -> Record:
        """Its columns of learner.csv, as means since the last call."""
        if self.loop:
            return self.learner.take_metrics() | self.loop.actor.metrics()
        return self.learner.take_metrics() | self.policy.metrics(PolicyState(np.random.default_rng(0)), None)

    def state_dict(self, with_replay: bool) -> State:
        """Its part of a checkpoint. The keys are part of the stored format."""
        state = {
            "recipe": self.hyperparameters.to_stored(),
            "learner": self.learner.state_dict(),
            "kept": self.evaluator_weights,
        }
        if self.loop:
            state["collector"] = self.loop.actor.state_dict()
            if with_replay:
                state[REPLAY] = self.loop.replays[MAIN].state_dict()
        return state

    def load_state_dict(self, state: State) -> None:
        self.learner.load_state_dict(state["learner"])
        self.evaluator_weights = state["kept"]
        if self.loop:
            replay = self.loop.replays[MAIN]
            if REPLAY in state:
                replay.load_state_dict(state[REPLAY])
            episodes_go_on = self.loop.actor.load_state_dict(state["collector"], continue_episodes=REPLAY in state)
            if not episodes_go_on:
                replay.cut()


def _inherited(parent: State) -> State:
    """What a PBT copy takes of its parent's state. Counters carry over; the optimiser and episodes start afresh."""
    state = parent | {"learner": without_moments(parent["learner"])}
    if "collector" in parent:
        actor = parent["collector"]
        state["collector"] = {key: actor[key] for key in ("env_steps", "episodes", ENV_STATISTICS) if key in actor}
        if LASTING in actor["memory"]:
            state["collector"]["memory"] = {LASTING: actor["memory"][LASTING]}
    return state


def no_heartbeat() -> None:
    """The heartbeat of a call that is too short to need one."""


class Call(Generic[T]):
    """A method of `Member` or `Collector` with its arguments, to be run wherever that lives. It can be pickled."""

    def __init__(self, method: Callable[Concatenate[Any, P], T], *args: P.args, **kwargs: P.kwargs) -> None:
        self.method: Callable[..., T] = method
        self.args: tuple[Any, ...] = args
        self.kwargs: dict[str, Any] = kwargs

    def run(self, target: Any, heartbeat: Heartbeat) -> T:
        return self.method(target, *self.args, **self.kwargs)


class LongCall(Call[T]):
    """A call of a method that steps environments. It is given the heartbeat of the process that runs it."""

    def __init__(self, method: Callable[Concatenate[Any, Heartbeat, P], T], *args: P.args, **kwargs: P.kwargs):
        self.method, self.args, self.kwargs = method, args, kwargs

    def run(self, target: Any, heartbeat: Heartbeat) -> T:
        return self.method(target, heartbeat, *self.args, **self.kwargs)


class WorkerPool(Protocol):
    """Where a population's members live: in one `MemberGroup` here, or in one in each of several processes."""

    tuning: DeviceConfig

    def present(self) -> list[str]:
        """The members that can be called. One whose process is lost drops out."""

    def vacant(self) -> list[str]:
        """The members that a running process is waiting for, and that can be installed now."""

    def install(self, name: str, hyperparameters: Hyperparameters, state: State | None) -> None:
        """Builds the member `name` anew, from `state` or else from nothing."""

    def copy(self, name: str, hyperparameters: Hyperparameters, parent: str) -> bool:
        """Replaces the member `name` by a PBT copy of `parent`. Returns False if either was lost meanwhile."""

    def call(self, calls: Mapping[str, Call[T]], heartbeat: Heartbeat) -> Iterator[tuple[str, T | None]]:
        """Runs a call on each named member. Read to the end: a member in this process works only when it is read.

        Args:
            calls: By the member's name.
            heartbeat: Called while a `LongCall` gets on.

        Returns:
            Each name with its result, in order. The result is None if the member has diverged. A lost one is left out.
        """

    def record_video(self, snapshot: Snapshot, heartbeat: Heartbeat) -> bytes:
        """Films one episode of a member's snapshot, and returns the MP4 file."""

    def release(self) -> None:
        """Says that the states which were asked for have been saved, so their chunks may go."""


class MemberGroup(contextlib.ExitStack):
    """The members that live in one process, and a `WorkerPool` of them. Closing it closes their environments.

    Args:
        spec: The run's.
        wanted: The device settings, whose gaps are tuned here.
        num_replays: How many members here have environments and a replay of their own: all, or under ABPS none.
    """

    def __init__(self, spec: RunSpec, wanted: DeviceConfig, num_replays: int) -> None:
        super().__init__()
        self.spec, self.num_replays = spec, num_replays
        self.members: dict[str, Member] = {}
        self.tuning = device.tune(wanted, spec.agent)
        self.compute = device.compute_for(self.tuning)
        self.transfer = Transfer(self.compute.device)
        self._envs: dict[str, BatchedEnvironment] = {}
        self._evaluation_env: BatchedEnvironment | None = None
        if spec.run.eval_episodes:
            self.evaluation_env(spec.run.eval_episodes)

    def evaluation_env(self, episodes: int) -> "_StepCounter":
        """The environments on which all members are evaluated, with a new count of steps. The first use sizes them."""
        if self._evaluation_env is None:
            self._evaluation_env = build.build_evaluation_env(self.spec, episodes, self)
        return _StepCounter(self._evaluation_env)

    def present(self) -> list[str]:
        return list(self.members)

    def vacant(self) -> list[str]:
        return []

    def install(self, name: str, hyperparameters: Hyperparameters, state: State | None, is_copy: bool = False) -> None:
        """Builds a member anew, so that each of its settings takes effect. `is_copy`: `state` is its parent's."""
        self.members.pop(name, None)
        if self.num_replays and name not in self._envs:
            self._envs[name] = build.build_env(self.spec.env, self.spec.seed("env", name), self)
        member = Member(self, name, hyperparameters, self._envs.get(name))
        if state is not None:
            member.load_state_dict(_inherited(state) if is_copy else state)
        elif member.loop:
            member.loop.actor.start()
        self.members[name] = member

    def copy(self, name: str, hyperparameters: Hyperparameters, parent: str) -> bool:
        state = self.members[parent].state_dict(with_replay=True)  # the two replays then share their full chunks
        self.install(name, hyperparameters, state, is_copy=True)
        return True

    def call(self, calls: Mapping[str, Call[T]], heartbeat: Heartbeat) -> Iterator[tuple[str, T | None]]:
        for name, call in calls.items():
            try:
                result = call.run(self.members[name], heartbeat)
            except Diverged:
                result = None
            yield name, result

    def record_video(self, snapshot: Snapshot, heartbeat: Heartbeat) -> bytes:
        description = snapshot.description
        with seeding.isolated(0):
            agents = build.build_agents(member_spec(self.spec, description["settings"]))
        load_weights(agents.network, snapshot.weights)
        return Evaluator(self.spec, None).record_video(agents, description.get("env_statistics"), heartbeat)

    def release(self) -> None:
        pass


class _StepCounter:
    """Wraps environments, and counts every step, even of those that only wait for the others to end an episode."""

    def __init__(self, env: BatchedEnvironment) -> None:
        self._env, self.steps = env, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def step(self, actions: np.ndarray) -> Rows:
        rows = self._env.step(actions)
        self.steps += int(np.count_nonzero(~rows.first))
        return rows
