"""AMAGO's parts, against worked numbers and against each other."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from dm_env import specs
from support import TINY_AGENTS, assert_same

import greenroom as gr
from greenroom.agents.amago.agent import AMAGOAgent
from greenroom.agents.amago.learner import cloning_weights, of_two_critics
from greenroom.agents.definition import Budget, Compute
from greenroom.core.protocols import PolicyState
from greenroom.core.rows import Batch, Rows
from greenroom.core.specs import ImageLayout, environment_spec
from greenroom.losses import two_hot
from greenroom.networks.augmentation import random_shift
from greenroom.networks.backgrounds import Backgrounds
from greenroom.networks.critics import CriticEnsemble
from greenroom.networks.distributions import Categorical, SquashedGaussian
from greenroom.networks.moments import PopArt, Standardizer
from greenroom.networks.torsos import leaky_cnn
from greenroom.networks.transformer import SigmaLinear

CPU = Compute(device=torch.device("cpu"))
ACTIONS = {"discrete": specs.DiscreteArray(3), "continuous": specs.BoundedArray((2,), np.float32, -1, 1)}


def build(actions="discrete", **settings):
    torch.manual_seed(0)
    spec = environment_spec(specs.Array((3,), np.float32), ACTIONS[actions])
    agent = AMAGOAgent(spec, gr.AMAGOConfig.pick(TINY_AGENTS["amago"] | settings), Budget(steps=None, num_envs=1), {})
    network = agent.make_network(CPU)
    return agent, network, agent.make_learner(network, CPU, 0)


def batch_of(lengths, rows=6, actions="discrete", start=0):
    generator, shape = torch.Generator().manual_seed(1), (len(lengths), rows)
    action = (
        torch.randint(3, shape, generator=generator)
        if actions == "discrete"
        else torch.rand(*shape, 2, generator=generator)
    )
    return Batch(
        observation=torch.randn(*shape, 3, generator=generator),
        action=action,
        reward=torch.randn(shape, generator=generator),
        discount=torch.ones(shape),
        last=torch.zeros(shape, dtype=torch.bool),
        valid=torch.arange(rows) <= torch.tensor(lengths)[:, None],
        legal=None,
        extras={"position": start + torch.arange(rows).expand(shape)},
        probability=None,
        previous_action=action[:, 0].clone(),
    )


@pytest.mark.parametrize("actions", ACTIONS)
@pytest.mark.parametrize("settings", [{}, {"agent_type": "multitask", "online_coeff": 1, "n_step": 2}])
def test_accumulated_gradients_are_those_of_the_whole_batch(actions, settings):
    batch, results = batch_of([5, 1, 3, 5, 2], actions=actions), []
    for pieces in (1, 3):
        _, network, learner = build(actions, gradient_accumulation=pieces, **settings)
        seen = []
        network.trajectories.register_forward_hook(lambda _, inputs, output, seen=seen: seen.append(len(output)))
        for seed in range(2):  # the second starts from statistics that have moved
            torch.manual_seed(seed)
            metrics = learner.compute_gradients(batch).metrics
        modules = torch.nn.ModuleDict(learner.modules)
        gradients = {name: each.grad for name, each in modules.named_parameters() if each.grad is not None}
        results.append((metrics, gradients, dict(modules.named_buffers())))
        assert max(seen) == math.ceil(5 / pieces)
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)


def rows_of(streams, first, observation=None, reward=None):
    count = len(streams)
    observation = np.zeros((count, 3), np.float32) if observation is None else observation
    reward = np.zeros(count) if reward is None else reward
    return Rows(np.array(streams), observation, reward, np.ones(count), np.array(first), np.zeros(count, bool))


def test_two_hot():
    centres = two_hot.bin_centres(128, 100_000)

    def label(value):
        logits = torch.zeros(128, requires_grad=True)
        two_hot.two_hot_loss(logits, torch.tensor(value), centres).backward()
        return 1 / 128 - logits.grad

    assert label(10.0)[76:78].tolist() == pytest.approx([0.2743, 0.7257], abs=1e-3)
    assert label(0.0)[63:65].tolist() == pytest.approx([0.5, 0.5], abs=1e-4)
    assert label(-1e9)[0] == pytest.approx(1)
    assert two_hot.expected_value(label(10.0), centres) == pytest.approx(10, abs=1e-3)
    assert two_hot.expected_value((label(0.0) + label(100.0)) / 2, centres) == pytest.approx(9.05, abs=1e-2)


def test_popart_keeps_values_and_leaves_padding_out():
    scale, one = PopArt(1), torch.ones(1)
    assert scale.real(one) == 10
    scale.update(torch.tensor([[10.0], [30.0], [math.nan]]), torch.tensor([True, True, False]))
    found = [each.item() for each in (*scale.current(), scale.weight, scale.bias, scale.real(one))]
    assert found == pytest.approx([10.0025, 14.1421, 0.7071, -0.7073, 10], abs=2e-4)


def test_a_constant_feature_is_only_centred():
    scale = Standardizer(2)
    scale.mean[:], scale.square[:] = torch.tensor([5, 1]), torch.tensor([25, 5])
    assert scale(torch.tensor([6.0, 5.0])).tolist() == [1, 2]


def test_the_cnns_have_their_published_sizes():
    layout, image = ImageLayout(3, 84, 84, False), torch.zeros(1, 3, 84, 84)
    nature = leaky_cnn("nature", layout)
    assert (nature(image).numel(), leaky_cnn("impala", layout)(image).numel()) == (3136, 2592)
    assert nature[0].weight.count_nonzero() == nature[0].weight[:, :, 4, 4].count_nonzero() == 32 * 3


def test_each_game_loses_its_own_background():
    backgrounds = Backgrounds(ImageLayout(1, 20, 20, False))
    empty = torch.tensor([-1.0, 0.25]).view(2, 1, 1, 1).repeat(1, 1, 20, 20)  # a black game and a grey one
    ball = torch.zeros(1, 20, 20)
    ball[:, 8, 8] = 0.5
    backgrounds.take_in(torch.cat([empty, empty + ball]))
    assert backgrounds.counts[:3].tolist() == [2, 2, 0]
    torch.testing.assert_close(backgrounds(empty + ball), ball.expand(2, -1, -1, -1))  # less its mean, times 2


def test_a_faint_ball_survives_the_subtraction_in_bfloat16():
    spec = environment_spec(specs.Array((84, 84, 1), np.uint8), ACTIONS["discrete"])
    config = gr.AMAGOConfig.pick({"subtract_backgrounds": True})
    agent = AMAGOAgent(spec, config, Budget(steps=None, num_envs=1), {})
    frames = torch.full((1, 2, 84, 84, 1), 200, dtype=torch.uint8)
    frames[0, 1, 40:42, 40:42] = 160
    changes = []
    for bfloat16 in (False, True):
        torch.manual_seed(0)
        encoder = agent.make_network(dataclasses.replace(CPU, bfloat16=bfloat16)).timesteps
        encoder.update_backgrounds(frames[:, 0])
        without_ball, with_ball = encoder(frames, torch.zeros(1, 2, 3), torch.zeros(1, 2))[0]
        changes.append(with_ball - without_ball)
    exact, rounded = changes
    assert 0 < (rounded - exact).norm() < 0.2 * exact.norm()


def test_a_dueling_table_is_a_value_plus_centred_advantages_which_start_at_0():
    discounts = torch.tensor([0.9, 0.99])
    critics = CriticEnsemble(4, 3, (8,), num_critics=1, discounts=discounts, continuous=False, dueling=True)
    state, each_action = torch.ones(1, 4), torch.eye(3).view(3, 1, 1, 3).expand(-1, 1, 2, -1)
    values = critics(state, each_action)[0, :, 0]  # [A, G]
    assert (values == values[0]).all()

    critics.weights[-1].detach().zero_()
    critics.biases[-1].detach().copy_(torch.tensor([10.0, 1, 2, 6, 20, 0, 0, 3]))
    assert critics(state, each_action)[0, :, 0].T.tolist() == [[8, 9, 13], [19, 19, 22]]


def test_the_entropy_bonus_frees_a_policy_whose_probabilities_are_at_their_bounds():
    slopes = []
    for coefficient in (0, 0.5):
        _, _, learner = build(entropy_coeff=coefficient)
        bias = learner.network.actor.layers[-1].bias
        bias.data.view(-1, 3)[:, 0] = 8
        (slope,) = torch.autograd.grad(learner.loss(batch_of([5, 3])).loss, bias)
        slopes.append(slope[-3:].sign().tolist())
    assert slopes == [[0, 0, 0], [1, -1, -1]]


def test_the_entropy_bonus_is_taken_from_the_loss():
    results = []
    for coefficient in (0, 0.5):
        _, _, learner = build(entropy_coeff=coefficient)
        results.append(learner.loss(batch_of([5, 3])))
    plain, with_bonus = results
    entropy = with_bonus.metrics["entropy"].item()
    assert entropy == pytest.approx(math.log(3), abs=0.05)  # a new policy is almost uniform
    assert with_bonus.loss.item() == pytest.approx(plain.loss.item() - 0.5 * entropy, rel=1e-5)


def test_games_beyond_the_sixteenth_share_the_nearest_background():
    backgrounds = Backgrounds(ImageLayout(1, 1, 1, False))
    backgrounds.take_in(torch.arange(17.0).view(17, 1, 1, 1))
    assert backgrounds.means.flatten().tolist() == [*range(15), 15.5]


def test_each_frame_shifts_on_its_own_and_repeats_its_edge():
    torch.manual_seed(0)
    image = torch.arange(200.0).view(1, 2, 10, 10)
    padded, moved = (
        torch.nn.functional.pad(image, (4,) * 4, "replicate")[0],
        random_shift(image.expand(900, -1, -1, -1), 4, 6),
    )
    crops = [padded[:, y : y + 10, x : x + 10].numpy().tobytes() for y in range(9) for x in range(9)]
    assert {each.numpy().tobytes() for each in moved} == set(crops)
    assert (moved[:6] == image).all()


def test_distributions():
    assert Categorical(
        torch.tensor([50.0, 0, 0, 99]), torch.tensor([True, True, True, False])
    ).probabilities.tolist() == (pytest.approx([0.99 / 0.992, 0.001 / 0.992, 0.001 / 0.992, 0]))
    normal = torch.distributions.Normal(0.3, math.exp(-1.5))
    squashed = torch.distributions.TransformedDistribution(normal, torch.distributions.TanhTransform())
    ours = SquashedGaussian(torch.tensor([0.3, 0.0]))
    for action, read_as in ((0.5, 0.5), (1.0, 0.99)):
        assert ours.log_probability(torch.tensor([action])).item() == pytest.approx(
            squashed.log_prob(torch.tensor(read_as)).item(), rel=1e-4
        )


@pytest.mark.parametrize(
    ("kind", "weights"),
    [
        ("binary", [0, 0, 0, 1, 1]),
        ("exp", [0, math.exp(-0.2), 1, math.exp(2.01), math.exp(5)]),
        ("leaky_relu", [1e-7, 0.005, 0.01, 2.01025, 11]),
        (None, [1, 1, 1, 1, 1]),
    ],
)
def test_cloning_weights_are_bounded_and_never_negative(kind, weights):
    advantage = torch.tensor([-1e6, -0.2, 0, 2.01, 1e6])
    assert cloning_weights(advantage, kind).tolist() == pytest.approx(weights, rel=1e-5)


def test_two_critics_are_drawn_with_replacement():
    torch.manual_seed(0)
    values = torch.arange(4.0)[:, None].expand(4, 16_000)
    assert (of_two_critics(values, pessimistic=True).long().bincount() / 1000).tolist() == pytest.approx(
        [7, 5, 3, 1], abs=0.2
    )
    assert of_two_critics(values, pessimistic=False).mean() == pytest.approx(1.5, abs=0.03)


def test_a_sigma_matrix_has_the_norm_of_its_gain():
    layer = SigmaLinear(6, 4, bias=False)
    layer.weight.detach().normal_()
    for _ in range(200):
        matrix = layer(torch.eye(6))
    assert torch.linalg.matrix_norm(matrix.detach(), 2) == pytest.approx(1, abs=1e-3)


MEMORIES = [{"traj_encoder": name} for name in ("transformer", "rnn", "ff", "mamba")]
MEMORIES += [{"position_embedding": name} for name in ("learned", "rotary")]


@pytest.mark.parametrize("settings", MEMORIES, ids=lambda each: next(iter(each.values())))
def test_acting_equals_the_full_pass_across_uneven_resets(settings):
    agent, network, _ = build("continuous", memory_layers=2, memory_size=16, max_seq_len=9, dropout=0.5, **settings)
    policy, rng = agent.make_policy(network, "deploy"), np.random.default_rng(0)
    before = {name: each.clone() for name, each in network.state_dict().items()}
    memory, episodes, compared = policy.initial_memory(3), [[], [], []], 0
    for t in range(40):
        streams = [0, 1, 2] if t % 5 else [2, 0]
        first = [len(episodes[s]) in (0, (9, 4, 7)[s]) for s in streams]
        rows = rows_of(
            streams, first, rng.standard_normal((len(streams), 3), np.float32), rng.normal(size=len(streams))
        )
        memory["previous_action"][:] = executed = rng.uniform(-1, 1, (3, 2)).astype(np.float32)
        stepped, _ = policy.act(PolicyState(rng, memory), rows)
        for i, stream in enumerate(streams):
            step = (rows.observation[i], executed[stream], np.float32(rows.reward[i]))
            episodes[stream] = [step] if first[i] else [*episodes[stream], step]
            columns = [torch.from_numpy(np.array(each))[None] for each in zip(*episodes[stream], strict=True)]
            position = torch.arange(len(episodes[stream]))[None]
            whole = network.actor(network.trajectories(network.tokens(*columns, position, None), position), None).mean
            compared += 1
            assert stepped[i] == pytest.approx(whole[0, -1, -1].tanh().tolist(), abs=2e-6)
    assert compared == 112
    assert_same(dict(network.state_dict()), before)  # no power iteration, and no statistics


def test_a_full_cache_drops_its_oldest_step_and_positions_keep_growing():
    _, network, _ = build(max_seq_len=4)
    memory, tokens, position = network.trajectories, torch.randn(1, 10, 8), torch.arange(10)[None]
    state = memory.initial_state(1)
    with torch.no_grad():
        stepped = [memory.step(tokens[:, t], position[:, t], state) for t in range(10)][-1]
        assert torch.allclose(stepped, memory(tokens[:, 6:], position[:, 6:])[:, -1], atol=1e-5)
        assert not torch.allclose(stepped, memory(tokens[:, 6:], position[:, :4])[:, -1], atol=1e-2)


def test_a_state_does_not_see_the_action_that_is_chosen_from_it():
    learner, batch = build(standardize=False)[2], batch_of([5])
    before = learner.states(batch)
    batch.action[0, 2] = (batch.action[0, 2] + 1) % 3
    assert ((learner.states(batch) - before).abs().amax(2)[0] > 1e-4).tolist() == [False] * 3 + [True] * 3


def test_targets_multiply_rewards_and_bootstrap_unless_the_episode_terminated():
    _, _, learner = build(discount=0.5, extra_discounts=(0.25,), reward_multiplier=3)
    critics = learner.target_critics
    critics.weights[-1].zero_()
    critics.biases[-1].fill_(0.8)  # times PopArt's first deviation of 10
    batch = batch_of([2], rows=3)
    batch.reward[0], batch.discount[0, 2] = torch.tensor([100.0, 1, 2]), 0
    assert learner.td_targets(learner.states(batch), batch).flatten().tolist() == pytest.approx([5, 7, 6, 6])


@pytest.mark.parametrize("actions", ACTIONS)
@pytest.mark.parametrize("kind", ["agent", "multitask"])
def test_padding_changes_nothing(kind, actions):
    states = []
    for filler in (4.0, -70.0):
        learner, batch = build(actions, agent_type=kind, online_coeff=1)[2], batch_of([3, 5], actions=actions)
        batch.observation[0, 4:], batch.reward[0, 4:], batch.action[0, 3:] = filler, filler, int(filler > 0)
        learner.update(batch)
        states.append(
            torch.cat(
                [
                    each.flatten()
                    for name in ("online", "critics", "scale")
                    for each in learner.state_dict()[name].values()
                ]
            )
        )
    assert torch.allclose(*states, atol=1e-6)


@pytest.mark.parametrize("actions", ACTIONS)
def test_the_online_loss_reaches_the_encoder_through_the_actor_alone(actions):
    _, network, learner = build(actions, critic_coeff=0, offline_coeff=0)
    network.actor.layers[0].weight.detach().zero_()
    learner.loss(batch_of([5], actions=actions))[0].backward()
    assert network.actor.layers[0].weight.grad.any()
    assert not any(each.grad.any() for each in (*learner.critics.parameters(), *network.trajectories.parameters()))


def test_an_action_is_never_better_than_itself():
    _, network, learner = build(agent_type="multitask")
    batch = batch_of([5] * 4)
    batch.legal = torch.nn.functional.one_hot(batch.action, 3).bool()
    assert learner.loss(batch)[1]["cloned_share"] == 0
    assert network.actor.layers[0].weight.grad is None


def test_epsilon_starts_at_a_half_on_average_and_can_follow_the_episode():
    def epsilons(env_steps, length=1, **settings):
        agent, network, _ = build(traj_encoder="ff", epsilon_decay_steps=100, **settings)
        policy = agent.make_policy(network, "train")
        state = PolicyState(np.random.default_rng(0), policy.initial_memory(2000), env_steps)
        for t in range(length):
            policy.act(state, rows_of(range(2000), [t == 0] * 2000))
        return policy.metrics(state, None)["epsilon"]

    assert [epsilons(0), epsilons(100)] == pytest.approx([0.5, 0.025], rel=0.03)
    assert epsilons(50, random_epsilon=False) == pytest.approx(0.525)
    assert epsilons(0, 2, random_epsilon=False, bilevel_horizon=4) == pytest.approx(0.95)


def test_the_preset_keeps_its_multiplier_for_both_agents():
    spec = gr.make_environment_spec("CartPole-v1")
    agents = [gr.AMAGO(spec, preset="atari", agent_type=kind, max_replay_size=999) for kind in ("agent", "multitask")]
    assert [(each.config.reward_multiplier, each.config.online_coeff) for each in agents] == [(0.25, 1), (0.25, 0)]
