"""Agents as Acme-style actors: the same policy, replay and learner as in `train`, driven one step at a time."""

from functools import partial
from typing import Any, ClassVar

import dm_env
import numpy as np
import torch

from greenroom.agents.definition import Agent, Budget
from greenroom.agents.dqn.agent import DQNAgent
from greenroom.api.acting import Stream
from greenroom.api.counter import Counter
from greenroom.api.plan import with_preset
from greenroom.api.policy import describe_policy
from greenroom.core import code, seeding
from greenroom.core.errors import InputError, unknown
from greenroom.core.protocols import Logger, Policy
from greenroom.core.rows import Extras, Rows, TimeStep, time_step
from greenroom.core.settings import Settings
from greenroom.core.specs import EnvironmentSpec, first_action, is_discrete
from greenroom.envs.checks import Checker
from greenroom.runs.snapshots import Snapshot, require_finite
from greenroom.runtime import device
from greenroom.runtime.config import DeviceConfig, RunConfig
from greenroom.runtime.learn import Learning


class PolicyActor:
    """Acts, and learns nothing. It holds the newest row, which carries the reward and the legal moves."""

    def __init__(self, policy: Policy, spec: EnvironmentSpec, seed: int) -> None:
        self._spec = spec
        self._stream = Stream(policy, spec, seed)
        self._checker = Checker("The environment", spec, use_action_mask=True)
        self._held: TimeStep | None = None
        self._extras: Extras | None = None  # of the action chosen for the held row

    def select_action(self, observation: Any) -> Any:
        held = self._held
        step = time_step(
            self._checker.observation(observation),
            reward=held.reward if held else 0.0,
            discount=held.discount if held else 1.0,
            first=held is None or held.first(),
            last=False,
            info={},
            legal=held.legal if held else None,
        )
        action, self._extras = self._stream.act(Rows.stack([step]))
        return action

    def observe_first(self, timestep: dm_env.TimeStep) -> None:
        self._held, self._extras = self._checker.first(timestep.observation, _mask_of(timestep)), None

    def observe(self, action: Any, next_timestep: dm_env.TimeStep) -> None:
        step = self._check(next_timestep)
        self._held, self._extras = None if step.last() else step, None

    def _check(self, step: dm_env.TimeStep) -> TimeStep:
        if self._held is None or step.first():
            raise InputError("An episode's first time step goes to observe_first, and each later one to observe.")
        return self._checker.next(step.observation, step.reward, step.discount, step.last(), _mask_of(step))

    def update(self, wait: bool = False) -> None:
        pass


def _mask_of(timestep: dm_env.TimeStep) -> dict[str, Any]:
    legal = getattr(timestep, "legal", None)
    return {} if legal is None else {"action_mask": legal}


