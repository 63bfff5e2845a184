import dataclasses

import numpy as np
import pytest
import torch
from support import TINY_AGENTS, assert_same, column, frames_of, last_checkpoint, saved_replay, table, train
from torch import nn
from toys import Counting

import greenroom as gr
from greenroom import observers
from greenroom.agents.agent57.agent import Agent57Agent
from greenroom.agents.agent57.learner import retrace_errors
from greenroom.agents.definition import Budget, Compute
from greenroom.core.protocols import PolicyState
from greenroom.core.rows import Batch, Rows
from greenroom.networks.inputs import to_tensors

SHARED = nn.Conv2d(1, 2, 3)
CPU = Compute(device=torch.device("cpu"))
TINY = {name: value for name, value in TINY_AGENTS["agent57"].items() if name != "num_envs"} | {"hidden_sizes": (16,)}


def agent57(env="greenroom/Catch-v0", **settings):
    return train(env, agent="agent57", **settings)


def untrained(env, episodes, **settings):
    """Its learner, and a batch of what it played."""
    env = gr.make_env(env, seed=0)
    agent = gr.Agent57(gr.make_environment_spec(env), **TINY | settings)
    gr.EnvironmentLoop(env, agent, should_update=False).run(num_episodes=episodes)
    return agent._learner.learner, Batch(**to_tensors(agent._replay.sample(64)[1].columns(), CPU.device))


class Streams:
    """Shows a policy a number in each of its streams."""

    def __init__(self, count, **settings):
        torch.manual_seed(0)
        spec = gr.make_environment_spec(Counting())
        agent = Agent57Agent(spec, gr.Agent57Config(**TINY | settings), Budget(steps=None, num_envs=count), {})
        self.network = agent.make_network(CPU)
        self.policy = agent.make_policy(self.network, "train")
        self.state = PolicyState(np.random.default_rng(0), self.policy.initial_memory(count))

    def show(self, values, first=(), last=(), reward=0.0):
        streams = np.arange(len(values))
        ends = {"first": np.isin(streams, first), "last": np.isin(streams, last)}
        rows = Rows(streams, np.float32(values)[:, None], np.full(len(values), reward), np.ones(len(values)), **ends)
        return self.policy.perceive(self.state, rows) | self.policy.act(self.state, rows)[1]


def test_each_stream_compares_a_state_with_its_own_episode_before_storing_it():
    streams = Streams(2, lifelong_novelty=False)
    assert streams.show([1, 5], first=[0, 1])["intrinsic_reward"].tolist() == [0, 0]
    assert streams.show([5, 5])["intrinsic_reward"] == pytest.approx([90.58188, 1 / 1.001])
    streams.show([5, 9], first=[1])
    assert streams.show([5, 5])["intrinsic_reward"] == pytest.approx([1 / (2**0.5 + 0.001), 1 / 0.00673], rel=0.3)


def test_the_reward_is_episodic_novelty_times_the_clipped_modulator():
    rewards = {}
    for parts in [(True, True), (True, False), (False, True), (False, False)]:
        streams = Streams(1, episodic_novelty=parts[0], lifelong_novelty=parts[1])
        streams.show([0], first=[0])
        extras = streams.show([1_000])
        rewards[parts] = [*extras["intrinsic_reward"], *extras["alpha"]]
    expected = [[5 * 90.58188, 5], [90.58188, 1], [4, 5], [0, 1]]
    assert np.array(list(rewards.values())) == pytest.approx(np.array(expected))


def test_an_episode_keeps_the_embedding_that_it_began_with():
    streams = Streams(5, lifelong_novelty=False)
    streams.show([3] * 5, first=range(5))
    for update in range(1, 9):
        streams.network.version = update
        streams.network.embedding[0].output.bias.data += 1
        rewards = streams.show([3] * 5, first=[1 + update % 4])["intrinsic_reward"]
        assert rewards.max() < 1  # the same state would look new under other weights
        assert len(streams.state.memory["curiosity"]["pinned"]) <= 3
    versions = streams.state.memory["curiosity"]["versions"]
    assert versions[0] == 0 < versions[1:].min()


