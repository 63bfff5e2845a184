"""Central inference must choose, store and remember what local acting does, and lose no more than open episodes."""

import copy
import dataclasses
import logging
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import plain_agent
import pytest
import threaded
import torch
import toys
from graph_rules import Recorder, use_graphs
from on_policy import Rounds
from support import (
    QUIET,
    TINY_AGENTS,
    assert_counters_add_up,
    assert_same,
    column,
    last_checkpoint,
    population,
    program,
    summary,
    table,
    task_for,
    train,
    wait_until,
)

import greenroom as gr
from greenroom.agents.device_memory import stored_form
from greenroom.api.settings import new_request
from greenroom.core import nest
from greenroom.core.protocols import LASTING, PolicyState, initial_share, perceive
from greenroom.core.rows import Rows
from greenroom.core.specs import FrameStack
from greenroom.distributed import inference, inference_client
from greenroom.distributed.inference_client import CentralActor, InferenceClient
from greenroom.distributed.inference_server import InferenceRequest, InferenceServer, pack, unpack
from greenroom.distributed.remote import Remote
from greenroom.distributed.variable_server import Weights
from greenroom.distributed.variables import ForwardedWeights, VariableClient, as_arrays
from greenroom.networks.sequence import VERSION
from greenroom.runs.folder import RunFolder
from greenroom.runtime import build, checkpoint, device, spec
from greenroom.runtime.actor import BatchedActor
from greenroom.runtime.multi_agent import MultiAgent

AGENTS = ("dqn", "r2d2", "impala", "ppo", "agent57", "amago", "dmpo", "sac", "d4pg")
ACTORS, STREAMS = 3, 2


def make_spec(agent, env="greenroom/Catch-v0", **settings):
    tiny = {"hidden_sizes": (16,)} | TINY_AGENTS.get(agent, {}) if isinstance(agent, str) else {}
    given = {"env": task_for(agent, env), "steps": 1_000, "actors": ACTORS} | tiny | {"num_envs": STREAMS} | settings
    request = new_request(agent, given)
    source = request.env_source()
    env_spec = source.batched(seed=0, role="actor", limit=1).spec
    return spec.resolve(request, RunFolder("unused"), source, env_spec, source.num_envs)


def weights_of(agents, version=0):
    return Weights(copy.deepcopy(as_arrays(agents.network.state_dict())), dict.fromkeys(agents.names, version))


def make_server(run, rng, actors=ACTORS, compute=build.CPU, **options):
    """Its networks start with other weights than anyone else's."""
    agents, players = build.build_agents(run.agent, compute), run.env_spec.players
    options = {"predecessors": {}, "observed": True, "on_policy": True} | options
    policy, variables = agents.training_policy(observed=options["observed"]), VariableClient(threaded.Process, agents)
    streams = run.num_envs * players
    return InferenceServer(policy, variables, actors=actors, streams=streams, players=players, rng=rng, **options)


def in_one_batch(server, weights, *requests):
    """The replies to requests that all arrive while the server is busy."""
    gate = threading.Event()
    server._thread.submit(gate.wait)
    replies = [server.act(pack(request), weights) for request in requests]
    gate.set()
    return [reply.result(60) and unpack(reply.result()) for reply in replies]


def assert_close(expected, found):
    """Batches of other sizes round differently."""
    assert nest.paths(expected) == nest.paths(found)
    for one, other in zip(nest.leaves(expected), nest.leaves(found), strict=True):
        np.testing.assert_allclose(np.asarray(other), np.asarray(one), rtol=2e-3, atol=1e-4)


class Dealt:
    """Gives a policy draws that depend on each row's observation alone, so that batching cannot change them."""

    def __init__(self, rows):
        seeds = [list(row.tobytes()) for row in rows.observation]
        self._generators = [np.random.default_rng(seed) for seed in seeds]

    def __getattr__(self, name):
        def draw(*arguments, size=None):
            arguments = list(arguments)
            if size is None:
                size = arguments.pop(2 if name in ("uniform", "normal") else 0)
            shape = np.atleast_1d(size)
            assert shape[0] == len(self._generators)
            dtype = arguments.pop() if name == "standard_normal" and arguments else float
            rows = [getattr(each, name)(*arguments, size=tuple(shape[1:])) for each in self._generators]
            return np.array(rows, dtype)

        return draw


