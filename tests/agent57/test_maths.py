import json
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import TESTS

import greenroom as gr
from greenroom.agents.agent57 import mixtures
from greenroom.agents.agent57.agent import Agent57Agent
from greenroom.agents.agent57.curiosity import modulator
from greenroom.agents.agent57.episodic import EpisodicMemories, empty_memories, episodic_reward
from greenroom.agents.agent57.evaluation import choose_mixture
from greenroom.agents.agent57.learner import Traces, last_rows, retrace_errors
from greenroom.agents.bandit import Bandit, Bandits, empty_windows
from greenroom.agents.definition import Budget, Compute
from greenroom.losses.policy import epsilon_greedy_probabilities
from greenroom.runtime.actor import inherit

SPEC = gr.make_environment_spec(gr.testing.DiscreteEnvironment())
RUNGS = [0, 1, 8, 15, 23, 31]


def near(expected, tolerance=2e-6):
    return pytest.approx(expected, abs=tolerance)


def agent_with(preset=None, **settings):
    values = Agent57Agent.presets.get(preset, {}) | settings
    return Agent57Agent(SPEC, gr.Agent57Config.pick(values), Budget(steps=None, num_envs=1), {})


def test_the_ladders():
    assert mixtures.betas(32, 0.3)[RUNGS] == near([0, 0.000027, 0.002795, 0.15, 0.298559, 0.3])
    assert [mixtures.betas(count, 0.3).tolist() for count in (1, 2, 3)] == [[0.3], [0, 0.3], [0, 0.15, 0.3]]
    ngu, agent57 = (mixtures.discounts(agent_with(preset).config) for preset in ("ngu", "paper"))
    assert ngu[RUNGS] == near([0.997, 0.996881, 0.995907, 0.994628, 0.992671, 0.99])
    assert agent57[RUNGS] == near([0.9999, 0.999896, 0.997, 0.995672, 0.993421, 0.99])
    assert mixtures.discounts(agent_with("ngu", num_mixtures=1).config) == near([0.997])


def traces(**rows):
    """One sequence, in float64."""
    whole = {"action": torch.int64, "valid": torch.bool}
    rows.setdefault("valid", [True] * len(rows["action"]))
    return Traces(**{name: torch.tensor([each], dtype=whole.get(name, torch.float64)) for name, each in rows.items()})


@pytest.mark.parametrize("case", json.loads((TESTS / "data" / "losses.json").read_text())["transformed_retrace"])
def test_retrace_matches_rlax(case):
    rows = {name: case[name] for name in ("target_q", "action", "pi", "mu")}
    batch = traces(q=case["online_q"], reward=[0, *case["reward"]], discount=[1, *case["discount"]], **rows)
    assert retrace_errors(batch, trace_decay=case["lambda"], transform=True)[0].tolist() == near(case["td_error"], 1e-8)


@pytest.mark.parametrize("padding", [0, 2])
@pytest.mark.parametrize(("transform", "targets"), [(False, [3.31192, 4.52]), (True, [2.272860, 2.928741])])
def test_retrace_on_worked_numbers(transform, targets, padding):
    rows = {
        "q": [[0, 0]] * 3,
        "target_q": [[9, 9], [1, 2], [3, 1]],
        "action": [0, 0, 0],
        "reward": [0, 1, 2],
        "discount": [0.9] * 3,
        "pi": [[0.5, 0.5], [0.1, 0.9], [0.9, 0.1]],
        "mu": [0.01, 0.5, 0.5],
    }
    batch = traces(**{k: v + v[-1:] * padding for k, v in rows.items()}, valid=[True] * 3 + [False] * padding)
    assert retrace_errors(batch, trace_decay=0.95, transform=transform)[0, :2].tolist() == near(targets)


@pytest.mark.parametrize(("combine", "expected"), [("transformed", [2, 1.853288]), ("sum", [2, 2.01])])
def test_combining_the_two_values(combine, expected):
    values = agent_with(max_beta=0.3, combine=combine).make_network(Compute(device=torch.device("cpu"))).values
    assert values.combine(torch.tensor([[2, 1.5], [0, 1.7]]), torch.tensor(7)).tolist() == near(expected, 1e-5)


def test_an_actions_probability_counts_both_ways_of_drawing_it():
    legal = torch.arange(18) < torch.tensor([[18], [2], [0]])
    chances = epsilon_greedy_probabilities(best=torch.tensor([1, 1, 0]), epsilon=torch.full((3,), 0.4), legal=legal)
    assert chances[:, :3].numpy() == near(np.array([[0.022222, 0.622222, 0.022222], [0.2, 0.8, 0], [0, 0, 0]]))


@pytest.mark.parametrize(
    ("distances", "reward"), [([0, 1, 2], 0.998926), ([0] * 10, 0.316128), ([1] * 10, 30.535814), ([1], 90.58188)]
)
def test_the_episodic_reward(distances, reward):
    padded = 3 * torch.tensor([distances + [np.inf] * (10 - len(distances))]).double()
    assert episodic_reward(padded, torch.tensor([3.0]), agent_with().config).item() == pytest.approx(reward, rel=1e-6)


def test_too_many_close_neighbours_earn_nothing():
    assert episodic_reward(torch.zeros(1, 65), torch.ones(1), agent_with().config).item() == 0


def new_memories(count, capacity, width):
    arrays = empty_memories(count, capacity, width)
    return EpisodicMemories({name: torch.from_numpy(array) for name, array in arrays.items()}, capacity)