def test_each_streams_return_goes_to_the_mixture_that_earned_it():
    streams = Streams(2, num_mixtures=4)
    assert streams.show([0, 0], first=[0, 1])["mixture"].tolist() == [0, 1]
    streams.show([1, 1], reward=3)
    assert streams.show([2, 2], last=[1], reward=4)["mixture"].tolist() == [0, 1]
    assert streams.show([3, 0], first=[1])["mixture"].tolist() == [0, 2]
    lasting = streams.state.memory["lasting"]
    assert (lasting["played"].tolist(), lasting["arms"][1, 0], lasting["returns"][1, 0]) == ([0, 1], 1, 7)


@pytest.mark.parametrize(("count", "expected"), [(4, [[0, 1, 2, 0]] * 3), (2, [[0, 1], [2, 0], [1, 2]])])
def test_without_a_bandit_mixtures_are_dealt_out(count, expected):
    streams, everyone = Streams(count, num_mixtures=3, bandit=False), range(count)
    for mixtures in expected:
        assert streams.show([0] * count, first=everyone)["mixture"].tolist() == mixtures
        streams.show([1] * count, last=everyone)


def test_an_action_is_credited_with_its_own_reward_in_the_extrinsic_network_only():
    learner, batch = untrained("greenroom/Value-v0", 20, episodic_novelty=False, lifelong_novelty=False)
    blind = [each._replace(q=0 * each.q) for each in learner.traces(batch)]
    targets = [retrace_errors(each, trace_decay=0.95, transform=True)[:, 0].unique().tolist() for each in blind]
    assert targets == [[pytest.approx(0.415214, abs=1e-6)], [0]]


def test_the_learner_sees_what_the_actor_saw():
    settings = {"base_epsilon": 0.3, "target_epsilon": 0.3, "max_beta": 1}
    learner, batch = untrained("greenroom/Catch-v0", 12, **settings)
    extrinsic, intrinsic = learner.traces(batch)
    valid, rows = extrinsic.valid, slice(TINY["burn_in"], None)
    taken = extrinsic.pi.gather(2, extrinsic.action[..., None])[..., 0]
    assert taken[valid].tolist() == pytest.approx(batch.extras["mu"][:, rows][valid].tolist())  # nothing is learned yet
    assert sorted(extrinsic.mu[valid].unique().tolist()) == pytest.approx([0.1, 0.8])
    assert intrinsic.pi is extrinsic.pi
    assert (intrinsic.pi.argmax(2) != intrinsic.q.argmax(2))[valid].any()
    first_step = extrinsic.discount[:, 0][batch.extras["mixture"][:, 0].argsort()]
    assert first_step[0] == pytest.approx(0.99)
    assert (first_step.diff() <= 0).all()
    assert first_step[-1] < 0.97


def test_priorities_mix_the_two_errors_and_ngu_mixes_the_two_rewards():
    errors = iter([1.0, -10.0])
    settings = {"num_mixtures": 3, "max_beta": 0.3, "loss": lambda t: 0 * t.q[:, 1:, 0] + next(errors)}
    learner, batch = untrained("greenroom/Catch-v0", 9, **settings)
    beta = torch.tensor([0, 0.15, 0.3])[batch.extras["mixture"][:, 0]]
    assert learner.update(batch).priorities.tolist() == pytest.approx((1 - 10 * beta).abs().tolist(), abs=1e-5)
    learner, batch = untrained(
        "greenroom/Catch-v0", 9, num_mixtures=1, max_beta=0.3, separate_networks=False, burn_in=0, reward_clip=0.5
    )
    [mixed] = learner.traces(batch)
    torch.testing.assert_close(mixed.reward, batch.reward.clamp(-0.5, 0.5) + 0.3 * batch.extras["intrinsic_reward"])


