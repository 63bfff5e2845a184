"""SAC, D4PG and TD3 against worked numbers, and SAC against one recorded update of Stable-Baselines3's."""

import json

import numpy as np
import pytest
import torch
from batches import CPU, random_batch
from dm_env import specs
from support import TESTS
from torch import nn

import greenroom as gr
from greenroom.agents.definition import Budget, Compute
from greenroom.agents.registry import BUILT_IN
from greenroom.core.protocols import PolicyState
from greenroom.core.rows import Batch, Rows
from greenroom.core.specs import environment_spec
from greenroom.networks.distributions import squashed_sample
from greenroom.networks.ensembles import LayerNormEnsemble, ReluEnsemble, ResidualEnsemble

EACH_STEP = {"updates_per_round": 1, "policy_update_period": 1, "normalize_observations": False}


def build(name, parts=None, *, observations=1, actions=1, preset=None, **settings):
    spec = environment_spec(specs.Array((observations,), np.float32), specs.BoundedArray((actions,), np.float32, -1, 1))
    agent_type = BUILT_IN[name]
    config = agent_type.config_type.pick(agent_type.presets.get(preset, {}) | settings)
    return agent_type(spec, config, Budget(steps=None, num_envs=1), parts or {})


def learner_of(agent):
    torch.manual_seed(0)
    return agent.make_learner(agent.make_network(CPU), CPU, 0)


def small(name, parts=None, **settings):
    sizes = {"hidden_sizes": (4, 4), "critic_sizes": (4, 4), "batch_size": 1, "discount": 0.9}
    return learner_of(build(name, parts, **EACH_STEP | sizes | settings))


def window(rewards, last_discount=1.0, actions=1):
    """One window that ends an episode. Its first observation is 0 and its last is 1."""
    rows = len(rewards) + 1
    return Batch(
        observation=torch.tensor([[[0.0], [1.0]]]),
        action=torch.zeros(1, rows, actions),
        reward=torch.tensor([[99.0, *rewards]]),  # the first row's belongs to the step before
        discount=torch.tensor([[*[1.0] * (rows - 1), last_discount]]),
        last=torch.arange(rows)[None] == rows - 1,
        valid=torch.ones(1, rows, dtype=torch.bool),
        legal=None,
        extras={},
        probability=None,
    )


def target_of(learner, batch):
    [step] = learner.minibatches(batch)
    return step.target[0].tolist()


class Constant(nn.Module):
    """A policy or critic that returns these numbers. A critic's also rise by `slopes` with the action."""

    def __init__(self, *values, slopes=None):
        super().__init__()
        self.values, self.slopes = nn.Parameter(torch.tensor(values, dtype=torch.float32)), slopes

    def forward(self, features, action=None):
        output = self.values.expand(len(features), -1)
        return output if self.slopes is None else output + action @ torch.tensor(self.slopes)


def with_log_probability(learner, at_start, at_end):
    """Gives the policy's samples these log-probabilities, in the two states of `window`."""
    sample = learner.network.sample
    learner.network.sample = lambda features, noise: (
        sample(features, noise)[0],
        at_start + features[:, 0] * (at_end - at_start),
    )
    return learner


# SAC.


def test_squashing_corrects_the_log_probability():
    action, log_probability = squashed_sample(
        mean=torch.zeros(2), log_std=torch.zeros(2), noise=torch.tensor([0.5, -1])
    )
    assert action.tolist() == pytest.approx([0.462117, -0.761594])
    assert log_probability.item() == pytest.approx(-1.355086)  # not -2.462877, -3.570668 or -0.677543


@pytest.mark.parametrize("sign", [1, -1])
def test_a_saturated_action_keeps_its_correction_and_gradient(sign):
    mean = torch.tensor([10.0 * sign], requires_grad=True)
    action, log_probability = squashed_sample(mean=mean, log_std=torch.zeros(1), noise=torch.zeros(1))
    log_probability.backward()
    assert action.item() == sign
    assert log_probability.item() + 0.918939 == pytest.approx(18.613706)  # a guard of 1e-6 gives 13.815511
    assert mean.grad.item() == pytest.approx(2 * sign)


