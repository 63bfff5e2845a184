"""Whole populations in one process."""

import json
import shutil
import signal
import tomllib
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from support import (
    TESTS,
    TINY_AGENTS,
    assert_same,
    column,
    contents,
    frames_of,
    last_checkpoint,
    population,
    slow,
    summary,
    table,
)

import greenroom as gr
from greenroom.cli.main import main
from greenroom.envs.config import AtariConfig, EnvConfig
from greenroom.envs.diagnostics import Catch
from greenroom.envs.source import EnvSource
from greenroom.population.config import PRESETS
from greenroom.population.hyperparameters import Hyperparameters
from greenroom.population.members import MemberGroup

SCHEMES = ["independent", "pbt", "abps", "abps-pbt"]


def pool_of(**members):
    Path("pool.json").write_text(json.dumps(members))
    return {"pool": "pool.json", "size": len(members)}


@pytest.fixture
def groups(monkeypatch):
    """The `MemberGroup` of each run that the test makes."""
    made = []
    monkeypatch.setattr(MemberGroup, "__enter__", lambda group: made.append(group) or group)
    return made


@pytest.mark.parametrize("scheme", SCHEMES)
def test_steps_are_a_total_and_evaluation_is_counted_apart(scheme):
    shared = scheme.startswith("abps")
    steps = 200 if shared else 600
    result = population(scheme, steps=steps, eval_steps=20, pbt_min_steps=50)
    members = table("run", "members")
    assert result.env_steps == steps == sum(int(row["member_steps"]) for row in members[-3:])
    assert column("run", "evaluator", "env_steps") == list(range(0, steps + 1, 100 if shared else 300))
    assert summary("run")["eval_steps"] == 21 * len(members)  # three whole episodes of 7 steps
    assert result.eval_steps == 21 * len(members) + summary("run")["selection_steps"]
    assert (summary("run")["selection_steps"] > 0) == shared == Path("run/logs/rounds.csv").exists()
    assert any(row["event"] == "copied" for row in table("run", "lineage")) == scheme.endswith("pbt")
    assert result.updates == pytest.approx(3 * (200 - 20) / 4, rel=0.06)


@pytest.mark.parametrize("scheme", [slow("independent"), "pbt", slow("abps"), "abps-pbt"])
def test_a_population_stopped_in_mid_turn_resumes_bit_for_bit(scheme):
    class Interrupting(Catch):
        countdown = -1

        def __init__(self, role):
            super().__init__()
            self.role = role

        def step(self, action):
            Interrupting.countdown -= self.role == "actor"
            if Interrupting.countdown == 0:
                Interrupting.countdown = -1
                signal.raise_signal(signal.SIGINT)
            return super().step(action)

    settings = {"size": 2, "steps": 240, "pbt_min_steps": 0}
    population(scheme, Interrupting, dir="whole", **settings)
    Interrupting.countdown = 133
    with pytest.raises(KeyboardInterrupt):
        population(scheme, Interrupting, **settings)
    assert summary("run")["env_steps"] == 133
    gr.resume("run", env=Interrupting)
    a, b = last_checkpoint("whole"), last_checkpoint("run")
    assert_same(a | {"runner": 0}, b | {"runner": 0})
    for role in ("actor", "members", "lineage", "evaluator", "learner"):
        whole, resumed = (
            [{k: v for k, v in row.items() if "second" not in k} for row in table(d, role)] for d in ("whole", "run")
        )
        assert whole == resumed
    copied_at = [int(row["env_steps"]) for row in table("run", "lineage") if row["event"] == "copied"]
    assert any(step > 133 for step in copied_at) == scheme.endswith("pbt")


