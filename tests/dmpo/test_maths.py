import json
import math

import numpy as np
import pytest
import torch
from dm_env import specs
from plain_dmpo import PlainDMPO, flat, make_learner, policy_of, random_batch
from support import TESTS, assert_same

from greenroom.agents.definition import Compute
from greenroom.agents.dmpo.config import DMPOConfig
from greenroom.agents.dmpo.learner import Candidates, MPOLoss, _critic_values, cost_function
from greenroom.agents.dmpo.networks import UsersCritic
from greenroom.core.specs import environment_spec
from greenroom.losses import mpo
from greenroom.losses.mpo import Gaussian
from greenroom.networks.critics import Critic

CPU = torch.device("cpu")
SMALL = {"hidden_sizes": (16, 16), "critic_sizes": (24, 16), "batch_size": 8, "num_samples": 5}


def near(expected, tolerance=1e-5):
    return pytest.approx(expected, abs=tolerance)


def gaussian(mean, std):
    return Gaussian(torch.tensor([[mean]]), torch.tensor([[std]]))


@pytest.mark.parametrize("case", json.loads((TESTS / "data" / "losses.json").read_text())["mpo_weights"])
def test_weights_match_rlax(case):
    q, temperature = (torch.tensor(case[name], dtype=torch.float64) for name in ("q", "temperature"))
    weights, loss = mpo.mpo_weights(q=q, temperature=temperature, epsilon=case["epsilon"])
    assert weights.numpy() == near(np.array(case["weights"]), 1e-9)
    assert loss.item() == near(case["temperature_loss"], 1e-9)


def test_the_temperature_rises_while_the_weights_are_too_uneven():
    temperature = torch.tensor(1.0, requires_grad=True)
    weights, loss = mpo.mpo_weights(q=torch.tensor([[1.0, 11], [2, 12], [3, 13]]), temperature=temperature, epsilon=0.1)
    loss.backward()
    assert weights.T.numpy() == near(np.array([[0.090031, 0.244728, 0.665241]] * 2))  # over samples, not the batch
    assert (loss.item() - 5, mpo.kl_from_uniform(weights).item()) == near((2.408994, 0.266217))
    assert temperature.grad.item() == near(-0.166217)


def test_the_penaltys_weights_are_added_to_the_values_weights():
    raw_one = math.log(math.e - 1)
    _, _, config = make_learner(1, 1, **SMALL, initial_temperature=raw_one)
    loss = MPOLoss(config, 1, lambda actions: torch.tensor([[1.0], [0.5], [0.0]]))
    online, noise = gaussian(0.0, 1.0), torch.tensor([1.0, 10, 100]).view(3, 1, 1)
    online.mean.requires_grad_()
    outcome = loss(Candidates(online, gaussian(0.0, 1.0), noise, noise, torch.tensor([[1.0], [2], [3]])))
    outcome.loss.backward()
    assert outcome.metrics["loss_temperature"].item() == near(2.408994 - 0.318343)
    assert -online.mean.grad.item() == near(0.276354 + 10 * 0.551924 + 100 * 1.171721, 2e-4)


def test_the_kl_runs_from_the_target_to_the_online_policy():
    of_mean, of_std = mpo.decoupled_kl(online=gaussian(0.1, 0.6), target=gaussian(0.0, 0.5))
    assert (of_mean.item(), of_std.item()) == near((0.02, 0.029544), 1e-6)
    alpha = torch.tensor(10.0, requires_grad=True)
    penalty, loss = mpo.kl_penalty(kl=of_mean, alpha=alpha, epsilon=0.0025)
    (penalty + loss).backward()
    assert (loss.item(), alpha.grad.item()) == near((-0.175, -0.0175))


@pytest.mark.parametrize("std", [0.01, 0.7, 1.0])
def test_a_kl_near_its_bound_survives_float32(std):
    _, kl = mpo.decoupled_kl(online=gaussian(0.0, 1.0003 * std), target=gaussian(0.0, std))
    assert kl.item() == pytest.approx(9.0e-8, rel=0.005)


def test_duals_go_through_softplus_and_have_a_floor():
    learner, spec, config = make_learner(3, 2, **SMALL, initial_alpha_mean=-50, dual_learning_rate=0)
    metrics = learner.update(random_batch(spec, config)).metrics
    assert (metrics["dual_temperature"].item(), metrics["dual_alpha_stddev"].item()) == near((10.000045, 1000), 2e-6)
    assert learner.state_dict()["duals"]["alpha_mean"].tolist() == [-18, -18]