@pytest.mark.parametrize(
    ("settings", "learning"),
    [
        ({}, {"values", "embedding", "classifier", "predictor"}),
        ({"learned_embedding": False}, {"values", "predictor"}),
        ({"novelty_learning_rate": 0}, {"values"}),
        ({"learning_rate": 0, "lifelong_novelty": False, "max_beta": 0.3}, {"embedding", "classifier"}),
    ],
)
def test_each_loss_reaches_only_its_own_networks(settings, learning):
    learner, batch = untrained("greenroom/Catch-v0", 9, **settings)
    before = {name: each.clone() for name, each in learner.weights().items()}
    learner.update(batch)
    changed = {name.split(".")[0] for name, each in learner.weights().items() if not torch.equal(each, before[name])}
    assert changed - {"statistics"} == learning


def test_the_embedding_learns_to_tell_the_actions_apart():
    learner, batch = untrained(
        "greenroom/DiscoMaze-v0", 1, base_epsilon=1, torso_type="mlp", novelty_learning_rate=0.01
    )
    first, *_, last = [learner.update(batch).metrics for _ in range(41)]
    assert first["embedding_accuracy"] < 0.5 < 0.7 < last["embedding_accuracy"]
    assert last["distillation_loss"] < first["distillation_loss"]


def lasting(dir):
    return last_checkpoint(dir)["collector"]["memory"]["lasting"]


@pytest.mark.slow
def test_evaluation_changes_nothing_in_training():
    agent57(dir="judged", steps=200, eval_every=40, eval_episodes=2)
    agent57(dir="alone", steps=200, eval_episodes=0)
    judged, alone = last_checkpoint("judged"), last_checkpoint("alone")
    assert_same([judged["learners"], judged["collector"]], [alone["learners"], alone["collector"]])


def test_bandits_and_statistics_outlive_episodes_that_cannot_be_continued():
    agent57("toys:Counting", steps=100)
    before = lasting("run")
    gr.resume("run", steps=102, num_envs=4)
    after = lasting("run")
    assert (after["played"].tolist(), before["played"].tolist()) == ([10] * 4, [10] * 2)
    assert_same(after["arms"], np.tile(before["arms"], (2, 1)))
    assert (after["statistics"][:, 1] > before["statistics"][0, 1]).all()


def test_the_epsilon_ladder_follows_a_change_on_resume():
    agent57(steps=56, observers=["greenroom.observers:IntrinsicReward"])
    gr.resume("run", steps=70, base_epsilon=0.5, epsilon_spread=1, observers=["greenroom.observers:Video"])
    assert column("run", "actor", "epsilon")[-4:] == pytest.approx([0.4, 0.000262144, 0.5, 0.25])


def test_a_new_run_has_an_evaluators_bandit_of_its_own():
    agent57(dir="old")
    agent57(init_from="old")
    old, new = (last_checkpoint(dir)["runner"]["kept"]["evaluator.played"] for dir in ("old", "run"))
    assert 2 <= new <= 3 < 2 + old  # two evaluations, each with a challenger, and the second perhaps with an incumbent


def test_a_renderer_that_fails_costs_only_the_observers_video(caplog):
    class Blind(gr.testing.DiscreteEnvironment):
        def render(self):
            raise RuntimeError("no screen")

    assert train(lambda: Blind(), observers=[observers.Video]).env_steps == 100
    assert "cannot render (RuntimeError: no screen)" in caplog.text


class Obeying(nn.Module):
    """Takes action 1 in mixture 2 alone."""

    def __init__(self):
        super().__init__()
        self.idle = nn.Parameter(torch.zeros(()))

    def initial_state(self, batch_size):
        return torch.zeros(batch_size, 1)

    def forward(self, observation, previous_action, reward, context, state):
        return torch.stack([0 * reward + 0.5, context[:, 1 + 2]], 1) + 0 * self.idle, state


class PaysForOne(Counting):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(action), *rest