@pytest.fixture
def dealt_draws(monkeypatch):
    def deal(policy_type):
        def draw(policy, state, rows):
            return own(policy, dataclasses.replace(state, rng=Dealt(rows)), rows)

        own = policy_type.draw
        monkeypatch.setattr(policy_type, "draw", draw)

    return deal


def random_rows(run, rng, step, actor):
    """Episodes differ in length from stream to stream."""
    lengths, observations = np.array([3, 5]) + actor, run.env_spec.observations
    first, last = step % lengths == 0, (step + 1) % lengths == 0
    observation = rng.random((STREAMS, *observations.shape)).astype(observations.dtype)
    if isinstance(observations, FrameStack):  # each frame tells its actor, its stream and its step
        for stream, age in np.ndindex(observation.shape[:2]):
            is_padding = age > step % lengths[stream]
            observation[stream, -1 - age] = 0 if is_padding else 1 + 80 * actor + 40 * stream + step - age
    return Rows(np.arange(STREAMS), observation, rng.normal(size=STREAMS) * ~first, np.ones(STREAMS), first, last)


@pytest.mark.parametrize(
    ("agent", "graphs"),
    [*((agent, False) for agent in AGENTS), *((agent, True) for agent in ("dqn", "agent57", "amago"))],
)
def test_however_requests_are_batched_each_actor_gets_what_its_own_policy_would_give(
    agent, graphs, dealt_draws, monkeypatch
):
    extra = {"dmpo": {"action_delay": 2}, "amago": {"random_epsilon": False}, "r2d2": {"epsilon_mode": "ladder"}}
    run, rng = make_spec(agent, **extra.get(agent, {})), np.random.default_rng(0)
    if agent == "dqn":  # with graphs, only the newest frames go to the device
        stacks = dataclasses.replace(run.env_spec, observations=FrameStack((3, 8, 8), np.uint8, 0, 255, padding="zero"))
        run = dataclasses.replace(run, agent=dataclasses.replace(run.agent, env_spec=stacks))
    agents = build.build_agents(run.agent)
    local = agents.policy("train")
    dealt_draws(type(local))
    shares = [range(actor * STREAMS, (actor + 1) * STREAMS) for actor in range(ACTORS)]
    states = [PolicyState(rng, initial_share(local, share, ACTORS * STREAMS), 150) for share in shares]
    if graphs:
        use_graphs(monkeypatch)
    compute = dataclasses.replace(build.CPU, cuda_graphs=graphs)
    server, weights = make_server(run, rng, compute=compute, observed=not graphs), weights_of(agents)
    tickets, steps = [server.connect(actor, actor) for actor in range(ACTORS)], [0] * ACTORS

    for _ in range(30):
        askers = rng.permutation(ACTORS)[: rng.integers(1, ACTORS + 1)].tolist()
        rows = [random_rows(run, rng, steps[actor], actor) for actor in askers]
        requests = [
            InferenceRequest(tickets[actor], own, 150, wants_report=True)
            for actor, own in zip(askers, rows, strict=True)
        ]
        for actor, own, reply in zip(askers, rows, in_one_batch(server, weights, *requests), strict=True):
            server.usage()
            perceived = perceive(local, states[actor], own)
            metrics = {stream: local.metrics(states[actor], stream) for stream in own.stream[own.last].tolist()}
            assert_close(
                [*local.act(states[actor], own), metrics], [reply.actions, reply.extras, reply.episode_metrics]
            )
            assert_close({} if graphs else perceived, reply.perceived)
            assert_close(states[actor].memory.get(LASTING, {}), reply.report.lasting)
            steps[actor] += 1

    def by_stream(memory):  # Agent57 also keeps the weights of some embeddings, which all streams share
        return {
            name: by_stream(value) if isinstance(value, dict) else value
            for name, value in memory.items()
            if name != "pinned"
        }

    expected = nest.apply(lambda *parts: np.concatenate(parts), *(by_stream(state.memory) for state in states))
    assert_close(expected, by_stream(stored_form(server.state.memory)))
    usage = server.usage().result()
    assert (usage.batches, usage.rows) == (30, STREAMS * sum(steps))
    assert not graphs or Recorder.replays > 20