@given(
    capacity=st.sampled_from([1, 7, 250, 530]), steps=st.integers(0, 600), count=st.integers(1, 4), seed=st.integers(0)
)
def test_the_search_finds_each_streams_own_nearest(capacity, steps, count, seed):
    *stored, queries = torch.from_numpy(np.random.default_rng(seed).normal(size=(steps + 1, 2, 4))).float()
    memories, kept = new_memories(2, capacity, 4), [[], []]
    for step, embeddings in enumerate(stored):
        memories.store(embeddings)
        for own, embedding in zip(kept, embeddings.numpy(), strict=True):
            own.append(embedding)
        if step == steps // 2:
            memories.clear(torch.tensor([False, True]))
            kept[1].clear()
    for is_cpu in (True, False):  # a GPU searches the unused rows too
        with mock.patch.object(torch.Tensor, "is_cpu", is_cpu):
            nearest = memories.nearest(queries, count).numpy()
        for own, query, found in zip(kept, queries.numpy(), nearest, strict=True):
            expected = sorted(np.square(each - query).sum() for each in own[-capacity:])[:count]
            assert sorted(found[np.isfinite(found)]) == pytest.approx(expected, abs=1e-4)


def test_a_repeated_state_is_at_no_distance_however_large_its_embedding():
    memories, embedding = new_memories(1, 9, 3), torch.tensor([[1234.567, 7654.321, 0.1]])
    memories.store(embedding)
    assert memories.nearest(embedding, 1).tolist() == [[0]]


def test_the_modulator():
    error, mean, variance = torch.tensor([[3, 1, 10, 2], [2, 2, 2, 2], [0.25, 0.25, 0.25, 0]]).double()
    alpha, mean, variance = modulator(error, mean, variance)
    assert alpha.tolist() == near([2.995014, -0.995, 15.27, 1], 5e-3)
    assert [mean[0].item(), variance[0].item()] == near([2.001, 0.250749])


def test_novelty_is_learned_from_the_last_valid_steps():
    valid = torch.tensor([[1, 1, 1, 1, 1, 1, 1], [0, 1, 1, 1, 0, 0, 0]], dtype=torch.bool)
    rows, real = last_rows(valid, first=2, steps=3)
    assert (rows.tolist(), real.tolist()) == ([[3, 4, 5, 6], [2, 2, 2, 3]], [[True] * 3, [False, False, True]])


def test_the_bandits_scores_and_window():
    bandit = Bandit(empty_windows(1, 5), 0, 3)
    for arm, episode_return in [(2, 9), (0, 1), (0, 1), (1, 0.6), (0, 1), (0, 1)]:
        bandit.credit(arm, episode_return)
    assert (bandit.scores(1).tolist(), bandit.means().tolist()) == (near([1.5, 1.6, np.inf]), near([1, 0.6, 0]))


def test_a_bandit_tries_each_arm_and_then_follows_a_best_one_that_changes():
    bandits, rng, history = Bandits(empty_windows(3, 160), 8), np.random.default_rng(0), []
    which = np.array([2, 0])
    for episode in range(1_200):
        history.append(arms := bandits.choose(which, rng, epsilon=0.3, bonus=1, starts=np.array([6, 0])))
        bandits.credit(which, arms, rng.normal(arms == [5 if episode < 600 else 2, 7], 0.3))
    played, other = np.transpose(history).tolist()
    assert bandits.played.tolist() == [1_200, 0, 1_200]
    assert other[300:].count(7) > 0.6 * 900
    assert played[:8] == [6, 7, 0, 1, 2, 3, 4, 5]
    assert min(played[300:600].count(5), played[900:].count(2)) > 0.6 * 300  # 0.74 at most, under that epsilon


def reported_mixtures(returns, evaluations, **settings):
    """`returns(evaluation, mixture)` stands for the environment."""
    config, rng = agent_with("atari", **settings).config, np.random.default_rng(0)
    bandit, reported, trials = Bandit(empty_windows(1, config.eval_bandit_window), 0, 32), [0], []

    def play(mixtures):
        trials.append(mixtures)
        return [returns(len(trials), mixture) for mixture in mixtures]

    for _ in range(evaluations):
        reported.append(choose_mixture(bandit, reported[-1], config, play, rng))
    return reported[1:], trials


@pytest.mark.parametrize("progress", [10, -10])
def test_a_network_that_changes_does_not_make_an_explorer_look_best(progress):
    reported, _ = reported_mixtures(lambda evaluation, mixture: progress * evaluation - 0.1 * mixture, 60)
    assert set(reported) == {0}


@pytest.mark.parametrize(("episodes", "window"), [(5, 64), (1, 4)])
def test_a_better_explorer_is_replayed_and_kept_until_it_falls_behind(episodes, window):
    def returns(evaluation, mixture):
        lead = 3 if mixture == 20 and evaluation <= 40 else -1
        return 10 * evaluation + (lead if mixture else 0)

    reported, trials = reported_mixtures(returns, 45, eval_bandit_episodes=episodes, eval_bandit_window=window)
    assert reported[25:] == [20] * 15 + [0] * 5
    assert all(each[:2] == [0, 20] for each in trials[26:41])


def test_new_environments_inherit_from_older_ones():
    shares = {1: {"a": np.array([2, 3])}, 0: {"a": np.array([0, 1])}}
    found = [inherit(shares, index, streams)["a"].tolist() for index, streams in [(1, 2), (2, 2), (0, 4), (1, 3)]]
    assert found == [[2, 3], [0, 1], [0, 1, 2, 3], [3, 0, 1]]
