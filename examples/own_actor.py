"""An actor of your own in EnvironmentLoop: tabular Q-learning on FrozenLake."""

import numpy as np

import greenroom as gr


class QTable:
    """Any object with these four methods is an actor."""

    def __init__(self, spec, epsilon):
        self.q = np.zeros((spec.observations.num_values, spec.actions.num_values))
        self.epsilon = epsilon
        self._rng = np.random.default_rng(0)

    def select_action(self, observation):
        values = self.q[observation]
        candidates = (values == values.max()) | (self._rng.random() < self.epsilon)
        return self._rng.choice(np.flatnonzero(candidates))

    def observe_first(self, timestep):
        self._state = timestep.observation

    def observe(self, action, next_timestep):
        self._latest = self._state, action, next_timestep
        self._state = next_timestep.observation

    def update(self):
        state, action, step = self._latest
        target = step.reward + 0.9 * step.discount * self.q[step.observation].max()
        self.q[state, action] += 0.5 * (target - self.q[state, action])


env = gr.make_env("FrozenLake-v1", seed=0, env_kwargs={"is_slippery": False})
actor = QTable(gr.make_environment_spec(env), epsilon=0.2)
gr.EnvironmentLoop(env, actor, logger=gr.TerminalLogger("train")).run(num_episodes=500)

actor.epsilon = 0
record = gr.EnvironmentLoop(env, actor, should_update=False).run_episode()
print(f"Return {record['episode_return']} in {record['episode_length']} steps.")