@pytest.mark.parametrize(("discount", "target"), [(1.0, 4.78), (0.0, 1)], ids=["time limit", "termination"])
def test_the_soft_target_takes_the_lower_critic_and_adds_the_entropy(discount, target):
    learner = small("sac", {"network": {"critic": Constant(4, 5)}}, n_step=1, initial_alpha=0.2)
    learner.critics.module.values.detach().fill_(77)  # only the target critics count
    with_log_probability(learner, at_start=-7, at_end=-1)
    assert target_of(learner, window([1], discount)) == pytest.approx(target)  # not 4.42 or 5.23


def test_only_the_bootstrap_of_an_n_step_return_has_an_entropy():
    learner = small("sac", {"network": {"critic": Constant(10, 10)}}, n_step=2, initial_alpha=0.2)
    with_log_probability(learner, at_start=-2, at_end=-0.5)
    assert target_of(learner, window([1, 2])) == pytest.approx(10.981)  # not 11.161 or 11.561


def test_alpha_rises_while_the_entropy_is_below_its_target():
    learner = small("sac", actions=2, n_step=1, initial_alpha=0.2, target_entropy=-1)
    with_log_probability(learner, at_start=3, at_end=0)
    metrics, _ = learner.update(window([1], actions=2))
    assert metrics["entropy"] == -3
    assert learner.temperature.log_alpha.grad.item() == pytest.approx(-0.2)
    assert learner.temperature().item() > 0.2001


def test_the_late_target_entropy_takes_over_after_its_updates():
    late = {"late_target_entropy": -2, "late_entropy_updates": 2, "policy_update_period": 1}
    learner = small("sac", actions=2, n_step=1, initial_alpha=0.2, alpha_learning_rate=0, target_entropy=-1, **late)
    with_log_probability(learner, at_start=3, at_end=0)
    slopes = []
    for _ in range(3):
        learner.update(window([1], actions=2))
        slopes.append(learner.temperature.log_alpha.grad.item())
    assert slopes == pytest.approx([-0.2, -0.2, 0.2])  # an entropy of -3 lies below -2, and above -4


def from_sb3(tensors, prefixes, outputs):
    """Stable-Baselines3's weights or gradients, under the names and in the shapes of a `ReluEnsemble`'s."""
    converted = {}
    for ours, theirs in {"first": ["{}.0"], "hidden.0": ["{}.2"], "output": outputs}.items():
        for kind in ("weight", "bias"):
            members = [[tensors[f"{name.format(prefix)}.{kind}"] for name in theirs] for prefix in prefixes]
            stacked = torch.tensor(members).flatten(1, 2)
            converted[f"{ours}.{kind}"] = stacked.mT if kind == "weight" else stacked[:, None]
    return converted


class SB3Policy(nn.Module):
    """Their last layer gives the log std as it is."""

    def __init__(self, sizes):
        super().__init__()
        self.body = ReluEnsemble(3, sizes, 4)

    def forward(self, features):
        mean, log_std = self.body(features)[0].chunk(2, 1)
        return mean, log_std.exp()


