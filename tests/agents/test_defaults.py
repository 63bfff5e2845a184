"""What each agent's defaults plan for a budget."""

import dataclasses

import numpy as np
import pytest
import torch
from dm_env import specs
from hypothesis import example, given, settings
from hypothesis import strategies as st

import greenroom as gr
from greenroom.agents.definition import Budget
from greenroom.agents.registry import find_agent
from greenroom.core.specs import FrameStack, GameScore, environment_spec

VECTOR = specs.Array((4,), np.float32)
FRAMES = FrameStack((4, 84, 84), np.uint8, 0, 255)
CHOICE = specs.DiscreteArray(6)
TORQUES = specs.BoundedArray((2,), np.float32, -1, 1)
SPECS = {
    "vectors": environment_spec(VECTOR, CHOICE),
    "small images": environment_spec(specs.Array((10, 10, 4), np.uint8), CHOICE),
    "atari": environment_spec(FRAMES, CHOICE, GameScore((), np.float64)),
    "game": environment_spec(VECTOR, CHOICE, players=2),
    "control": environment_spec(VECTOR, TORQUES),
    "control from pixels": environment_spec(FRAMES, TORQUES),
}
ONE_PLAYER, CONTINUOUS = ["vectors", "small images", "atari"], ["control", "control from pixels"]
TASKS = {
    "dqn": [*ONE_PLAYER, "game"],
    "r2d2": [*ONE_PLAYER, "game"],
    "impala": [*ONE_PLAYER, "game"],
    "agent57": ONE_PLAYER,
    **dict.fromkeys(("dmpo", "sac", "d4pg", "td3"), CONTINUOUS),
    "ppo": [*ONE_PLAYER, "game", *CONTINUOUS],
    "amago": ONE_PLAYER + CONTINUOUS,
}


def build(name, task, steps, num_envs=16, preset=None):
    agent_type = find_agent(name)
    config = agent_type.config_type.pick(agent_type.presets.get(preset, {}))
    return agent_type(SPECS[task], config, Budget(steps=int(steps), num_envs=num_envs), {})


