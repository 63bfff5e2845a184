"""Tiny tasks with known answers, each of which isolates one skill. All can be restored in mid-episode."""

from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv

Outcome = tuple[float, bool]  # reward, terminated


class Diagnostic(gym.Env[Any, Any]):
    """Holds its whole state in `self.state`, a dict of integers that includes the episode's step `t`."""

    observation_space: gym.Space[Any] = gym.spaces.Discrete(1)
    action_space: gym.Space[Any] = gym.spaces.Discrete(2)

    def start(self) -> dict[str, int]:
        return {}

    def advance(self, action: int) -> Outcome:
        raise NotImplementedError

    def observe(self) -> Any:
        return 0

    def info(self) -> dict[str, Any]:
        return {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        self.state = {"t": 0} | self.start()
        return self.observe(), self.info()

    def step(self, action: Any) -> Any:
        reward, terminated = self.advance(int(action))
        self.state["t"] += 1
        return self.observe(), reward, terminated, False, self.info()

    def state_dict(self) -> dict[str, int]:
        return dict(self.state)

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.state = dict(state)


class Value(Diagnostic):
    """Pays 1 and terminates: every action is worth 1."""

    def advance(self, action: int) -> Outcome:
        return 1.0, True


class TimeLimit(Diagnostic):
    """Pays 1 a step until a time limit of 5 that it does not show: the value is 1 / (1 - discount)."""

    def advance(self, action: int) -> Outcome:
        return 1.0, False


class Discount(Diagnostic):
    """Pays 8 on its second and last step: the start is worth 8 * discount."""

    observation_space = gym.spaces.Discrete(3)

    def advance(self, action: int) -> Outcome:
        return (8.0, True) if self.state["t"] else (0.0, False)

    def observe(self) -> int:
        return self.state["t"]


class LegalMoves(Discount):
    """On the second step only action 0 is legal, and pays 1: the start is worth the discount."""

    def advance(self, action: int) -> Outcome:
        if not self.info()["action_mask"][action]:
            raise ValueError(f"Action {action} is illegal on step {self.state['t']}.")
        return (1.0, True) if self.state["t"] else (0.0, False)

    def info(self) -> dict[str, Any]:
        return {"action_mask": np.array([[1, 1], [1, 0], [0, 0]][self.state["t"]], np.int8)}


class Catch(Diagnostic):
    """From pixels: a ball falls for 7 steps, and pays 1 if the paddle is under it, or else -1."""

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 8}  # type: ignore[misc]
    observation_space = gym.spaces.Box(0, 255, (8, 8, 1), np.uint8)
    action_space = gym.spaces.Discrete(3)

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode

    def start(self) -> dict[str, int]:
        return {"ball": int(self.np_random.integers(8)), "paddle": 4}

    def advance(self, action: int) -> Outcome:
        self.state["paddle"] = min(7, max(0, self.state["paddle"] + action - 1))
        if self.state["t"] < 6:
            return 0.0, False
        return (1.0 if self.state["paddle"] == self.state["ball"] else -1.0), True

    def observe(self) -> np.ndarray:
        screen = np.zeros((8, 8, 1), np.uint8)
        screen[7, self.state["paddle"]] = 160
        screen[self.state["t"], self.state["ball"]] = 255
        return screen

    def render(self) -> Any:
        return self.observe().repeat(16, axis=0).repeat(16, axis=1).repeat(3, axis=2)


class Cue(Diagnostic):
    """Shows 0 or 1, then 2 (a blank), and `delay` steps later 3. Then the cue's action pays 1, and the other -1."""

    observation_space = gym.spaces.Discrete(4)

    def __init__(self, delay: int = 20) -> None:
        self._delay = delay

    def start(self) -> dict[str, int]:
        return {"cue": int(self.np_random.integers(2))}

    def advance(self, action: int) -> Outcome:
        if self.state["t"] < self._delay:
            return 0.0, False
        return (1.0 if action == self.state["cue"] else -1.0), True

    def observe(self) -> int:
        return {0: self.state["cue"], self._delay: 3}.get(self.state["t"], 2)


class Chain(Diagnostic):
    """Pays 1 after `length` right moves in a row. A wrong one ends the episode."""

    def __init__(self, length: int = 20) -> None:
        self._length = length
        self.observation_space = gym.spaces.Discrete(length + 1)

    @staticmethod
    def right_move(position: int) -> int:
        """The Thue-Morse sequence, which neither a constant nor an alternating policy follows."""
        return int(position).bit_count() % 2

    def advance(self, action: int) -> Outcome:
        if action != self.right_move(self.state["t"]):
            return 0.0, True
        return (1.0, True) if self.state["t"] + 1 == self._length else (0.0, False)

    def observe(self) -> int:
        return self.state["t"]


class CartPoleNoVelocity(CartPoleEnv):
    """CartPole that shows only the cart's position and the pole's angle."""

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode=render_mode)
        high = self.observation_space.high[::2]  # type: ignore[attr-defined]
        self.observation_space = gym.spaces.Box(-high, high)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = super().reset(seed=seed, options=options)
        return observation[::2], info

    def step(self, action: Any) -> Any:
        observation, *rest = super().step(action)
        return observation[::2], *rest

    def state_dict(self) -> dict[str, Any]:
        return {"state": self.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = state["state"]


class Continuous(gym.ActionWrapper[Any, Any, Any]):
    """One of these tasks with a number from 0 to 3 as its action. Equal parts of that range stand for its choices."""

    def __init__(self, task: Diagnostic) -> None:
        super().__init__(task)
        self._task = task
        self.action_space = gym.spaces.Box(0, 3, (1,))

    def action(self, action: Any) -> int:
        choices = int(self._task.action_space.n)  # type: ignore[attr-defined]
        return min(int(action[0] * choices / 3), choices - 1)

    def state_dict(self) -> dict[str, int]:
        return self._task.state_dict()

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._task.load_state_dict(state)


def _continuous(task: str, **options: Any) -> Continuous:
    """Gymnasium would take a wrapper class's `metadata` property for the dict itself."""
    return Continuous(globals()[task](**options))


def register() -> None:
    for task in (Value, TimeLimit, Discount, LegalMoves, Catch, Cue, Chain, CartPoleNoVelocity):
        limit = {TimeLimit: 5, CartPoleNoVelocity: 500}.get(task)
        gym.register(f"greenroom/{task.__name__}-v0", f"{__name__}:{task.__name__}", max_episode_steps=limit)
        if task in (Value, TimeLimit, Discount, Catch):
            name = task.__name__
            gym.register(
                f"greenroom/Continuous{name}-v0",
                f"{__name__}:_continuous",
                max_episode_steps=limit,
                kwargs={"task": name},
            )