def test_losses_and_gradients_equal_those_of_stable_baselines3():
    record = json.loads((TESTS / "data" / "sb3_sac.json").read_text())
    sizes, discount, alpha = record["settings"].values()
    given = {name: torch.tensor(value) for name, value in record["batch"].items()}
    settings = {"critic_sizes": sizes, "discount": discount, "initial_alpha": alpha, "batch_size": 8}
    parts = {"network": {"policy": SB3Policy(sizes)}}
    learner = learner_of(build("sac", parts, observations=3, actions=2, preset="paper", **settings))

    policy_names, critic_names = (["latent_pi"], ["mu", "log_std"]), (["qf0", "qf1"], ["{}.4"])
    learner.network.policy.body.load_state_dict(from_sb3(record["weights"]["policy"], *policy_names))
    for role in ("critics", "target_critics"):
        getattr(learner, role).body.load_state_dict(from_sb3(record["weights"][role], *critic_names))
    noises = [torch.tensor(record["noise"][name]) for name in ("target", "policy")]
    learner.draw_noise = lambda count: noises.pop(0)
    batch = Batch(
        observation=torch.stack([given["observations"], given["next_observations"]], 1),
        action=torch.stack([given["actions"], torch.zeros(8, 2)], 1),
        reward=torch.cat([torch.zeros(8, 1), given["rewards"]], 1),
        discount=torch.cat([torch.ones(8, 1), 1 - given["dones"]], 1),
        last=torch.cat([torch.zeros(8, 1), given["dones"]], 1).bool(),
        valid=torch.ones(8, 2, dtype=torch.bool),
        legal=None,
        extras={},
        probability=None,
    )
    [step] = learner.minibatches(batch)
    metrics, _ = learner.compute_gradients(step)

    def assert_gradients(module, expected, factor=1):
        ours = {name: weight.grad / factor for name, weight in module.named_parameters()}
        torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-4)

    # They halve the critics' loss, and multiply alpha's by ln alpha where we multiply by alpha.
    gradients = record["gradients"]
    assert metrics["critic_loss"].item() / 2 == pytest.approx(record["losses"]["critic"], rel=1e-4)
    assert metrics["policy_loss"].item() == pytest.approx(record["losses"]["actor"], rel=1e-4)
    assert_gradients(learner.critics.body, from_sb3(gradients["critics"], *critic_names), factor=2)
    assert_gradients(learner.network.policy.body, from_sb3(gradients["policy"], *policy_names))
    assert_gradients(learner.temperature, {"log_alpha": torch.tensor(gradients["alpha"]["log_alpha"][0])}, alpha)


def test_the_simba_preset_has_the_published_number_of_weights():
    agent = build("sac", observations=24, actions=6, preset="simba")
    critic = ResidualEnsemble(30, agent.config.critic_sizes, 1, members=agent.config.num_critics)
    counts = [sum(each.numel() for each in module.parameters()) for module in (agent.make_network(CPU), critic)]
    assert counts == [136_972, 4_218_881]


# D4PG and TD3.

THREE_ATOMS = {"num_atoms": 3, "min_value": -1, "max_value": 1, "n_step": 1}


@pytest.mark.parametrize(("reward", "discount", "target"), [(0.5, 1.0, [0.08, 0.37, 0.55]), (0, 0.0, [0, 1, 0])])
@pytest.mark.parametrize("higher_critic", [[], [0.1, 0.1, 0.8]])
def test_the_target_distribution_is_projected_onto_the_atoms(reward, discount, target, higher_critic):
    critic = Constant(*np.log([*higher_critic, 0.2, 0.5, 0.3]))
    learner = small("d4pg", {"network": {"critic": critic}}, num_critics=1 + bool(higher_critic), **THREE_ATOMS)
    assert target_of(learner, window([reward], discount)) == pytest.approx(target, abs=1e-6)


def test_the_critics_loss_is_the_cross_entropy_and_the_policys_is_minus_the_mean():
    critic = Constant(*np.log([0.2, 0.5, 0.3]), slopes=[[0.0] * 3])
    metrics, priorities = small("d4pg", {"network": {"critic": critic}}, **THREE_ATOMS).update(window([0.5]))
    assert priorities.item() == metrics["critic_loss"].item() == pytest.approx(1.047405)  # -(0.08 ln 0.2 + ...)
    assert metrics["policy_loss"].item() == pytest.approx(-0.1)


