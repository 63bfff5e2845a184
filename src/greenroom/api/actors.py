"""Agents as Acme-style actors: the same policy, replay and learner as in `train`, driven one step at a time."""

import copy
from functools import partial
from typing import Any, ClassVar

import dm_env
import numpy as np
import torch

from greenroom.agents.definition import Agent, Budget
from greenroom.agents.registry import ACTOR_NAMES, BUILT_IN, optional_members
from greenroom.api.loop import Counter
from greenroom.api.policy_actor import PolicyActor
from greenroom.api.settings import with_preset
from greenroom.core import seeding
from greenroom.core.errors import InputError, unknown
from greenroom.core.protocols import LASTING, Logger
from greenroom.core.rows import Extras, TimeStep
from greenroom.core.settings import Settings
from greenroom.core.specs import EnvironmentSpec
from greenroom.networks.custom import require_finite
from greenroom.replay import ReplayDesign
from greenroom.runs.snapshots import Snapshot
from greenroom.runtime import build, device, replays, sizes
from greenroom.runtime.checkpoint import MAIN
from greenroom.runtime.config import DeviceConfig, RunConfig, StorageConfig
from greenroom.runtime.demonstrations import load_demonstrations, require_support
from greenroom.runtime.learner import LocalLearner
from greenroom.runtime.multi_agent import AgentSpec, MultiAgent

_RUN_SETTINGS = ("preset", "steps", "seed", "log_every", "replay_dir", "replay_storage")  # shared with `train`


