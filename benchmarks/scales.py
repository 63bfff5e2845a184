"""Two tasks whose rewards differ a thousandfold. Each pays for the right one of four answers to eight signs."""

import gymnasium as gym

ANSWERS = (2, 0, 3, 1, 1, 3, 0, 2, 3, 3, 0, 1, 2, 0, 1, 2)


class Signs(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(16), gym.spaces.Discrete(4)

    def __init__(self, first_sign, pay):
        self._first_sign, self._pay = first_sign, pay

    def _show(self):
        self._sign = self._first_sign + int(self.np_random.integers(8))
        return self._sign

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps = 0
        return self._show(), {}

    def step(self, action):
        reward, self._steps = self._pay * (action == ANSWERS[self._sign]), self._steps + 1
        return self._show(), reward, self._steps == 10, False, {}


def small():
    """At best 1."""
    return Signs(0, 0.1)


def large():
    """At best 1,000."""
    return Signs(8, 100.0)


class RightAnswers:
    """An observer, whose column weighs both tasks alike."""

    def observe_first(self, env, timestep):
        self._right = 0

    def observe(self, env, timestep, action):
        self._right += timestep.reward > 0

    def get_metrics(self):
        return {"right_answers": self._right / 10}