def test_td3_clips_the_noise_and_then_the_action():
    critics = Constant(0, 1, slopes=[[1.0, 1.0], [10.0, 10.0]])  # the lower one is a + 10 b
    learner = small("td3", {"network": {"policy": Constant(0.3, 0.8), "critic": critics}}, actions=2, n_step=1)
    learner.network.policy.values.detach().zero_()  # only the target policy counts
    learner.draw_noise = lambda count: torch.full((count, 2), 3.0)
    assert target_of(learner, window([0], actions=2)) == pytest.approx(0.9 * (0.8 + 10 * 1))  # not 0.9 or 1.3


@pytest.mark.parametrize(("max_norm", "gradient"), [(None, [-3, -4]), (1, [-0.6, -0.8]), (6, [-3, -4])])
def test_the_policy_climbs_the_first_critic_by_a_limited_gradient(max_norm, gradient):
    critics = Constant(9, 0, slopes=[[3.0, -1.0], [4.0, -1.0]])  # the second is the lower
    parts = {"network": {"policy": Constant(0, 0), "critic": critics}}
    agent = build("td3", parts, actions=2, batch_size=4, max_action_gradient_norm=max_norm, **EACH_STEP)
    learner = learner_of(agent)
    learner.update(random_batch(agent))
    assert learner.network.policy.values.grad.tolist() == pytest.approx(gradient)


def test_td3_moves_its_policy_and_targets_in_every_second_update():
    parts = {"network": {"policy": Constant(0), "critic": Constant(0, 0, slopes=[[1.0, 1.0]])}}
    learner = learner_of(build("td3", parts, preset="paper", batch_size=1, learning_rate=0))
    learner.update(window([0]))  # the first update starts the targets at the online weights
    for online in (learner.network.policy, learner.critics.module):
        online.values.detach().fill_(1)
    for _ in range(99):
        learner.update(window([0]))
    moved = [*learner.target_policy.values.tolist(), *learner.target_critics.module.values.tolist()]
    assert moved == pytest.approx([0.221687] * 3, rel=1e-5)  # not 0.394230
    assert {name: each.steps for name, each in learner.optimizers.items()} == {"critic": 100, "policy": 50}


def test_td3_is_a_name_for_the_preset():
    assert build("td3").config.given() == build("d4pg", preset="td3").config.given()


# What they share.


@pytest.mark.parametrize("name", ["sac", "d4pg", "td3"])
def test_the_policys_loss_trains_neither_critics_nor_torso(name):
    def gradients(period):
        torch.manual_seed(0)
        agent = build(name, {"torso": nn.Linear(1, 3)}, batch_size=4, **EACH_STEP | {"policy_update_period": period})
        learner = learner_of(agent)
        learner.update(random_batch(agent))
        return {role: [each.grad for each in learner.optimizers[role].parameters] for role in ("critic", "policy")}

    with_policy, without = gradients(1), gradients(2)
    torch.testing.assert_close(with_policy["critic"], without["critic"], rtol=0, atol=0)
    assert all(gradient.any() for gradient in with_policy["policy"] + with_policy["critic"])
    assert all(gradient is None for gradient in without["policy"])


def test_the_policy_is_judged_by_the_current_critics_also_after_loading():
    trained, loaded = small("sac", n_step=1), small("sac", n_step=1)
    trained.update(window([1]))
    loaded.load_state_dict(trained.state_dict())
    inputs = torch.ones(1, 1), torch.ones(1, 1)
    for learner in (trained, loaded):
        assert torch.equal(learner.frozen_critics(*inputs), trained.critics(*inputs))
    assert not torch.equal(trained.target_critics(*inputs), trained.critics(*inputs))


def test_importance_weights_scale_the_critics_errors_which_are_the_priorities():
    settings = {"n_step": 1, "discount": 0, "batch_size": 4, "prioritized": True, "importance_exponent": 1}
    agent = build("td3", {"network": {"critic": Constant(0, 0)}}, updates_per_round=1, **settings)
    batch = random_batch(agent)
    metrics, priorities = learner_of(agent).update(batch)
    errors, weights = batch.reward[:, 1], batch.probability.min() / batch.probability
    torch.testing.assert_close(priorities, errors.abs())
    torch.testing.assert_close(metrics["critic_loss"], (2 * errors.square() * weights).mean())


