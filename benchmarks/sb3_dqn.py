"""Times Stable-Baselines3's or SBX's DQN for speed.py. Runs in the peer's own virtual environment."""

import argparse
import importlib
import json
import os
import tempfile
import time

import ale_py
import gymnasium
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack


class Stopwatch(BaseCallback):
    """Notes the time whenever a round of collecting starts, so that it spans whole rounds of learning."""

    def __init__(self):
        super().__init__()
        self.marks = []

    def _on_rollout_start(self):
        self.marks.append((self.model.num_timesteps, self.model._n_updates, time.time()))

    def _on_step(self):
        return True


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("task", type=json.loads)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--subprocesses", action="store_true")
    arguments = parser.parse_args()
    task = arguments.task
    torch.set_num_threads(arguments.threads)
    library = task.get("library", "stable_baselines3")
    if library == "sbx" and arguments.threads == 1:
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # XLA takes a thread for each core that it may use
    gymnasium.register_envs(ale_py)
    vector = {"n_envs": task["num_envs"], "seed": 0, "vec_env_cls": DummyVecEnv}
    if arguments.subprocesses:
        vector |= {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    if task["hidden_sizes"] is None:
        games = make_atari_env(task["env"], wrapper_kwargs={"terminal_on_life_loss": False}, **vector)
        env, policy = VecFrameStack(games, 4), "CnnPolicy"
    else:
        env, policy = make_vec_env(task["env"], **vector), "MlpPolicy"
    network = {"net_arch": task["hidden_sizes"]} if task["hidden_sizes"] else {}
    model = importlib.import_module(library).DQN(
        policy,
        env,
        policy_kwargs=network,
        learning_rate=task["learning_rate"],
        batch_size=task["batch_size"],
        buffer_size=task["replay"],
        learning_starts=task["warm_up"],
        train_freq=task["steps_per_round"] // task["num_envs"],
        gradient_steps=task["updates_per_round"],
        target_update_interval=task["target_period"] * task["steps_per_round"] // task["updates_per_round"],
        exploration_fraction=task["warm_up"] / task["steps"],
        exploration_final_eps=0.01,
        seed=0,
        device=task.get("device", "cpu"),
        **{} if library == "sbx" else {"max_grad_norm": 10},
    )
    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as logs:
        model.set_logger(configure(logs, ["csv", "tensorboard"]))
        model.learn(task["steps"], callback=stopwatch)
    env.close()
    print(json.dumps(stopwatch.marks))


if __name__ == "__main__":
    main()