class Line:
    """One actor, with a server in a process of its own. `stored` has all that it gave to replay."""

    def __init__(self, run, agents, rng):
        self.run, self.stored, self.ends_rollout, self.weights = run, [], False, ForwardedWeights()
        self.start_server(rng)
        self.weights.request(weights_of(agents))
        client = InferenceClient(lambda: Remote(self.host), self.weights, actor=0, session=0, report_every=1)
        env, options = run.env.batched(seed=0, role="actor"), {"seed": 0, "observers": run.observers}
        self.actor = CentralActor(env, client, recorder(self.stored), lambda: self.ends_rollout, **options)

    def start_server(self, rng):
        self.host = threaded.Process(SimpleNamespace(role="inference", node=None), {}, None, None)
        self.host.build(make_server, self.run, rng, actors=1).result()


def recorder(stored):
    return lambda rows, actions, extras: stored.append(copy.deepcopy([rows.columns(), actions, extras]))


class NotesExtras:
    def observe_first(self, env, timestep):
        self.total = 0.0

    def observe(self, env, timestep, action):
        self.total += sum(float(np.sum(value)) for value in timestep.extras.values())

    def get_metrics(self):
        return {"extras": self.total}


@pytest.mark.parametrize(
    ("agent", "env", "settings"),
    [
        ("agent57", "greenroom/Catch-v0", {"observers": [NotesExtras]}),
        ("ppo", "greenroom/Catch-v0", {"memory": "gru", "normalize_observations": True}),
        ("r2d2", "open_spiel/tic_tac_toe", {"epsilon_mode": "episode", "observers": [NotesExtras]}),
        ("ppo", "open_spiel/tic_tac_toe", {"self_play": True}),
        (plain_agent.QLearning, "greenroom/LegalMoves-v0", {}),
    ],
)
def test_a_central_actor_stores_and_logs_what_a_local_one_does(agent, env, settings):
    run = make_spec(agent, env, actors=1, **settings)
    agents, stored = build.build_agents(run.agent), []
    env = run.env.batched(seed=0, role="actor")
    local = BatchedActor(env, agents.policy("train"), recorder(stored), seed=0, observers=run.observers)
    line = Line(run, agents, copy.deepcopy(local._state.rng))
    local.start()
    line.actor.start()
    episodes = 0
    for step in range(1, 41):
        line.ends_rollout = agent == "ppo" and step % 5 == 0
        records = [actor.step() for actor in (local, line.actor)]
        untimed = [[{k: v for k, v in each.items() if "second" not in k} for each in own] for own in records]
        assert untimed[0] == untimed[1]
        episodes += len(records[0])
        if line.ends_rollout:
            local.store_provisional_rows()
            line.actor.store_provisional_rows()
            for weight in agents.network.parameters():
                weight.data.mul_(1.5)
            line.weights.request(weights_of(agents, step))
    assert episodes > 3
    assert_same(stored, line.stored)
    assert line.actor.lasting_memory.keys() == local.lasting_memory.keys()
    for name in local.lasting_memory.keys() & {"arms", "returns", "played"}:
        assert_same(local.lasting_memory[name], line.actor.lasting_memory[name])


@pytest.mark.parametrize("moment", ["in a rollout", "as it ends", "after it"])
def test_an_actor_whose_server_is_lost_begins_new_episodes(moment):
    run = make_spec("ppo", "toys:Counting", actors=1, memory="gru", env_kwargs={"length": 50})
    line = Line(run, build.build_agents(run.agent), np.random.default_rng(0))
    line.actor.start()
    for step in range(6):
        if step == {"in a rollout": 1, "as it ends": 2, "after it": 3}[moment]:
            line.host.kill()
            line.start_server(np.random.default_rng(1))
        line.ends_rollout = step == 2
        line.actor.step()
        if line.ends_rollout:
            line.actor.store_provisional_rows()
    counts = [int(rows["observation"][0, 0]) for rows, _, _ in line.stored]
    expected = {"in a rollout": [0, 1, 100, 101, 101, 102, 103], "as it ends": [0, 1, 2, 100, 100, 101, 102]}
    assert counts == expected.get(moment, [0, 1, 2, 3, 100, 101, 102])
    for count, (rows, _, extras) in zip(counts, line.stored, strict=True):
        assert rows["first"][0] == (count % 100 == 0) == (not extras["state"].any())