def plan(name, task, steps, num_envs=16):
    """The updates and target copies of a run of long episodes. Soft targets count once per time constant."""
    agent = build(name, task, steps, num_envs)
    config, design = agent.config, agent.replay_design()
    if name == "ppo":
        return int(steps / config.rollout_steps * config.epochs * (config.rollout_steps // config.batch_size)), 0
    steps_per_item = 1 if design.windows.slides else design.windows.period or 1
    items = (steps - design.limiter.min_size) / steps_per_item
    updates = int(items * design.limiter.samples_per_insert / config.batch_size)
    if name == "impala":
        return updates, 0
    if name == "amago":
        return updates, int(updates * config.target_update_tau)
    if name == "dmpo":
        return updates, updates // config.target_critic_period
    return updates, updates // config.target_update_period


BUDGETS = st.floats(4, 9).map(lambda exponent: int(10**exponent))


@pytest.mark.parametrize(("name", "task"), [(name, task) for name, tasks in TASKS.items() for task in tasks])
@settings(max_examples=15)
@given(steps=BUDGETS, growth=st.floats(0, 1), num_envs=st.integers(1, 512))
@example(steps=2_000_000, growth=1e-6, num_envs=16)
def test_a_larger_budget_never_plans_much_less_learning(name, task, steps, growth, num_envs):
    updates, copies = plan(name, task, steps, num_envs)
    later_updates, later_copies = plan(name, task, int(steps * 10**growth), num_envs)
    assert later_updates >= 0.85 * updates  # a batch of 8 that grows by one costs a ninth
    assert later_copies >= 0.85 * copies


@pytest.mark.parametrize("name", ["dqn", "r2d2", "impala"])
def test_no_budget_on_atari_falls_far_below_the_best_before_it(name):
    plans = np.array([plan(name, "atari", steps) for steps in np.geomspace(1e6, 1e9, 150)])
    assert (plans >= 0.85 * np.maximum.accumulate(plans)).all()


@pytest.mark.parametrize(
    ("name", "steps", "updates", "copies"),
    [
        ("r2d2", 1e5, 5_625, 45),  # 90,000 steps after warm-up / period 8 * 4 samples / batch 8, over 125
        ("r2d2", 2e6, 124_375, 995),
        ("r2d2", 1e7, 302_727, 999),  # period 11, batch 12, over 303
        ("r2d2", 1e9, 2_550_994, 1_020),  # period 32, batch 49, over 2,500
        ("agent57", 1e7, 302_727, 999),
        ("dqn", 1e5, 11_250, 45),  # an update every 8 steps, over 250
        ("dqn", 1e7, 1_248_750, 1_248),  # over 1,000
        ("dqn", 1e9, 124_998_750, 124_998),
        ("ppo", 1e5, 1_562, 0),  # 4 epochs of minibatches of 256
        ("ppo", 1e7, 156_250, 0),
        ("ppo", 1e9, 15_625_000, 0),
        ("impala", 1e5, 625, 0),  # unrolls of 20, batch 8
        ("impala", 1e7, 31_250, 0),  # batch 16
        ("impala", 1e9, 1_562_500, 0),  # batch 32
    ],
)
def test_plans_on_atari(name, steps, updates, copies):
    assert plan(name, "atari", steps) == (updates, copies)


@pytest.mark.parametrize(
    ("name", "steps", "updates", "critic_sizes", "wide"),
    [
        ("sac", 1e5, 74_250, (128, 256), False),
        ("sac", 1e7, 7_499_250, (256, 512), True),
        ("d4pg", 1e9, 249_999_750, (256, 512), True),
    ],
)
def test_plans_for_control(name, steps, updates, critic_sizes, wide):
    agent = build(name, "control", steps)
    assert (plan(name, "control", steps)[0], agent.config.critic_sizes, agent.wide) == (updates, critic_sizes, wide)


def test_r2d2_reaches_the_papers_schedule_at_the_papers_budget():
    default, paper = build("r2d2", "atari", 2.5e9).config, build("r2d2", "atari", 2.5e9, preset="paper").config
    network = ("conv_filters", "memory_size", "head_sizes")
    sequences = ("burn_in", "trace_length", "sequence_period", "batch_size", "discount")
    for name in (*network, *sequences, "learning_rate", "adam_epsilon", "target_update_period"):
        assert getattr(default, name) == getattr(paper, name)


@pytest.mark.parametrize(("name", "given"), [("r2d2", {}), ("agent57", {"min_discount": 0.995})])
def test_a_long_runs_defaults_make_room_for_values_that_suit_the_paper(name, given):
    agent_type = find_agent(name)
    config = agent_type.config_type(sequence_period=40, **given)
    assert agent_type(SPECS["atari"], config, Budget(steps=10**7, num_envs=16), {}).config.trace_length == 40


@pytest.mark.parametrize("name", ["dqn", "r2d2", "agent57", "amago"])
def test_replay_holds_a_million_frames_at_ten_million_steps(name):
    assert build(name, "atari", 1e7).config.max_replay_size == 1_000_000  # 7 GB


@pytest.mark.parametrize("name", ["r2d2", "agent57", "impala"])
def test_the_budget_leaves_a_papers_schedule_alone(name):
    short, long = (dataclasses.asdict(build(name, "atari", steps, preset="paper").config) for steps in (1e7, 1e9))
    assert {key for key in short if short[key] != long[key]} <= {"learning_rate_decay_steps"}


@pytest.mark.parametrize(
    ("name", "preset", "published"),
    [
        ("dqn", "qr", {"epsilon_end": 0.01, "adam_epsilon": 0.0003125}),
        ("dqn", "rainbow", {"max_gradient_norm": 10, "noisy_sigma": 0.1, "adam_epsilon": 0.00015625}),
        ("impala", "paper", {"rmsprop_epsilon": 0.1, "baseline_cost": 0.25}),
        ("ppo", "cleanrl-atari", {"value_clip": 0.1, "learning_rate_floor": 0, "normalize_rewards": False}),
        ("ppo", "sb3", {"batch_size": 64, "learning_rate_schedule": "constant", "value_clip": None}),
        ("ppo", "cleanrl-atari", {"center_images": False}),
        ("impala", "acme-atari", {"center_images": False}),
        ("agent57", "atari", {"max_beta": 0.3, "relative_beta": False}),
        ("amago", "paper", {"shift": 0, "cnn": "nature", "position_embedding": "fixed", "n_step": 1}),
        ("amago", "atari", {"shift": 4, "cnn": "impala", "max_seq_len": 80, "learning_rate": 1e-4}),
    ],
)
def test_no_default_replaces_a_published_value(name, preset, published):
    config = build(name, "atari", 5e7, preset=preset).config
    assert {key: getattr(config, key) for key in published} == published


@pytest.mark.parametrize(
    ("task", "steps", "n_step"), [("control", 5e4, 2), ("control", 1e5, 5), ("control from pixels", 5e4, 5)]
)
def test_dmpo_shortens_its_returns_in_a_short_run_on_few_numbers(task, steps, n_step):
    assert build("dmpo", task, steps).config.n_step == n_step


@pytest.mark.parametrize(("steps", "samples_per_insert"), [(1e5, 16), (5e5, 8), (1e7, 4), (1e9, 4)])
def test_agent57_scales_itself_to_a_small_task_unless_a_preset_is_given(steps, samples_per_insert):
    default, published = (build("agent57", "vectors", steps, preset=preset).config for preset in (None, "ngu"))
    assert default.samples_per_insert == samples_per_insert
    assert (default.relative_beta, default.normalize_observations) == (True, True)
    assert (published.relative_beta, published.normalize_observations, published.max_beta) == (False, False, 0.3)


@pytest.mark.parametrize(
    ("task", "preset", "cnn"),
    [("atari", None, "narrow"), ("control from pixels", None, "nature"), ("small images", "paper", "small")],
)
def test_amagos_cnn_follows_the_images(task, preset, cnn):
    assert build("amago", task, 1e5, preset=preset).config.cnn == cnn


def amago_on_atari(budget, **given):
    agent_type = find_agent("amago")
    return agent_type(SPECS["atari"], agent_type.config_type.pick(given), budget, {}).config


@pytest.mark.parametrize(("steps", "discount"), [(10**5, 0.97), (10**7, 0.983), (10**9, 0.99)])
def test_on_atari_amago_looks_further_ahead_in_a_longer_run(steps, discount):
    assert amago_on_atari(Budget(steps=steps, num_envs=1)).discount == discount


@pytest.mark.parametrize(
    ("steps", "given", "expected"),
    [
        (10**5, {}, ("linear", 0.1)),
        (None, {}, ("constant", 0)),
        (10**5, {"learning_rate_schedule": "cosine"}, ("cosine", 0)),
    ],
)
def test_on_atari_amagos_learning_rate_falls_if_the_run_has_an_end(steps, given, expected):
    config = amago_on_atari(Budget(steps=steps, num_envs=1), **given)
    assert (config.learning_rate_schedule, config.learning_rate_floor) == expected


@pytest.mark.parametrize(
    ("given", "demonstrations", "expected"),
    [
        ({}, False, (True, 0, 0.01)),
        ({}, True, (True, 0.1, 0)),
        ({"online_coeff": 0}, False, (True, 0.1, 0)),
        ({"agent_type": "multitask"}, False, (False, 1, 0)),
    ],
)
def test_on_atari_amago_clones_only_where_it_must(given, demonstrations, expected):
    config = amago_on_atari(Budget(steps=10**5, num_envs=1, demonstrations=demonstrations), **given)
    assert (config.dueling, config.offline_coeff, config.entropy_coeff) == expected


@pytest.mark.parametrize("given", [{"cnn": "nature"}, {"shift": 4}, {"subtract_backgrounds": False}])
def test_amago_reads_whole_frames_if_it_is_told_how(given):
    config = amago_on_atari(Budget(steps=10**5, num_envs=1), **given)
    assert (config.subtract_backgrounds, config.cnn, config.shift) == (False, "nature", 4)
    assert (config.dueling, config.discount, config.learning_rate_schedule) == (False, 0.99, "constant")


def test_amago_refuses_to_subtract_backgrounds_from_shifted_frames():
    with pytest.raises(gr.InputError, match="Give shift=0"):
        gr.AMAGO(SPECS["atari"], subtract_backgrounds=True, shift=4)


@pytest.mark.parametrize(
    ("task", "settings", "cause"),
    [
        ("control", {"entropy_coeff": 0.01}, "for discrete actions"),
        ("control", {"dueling": True}, "table of values"),
        ("vectors", {"dueling": True, "agent_type": "multitask"}, "table of values"),
        ("control", {"subtract_backgrounds": True}, "needs images"),
        ("atari", {"subtract_backgrounds": True, "torso": lambda spec: torch.nn.Flatten()}, "no torso of yours"),
    ],
)
def test_amago_refuses_a_setting_that_would_have_no_effect(task, settings, cause):
    with pytest.raises(gr.InputError, match=cause):
        gr.AMAGO(SPECS[task], **settings)


def test_an_actor_keeps_the_shapes_that_its_earlier_checkpoints_have():
    dmpo = gr.DMPO(SPECS["control"], steps=10_000).config
    assert (dmpo.n_step, dmpo.hidden_sizes, dmpo.critic_sizes) == (5, (256, 256), (256, 256))
    assert not gr.Agent57(SPECS["vectors"]).config.normalize_observations
    assert not gr.PPO(SPECS["atari"]).config.center_images
    assert not gr.IMPALA(SPECS["atari"]).config.center_images
    amago = gr.AMAGO(SPECS["atari"]).config
    assert (amago.cnn, amago.position_embedding, amago.max_seq_len) == ("nature", "fixed", 32)
    assert gr.DMPO(SPECS["control"], n_step=3).config.n_step == 3