@pytest.mark.parametrize("scheme", ["pbt", "abps"])
def test_observation_statistics_reach_evaluations_snapshots_and_a_resumed_run(scheme):
    evaluated_with = []  # the mean that normalised each episode outside training

    class Watched(gym.wrappers.NormalizeObservation):
        def __init__(self, role):
            super().__init__(gym.make("CartPole-v1", max_episode_steps=5))
            self.role = role

        def step(self, action):
            result = super().step(action)
            if self.role != "actor" and result[3]:
                evaluated_with.append(self.obs_rms.mean.tolist())
            return result

    def check(steps_per_env):
        means = []
        for member in ("worker_0", "worker_1"):
            [statistics] = gr.load_policy("run", member=member, which="latest")._description["env_statistics"].values()
            [moments] = statistics["observation"]
            assert moments["count"] == pytest.approx(steps_per_env * 6 / 5, abs=3)  # an episode has 6 observations
            means.append(moments["mean"])
        assert evaluated_with[-2:] == [pytest.approx(mean) for mean in means]
        assert (means[0] == means[1]) == (scheme == "abps")

    num_envs = 1 if scheme == "abps" else 2
    population(scheme, Watched, size=2, steps=60 * num_envs)
    check(60)
    gr.resume("run", env=Watched, steps=80 * num_envs)
    check(80)


def test_a_copy_takes_weights_architecture_and_replay_and_its_mutations_take_effect(groups):
    population(steps=600, **pool_of(big={"fc": [24, 24], "edecay": 4000, "lr": 0.01}, small={"fc": [4]}))
    group = groups[0]
    parent, before = group.members["big"], {k: v.clone() for k, v in group.members["big"].weights().items()}
    settings = parent.hyperparameters.settings | {"learning_rate": 0.001, "epsilon_decay_steps": 1200}
    group.copy("small", Hyperparameters(settings=settings, id=9), "big")
    child, updates = group.members["small"], parent.learner.updates
    assert_same(child.weights(), before)
    assert_same(child.learner.learner.state_dict()["target"], parent.learner.learner.state_dict()["target"])
    ours, theirs = (each.learner.replay.state_dict()["storage"]["sealed"] for each in (child, parent))
    assert len(ours) > 5
    assert all(a is b for a, b in zip(ours, theirs, strict=True))
    assert [each.take_metrics()["epsilon"] for each in (parent, child)] == pytest.approx(
        [1 - 0.95 * updates * 4 / decay for decay in (1000, 1200)]
    )

    child.learner.update(_one_batch(child))
    moves = torch.cat([(child.weights()[name] - before[name]).abs().flatten() for name in before])
    assert moves.max() == pytest.approx(0.001, rel=0.02)  # the first step of a fresh Adam is its rate
    assert_same(parent.weights(), before)


def _one_batch(member):
    return member.learner.prefetcher.now(8)[1]


@pytest.mark.parametrize("agent", [name for name in TINY_AGENTS if name != "dqn"])
def test_pbt_works_for_any_agent_with_the_fields_that_the_user_names(agent):
    population("pbt", agent=agent, size=2, steps=200, pbt_min_steps=0, mutate=["discount"], eval_episodes=1)
    lineage = table("run", "lineage")
    by_id, copies = {row["id"]: row for row in lineage}, [row for row in lineage if row["event"] == "copied"]
    assert all(row["learning_rate"] == by_id[row["parent_id"]]["learning_rate"] for row in copies)
    assert any(row["discount"] != by_id[row["parent_id"]]["discount"] for row in copies)
    assert gr.resume("run", steps=220).env_steps >= 220
    assert gr.evaluate("run", episodes=1, member="worker_1").episodes == 1


def test_members_that_share_a_replay_keep_their_own_discount_horizon_and_pace(groups):
    members = {
        "near": {"gamma": 0.25, "n_step_update": 1},
        "far": {"gamma": 0.5, "n_step_update": 3, "update_period": 2},
    }
    options = {"learning_rate": 0.01, "select_policy_way": "default_near", "eval_episodes": 0}
    population("abps", "greenroom/Discount-v0", steps=1500, **pool_of(**members), **options)
    near, far = groups[0].members["near"], groups[0].members["far"]
    values = [each.agents.network(each.agents.network.inputs(torch.zeros(1, 1))).mean().item() for each in (near, far)]
    assert values == pytest.approx([2, 4], rel=0.05)
    assert far.learner.updates == pytest.approx(2 * near.learner.updates, abs=2)
    assert {row["member"] for row in table("run", "rounds")} == {"near"}


def test_a_shared_replay_does_not_grow_with_the_pool():
    sizes = []
    for size in (1, 6):
        population("abps", "CartPole-v1", dir=str(size), steps=100, size=size, max_episode_steps=5)
        assert not last_checkpoint(str(size))["replay"]["members"]
        sizes.append(column(str(size), "learner", "replay_bytes")[-1])
    assert sizes[0] == sizes[1]