class LearningActor(PolicyActor):
    """An agent as an Acme-style actor. It stores each step in `observe`, and learns in `update`.

    Args:
        spec: From `make_environment_spec`.
        network: Your module, which is trained in place, or a function from the spec to one.
        config: The agent's config object. `settings` win over it.
        demonstrations: Episodes to learn from too: a path, a Minari data set's id, or a list.
        logger: Is given the learner's metrics every `log_every` steps.
        counter: Counts the `updates`.
        **settings: Those of the agent's config; its other replaceable parts, such as `torso` and `optimizer`; the
            device settings; `preset`, `seed` and `log_every`; `replay_dir` for a replay on disk, or
            `replay_storage="device"`; and `steps`, the budget that defaults are chosen for.
    """

    agent_type: ClassVar[type[Agent]]

    def __init__(
        self,
        spec: EnvironmentSpec,
        network: Any = None,
        *,
        config: Settings | None = None,
        demonstrations: Any = None,
        logger: Logger | None = None,
        counter: Counter | None = None,
        **settings: Any,
    ) -> None:
        agent_type = self.agent_type
        if not isinstance(spec, EnvironmentSpec):
            raise InputError(f"spec must come from make_environment_spec(env); it is a {type(spec).__name__}.")
        if config:
            settings = config.given() | settings
        if network is not None:
            settings["network"] = network
        known = [*_RUN_SETTINGS, *agent_type.code_settings, *agent_type.config_type.names(), *DeviceConfig.names()]
        for name in settings.keys() - known:
            raise unknown("setting", name, known)
        run = RunConfig.pick(settings)
        budget = Budget(steps=run.steps, num_envs=1, demonstrations=demonstrations is not None)
        values = {**optional_members(agent_type).loop_defaults, **with_preset(agent_type, run.preset, settings)}
        self._seed = partial(seeding.derive, run.seed)
        requested = AgentSpec(
            agent_type=agent_type,
            name=agent_type.name,
            config=agent_type.config_type.pick(values),
            code={name: settings[name] for name in agent_type.code_settings if settings.get(name) is not None},
            budget=budget,
            env_spec=spec,
        )
        device_config = DeviceConfig.pick(values)
        sizes.require_limits(device_config.given())
        agents = self._agents = MultiAgent(requested)
        tuning = device.tune(device_config, agents.spec)
        if "threads" in settings:  # the process is the user's, so its threads change only on request
            torch.set_num_threads(tuning.threads)
        compute = device.compute_for(tuning)

        with seeding.isolated(self._seed("globals")), sizes.naming_allocation_failures():
            agents.make_networks(compute)
        designs = self._replay_designs(StorageConfig.pick(settings))
        self._replay = build.build_replays(designs, self._seed("replay"), compute=compute)[MAIN]
        if demonstrations is not None:
            load_demonstrations(self._replay, demonstrations, agents.spec)
        learner = build.build_learners(agents, compute, self._seed("learner"))[MAIN]
        self._learner = LocalLearner(MAIN, learner, self._replay, compute.device, prefetch=tuning.prefetch)
        self._learner.clock = lambda: self.env_steps
        self._adder = agents.adder([self._learner.add])
        self._logger, self._counter = logger, counter
        run = run.for_budget(budget.horizon(spec), spec, episode_limit=None)
        self._log_every = run.log_every or 2**62  # None means never
        self._logged_at, self._update_is_owed = 0, False
        self._eval_actors: dict[int, PolicyActor] = {}  # by seat: who acts between `testing` and `training`
        super().__init__(agents.policy("train"), spec, self._seed("policy"))

    def _replay_designs(self, storage: StorageConfig) -> dict[str, ReplayDesign]:
        spec, designs = self._agents.spec, self._agents.replay_designs()
        if storage.with_storage("memory").replay_storage == "disk":
            if storage.replay_dir is None:
                raise InputError("Replay on disk needs a replay_dir here, since there is no run folder.")
            designs = replays.on_disk(designs, storage, None)
        elif storage.replay_storage == "device":
            designs = replays.on_device(designs, streams=1)
        design, values = designs[MAIN], spec.config.given()
        sizes.require_memory(sizes.update(values, design), values, device.memory_bytes())
        design.require_limiter()
        design.require_streams(spec.env_spec.players)
        if spec.budget.demonstrations:
            require_support(design, spec.name)
        return designs

    @property
    def config(self) -> Any:
        """The agent's config, with every default filled in."""
        return self._agents.spec.config

    @property
    def env_steps(self) -> int:
        """The steps that it has observed in training mode."""
        return self._stream.state.env_steps

    @property
    def updates(self) -> int:
        """The updates that it has made."""
        return self._learner.updates

    def eval_actor(self) -> PolicyActor:
        """Returns an actor that plays the live weights as evaluation does. It stores nothing and moves no schedule."""
        return PolicyActor(self._agents.policy("evaluate"), self._spec, self._seed("evaluation"))

    def testing(self) -> None:
        """Acts as `eval_actor` does from now on, so that it stores and learns nothing. Call it between episodes."""
        if not self._eval_actors:
            actor = self.eval_actor()
            self._eval_actors.update({seat: actor.in_seat(seat) for seat in range(self._spec.players)})

    def training(self) -> None:
        """Explores, stores its steps and learns again, as it does at first. Call it between episodes."""
        self._eval_actors.clear()

    @property
    def stores_steps(self) -> bool:
        """Whether it is in training mode."""
        return not self._eval_actors

    def select_action(self, observation: Any) -> Any:
        """Returns the environment's action for `observation`, that of the time step which was observed last."""
        if self._eval_actors:
            return self._eval_actors[self._stream.seat].select_action(observation)
        return super().select_action(observation)

    def pretrain(self) -> None:
        """Makes the updates on demonstrations alone. The first `observe_first` does, unless you have."""
        before = self.updates
        while self._learner.is_pretraining:
            self._learner.pretrain()
        self._count_updates(before)

    def observe_first(self, timestep: dm_env.TimeStep) -> None:
        """Begins an episode with the `timestep` from `reset`. An unfinished one ends as a truncation."""
        if self._eval_actors:
            eval_actor = self._eval_actors[self._stream.seat]
            eval_actor.observe_first(timestep)
            self.extras = eval_actor.extras
            return
        if self._held is not None:
            self._release(None)
        super().observe_first(timestep)
        self.pretrain()

    def observe(self, action: Any, next_timestep: dm_env.TimeStep) -> None:
        """Stores the `action` that was executed, whoever chose it, and the `next_timestep` that it led to."""
        if self._eval_actors:
            eval_actor = self._eval_actors[self._stream.seat]
            eval_actor.observe(action, next_timestep)
            self.extras = eval_actor.extras
            return
        if self._replay.is_queue and not self._replay.limiter.can_insert() and self._update_is_owed:
            raise InputError("The agent's queue is full. Call update() after observe, or act with agent.eval_actor().")
        super().observe(action, next_timestep)
        self._stream.state.env_steps += 1
        self._update_is_owed = True

    def _store(self, step: TimeStep, action: np.ndarray, extras: Extras) -> None:
        self._adder(self._stream.rows(step), action[None], extras)

    def _store_provisional_row(self, step: TimeStep) -> None:
        """Ends an on-policy rollout at the held `step`, and leaves the policy's memory as it was."""
        state = self._stream.state
        memory = copy.deepcopy(state.memory)
        choice = self._choice or self._stream.act(step)
        state.memory = memory
        self._adder(self._stream.rows(step).as_last(), np.asarray(choice.action)[None], choice.extras)

    def _count_updates(self, before: int) -> None:
        if self._counter is not None and self.updates > before:
            self._counter.increment(updates=self.updates - before)

    def update(self, wait: bool = False) -> None:
        """Makes the updates that are due. In a replay, steps observed before the first call earn none.

        Args:
            wait: Has no effect, since learning happens in this call. It is there for Acme's interface.
        """
        if self._eval_actors:
            return
        before = self.updates
        if self._replay.needs_provisional_rows and self._held is not None:
            self._store_provisional_row(self._held)
        while self._learner.is_due():
            self._learner.learn()
        self._update_is_owed = False
        self._count_updates(before)
        if self.env_steps // self._log_every > self._logged_at // self._log_every:
            self._logged_at = self.env_steps
            require_finite(self._learner.learner.weights())
            metrics = self._learner.take_metrics() | self._stream.policy.metrics(self._stream.state, None)
            if self._logger is not None:
                self._logger.write({"env_steps": self.env_steps} | metrics)

    def snapshot(self) -> Snapshot:
        """Returns the policy's weights and description, which a `Snapshotter` writes."""
        restricts_moves = self._replay.has_legal_moves
        description = self._agents.spec.describe(env=None, restricts_moves=restricts_moves, env_steps=self.env_steps)
        return Snapshot(self._learner.learner.weights(), description)

    def state_dict(self) -> dict[str, Any]:
        """Returns the networks, optimiser, replay, counters and generators, for a `Checkpointer`."""
        require_finite(self._learner.learner.weights())
        return {
            "learning": self._learner.state_dict(),
            "replay": self._replay.state_dict(),
            "demonstrations": self._replay.demonstrations_state(),
            "feed": self._learner.prefetcher.state_dict(),
            "rng": self._stream.state.rng.bit_generator.state,
            "env_steps": self.env_steps,
            LASTING: self._stream.state.memory.get(LASTING),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Loads a `state` from `state_dict`. An episode that was unfinished then ends as a truncation."""
        if (state["demonstrations"] is not None) != (self._replay.demonstrations_state() is not None):
            raise InputError("Either both the saved agent and this one must have demonstrations, or neither.")
        self._replay.load_state_dict(state["replay"])
        self._replay.cut()
        if state["demonstrations"] is not None:
            self._replay.load_demonstrations(state["demonstrations"])
        self._learner.load_state_dict(state["learning"])
        self._learner.prefetcher.load_state_dict(state["feed"])
        self._stream.state.rng.bit_generator.state = state["rng"]
        self._stream.state.env_steps = self._logged_at = state["env_steps"]
        if state.get(LASTING):
            self._stream.state.memory[LASTING] = {name: array.copy() for name, array in state[LASTING].items()}
        self._held, self._update_is_owed = None, False


def _actor_class(title: str, agent_type: type[Agent]) -> type[LearningActor]:
    _, _, arguments = (LearningActor.__doc__ or "").partition("\n")
    doc = f"{title} as an actor for an `EnvironmentLoop`. Its settings are those of `{title}Config`.\n{arguments}"
    return type(title, (LearningActor,), {"agent_type": agent_type, "__doc__": doc, "__module__": __name__})


# One class for each built-in agent: DQN, R2D2 and so on.
globals().update({title: _actor_class(title, BUILT_IN[name]) for title, name in ACTOR_NAMES.items()})