def test_a_server_refuses_a_replaced_actor_and_an_episode_that_it_did_not_see_begin():
    run, rng = make_spec("r2d2"), np.random.default_rng(0)
    server, weights = make_server(run, rng), weights_of(build.build_agents(run.agent))

    def request(ticket, step):
        return InferenceRequest(ticket, random_rows(run, rng, step, 0), 0)

    old = server.connect(1, session=4)
    assert all(in_one_batch(server, weights, request(old, 0)))
    new = server.connect(1, session=7)
    assert server.connect(1, session=4) is None
    late, begun = in_one_batch(server, weights, request(old, 1), request(new, 0))
    assert (late, server.usage().result().rows) == (None, 2 * STREAMS)
    assert not begun.extras["state"].any()

    assert in_one_batch(server, weights, request(server.connect(1, session=8), 1)) == [None]
    with pytest.raises(gr.RunError, match="Actor 1 went on with an episode whose start this server never saw"):
        server.usage()
    assert server.connect(2, session=9) is None


@pytest.mark.parametrize(("on_policy", "expected"), [(True, [3, 5, 5, 5]), (False, [3, 3, 5, 5])])
def test_new_weights_wait_for_their_turn_unless_the_agent_is_on_policy(on_policy, expected):
    run, rng = make_spec("r2d2"), np.random.default_rng(0)
    server, agents = make_server(run, rng, on_policy=on_policy), build.build_agents(run.agent)
    ticket, versions = server.connect(0, session=0), []
    for step, (offered, is_due) in enumerate([(3, True), (5, False), (None, True), (4, True)]):
        server._next_load_at = 0 if is_due else np.inf
        request = InferenceRequest(ticket, random_rows(run, rng, step, 0), 0)
        [reply] = in_one_batch(server, offered and weights_of(agents, offered), request)
        assert set(reply.extras[VERSION]) == {reply.version}
        versions.append(reply.version)
    assert versions == expected


def test_a_new_server_gives_each_actor_its_own_bandits():
    run = make_spec("agent57")
    policy = build.build_agents(run.agent).policy("train")
    predecessors = {actor: policy.initial_memory(STREAMS)[LASTING] for actor in range(ACTORS)}
    for actor, lasting in predecessors.items():
        lasting["played"][:] = [10 * actor, 10 * actor + 1]
    server = make_server(run, np.random.default_rng(0), predecessors=predecessors)
    assert server.state.memory[LASTING]["played"].tolist() == [0, 1, 10, 11, 20, 21]


@pytest.mark.parametrize(
    ("weights", "settings", "learner_device", "expected"),
    [
        (4e7, {}, "cuda", "central"),
        (4e7, {}, "cpu", "local"),
        (4e7, {"inference_resources": {"GPU": 1}}, "cpu", "central"),
        (4e7, {"actor_resources": {"GPU": 0.25}}, "cuda", "local"),
        (4e7, {"actors": 12}, "cuda", "local"),  # more cores than one server keeps up with
        (1e8, {"actors": 30}, "cuda", "central"),  # they share 16 cores
        (1e5, {}, "cuda", "local"),
        (1e5, {"inference": "central"}, "cpu", "central"),
    ],
)
def test_the_default_follows_from_the_network_and_the_devices(weights, settings, learner_device, expected):
    network = torch.nn.Linear(1_000, int(weights / 1_000), device="meta")
    assert (
        inference.choose_inference(
            make_spec("dqn", num_envs=16, max_replay_size=10_000, **settings), network, learner_device, 16
        )[0]
        == expected
    )


