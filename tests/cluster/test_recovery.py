"""What a run with actors does when a role fails. Roles run on threads here."""

import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from support import (
    assert_counters_add_up,
    checkpoints,
    column,
    last_checkpoint,
    program,
    saved_replay,
    slow,
    summary,
    train,
    wait_until,
)

import greenroom as gr
from greenroom.distributed import health
from greenroom.distributed.chunks import ChunkServer
from greenroom.distributed.placement import POOL
from greenroom.runtime.schedule import Schedule

pytestmark = pytest.mark.usefixtures("cluster")


def obedient(**settings):
    return program("toys:Obedient", env_kwargs={"folder": str(Path.cwd())}, max_replay_size=100_000, **settings)


def go_on(run, steps=100):
    target = run.env_steps + steps
    wait_until(lambda: run.env_steps > target)


def test_a_failed_actor_is_replaced_and_its_half_episode_ends_there(cluster, caplog):
    with obedient(actors=3, block_steps=1, n_step=5).start() as run:
        go_on(run)
        Path("order-raise").touch()
        wait_until(lambda: len(cluster.processes) == 8)
        cluster.living("actor")[0].kill()
        wait_until(lambda: len(cluster.processes) == 9)
        wait_until(lambda: all(getattr(each, "object", None) for each in cluster.living("actor")))
        wait_until(lambda: min(each.object._client.variables.version for each in cluster.living("actor")) > 0)
        go_on(run)
    assert summary("run")["actor_restarts"] == 2
    assert "ZeroDivisionError: the simulator broke" in caplog.text
    assert_counters_add_up("run", 8)
    _, batch = saved_replay("run").sample(20_000)
    moved = batch.observation[:, 1] - batch.observation[:, 0]
    assert (moved[:, 0] == batch.valid[:, 1:].sum(1)).all()
    assert not moved[:, 1].any()
    assert (batch.discount == 1).all()
    assert set(column("run", "actor", "episode_length")) == {7}
    assert gr.resume("run", steps=summary("run")["env_steps"] + 10, actors=0).updates
    assert summary("run")["actor_restarts"] == 2


def test_a_stuck_actor_is_named_and_replaced(cluster, caplog):
    try:
        with obedient(actor_timeout=1).start() as run:
            Path("order-hang").touch()
            wait_until(lambda: "sent nothing for" in caplog.text)
            go_on(run)
    finally:
        Path("taken-order-hang").unlink()
    assert "Actor" in caplog.text
    assert summary("run")["actor_restarts"] >= 1


def test_an_actor_that_the_limiter_holds_is_not_stuck_and_the_stall_is_explained(caplog):
    with program(actor_timeout=2, stall_seconds=0.1).start(paused=True):
        wait_until(lambda: "No progress for 3 s" in caplog.text)
    assert "2 of 2 actors wait for the learner, which is paused. Replay main has" in caplog.text
    assert summary("run")["actor_restarts"] == 0


def stuck_loss(batch):
    assert toys.RELEASE.wait(120)
    return batch.output.sum(1), batch.reward


@pytest.mark.parametrize("ratio", [2, None])
def test_a_stuck_learner_is_reported_even_while_actors_go_on(ratio, caplog):
    toys.RELEASE.clear()
    with program(loss=stuck_loss, samples_per_insert=ratio, stall_seconds=0.2).start():
        try:
            wait_until(lambda: "the learner, which has not finished an update" in caplog.text)
        finally:
            toys.RELEASE.set()


def test_an_environment_that_always_fails_ends_the_run_with_its_traceback():
    with pytest.raises(gr.RunError, match=r"(?s)Actor \d .* 3 times in a row.*toys\.py.*the simulator broke"):
        train("toys:Faulty", env_kwargs={"fault": "raise"}, steps=100_000, actors=2, block_steps=8)
    assert summary("run")["status"] == "failed"
    assert last_checkpoint("run")["collector"]["env_steps"] == summary("run")["env_steps"] > 0


def test_an_environment_that_calls_sys_exit_ends_the_run_with_an_error():
    with pytest.raises(gr.RunError, match=r"(?s)Actor 0 .* 3 times in a row.*toys\.py.*called sys\.exit\(0\)"):
        train("toys:Stuck", env_kwargs={"how": "exit"}, steps=1_000, actors=1, eval_episodes=0)
    assert summary("run")["status"] == "failed"


def test_a_breach_of_the_spec_ends_the_run_at_once():
    with pytest.raises(gr.InputError, match=r"Actor \d: toys:Faulty returned a non-finite reward"):
        train("toys:Faulty", env_kwargs={"fault": "nan reward"}, steps=1_000, actors=2)
    assert summary("run")["actor_restarts"] == 0
    assert np.isfinite(saved_replay("run").sample(500)[1].reward).all()


def test_diverged_weights_reach_no_actor_and_no_file():
    with pytest.raises(gr.RunError, match="diverged"):
        train(steps=1_000, actors=2, loss=lambda batch: (batch.output.sum(1) * torch.nan, batch.reward))
    for number in checkpoints("run").numbers():
        assert checkpoints("run").load(number)["learners"]["main"]["updates"] == 0


