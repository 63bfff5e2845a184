"""Betas that follow the task's rewards."""

import gymnasium as gym
import pytest
import torch
from support import TINY_AGENTS, column, last_checkpoint, train
from toys import Counting

import greenroom as gr
from greenroom.agents.agent57.reward_sizes import RewardSizes
from greenroom.core.ranks import Ranks

TINY = {name: value for name, value in TINY_AGENTS["agent57"].items() if name != "num_envs"}
LADDER = gr.Agent57Config(num_mixtures=3, max_beta=0.5, discount_ladder="ngu", discount=0.999, min_discount=0.9)


def betas_after(*batches):
    """Each batch is one sequence's extrinsic rewards, and the intrinsic reward of its every step."""
    sizes = RewardSizes(LADDER, Ranks())
    for extrinsic, intrinsic in batches:
        rewards = torch.tensor([[*extrinsic, 1e6]])  # the last row is padding
        sizes.measure(rewards, torch.full_like(rewards, intrinsic), rewards < 1e6)
    return sizes.betas().tolist()


# The shares are 0, 0.25 and 0.5, and the horizons 1,000, 100 and 10.
@pytest.mark.parametrize(
    ("batches", "betas"),
    [
        ([([0] * 200, 20)], [0, 0.25 / (100 * 20), 0.5 / (10 * 20)]),  # an unknown goal counts as 1
        ([([0] * 199 + [50], 20)], [0, 0.25 * 50 / (100 * 20), 0.5 * 50 / (10 * 20)]),
        ([([0] * 199 + [0.1], 10), ([0] * 200, 30)], [0, 0.25 * 0.1 / (100 * 20), 0.5 * 0.1 / (10 * 20)]),
        ([([-2] * 200, 20)], [0, 0.25 * 2 / 20, 0.5 * 2 / 20]),  # dense rewards count by their mean
        ([([1] * 200, 0)], [0, 0.25 / 0.1, 0.5 / 0.1]),  # nothing is new
    ],
)
def test_a_mixtures_intrinsic_return_is_its_share_of_the_extrinsic(batches, betas):
    assert betas_after(*batches) == pytest.approx(betas, rel=1e-3)


def paying(reward):
    return lambda: gym.wrappers.TransformReward(Counting(), lambda _: reward)


def test_a_task_that_pays_more_gets_larger_betas_and_its_snapshot_keeps_them():
    last_betas = []
    for reward in (1, 1_000):
        train(paying(reward), dir=f"{reward}", agent="agent57", base_epsilon=1, epsilon_spread=0)
        last_betas.append(column(f"{reward}", "learner", "last_beta")[-1])
    assert last_betas[1] == pytest.approx(1_000 * last_betas[0], rel=0.2)
    network = gr.load_policy("1000", which="latest")._policy("deploy").network
    learned = last_checkpoint("1000")["learners"]["main"]["learner"]["online"]["values.betas"]
    assert network.values.betas.tolist() == learned.tolist()


def test_extrinsic_values_stay_exactly_zero_until_there_is_a_reward():
    train(paying(0), agent="agent57")
    assert set(column("run", "learner", "extrinsic_value")) == {0}
    assert column("run", "learner", "intrinsic_value")[-1] != 0


@pytest.mark.parametrize(("settings", "beta"), [({"max_beta": 0.003}, 0.003), ({"relative_beta": False}, 0.3)])
def test_a_given_beta_is_a_plain_weight(settings, beta):
    train(paying(1_000), agent="agent57", **settings)
    assert column("run", "learner", "last_beta")[-1] == pytest.approx(beta)


def test_a_loops_checkpoint_with_fixed_betas_loads_under_the_defaults():
    env = gr.make_env("CartPole-v1", seed=0)
    spec = gr.make_environment_spec(env)
    saved = gr.Agent57(spec, max_beta=0.3, **TINY)
    gr.EnvironmentLoop(env, saved).run(num_episodes=5)
    restored = gr.Agent57(spec, **TINY)
    restored.load_state_dict(saved.state_dict())
    assert restored.updates == saved.updates > 0
    gr.EnvironmentLoop(env, restored).run(num_episodes=2)
    assert restored.updates > saved.updates


def test_a_members_own_beta_is_a_plain_weight():
    settings = TINY_AGENTS["agent57"] | {"member_agent": "agent57", "scheme": "independent", "size": 2, "video": False}
    gr.train("population", env=Counting, vary={"max_beta": [0.003]}, steps=200, dir="run", **settings)
    assert column("run", "learner", "worker_0/last_beta")[-1] == pytest.approx(0.003)