@pytest.mark.parametrize(
    ("kind", "centre", "beyond"), [("real", 1.051487, 2.5375), ("canonical", 0, 1.802776), ("out_of_bounds", 0, 0.5)]
)
def test_action_costs(kind, centre, beyond):
    cost = cost_function(kind, None, (np.array([-0.15, 0]), np.array([2, 1])), CPU)
    assert cost(torch.tensor([[[0.0, 0], [1.5, -1]]])).tolist() == [near([centre, beyond])]


def values_for(rewards=None, **settings):
    spec = environment_spec(specs.Array((1,), float), specs.BoundedArray((1,), float, -1, 1), rewards)
    given = {"num_atoms": 2, "n_step": 1, "discount": 0.9, "reward_clip": None, "min_value": None, "max_value": None}
    return _critic_values(DMPOConfig(critic_type="categorical", **given | settings), spec, Compute(device=CPU))


def test_the_samples_distributions_are_mixed_as_probabilities():
    q, mixed = values_for(min_value=0, max_value=10).of_samples(torch.tensor([[[0.9, 0.1]], [[0.5, 0.5]]]).log())
    assert (q.flatten().tolist(), mixed.flatten().tolist()) == (near([1, 5]), near([0.7, 0.3]))


def test_the_atoms_follow_the_rewards_and_not_the_critics_errors():
    values = values_for()

    def meet(reward, discount, following):
        reward, discount = torch.tensor([reward]), torch.tensor([discount])
        values.loss(torch.zeros(1, 2), reward, discount, torch.tensor([following]))
        values.fit_atoms(reward, discount)
        return values.atoms.tolist()

    values.fit_atoms(torch.tensor([-1.0]), torch.tensor([0.9]))
    assert meet(-1.0, 0.9, [1.0, 0.0]) == near([-11, 1])  # a target of -10.9, which no rewards could add up to
    assert meet(90.0, 0.0, [0.5, 0.5]) == near([-20, 100])  # a prize at the end is not earned for ever
    assert values_for(specs.BoundedArray((), float, 0, 2)).atoms.tolist() == near([-2, 22])
    assert values_for(specs.BoundedArray((), float, -1e10, 1e10)).state_dict()["range"] is None


def test_values_that_do_not_fit_fixed_atoms_are_reported(caplog):
    learner, spec, config = make_learner(3, 2, **SMALL, target_critic_period=1)
    for scale, clipped in [(1, False), (1_000, True)]:
        batch = random_batch(spec, config, 2)
        batch.reward *= scale
        assert (learner.update(batch).metrics["edge_mass"] > 0.5) == clipped
        learner.warn_of_problems()
        assert ("beyond the critic's range of -150 to 150" in caplog.text) == clipped


def test_each_sampled_action_meets_its_own_observation():
    class Index(torch.nn.Module):
        def forward(self, features, action):
            return 100 * features[:, 0] + action[:, 0]

    features, actions = torch.arange(3.0)[:, None], torch.arange(6.0).view(2, 3, 1)
    assert UsersCritic(Index()).of_samples(features, actions)[..., 0].tolist() == [[0, 101, 202], [3, 104, 205]]


@pytest.mark.parametrize(("bfloat16", "tolerance"), [(False, 1e-5), (True, 0.05)])
@pytest.mark.parametrize("sizes", [(8,), (512, 32, 16)])
@pytest.mark.parametrize("amd", [False, True])
def test_the_fast_pass_over_samples_equals_the_plain_one(sizes, bfloat16, tolerance, amd, monkeypatch):
    monkeypatch.setattr("greenroom.networks.critics.prefers_onednn", lambda: amd)
    torch.manual_seed(0)
    critic, plain = (Critic(5, 3, sizes, 4, bfloat16=each) for each in (bfloat16, False))
    for parameter in critic.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    plain.load_state_dict(critic.state_dict())
    features, actions = torch.randn(200, 5), torch.randn(7, 200, 3)  # the wide one takes two uneven chunks
    expected = torch.stack([plain(features, each) for each in actions])
    torch.testing.assert_close(critic.of_samples(features, actions), expected, atol=tolerance, rtol=0)


def test_bfloat16_still_ranks_the_samples_beside_a_large_input():
    torch.manual_seed(0)
    exact, rounded = (Critic(9, 3, (64, 64, 32), 1, bfloat16=each) for each in (False, True))
    rounded.load_state_dict(exact.state_dict())
    features, actions = torch.randn(16, 9) + 981 * torch.eye(9)[0], 0.2 * torch.randn(20, 16, 3)
    values = torch.stack([critic.of_samples(features, actions) for critic in (exact, rounded)])
    assert (values - values.mean(1, keepdim=True)).flatten(1).corrcoef()[0, 1] > 0.999