def test_rounds_log_who_acted_and_online_rules_count_their_steps():
    population("abps", steps=300, select_policy_way="best_online_epsilon", online_eval_episodes=3)
    rounds, episodes = table("run", "rounds"), table("run", "actor")[3:]  # warm-up ends in the third
    for number, row in enumerate(rounds):
        own = episodes[2 * number : 2 * number + 2]
        assert {each["member"] for each in own} == {row["member"]}
        assert float(row["return_mean"]) == sum(float(each["episode_return"]) for each in own) / 2
    acted = [row["member"] for row in rounds]
    assert float(rounds[-1]["share/worker_1"]) == acted.count("worker_1") / len(acted)
    assert float(rounds[-1]["recent_share/worker_1"]) == acted[-10:].count("worker_1") / 10
    assert summary("run")["selection_steps"] == 3 * 7 * (2 + 3 * (len(rounds) + 1))


@pytest.mark.parametrize(
    ("env", "steps", "given", "episodes_and_envs"),
    [
        ("ALE/Pong-v5", 10**5, {}, (1, 1)),
        ("ALE/Pong-v5", 10**6, {}, (5, 5)),
        ("ALE/Pong-v5", 10**7, {}, (10, 16)),
        ("ALE/Pong-v5", 10**9, {}, (10, 16)),
        ("ALE/Pong-v5", None, {}, (10, 16)),
        ("ALE/Pong-v5", 10**5, {"round_episodes": 3}, (3, 1)),
        ("ALE/Pong-v5", 10**5, {"scheme": "independent"}, (10, 16)),
        ("CartPole-v1", 10**5, {}, (10, 1)),
    ],
)
def test_a_short_run_on_atari_has_short_rounds(env, steps, given, episodes_and_envs):
    config = gr.PopulationConfig(**{"scheme": "abps"} | given)
    config, source = config.with_rounds(EnvSource.create(env, EnvConfig(), AtariConfig()), steps)
    assert (config.round_episodes, source.num_envs) == episodes_and_envs


def test_new_runs_scale_the_bonus_and_those_of_the_first_release_do_not():
    def is_scaled(dir):
        return tomllib.loads(Path(dir, "config.toml").read_text())["bandit_scale_bonus"]

    for dir, settings in {"usual": {}, "own": {"bandit_ucb_coeff": 1e4}}.items():
        population("abps", dir=dir, size=1, steps=40, eval_episodes=0, **settings)
    gr.resume("usual", steps=41, bandit_scale_bonus="auto")
    shutil.copytree(TESTS / "data/format1/population", "old")
    gr.resume("old", steps=summary("old")["env_steps"] + 2)
    assert [is_scaled(dir) for dir in ("usual", "own", "old")] == [True, False, False]
    assert PRESETS["atari"]["bandit_scale_bonus"] is False


