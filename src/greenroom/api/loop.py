"""The Acme-style loop between one environment and one actor."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from greenroom.api.counter import Counter
from greenroom.api.environments import make_env
from greenroom.core.errors import InputError
from greenroom.core.protocols import Actor, Logger, Record, require_methods
from greenroom.runs.video import Screen, window
from greenroom.runtime.episodes import add_columns, make_observer


class EnvironmentLoop:
    """`environment` is a dm_env or a Gymnasium one. With `should_update`, the actor learns after each step."""

    def __init__(
        self,
        environment: Any,
        actor: Actor,
        *,
        counter: Counter | None = None,
        logger: Logger | None = None,
        should_update: bool = True,
        observers: Sequence[Any] = (),
    ) -> None:
        require_methods(actor, Actor)
        self._env = make_env(environment) if isinstance(environment, gym.Env) else environment
        self._actor, self._logger, self._should_update = actor, logger, should_update
        self._counter = counter or Counter()
        self._observers = [make_observer(given) for given in observers]

    def run_episode(self) -> Record:
        """Plays one episode and returns its record, which it does not log."""
        return self._episode(lambda: None)

    def _episode(self, draw: Callable[[], None]) -> Record:
        env, actor, started = self._env, self._actor, time.perf_counter()
        length, total = 0, 0.0
        timestep = env.reset()
        actor.observe_first(timestep)
        for observer in self._observers:
            observer.observe_first(env, timestep)
        draw()
        while not timestep.last():
            action = actor.select_action(timestep.observation)
            timestep = env.step(action)
            actor.observe(action, timestep)
            for observer in self._observers:
                observer.observe(env, timestep, action)
            if self._should_update:
                actor.update()
            draw()
            length, total = length + 1, total + float(timestep.reward)
        rate = length / (time.perf_counter() - started)
        record: Record = {"episode_length": length, "episode_return": total, "steps_per_second": rate}
        record |= self._counter.increment(episodes=1, steps=length)
        for observer in self._observers:
            add_columns(record, observer.get_metrics(), observer)
        return record

    def run(
        self, num_episodes: int | None = None, num_steps: int | None = None, *, render: bool | Screen = False
    ) -> list[Record]:
        """Plays and logs whole episodes until either count is reached, or for ever. Returns their records.

        `render` shows each step in a window, or hands each frame to a function.
        """
        records: list[Record] = []
        steps = 0
        with contextlib.ExitStack() as stack:
            screen = stack.enter_context(window(30)) if render is True else render
            while (num_episodes is None or len(records) < num_episodes) and (num_steps is None or steps < num_steps):
                records.append(self._episode(lambda: screen(self._frame()) if screen else None))
                steps += records[-1]["episode_length"]
                if self._logger is not None:
                    self._logger.write(records[-1])
        return records

    def _frame(self) -> np.ndarray:
        frame = self._env.render() if hasattr(self._env, "render") else None
        if frame is None:
            raise InputError("This environment cannot render: it has no 'rgb_array' mode and observes no image.")
        return frame