@pytest.mark.parametrize(("bandit", "mixture", "score"), [(True, 2, 5), (False, 0, 0)])
def test_the_evaluator_reports_its_best_mixture_and_snapshots_play_it(bandit, mixture, score):
    settings = {"num_mixtures": 4, "eval_bandit_episodes": 2, "eval_epsilon": 0, "bandit": bandit}
    agent57(PaysForOne, network=Obeying, steps=50, observers=[observers.MetaController], **settings)
    assert column("run", "evaluator", "return_mean") == [0, score]  # the first sweep spans two evaluations
    gr.resume("run", env=PaysForOne, network=Obeying, steps=60)
    assert column("run", "evaluator", "mixture_idx") == column("run", "evaluator", "mixture") == [0, mixture, mixture]
    assert (set(column("run", "evaluator", "is_eval")), set(column("run", "actor", "is_eval"))) == ({1}, {0})
    assert gr.load_policy("run", network=Obeying).act([0.0]) == score / 5
    assert gr.evaluate("run", env=PaysForOne, network=Obeying, which="latest", episodes=1).return_mean == score


def test_observers_report_what_replay_holds():
    watching = [f"greenroom.observers:{name}" for name in ("IntrinsicReward", "Distillation", "ActionShares")]
    agent57(steps=72, num_envs=1, trace_length=7, sequence_period=7, burn_in=0, observers=watching)
    _, batch = saved_replay("run").sample(400)
    stored = {
        (each[1:].sum(), (actions[:-1] == 2).mean())
        for each, actions in zip(batch.extras["intrinsic_reward"], batch.action, strict=True)
    }
    logged = zip(column("run", "actor", "intrinsic_rewards_sum"), column("run", "actor", "action_share/2"), strict=True)
    assert np.array(sorted(logged)) == pytest.approx(np.array(sorted(stored)), rel=1e-5)
    for role in ("actor", "evaluator"):
        assert 1 <= min(column("run", role, "Mean Distillation Alpha")) <= 5


def test_an_environment_loop_shows_observers_the_same_extras():
    env = gr.make_env("greenroom/DiscoMaze-v0", seed=0, max_episode_steps=30)
    agent = gr.Agent57(gr.make_environment_spec(env), **TINY | {"base_epsilon": 1})
    watching = [observers.Coverage, observers.MetaController, observers.Video(every=2)]
    records = gr.EnvironmentLoop(env, agent, observers=watching).run(num_episodes=3)
    assert [(each["mixture_idx"], "video" in each) for each in records] == [(0, True), (1, False), (2, True)]
    assert records[-1]["coverage"] == pytest.approx(env.unwrapped.unwrapped.info()["coverage"])
    assert records[-1]["intrinsic_reward_first_visit"] > 0
    twin = gr.Agent57(gr.make_environment_spec(env), config=dataclasses.replace(agent.config))
    twin.load_state_dict(agent.state_dict())
    assert gr.EnvironmentLoop(env, twin, observers=watching[:2]).run_episode()["mixture_idx"] == 3


def test_the_video_observer_films_some_episodes_of_any_agent():
    train(steps=140, num_envs=2, observers=[observers.Video(every=4)])
    named = [row["video"] for row in table("run", "actor") if row["video"]]
    assert named == [f"actor-0-episode-{number}-video.mp4" for number in (1, 9, 17)]
    for name in (named[-1], table("run", "evaluator")[-1]["video"]):
        frames = frames_of(f"run/videos/{name}")
        assert (len(frames), (frames[0] != frames[-1]).any()) == (8, True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "open_spiel/tic_tac_toe"}, "one player"),
        ({"env": "Pendulum-v1"}, "Use ppo, sac or dmpo"),
        ({"discount_ladder": "agent57", "num_mixtures": 8}, "for 32 mixtures"),
        ({"discount": 0.9, "min_discount": 0.99}, "must not exceed"),
        ({"min_replay_size": 400}, "never start"),
        ({"network": nn.Flatten()}, "must be recurrent"),
        ({"torso": lambda shared=SHARED: shared}, "would share weights"),
        ({"episodic_capacity": 10**11}, "Lower .*episodic_capacity"),
        ({"observers": [observers.Video], "best_metric": "video"}, "Unknown best_metric"),
        ({"loss": lambda traces: traces.q}, "each step's error"),
        ({"agent": "dqn", "observers": [observers.IntrinsicReward]}, "only agent57"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(gr.InputError, match=message):
        train(**{"agent": "agent57"} | settings)