def test_an_error_in_the_learner_comes_with_its_traceback():
    with pytest.raises(gr.RunError, match=r"(?s)The learner failed.*ZeroDivisionError"):
        train(steps=1_000, actors=1, loss=lambda batch: 1 / 0)


@pytest.fixture
def impatient(cluster, monkeypatch):
    cluster.addresses["home"] = "127.0.0.1"
    monkeypatch.setattr(health, "_LEAST_PATIENCE_SECONDS", 1)
    monkeypatch.setattr(health, "_PING_EVERY_SECONDS", 0.1)


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize(
    ("role", "name", "layout", "fault"),
    [
        ("learner", "The learner", {}, "kill"),
        ("learner", "Learner 1", {"learners": 2}, "kill"),
        ("replay", "Replay shard 1", {"replay_shards": 2}, "freeze"),
        slow("replay", "Replay", {"replay_resources": {"CPU": 1}}, "kill"),
        slow("coordinator", "The coordinator", {}, "kill"),
        slow("coordinator", "The coordinator", {}, "freeze"),
        slow("variables", "The variable server", {}, "freeze"),
        slow("learner", "Learner 1", {"learners": 2}, "freeze"),
    ],
)
def test_a_lost_service_is_named_and_the_run_goes_back_to_its_checkpoint(role, name, layout, fault, cluster, caplog):
    timeout = 1 if fault == "freeze" else 120
    # The limiter holds the actors well short of step 800, so no second checkpoint falls due before the fault.
    with program(checkpoint_every=400, actor_timeout=timeout, eval_episodes=0, **layout).start(paused=True) as run:
        run.step(100)
        wait_until(lambda: checkpoints("run").numbers())
        run.step(10)
        saved = last_checkpoint("run")
        getattr(cluster.living(role)[-1], fault)()
        wait_until(lambda: "Going on from" in caplog.text)
        assert (
            f"{name} on 127.0.0.1 was lost. {'It has not' if fault == 'freeze' else 'Its process died'}" in caplog.text
        )
        assert run.updates == saved["learners"]["main"]["updates"] < 110
        run.step(50)
    assert summary("run")["learner_restarts"] == 1
    assert_counters_add_up("run", 8)


@pytest.mark.usefixtures("impatient")
def test_actors_are_not_blamed_for_waiting_on_a_frozen_server(cluster, caplog):
    with program(actor_timeout=0.5, eval_episodes=0).start() as run:
        go_on(run)
        caplog.clear()
        cluster.living("variables")[0].freeze()
        wait_until(lambda: "Going on from" in caplog.text)
        assert "being replaced" not in caplog.text


@pytest.mark.usefixtures("impatient")
def test_a_long_update_is_not_a_freeze(caplog):
    toys.RELEASE.clear()
    with program(loss=stuck_loss, actor_timeout=1, stall_seconds=0.5, eval_episodes=0).start() as run:
        try:
            wait_until(lambda: "has not finished an update for 2 s" in caplog.text)
        finally:
            toys.RELEASE.set()
        wait_until(lambda: run.updates)
    assert summary("run")["learner_restarts"] == 0


def test_a_run_that_reaches_its_score_during_a_long_update_waits_for_it(caplog, monkeypatch):
    toys.RELEASE.clear()
    run = program(loss=stuck_loss, stall_seconds=0.2, eval_episodes=0, checkpoint_every=10**6).start()
    try:
        wait_until(lambda: "has not finished an update" in caplog.text)
        monkeypatch.setattr(Schedule, "limit_reached", lambda self: "stop_at")
        wait_until(lambda: "has not finished an update for 2 s" in caplog.text or "Going on from" in caplog.text)
    finally:
        toys.RELEASE.set()
    run.wait()
    assert (summary("run")["ended_by"], summary("run")["learner_restarts"]) == ("stop_at", 0)


@pytest.mark.usefixtures("impatient")
def test_a_stop_does_not_wait_for_a_frozen_server_and_says_which_checkpoint_stands(cluster, caplog):
    with program(checkpoint_every=100, eval_episodes=0).start(paused=True) as run:
        run.step(35)
        wait_until(lambda: checkpoints("run").numbers())
        cluster.living("coordinator")[0].freeze()
    assert f"The checkpoint at step {checkpoints('run').numbers()[-1]} stands." in caplog.text
    assert summary("run")["status"] == "stopped"


@pytest.mark.usefixtures("impatient")
def test_an_error_in_one_rank_ends_the_run_with_its_traceback(cluster):
    run = program(learners=2, eval_episodes=0).start(paused=True)
    cluster.living("learner")[1].object._learners["main"].update = lambda *_: 1 / 0
    run.unpause()
    with pytest.raises(gr.RunError, match=r"(?s)Learner 1 failed.*ZeroDivisionError"):
        run.wait()