def test_the_best_member_is_the_default_and_any_can_be_named(capsys):
    members = pool_of(frozen={"lr": 0, "fc": [5]}, able={"lr": 0.01, "fc": [32]})
    result = population(env="greenroom/Chain-v0", env_kwargs={"length": 4}, steps=2400, video=False, **members)
    assert (result.best_member, result.best_score, gr.evaluate("run").return_mean) == ("able", 1, 1)
    assert gr.load_policy("run", member="frozen", which="latest")._description["settings"]["hidden_sizes"] == [5]
    assert main(["eval", "run", "--member", "frozen", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["return_mean"] == 0
    assert [float(table("run", "evaluator")[-1][name]) for name in ("top_quartile", "pool_mean")] == [1, 0.5]
    with pytest.raises(gr.InputError, match="Choose from: able, frozen"):
        gr.load_policy("run", member="../..")


def test_a_subset_trains_by_name_and_the_rest_can_follow():
    population(steps=None, iterations=2, train_members="worker_2", video=True)
    assert {row["member"] for row in table("run", "actor")} == {"worker_2"}
    assert summary("run")["env_steps"] == 200
    assert frames_of("run/videos/best.mp4")
    assert main(["resume", "run", "--train-members", "worker_0,worker_1"]) == 0
    assert last_checkpoint("run")["population"]["scheme"]["spent"] == {f"worker_{i}": 200 for i in range(3)}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_member_that_diverges_does_not_end_the_run(scheme):
    result = population(scheme, steps=200, pbt_min_steps=0, **pool_of(wild={"lr": 1e30}, tame={"lr": 1e-3}))
    events = [row["event"] for row in table("run", "lineage") if row["member"] == "wild"]
    assert (result.env_steps, events[:2]) == (200, ["born", "diverged"])
    assert ("copied" in events) == scheme.endswith("pbt")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scheme": "abps", "agent": "r2d2"}, "is for DQN members"),
        ({"scheme": "abps", "prioritized": True}, "sampled uniformly"),
        ({"scheme": "abps", "select_policy_way": "default_worker_3"}, "Choose from: worker_0"),
        ({"scheme": "abps", "vary": {"max_replay_size": [400, 500]}}, "cannot differ in max_replay_size"),
        ({"scheme": "pbt", "size": 1}, "at least 2"),
        ({"scheme": "pbt", "mutate": "n_step"}, "cannot be mutated"),
        ({"scheme": "pbt", "mutate": "double"}, "Only numbers"),
        ({"scheme": "pbt", "mutate": "lr"}, "Did you mean 'learning_rate'"),
        ({"scheme": "pbt", "pbt_percent_low": 0.5}, "overlap"),
        ({"architect_prob": "0.5,0.5,0.5,0"}, "sum to 1"),
        ({"train_members": ["nobody"]}, "Unknown member"),
        ({"pool": "missing.json"}, "Cannot read the pool"),
        ({"optimizer": partial(torch.optim.SGD, lr=0.1)}, "sets its own rate"),
        ({"steps": 30}, "never start"),
        ({"env": "open_spiel/tic_tac_toe"}, "one player"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(settings, message):
    with pytest.raises(gr.InputError, match=message):
        population(**settings)
    assert not Path("run").exists()


def test_a_change_that_no_member_would_feel_is_refused():
    population(steps=300)
    before = contents("run")
    with pytest.raises(gr.InputError, match="Every member has its own learning_rate"):
        gr.resume("run", steps=400, learning_rate=0.5)
    assert contents("run") == before


def test_the_command_takes_the_members_flags():
    flags = "--scheme pbt --size 2 --env greenroom/Catch-v0 --steps 200 --unroll-length 4 --batch-size 3 --num-envs 2"
    assert main(["train", "population", "--agent", "impala", *flags.split(), "--dir", "run", "--no-curves"]) == 0
    assert main(["resume", "run", "--steps", "240", "--no-video"]) == 0
    assert summary("run")["env_steps"] == 240
    settings = gr.load_policy("run", member="worker_1")._description["settings"]
    assert (settings["unroll_length"], settings["batch_size"]) == (4, 3)


def test_a_shared_replay_outlives_the_member_with_the_longest_window():
    members = pool_of(long={"n_step_update": 5, "lr": 1e30}, short={"n_step_update": 1}, third={"n_step_update": 1})
    population("abps-pbt", steps=150, iteration_steps=400, pbt_min_steps=0, **members)
    assert [row["n_step"] for row in table("run", "members")[-3:]] == ["1"] * 3
    assert [row["member"] for row in table("run", "lineage") if row["event"] == "diverged"] == ["long"]
    assert gr.resume("run", steps=170).env_steps == 170


def test_rounds_go_on_with_fewer_environments():
    population("abps", steps=150, num_envs=4, round_episodes=4)
    before = len(table("run", "rounds"))
    gr.resume("run", steps=300, num_envs=1)
    assert len(table("run", "rounds")) >= before + 4


def test_a_subset_that_is_behind_evolves_too():
    population("pbt", size=4, steps=300, pbt_min_steps=50, train_members="worker_0,worker_1")
    gr.resume("run", steps=600, train_members="worker_2,worker_3")
    assert {row["member"] for row in table("run", "lineage") if row["event"] == "copied"} & {"worker_2", "worker_3"}


def test_resuming_refuses_another_pool_and_members_that_have_diverged():
    population(steps=200, **pool_of(wild={"lr": 1e30}, tame={}))
    Path("other.json").write_text('{"wild": {}, "tame": {}}')
    for change, message in (({"pool": "other.json"}, "keeps its members"), ({"train_members": "wild"}, "diverged")):
        with pytest.raises(gr.InputError, match=message):
            gr.resume("run", steps=300, **change)