def test_a_population_refuses_it():
    with pytest.raises(gr.InputError, match="inference cannot be central"):
        population(actors=2, inference="central")
    assert not Path("run").exists()


# Whole runs, with the roles on threads


@pytest.fixture
def cluster(cluster, monkeypatch):
    monkeypatch.setattr(inference_client, "_RETRY_SECONDS", 0.01)
    return cluster


def go_on(run, steps=100):
    target = run.env_steps + steps
    wait_until(lambda: run.env_steps > target)


class Echo(plain_agent.Policy):
    """Remembers the row before, and stores that as an extra. With `toys.Signed`, a crossed stream would show."""

    def initial_memory(self, num_streams):
        return {"before": np.zeros((num_streams, 2), np.float32)}

    def act(self, state, rows):
        if Path("policy-raise").exists():
            raise ZeroDivisionError("the policy broke")
        while Path("policy-hang").exists() and not Path("taken").exists():
            Path("taken").touch()
            assert toys.RELEASE.wait(120)
        before = state.memory["before"][rows.stream] * ~rows.first[:, None]
        state.memory["before"][rows.stream] = rows.observation
        return super().act(state, rows)[0], {"before": before}


class Echoing(plain_agent.QLearning):
    def make_policy(self, network, mode):
        return Echo(network, self.config, explore=True)


def echoing(**settings):
    small = {"width": 4, "batch_size": 256, "min_replay_size": 50, "eval_episodes": 0, "log_every": 50} | QUIET
    settings = small | {"actors": 3, "num_envs": 2, "block_steps": 2, "inference": "central"} | settings
    return gr.DistributedProgram(
        Echoing, "toys:Obedient", env_kwargs={"folder": str(Path.cwd())}, dir="run", **settings
    )


def assert_each_row_followed_its_own():
    design = Echoing(
        gr.make_environment_spec(gr.make_env(toys.Signed(0))), plain_agent.Config(), SimpleNamespace(steps=1), {}
    ).replay_design()
    replay = design.build(0)
    replay.load_state_dict(last_checkpoint("run")["replay"]["replays"]["main"])
    _, batch = replay.sample(20_000)
    assert (batch.extras["before"][:, 1] == batch.observation[:, 0]).all()
    assert (batch.observation[:, 1] - batch.observation[:, 0] == [1, 0]).all()
    assert set(column("run", "actor", "episode_length")) == {7}


def test_a_lost_actor_and_a_lost_server_cost_only_open_episodes(cluster, caplog):
    with echoing().start() as run:
        go_on(run)
        Path("order-raise").touch()
        wait_until(lambda: "Actor" in caplog.text)
        go_on(run)
        [server] = cluster.living("inference")
        server.kill()
        wait_until(lambda: cluster.living("inference"))
        go_on(run, 200)
    restarts = [summary("run")[f"{role}_restarts"] for role in ("actor", "inference", "learner")]
    assert restarts == [1, 1, 0]
    assert "The inference server on home is being replaced" in caplog.text
    assert_each_row_followed_its_own()


def test_a_stuck_actor_holds_up_no_other(cluster):
    try:
        with echoing().start() as run:
            go_on(run)
            Path("order-hang").touch()
            wait_until(Path("taken-order-hang").exists)
            go_on(run, 300)
    finally:
        Path("taken-order-hang").unlink()
    assert summary("run")["actor_restarts"] == 0
    assert_each_row_followed_its_own()


@pytest.mark.slow
def test_a_stuck_server_is_replaced_and_its_actors_are_not_unless_they_are_stuck_too(cluster, caplog):
    toys.RELEASE.clear()
    try:
        with echoing(actor_timeout=3, stall_seconds=0.5).start() as run:
            go_on(run)
            Path("policy-hang").touch()
            wait_until(lambda: "The inference server on home is being replaced. It sent nothing" in caplog.text)
            go_on(run, 200)
            assert "Actor" not in caplog.text
            Path("order-hang").touch()
            wait_until(lambda: "Actor" in caplog.text)
    finally:
        toys.RELEASE.set()
        Path("taken-order-hang").unlink(missing_ok=True)
    assert "the actors wait for the inference server" in caplog.text
    assert (summary("run")["inference_restarts"], summary("run")["actor_restarts"]) == (1, 1)
    assert_each_row_followed_its_own()