def test_the_published_networks():
    torch.manual_seed(0)
    learner, _, _ = make_learner(289, 59)
    state = learner.state_dict()
    assert [sum(each.numel() for each in state[name].values()) for name in ("online", "critic")] == [236_662, 586_803]
    for weight, bound in [
        (state["online"]["policy.body.first.weight"], 0.062469),
        (state["critic"]["body.first.weight"], 0.044172),
    ]:
        assert weight.abs().max().item() == near(bound)
    assert state["online"]["policy.mean.weight"].std().item() == pytest.approx(0.000625, rel=0.02)
    mean, std = learner.network(torch.randn(4, 289))
    assert (mean.abs().max().item(), (std - 0.7).abs().max().item()) == near((0, 0), 0.01)


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"critic_type": "scalar", "action_penalty": None},
        {"per_dimension": False, "action_penalty": "out_of_bounds", "max_gradient_norm": 0.05},
        {"action_penalty": "canonical", "n_step": 1, "initial_alpha_mean": -30, "initial_temperature": -2},
    ],
    ids=str,
)
def test_updates_equal_the_plain_version(variant):
    torch.manual_seed(0)
    fast = {"target_policy_period": 3, "target_critic_period": 4, "learning_rate": 3e-3, "adam_epsilon": 1e-3}
    learner, spec, config = make_learner(7, 3, **SMALL | fast | {"initial_alpha_std": 20} | variant)
    plain = PlainDMPO(spec, config, learner.state_dict())
    for _ in range(10):
        batch, noise = random_batch(spec, config), torch.randn(5, 8, 3)
        learner.draw_noise = lambda like, noise=noise: noise
        metrics = learner.update(batch).metrics
        for name, value in plain.update(batch, noise).items():
            assert metrics[name].item() == pytest.approx(value.item(), rel=1e-4)
    state = learner.state_dict()
    ours = [policy_of(state["online"]), policy_of(learner.weights()), state["critic"], state["target_critic"]]
    for weights, module in zip(
        ours, (plain.policy, plain.target_policy, plain.critic, plain.target_critic), strict=True
    ):
        torch.testing.assert_close(flat(weights), list(module.state_dict().values()), atol=2e-5, rtol=0)
    torch.testing.assert_close(dict(state["duals"]), {k: v.data for k, v in plain.duals.items()}, atol=2e-5, rtol=0)


def test_a_learner_that_never_stepped_takes_over_exactly():
    torch.manual_seed(0)
    (first, spec, config), (second, _, _) = (make_learner(7, 3, **SMALL, min_value=None, max_value=None) for _ in "ab")
    first.update(random_batch(spec, config, 100))
    second.load_state_dict(first.state_dict())
    batch = random_batch(spec, config, 8)
    assert_same(first.update(batch), second.update(batch))
    assert_same(first.state_dict(), second.state_dict())
    assert [each["steps"] for each in second.state_dict()["optimizers"].values()] == [108] * 3


@pytest.mark.parametrize("critic_rate", [0, 1e-3])
def test_only_the_critic_trains_the_observation_network(critic_rate):
    parts, settings = {"torso": torch.nn.Linear(7, 4)}, {"critic_learning_rate": critic_rate, "target_critic_period": 3}
    learner, spec, config = make_learner(7, 3, parts=parts, **SMALL, **settings)
    before = parts["torso"].weight.clone()
    learner.update(random_batch(spec, config, 3))
    assert torch.equal(learner.weights()["torso.weight"], before)  # the target has not been copied to yet
    learner.update(random_batch(spec, config))
    assert torch.equal(learner.weights()["torso.weight"], before) == (critic_rate == 0)


def test_every_diagnostic_is_reported():
    learner, spec, config = make_learner(7, 3, **SMALL)
    metrics = learner.update(random_batch(spec, config)).metrics
    scalars = """critic_loss policy_loss loss_policy loss_alpha loss_temperature dual_temperature dual_alpha_mean
        dual_alpha_stddev kl_q_rel penalty_kl_q_rel q_min q_max pi_stddev_min pi_stddev_max pi_stddev_cond
        pi_mean_abs_mean pi_mean_abs_std pi_stddev_mean pi_stddev_std edge_mass"""
    assert all(metrics[name].shape == () and metrics[name].isfinite() for name in scalars.split())
    assert metrics["kl_mean_rel"].shape == metrics["kl_stddev_rel"].shape == (3,)
    assert metrics["q_min"] < metrics["q_max"]
