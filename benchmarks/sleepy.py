"""An environment that takes time and no processor, so that many actors fit on few cores."""

import time

import gymnasium as gym


class Sleepy(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action):
        time.sleep(0.01)
        return self.env.step(action)
