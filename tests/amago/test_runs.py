"""AMAGO in whole runs: memory, several tasks, fixed data, and a learner apart from its collectors."""

import json
import signal
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from safetensors.numpy import load_file
from support import TINY_AGENTS, column, flags, slow, start_command, summary, table, train, wait_until

import greenroom as gr
from greenroom.cli.main import main
from greenroom.envs.diagnostics import Chain, Value

amago = partial(train, agent="amago")
SMALL = {
    "memory_size": 32,
    "token_size": 32,
    "head_sizes": (32,),
    "batch_size": 16,
    "learning_rate": 3e-3,
    "num_envs": 8,
}


@pytest.mark.slow
@pytest.mark.parametrize("encoder", ["transformer", slow("rnn"), slow("mamba"), "ff"])
def test_only_a_memory_finds_the_paying_arm(encoder):
    settings = SMALL | {
        "max_seq_len": 10,
        "samples_per_insert": 0.5,
        "eval_episodes": 32,
        "eval_every": 400,
        "stop_at": 9,
        "max_replay_size": 9_999,
    }
    blind = {"observe_reward": False, "steps": 800} if encoder == "ff" else {"steps": 6_000}
    amago("greenroom/TwoArms-v0", traj_encoder=encoder, **settings | blind)
    assert gr.evaluate("run", episodes=96).return_mean == pytest.approx(
        5 if encoder == "ff" else 9.5, abs=1.5 if encoder == "ff" else 0.7
    )


def test_the_t_maze_pays_as_described():
    env, returns = gym.make("greenroom/TMaze-v0", length=3), []
    for seed, moves in [(0, [0, 0, 0, 1]), (0, [0, 0, 0, 3]), (0, [0, 2, 0, 1])]:
        cue = env.reset(seed=seed)[0].tolist()
        steps = [env.step(move) for move in moves]
        returns.append((sum(step[1] for step in steps), steps[2][0].tolist(), steps[3][2]))
    assert (cue, returns) == ([0, 1], [(1, [1, 0], True), (0, [1, 0], True), (-1 / 3, [0, 0], True)])


class Paying(Value):
    def __init__(self, pay):
        self._pay = pay

    def advance(self, action):
        return self._pay, self.state["t"] == self._pay - 1


def short():
    return Paying(1)


def long():
    return Paying(3)


@pytest.mark.parametrize("agent", ["amago", "dqn", "impala"])
def test_tasks_get_equal_steps_and_columns_of_their_own(agent):
    train([short, long], agent=agent, steps=200, num_envs=4, eval_episodes=3)
    episodes, last = table("run", "actor"), table("run", "evaluator")[-1]
    assert {(row["task"], row["episode_return"]) for row in episodes} == {("short", "1.0"), ("long", "9.0")}
    rows = [
        sum(int(row["episode_length"]) + 1 for row in episodes if row["task"] == task) for task in ("short", "long")
    ]
    assert rows[0] == pytest.approx(rows[1], abs=8)
    names = ("short/return_mean", "long/return_p20", "return_mean", "eval_episodes")
    assert [float(last[name]) for name in names] == [1, 9, 5, 4]