class LearningActor(PolicyActor):
    """Stores each row with the action that `observe` reports, and learns in `update`."""

    agent_type: ClassVar[type[Agent]]

    def __init__(
        self,
        spec: EnvironmentSpec,
        network: Any = None,
        *,
        config: Settings | None = None,
        logger: Logger | None = None,
        counter: Counter | None = None,
        **settings: Any,
    ) -> None:
        agent_type = self.agent_type
        if not isinstance(spec, EnvironmentSpec):
            raise InputError(f"spec must come from make_environment_spec(env); it is a {type(spec).__name__}.")
        settings = (config.given() if config else {}) | settings | {"network": network}
        run_names = ("preset", "steps", "seed", "log_every")
        known = [
            *run_names,
            *agent_type.code_settings,
            *agent_type.config_type.names(),
            *DeviceConfig.names(),
        ]
        for name in settings.keys() - known:
            raise unknown("setting", name, known)
        parts = {k: code.resolve(v) for k, v in settings.items() if k in agent_type.code_settings and v is not None}
        run = RunConfig.pick(settings)
        budget = Budget(steps=run.steps, num_envs=1)
        values = with_preset(agent_type, run.preset, settings)
        self._agent = agent_type(spec, agent_type.config_type.pick(values), budget, parts)
        self._custom = [name for name in ("network", "torso") if name in parts]
        tuning = device.tune(DeviceConfig.pick(values), spec, custom_network=bool(self._custom))
        if "threads" in settings:  # the process is the user's, so its threads change only on request
            torch.set_num_threads(tuning.threads)
        compute, self._seed = device.compute_for(tuning), partial(seeding.derive, run.seed)
        with seeding.isolated(self._seed("globals")):
            self._network = self._agent.make_network(compute)
        replay = self._agent.make_replay(self._seed("replay"))
        replay.require_streams(1)
        learner = self._agent.make_learner(self._network, compute, self._seed("learner"))
        self._learning = Learning("main", learner, replay, compute.device, tuning.prefetch)
        self._logger, self._counter = logger, counter
        self._log_every = run.for_budget(budget.horizon(spec), costly_steps=False, episode_limit=None).log_every
        self._logged_at = 0
        self._needs_legal = False
        super().__init__(self._agent.make_policy(self._network, "train"), spec, self._seed("policy"))

    @property
    def config(self) -> Any:
        """Every value in force."""
        return self._agent.config

    @property
    def env_steps(self) -> int:
        return self._stream.state.env_steps

    @property
    def updates(self) -> int:
        return self._learning.updates

    def eval_actor(self) -> PolicyActor:
        """Follows the live weights with the evaluation epsilon. It stores nothing and moves no schedule."""
        return PolicyActor(self._agent.make_policy(self._network, "evaluate"), self._spec, self._seed("evaluation"))

    def observe_first(self, timestep: dm_env.TimeStep) -> None:
        self._cut_episode()
        super().observe_first(timestep)

    def observe(self, action: Any, next_timestep: dm_env.TimeStep) -> None:
        step = self._check(next_timestep)
        self._store(action)
        self._stream.state.env_steps += 1
        self._held, self._extras = step, None
        if step.last():
            self._cut_episode()

    def _cut_episode(self) -> None:
        """Stores the held row as its episode's final observation."""
        if self._held is not None:
            self._store(None)
            self._held = None

    def _store(self, action: Any) -> None:
        assert self._held is not None
        rows, spec = Rows.stack([self._held]), self._spec.actions
        if self._extras is None:  # the policy sees every row, even one whose action came from elsewhere
            _, self._extras = self._stream.act(rows)
        taken = np.asarray(spec.generate_value() if action is None else action)
        if is_discrete(spec):
            if taken.size != 1 or taken.item() not in range(int(spec.minimum), int(spec.maximum) + 1):
                raise InputError(f"The action {action!r} is not one of {spec.minimum}..{spec.maximum}.")
            taken = np.int64(taken.item() - first_action(spec))
        self._needs_legal = rows.legal is not None
        self._learning.replay.add(rows, np.array([taken]), self._extras)

    def update(self, wait: bool = False) -> None:
        """Makes the updates that are due. Steps observed before the first call earn none."""
        before = self.updates
        self._learning.catch_up()
        if self._counter is not None and self.updates > before:
            self._counter.increment(updates=self.updates - before)
        if self.env_steps // self._log_every > self._logged_at // self._log_every:
            self._logged_at = self.env_steps
            require_finite(self._learning.learner.weights())
            if self._logger is not None:
                metrics = self._learning.take_metrics() | self._stream.policy.metrics(self._stream.state)
                self._logger.write({"env_steps": self.env_steps} | metrics)

    def snapshot(self) -> Snapshot:
        """What a `Snapshotter` writes."""
        description = describe_policy(
            self._agent,
            agent_name=self._agent.name,
            custom=self._custom,
            source=None,
            needs_legal=self._needs_legal,
            env_steps=self.env_steps,
        )
        return Snapshot(self._learning.learner.weights(), description)

    def state_dict(self) -> dict[str, Any]:
        """Networks, optimiser, replay, counters and generators. Loading it cuts an unfinished episode."""
        require_finite(self._learning.learner.weights())
        return {
            "learning": self._learning.state_dict(),
            "replay": self._learning.replay.state_dict(),
            "feed": self._learning.feed.state_dict(),
            "rng": self._stream.state.rng.bit_generator.state,
            "env_steps": self.env_steps,
            "needs_legal": self._needs_legal,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._learning.replay.load_state_dict(state["replay"])
        self._learning.load_state_dict(state["learning"])
        self._learning.feed.load_state_dict(state["feed"])
        self._stream.state.rng.bit_generator.state = state["rng"]
        self._stream.state.env_steps = self._logged_at = state["env_steps"]
        self._needs_legal, self._held = state["needs_legal"], None


class DQN(LearningActor):
    """DQN for an `EnvironmentLoop`.

    `network` is your module, which is trained in place, or a function from the spec to one. `settings` are those
    of `DQNConfig`, the device settings, `torso`, `optimizer`, `loss`, `exploration`, `preset`, `seed`,
    `log_every`, and `steps`: the budget that defaults are chosen for.
    """

    agent_type = DQNAgent