def test_a_policy_that_always_fails_ends_the_run_with_its_traceback(cluster):
    Path("policy-raise").touch()
    with pytest.raises(gr.RunError, match=r"(?s)The inference server on home failed 3 times.*the policy broke"):
        echoing().start().wait()


def test_each_of_ppos_batches_comes_from_one_policy_even_if_the_server_is_lost(cluster, monkeypatch):
    rounds = Rounds(monkeypatch)
    settings = {"learning_rate": 0.03, "eval_episodes": 0, "memory": "gru", "normalize_observations": True}
    with program("toys:Signed", agent="ppo", block_steps=3, inference="central", **settings).start():
        wait_until(lambda: len(rounds.batches) > 3)
        cluster.living("inference")[0].kill()
        wait_until(lambda: cluster.living("inference"))
        target = len(rounds.batches) + 4
        wait_until(lambda: len(rounds.batches) > target)
    rounds.assert_on_policy(least=8)
    assert set(column("run", "actor", "weights_age")) == {0}
    assert summary("run")["inference_restarts"] == 1


@pytest.mark.slow
def test_actors_build_no_network_and_a_resume_may_change_where_they_act(cluster, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "greenroom")
    built, make_networks = [], MultiAgent.make_networks
    monkeypatch.setattr(MultiAgent, "make_networks", lambda *given: (built.append(1), make_networks(*given)))
    train(agent="agent57", steps=240, actors=3, inference="central", eval_episodes=0)
    assert len(built) == 3  # for the command, the learner and the server
    assert "Inference is central, as set." in caplog.text
    assert_counters_add_up("run", 8)
    rows = [row for row in table("run", "learner") if row["inference_batch_size"]]
    assert rows
    assert all(2 <= float(row["inference_batch_size"]) <= 6 and 0 < float(row["inference_busy"]) <= 1 for row in rows)
    assert max(column("run", "actor", "weights_age")) < summary("run")["updates"]

    def episodes_in_bandits():
        return sum(
            each["played"].sum() for each in checkpoint.lasting_memories(last_checkpoint("run")["collector"]).values()
        )

    before = episodes_in_bandits()
    assert before >= summary("run")["episodes"] > 0
    gr.resume("run", steps=400, inference="local")
    assert (gr.read_config("run")["inference"], len(built)) == ("local", 3 + 5)
    assert episodes_in_bandits() > before


def test_a_default_is_chosen_again_on_resume_and_the_server_sees_the_learners_gpu(cluster, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "greenroom")
    train(steps=100, actors=1, eval_episodes=0)
    assert gr.read_config("run")["inference"] == "local"
    assert "Inference is local, since the learner has no GPU." in caplog.text

    cluster.nodes["big"] = {"CPU": 8, "GPU": 1}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")  # as Ray would set it for the learner
    monkeypatch.setattr(inference, "_PRODUCTS_PER_REQUEST", 1)
    monkeypatch.setattr(device, "_require_device", lambda name: torch.device("cpu"))
    monkeypatch.setattr(device, "compute_for", lambda config: build.CPU)
    gr.resume("run", steps=200, device="cuda")
    [server] = [each for each in cluster.processes if each.role == "inference"]
    assert (server.node.id, server.env_vars["CUDA_VISIBLE_DEVICES"]) == ("big", "5")
    assert gr.read_config("run")["inference"] == "central"


@pytest.mark.slow
def test_a_lost_learner_takes_the_server_back_to_the_checkpoint_too(cluster):
    with program(agent="r2d2", checkpoint_every=100, inference="central", eval_episodes=0).start():
        wait_until(lambda: gr.list_checkpoints("run"))
        [server] = cluster.living("inference")
        cluster.living("learner")[0].kill()
        wait_until(lambda: server.dead and cluster.living("inference"))
        wait_until(lambda: getattr(cluster.living("inference")[0], "object", None))
        wait_until(lambda: cluster.living("inference")[0].object._rows > 200)
    assert summary("run")["learner_restarts"] == 1