@pytest.mark.parametrize(
    ("mode", "env_steps", "mean", "std"),
    [("train", 99, 0, 3**-0.5), ("train", 100, 0.3, 0.2), ("evaluate", 0, 0.3, 0)],
)
def test_actors_are_uniform_at_first_and_then_noisy_and_evaluation_is_neither(mode, env_steps, mean, std):
    agent = build("d4pg", {"network": {"policy": Constant(0.3)}}, min_replay_size=100)
    policy, count = agent.make_policy(agent.make_network(CPU), mode), 20_000
    flags = np.zeros(count, bool)
    rows = Rows(np.arange(count), np.zeros((count, 1), np.float32), np.zeros(count), np.ones(count), ~flags, flags)
    actions, extras = policy.act(PolicyState(np.random.default_rng(0), {}, env_steps), rows)
    assert (actions.mean(), actions.std()) == pytest.approx((mean, std), abs=0.01)
    assert np.abs(actions).max() <= 1
    assert not extras


@pytest.mark.parametrize("ensemble_type", [ReluEnsemble, ResidualEnsemble, LayerNormEnsemble])
def test_the_members_of_an_ensemble_share_nothing(ensemble_type):
    torch.manual_seed(0)
    ensemble = ensemble_type(3, (8, 8), 2, members=2)
    outputs = ensemble(torch.randn(5, 3))
    first, second = (
        torch.autograd.grad(each.sum(), list(ensemble.parameters()), retain_graph=True) for each in outputs
    )
    assert outputs.shape == (2, 5, 2)
    assert not torch.allclose(outputs[0], outputs[1])
    assert not any((a * b).any() for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("network_type", ["residual", "relu"])
def test_bfloat16_serves_batches_and_leaves_acting_exact(network_type):
    agent, networks = build("sac", network_type=network_type), []
    for bfloat16 in (False, True):
        torch.manual_seed(0)
        networks.append(agent.make_network(Compute(device=CPU.device, bfloat16=bfloat16)))
    observations = torch.randn(128, 1)
    exact, rounded = (network(observations) for network in networks)
    assert 0 < (exact - rounded).abs().max() < 0.03
    assert torch.equal(*(network(observations[:1]) for network in networks))


@pytest.mark.parametrize(
    ("name", "parts", "settings", "words"),
    [
        ("sac", {}, {"target_entropy": 6}, "for each dimension"),
        ("sac", {}, {"target_entropy": -6}, "for each dimension"),
        ("sac", {}, {"late_target_entropy": -6, "late_entropy_updates": 9}, "late_target_entropy=-6 is for each"),
        ("sac", {}, {"late_target_entropy": -1}, "Give both"),
        ("sac", {}, {"min_log_std": 2}, "must be below"),
        ("sac", {}, {"target_update_tau": 0}, "would never move"),
        ("sac", {}, {"critic_sizes": ()}, "at least one width"),
        ("sac", {"network": {"policy": Constant(0)}}, {}, "a mean and a std"),
        ("sac", {"network": {"critic": Constant(0)}}, {}, r"must return \[3, 2\].*num_critics"),
        ("d4pg", {"network": {"policy": Constant(0, 0)}}, {}, r"actions of \[3, 1\]"),
        ("d4pg", {"network": {"critic": Constant(0)}}, {}, r"must return \[3, 51\]"),
        ("d4pg", {}, {"min_value": 0}, "Give both"),
        ("d4pg", {}, {"num_atoms": 1}, "critic_type=scalar"),
        ("td3", {"loss": lambda proposals: proposals.q}, {}, r"shape \[1\]"),
    ],
)
def test_what_cannot_work_is_refused(name, parts, settings, words):
    with pytest.raises(gr.InputError, match=words):
        small(name, parts, n_step=1, **settings).update(window([0]))