@pytest.mark.slow
def test_atari_games_share_all_actions_and_are_scored_against_humans(capsys):
    games = ["ALE/Pong-v5", "ALE/Boxing-v5"]
    short = flags(steps=40, eval_episodes=2, atari_max_frames=40, num_envs=2)
    assert main(["train", "dqn", "--env", *games, "--dir", "run", *short]) == 0
    last = table("run", "evaluator")[-1]
    scores = [float(last[name]) for name in ("pong/human_normalized", "boxing/human_normalized", "human_normalized")]
    assert scores == pytest.approx([20.7 / 35.3, -0.1 / 12, (20.7 / 35.3 - 0.1 / 12) / 2])
    assert gr.load_policy("run").make_env(task=1).action_spec().num_values == 18
    assert gr.evaluate("run", env=games[0], episodes=1).metrics["human_normalized"] == pytest.approx(20.7 / 35.3)
    assert main(["resume", "run", "--steps", "50"]) == main(["eval", "run", "--episodes", "1"]) == 0
    assert "boxing/return_mean: 0" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": [short, long], "num_envs": 3}, "equally among 2 tasks"),
        ({"env": ["CartPole-v1", "Acrobot-v1"]}, "Acrobot-v1 has observations"),
        ({"mode": "learn", "replay_storage": "memory"}, "replay_storage of disk"),
        ({"mode": "learn", "actors": 2}, "one process"),
        ({"mode": "collect", "collector": "../up"}, "cannot name a folder"),
        ({"agent": "r2d2", "replay_storage": "disk"}, "turn prioritized off"),
        ({"agent": "impala", "replay_storage": "disk"}, "stays in memory"),
        ({"discount": 1}, "below 1"),
        ({"cnn": "nature"}, "too small"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(gr.InputError, match=message):
        amago(**settings)
    assert not Path("run").exists()


def test_a_learner_needs_no_collector_for_a_fixed_data_set():
    moves = [Chain.right_move(position) for position in range(6)]
    shown = gr.Episode(observations=list(range(7)), actions=moves, rewards=[0] * 5 + [1], terminated=True)
    cloning = {"online_coeff": 0, "cloning_filter": None, "mode": "learn", "max_seq_len": 6}
    result = amago(
        "greenroom/Chain-v0", env_kwargs={"length": 6}, demonstrations=[shown] * 4, steps=1200, **SMALL | cloning
    )
    assert (result.updates, result.episodes, gr.evaluate("run").return_mean) == (75, 0, 1)
    assert [path.parent.name for path in Path("run/buffer").glob("*/*")] == ["protected"]


def test_continuous_demonstrations_are_cloned_in_the_environments_units():
    shown = gr.Episode(observations=[0, 0], actions=np.array([[2.4]]), rewards=[1], terminated=True)
    cloning = {"online_coeff": 0, "cloning_filter": None, "mode": "learn"}
    amago("greenroom/ContinuousValue-v0", demonstrations=[shown] * 20, steps=2400, eval_episodes=0, **SMALL | cloning)
    assert gr.load_policy("run").act(0) == pytest.approx([2.4], abs=0.1)


def test_collectors_may_come_first_and_resume_and_never_repeat_each_other():
    for name in ("a", "b"):
        amago(mode="collect", collector=name, steps=70)
    assert amago(mode="learn", steps=80).updates == 10
    assert column("run", "learner", "replay_size")[-1] == 2 * 68  # each collector still held its two newest rows
    assert column("run/collectors/a", "actor", "epsilon") != column("run/collectors/b", "actor", "epsilon")
    gr.train("amago", dir="run", mode="collect", collector="a", resume=True, steps=100)
    assert summary("run/collectors/a")["env_steps"] == 100
    with pytest.raises(gr.InputError, match="The learner has memory_size=8"):
        gr.train("amago", dir="run", mode="collect", memory_size=16)
    with pytest.raises(gr.InputError, match="The learner has max_seq_len=4"):
        gr.train("amago", dir="run", mode="collect", max_seq_len=2)
    with pytest.raises(gr.InputError, match="would delete the oldest"):
        amago(dir="other", mode="learn", replay_dir="run/buffer", max_replay_size=30)
    assert main(["delete-replay", "run"]) == 0
    assert not list(Path("run/buffer/fifo").iterdir())


def test_a_run_whose_replay_was_deleted_warms_up_again():
    before = amago(steps=200, min_replay_size=100).updates
    gr.delete_replay("run")
    assert gr.resume("run", steps=260).updates == before > 0
    assert gr.resume("run", steps=360).updates > before


@pytest.mark.slow
def test_a_learner_waits_for_data_and_outlives_a_killed_collector():
    own = flags("amago", sync_seconds=0.1, min_replay_size=200, max_replay_size=10**5, num_envs=2, eval_episodes=0)
    learner = start_command("train", "amago", "--env", "greenroom/Catch-v0", "--dir", "run", "--mode", "learn", *own)
    assert any("Waiting for" in line for line in learner.stderr)
    joining = ("train", "amago", "--dir", "run", "--mode", "collect", "--eval-episodes", "0", "--collector")
    doomed, lasting = (start_command(*joining, name) for name in ("doomed", "lasting"))
    try:
        wait_until(lambda: len({path.stem[-8:] for path in Path("run/buffer/fifo").glob("[!.]*")}) == 2)
        doomed.kill()
        latest = Path("run/snapshots/latest.json")
        wait_until(lambda: latest.exists() and json.loads(latest.read_text())["env_steps"] > 400)
        learner.send_signal(signal.SIGTERM)
        assert learner.wait() == 143
        assert gr.resume("run", steps=summary("run")["env_steps"] + 16).updates > 50
        assert lasting.wait(60) == 0
    finally:
        for process in (learner, doomed, lasting):
            process.kill()
            process.communicate()


def test_the_acme_style_agent_learns_from_disk_and_saves_its_state():
    settings = {k: v for k, v in TINY_AGENTS["amago"].items() if k != "num_envs"} | {"replay_dir": "buffer"}
    env = gr.make_env("greenroom/Catch-v0", seed=0)
    agent, twin = (gr.AMAGO(gr.make_environment_spec(env), **settings) for _ in range(2))
    gr.EnvironmentLoop(env, agent).run(num_steps=100)
    twin.load_state_dict(agent.state_dict())
    gr.EnvironmentLoop(env, twin).run(num_steps=20)
    assert twin.updates > agent.updates > 0
    assert list(Path("buffer/fifo").iterdir())


def test_two_games_get_a_background_each():
    """Most windows of so short a run begin with an episode, whose first frame stacks are partly blank."""
    sizes = {"num_envs": 2, "max_seq_len": 8, "min_replay_size": 40, "eval_episodes": 0}
    amago(["ALE/Pong-v5", "ALE/Boxing-v5"], steps=100, **sizes)
    weights = load_file("run/snapshots/latest.safetensors")
    [counts] = [value for name, value in weights.items() if name.endswith(".counts")]
    assert np.count_nonzero(counts) == 2
