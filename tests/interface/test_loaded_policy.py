"""A loaded policy's batches, Q-values, logits and module, which must all agree with its `act`."""

import copy
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
import toys
from gymnasium import spaces
from support import QUIET, TESTS, train

import greenroom as gr
from greenroom.core import nest
from greenroom.runs import snapshots

RELEASED = TESTS / "data" / "format1"
VECTOR = spaces.Box(-2, 2, (3,))
MASKED = spaces.Dict(x=VECTOR, action_mask=spaces.MultiBinary(3))
FACTORS = spaces.MultiDiscrete([2, 3], start=[1, 0])
FORCES = spaces.Box(1, 5, (2,))
ROWS, STEPS = 3, 6


class Paying(toys.Spaced):
    def step(self, action):
        self.t += 1
        return self.observation_space.sample(), 1.0, self.t == self.length, False, {}


def trained(agent, observations=VECTOR, actions=None, **settings):
    """With random weights, so that every input and all memory count."""
    train(lambda: Paying(observations, actions), agent=agent, steps=48, eval_episodes=0, **settings)
    path, generator = Path("run/snapshots/latest.safetensors"), torch.Generator().manual_seed(0)
    snapshot = snapshots.read(path)
    weights = dict(snapshot.weights)
    for name, each in weights.items():
        if "weight" in name and each.ndim > 1 and "trajectories" not in name:
            weights[name] = torch.randn(each.shape, generator=generator) * 1.5 / max(each.shape[1:]) ** 0.5
    snapshots.write(path, snapshots.Snapshot(weights, snapshot.description))
    return "run"


def stacked(values):
    return nest.apply(lambda *leaves: np.array(leaves), *values)


def steps_of(policy):
    """(observations, rewards, first) for each step of some environments, of which one begins again halfway."""
    rng = np.random.default_rng(0)

    def sample(spec):
        if spec.dtype.kind == "f":
            return rng.uniform(0, 1, spec.shape).astype(spec.dtype)
        return rng.integers(0, 2, spec.shape).astype(spec.dtype)

    for t in range(STEPS):
        first = np.array([t == 0 or (t, row) == (3, 1) for row in range(ROWS)])
        yield [nest.apply(sample, policy.spec.observations) for _ in range(ROWS)], rng.normal(size=ROWS), first


def assert_all_agree(dir, method, **options):
    """Returns the module's last output and the batch's last actions."""
    batched, *singles = (gr.load_policy(dir, **options) for _ in range(1 + ROWS))
    module = cloudpickle.loads(cloudpickle.dumps(copy.deepcopy(batched.module())))  # as learners and actors get it
    state = module.initial_state(ROWS) if hasattr(module, "initial_state") else {}
    for observations, reward, first in steps_of(batched):
        for policy in np.array(singles)[first]:
            policy.reset()
        batch, each = stacked(observations), list(zip(singles, observations, reward, strict=True))
        tensors = nest.apply(lambda leaf: torch.tensor(leaf, requires_grad=leaf.dtype.kind == "f"), batch)
        if state:
            output, state = module(tensors, state, torch.tensor(reward), first=torch.tensor(first))
        else:
            output = module(tensors)
        if method:
            scores = getattr(batched, method)(batch, reward, first=first)
            alone = [getattr(policy, method)(*given) for policy, *given in each]
            np.testing.assert_allclose(scores, alone, atol=1e-4)
            np.testing.assert_allclose(scores, nest.leaves(output)[0].detach(), atol=1e-4)
        actions = batched.act_batch(batch, reward, first=first)
        expected = stacked([policy.act(*given) for policy, *given in each])
        nest.apply(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), actions, expected)

    leading = nest.leaves(output)[0]
    inputs = [leaf for leaf in nest.leaves(tensors) if leaf.requires_grad]
    if inputs:
        assert torch.autograd.grad(leading[leading.isfinite()].square().sum(), inputs)[0].any()
    assert not any(each.requires_grad for each in module.parameters())
    return nest.apply(lambda leaf: leaf.detach().numpy(), output), actions


@pytest.mark.parametrize(
    ("agent", "method", "settings"),
    [
        ("dqn", "q_values", {"head": "c51", "noisy": True, "normalize_observations": True}),
        ("r2d2", "q_values", {"value_transform": True}),
        ("agent57", "q_values", {}),
        ("impala", "logits", {"memory": "gru"}),
        ("amago", "logits", {"memory_layers": 2}),
    ],
)
def test_discrete_policies_with_a_mask_in_the_observation(agent, method, settings):
    scores, actions = assert_all_agree(trained(agent, MASKED, **settings), method)
    assert scores.argmax(1).tolist() == actions.tolist()
    assert np.isinf(scores).any()
    if method == "logits":
        assert np.exp(scores).sum(1) == pytest.approx(1)


def test_factored_actions():
    values, actions = assert_all_agree(trained("dqn", actions=FACTORS), "q_values")
    assert (np.transpose(np.unravel_index(values.argmax(1), (2, 3))) + FACTORS.start).tolist() == actions.tolist()

    dir = trained("ppo", actions=spaces.Tuple([FACTORS, FORCES]), memory="lstm", overwrite=True)
    (logits, canonical), (choices, forces) = assert_all_agree(dir, "logits")
    assert [np.exp(logits[:, :2]).sum(1), np.exp(logits[:, 2:]).sum(1)] == pytest.approx(np.ones((2, ROWS)))
    assert logits[:, 2:].argmax(1).tolist() == choices[:, 1].tolist()
    assert 3 + 2 * canonical.clip(-1, 1) == pytest.approx(forces)