def test_a_learner_that_is_lost_before_any_checkpoint_starts_again_but_not_for_ever(cluster, caplog):
    run = program(checkpoint_every=10**6).start()
    for losses in range(3):
        wait_until(lambda: caplog.text.count("Going on from step 0") == losses and run.updates > 0)  # noqa: B023
        cluster.living("learner")[0].kill()
    with pytest.raises(gr.RunError, match="lost 3 times"):
        run.wait()


def test_a_lost_evaluator_is_replaced(cluster):
    with program(steps=400).start(paused=True) as run:
        run.step(30)
        cluster.living("evaluator")[0].kill()
        run.unpause()
        run.wait()
    assert (summary("run")["evaluator_restarts"], column("run", "evaluator", "env_steps")[-1]) == (1, 400)


def test_actors_leave_a_lost_pool_and_return_to_it(cluster):
    pool = {"CPU": 2, POOL + "actor": 1}
    cluster.nodes["worker"] = pool

    def places():
        return [process.node.id for process in cluster.living("actor")]

    with program().start() as run:
        assert places() == ["worker"] * 2
        go_on(run)
        del cluster.nodes["worker"]
        for process in cluster.living("actor"):
            process.kill()
        wait_until(lambda: places() == ["home"] * 2)
        go_on(run)
        cluster.nodes["successor"] = pool
        wait_until(lambda: places() == ["successor"] * 2)
        go_on(run)
    assert_counters_add_up("run", 8)


def test_a_signal_ends_the_run_with_a_checkpoint():
    with pytest.raises(SystemExit, match="143"):
        train(steps=None, actors=2, loggers=[toys.SignalAt(150, signal.SIGTERM)])
    assert summary("run")["status"] == "stopped"
    assert_counters_add_up("run", 8)


def test_a_damaged_chunk_is_named_before_anything_is_written():
    train(steps=200, max_replay_size=320)
    next(Path("run/checkpoints/chunks").iterdir()).write_bytes(b"cut")
    with pytest.raises(gr.InputError, match=r"is damaged.*checkpoint=100"):
        gr.resume("run", steps=300, actors=1)
    assert summary("run")["env_steps"] == 200


def test_a_checkpoint_fetches_only_the_chunks_that_are_new(monkeypatch):
    train(steps=200, max_replay_size=3_200)
    on_disk, fetched, real = len(list(Path("run/checkpoints/chunks").iterdir())), [], ChunkServer.fetch

    def fetch(server, key):
        fetched.append(key)
        return real(server, key)

    monkeypatch.setattr(ChunkServer, "fetch", fetch)
    gr.resume("run", steps=900, actors=2)
    assert len(fetched) == len(list(Path("run/checkpoints/chunks").iterdir())) - on_disk > 0


def test_an_actor_that_always_hangs_before_its_first_episode_ends_ends_the_run():
    toys.RELEASE.clear()
    try:
        with pytest.raises(gr.RunError, match=r"(?s)2 times in a row.*sent nothing"):
            train("toys:Seizing", steps=10_000, actors=1, block_steps=1, actor_timeout=0.5, max_failures=2)
    finally:
        toys.RELEASE.set()
    assert summary("run")["episodes"] == 0 < summary("run")["env_steps"]


def test_replay_stands_in_beside_the_learner_when_its_own_node_is_gone(cluster):
    cluster.nodes["store"] = {"CPU": 1}
    with program(replay_node="own").start() as run:
        go_on(run)
        del cluster.nodes["store"]
        cluster.living("replay")[0].kill()
        assert run.weights()  # it waits out the restart
        go_on(run)
        assert [process.node.id for process in cluster.processes if process.role == "replay"] == ["store", "home"]


@pytest.mark.parametrize("returns", [True, False])
def test_a_lost_learner_waits_for_the_node_that_it_needs_unless_it_is_stopped(returns, cluster, caplog):
    cluster.nodes["licensed"] = {"CPU": 2, "licence": 1}
    with program(learner_resources={"licence": 1}).start() as run:
        go_on(run)
        node = cluster.nodes.pop("licensed")
        cluster.living("learner")[0].kill()
        wait_until(lambda: "Waiting for a lost node" in caplog.text)
        if returns:
            cluster.nodes["licensed"] = node
            go_on(run)
    assert ("Stopped with a checkpoint" in caplog.text) == returns


def test_a_run_resumed_without_its_damaged_replay_can_lose_its_learner_too(cluster):
    train(steps=100, actors=1)
    for path in Path("run/checkpoints/chunks").iterdir():
        path.write_bytes(b"cut")
    with pytest.raises(gr.InputError, match="without_replay=True"):
        gr.resume("run", steps=300)
    killed = []

    class KillsTheLearnerOnce:
        def write(self, record):
            if not killed:
                killed.append(cluster.living("learner")[0].kill())

        def close(self):
            pass

    gr.resume("run", steps=300, without_replay=True, checkpoint_every=10_000, loggers=[KillsTheLearnerOnce()])
    assert (summary("run")["status"], summary("run")["learner_restarts"]) == ("finished", 1)