@pytest.mark.parametrize(("agent", "settings"), [("sac", {}), ("dmpo", {"action_delay": 1}), ("amago", {})])
def test_continuous_policies(agent, settings):
    output, actions = assert_all_agree(trained(agent, actions=FORCES, **settings), None)
    policy, batch = gr.load_policy("run"), np.float32([[0, 1, 2], [1, 0, 0]])
    if agent == "dmpo":
        assert policy.module()(torch.tensor(batch))[1][1].numpy() == pytest.approx(
            policy.distribution(batch[1])[1], rel=1e-4
        )
    else:
        assert 3 + 2 * output == pytest.approx(actions, abs=1e-5)
    if agent == "sac":
        assert len(np.unique(policy.act_batch(np.zeros((4, 3)), sample=True)[:, 0])) == 4
    with pytest.raises(gr.InputError, match="for discrete actions"):
        policy.q_values(batch)


@pytest.mark.parametrize(("name", "method"), [("dqn", "q_values"), ("agent57", "q_values"), ("impala", "logits")])
def test_released_snapshots(name, method):
    assert_all_agree(RELEASED / name, method)


def test_q_values_are_returns_and_not_their_transform():
    trained("r2d2", value_transform=True, dueling=False)
    path = Path("run/snapshots/latest.safetensors")
    snapshot = snapshots.read(path)
    weights = snapshot.weights | {"head.actions.bias": torch.tensor([2.008, -1.003, 0])}  # sqrt(1 + 8) - 1 + 0.008
    weights["head.actions.weight"] = 0 * weights["head.actions.weight"]
    snapshots.write(path, snapshots.Snapshot(weights, snapshot.description))
    assert gr.load_policy("run").q_values(np.zeros(3)) == pytest.approx([8, -3, 0], abs=1e-2)


def test_logits_of_a_policy_that_samples_hold_no_noise_and_use_none_up():
    dir, batch = trained("ppo", eval_sampling=True), np.ones((2_000, 3))
    policy = gr.load_policy(dir, seed=0)
    logits = policy.logits(batch[0], legal=[1, 0, 1])
    actions = policy.act_batch(batch, legal=np.tile([1, 0, 1], (2_000, 1)))
    assert np.bincount(actions) / 2_000 == pytest.approx(np.exp(logits), abs=0.04)
    assert (gr.load_policy(dir, seed=0).act_batch(batch, legal=[[1, 0, 1]] * 2_000) == actions).all()


def test_a_seat_of_self_play_is_told_which_it_is():
    train("open_spiel/tic_tac_toe", self_play=True, steps=40, eval_episodes=0)
    first, second = (gr.load_policy("run", seat=seat) for seat in range(2))
    boards = np.zeros((2, *first.spec.observations.shape), np.float32)
    values = second.q_values(boards)
    assert values == pytest.approx(np.array([second.q_values(boards[0])] * 2), abs=1e-6)
    assert values == pytest.approx(second.module()(torch.tensor(boards)).numpy(), abs=1e-6)
    assert values != pytest.approx(first.q_values(boards), abs=1e-6)
    with pytest.raises(gr.InputError, match="trained with legal moves"):
        second.act_batch(boards)


def test_mistakes_are_named():
    policy = gr.load_policy(trained("r2d2"))
    batch = np.zeros((2, 3))
    policy.act_batch(batch)
    for call, message in [
        (lambda: policy.logits(batch[0]), "no logits. Use q_values"),
        (lambda: policy.act_batch(batch[0]), r"must have the shape \[B, 3\]"),
        (lambda: policy.act_batch(batch[:0]), "above 0"),
        (lambda: policy.act_batch(batch, [0, 0]), "as first the rows"),
        (lambda: policy.act_batch(batch, first=False), "Pass reward"),
        (lambda: policy.act_batch(batch[:1], 0, first=False), "remembers 2 episodes"),
        (lambda: policy.act_batch(batch, [0, 0, 0], first=False), "one for each of 2"),
        (lambda: policy.act_batch(batch, [0, np.nan], first=False), "must be finite"),
        (lambda: policy.act_batch(batch + np.inf, 0, first=False), "non-finite"),
        (lambda: policy.act_batch(batch, 0, [[1, 1, 1]], first=False), "a mask for each of 2"),
        (lambda: policy.module()(torch.zeros(2, 3)), "has a memory"),
    ]:
        with pytest.raises(gr.InputError, match=message):
            call()


@pytest.mark.parametrize(("agent", "actions"), [("bc", FACTORS), ("iql", None), ("iql", FORCES)])
def test_offline_agents(agent, actions):
    def env():
        return Paying(VECTOR, actions)

    train(env, agent="ppo", dir="teacher", steps=20, eval_episodes=0)
    gr.record("teacher", env=env, out="data", episodes=2)
    settings = {"dataset": "data", "updates": 2, "hidden_sizes": (8,), "batch_size": 4, "eval_episodes": 0} | QUIET
    gr.train(agent, env, dir="first", **settings)
    gr.train(agent, env, dir="run", init_from="first/checkpoints", **settings)
    assert_all_agree("run", None if actions is FORCES else "logits")


def test_a_policy_that_was_trained_offline_samples_around_its_own_action():
    episode = {"observations": [[0.0], [1.0]], "actions": [[0.5]], "rewards": [0], "terminated": False}
    small = {"updates": 1, "batch_size": 4, "hidden_sizes": (8,), "exploration_noise": 1e-3}
    gr.train("td3", dataset=[episode], dir="run", **small | QUIET)
    policy = gr.load_policy("run", seed=0)
    sampled = policy.act_batch(np.zeros((8, 1)), sample=True)
    assert sampled == pytest.approx(np.full((8, 1), policy.act([0.0])), abs=0.01)
