import copy
import functools
import json
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
import pytest
import torch
from gymnasium import spaces
from support import population, slow, train
from torch import nn
from torch.onnx._internal.exporter._registration import ONNXRegistry

import greenroom as gr
from greenroom.agents.dqn.agent import DQNAgent, DQNPolicy
from greenroom.agents.exportable import ModulePolicy
from greenroom.api.export_graph import Graph
from greenroom.cli.main import main
from greenroom.core import nest
from greenroom.runs import snapshots

STEPS, STREAMS = 100, 2
RESETS = [[0, 0], [60, 35]]  # of each stream
COMMAND = ["export", "run", "--out", "policy.onnx", "--batch-size", str(STREAMS)]  # a fixed size is traced sooner

# Plays the inputs from zeros, and then once more for each piece of state, with that piece forgotten at every step.
PLAYER = """
import sys
import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession("policy.onnx")
given = dict(np.load("inputs.npz"))
steps, streams = next(iter(given.values())).shape[:2]
types = {"tensor(float)": np.float32, "tensor(int64)": np.int64}
zeros = {x.name: np.zeros([streams, *x.shape[1:]], types[x.type]) for x in session.get_inputs() if x.name not in given}
played = {}
for forgotten in ["nothing", *zeros]:
    state, played[forgotten] = zeros, []
    for t in range(steps):
        inputs = {name: each[t] for name, each in given.items()} | state
        action, *after = session.run(["action", *("next_" + name for name in zeros)], inputs)
        state = {name: zeros[name] if name == forgotten else each for name, each in zip(zeros, after)}
        played[forgotten].append(action)
assert not {"torch", "greenroom", "onnx"} & set(sys.modules)
np.savez("played.npz", **played)
"""

VECTOR = spaces.Box(-2, 2, (3,))
MIXED = spaces.Dict(
    arm=spaces.Tuple([spaces.Box(5, 9, (2,), np.float64), spaces.Discrete(3, start=2)]),
    eye=spaces.Box(0, 255, (8, 8, 3), np.uint8),
    keys=spaces.MultiBinary(2),
)
MOVES = spaces.Discrete(5, start=-2)
FORCES = spaces.Box(np.array([-0.1, 3]), np.array([0.7, 9]), dtype=np.float64)


class Sampled(gym.Env):
    def __init__(self, observation_space=VECTOR, action_space=MOVES, masked=False):
        self.observation_space, self.action_space = observation_space, action_space
        self.info = {"action_mask": np.ones(action_space.n, bool)} if masked else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**30)))
        self.t = 0
        return self.observation_space.sample(), self.info

    def step(self, action):
        self.t += 1
        return self.observation_space.sample(), 1.0, self.t == 6, False, self.info


class Remembering(nn.Module):
    """Its state is a nest that does not start at zero, and it asks for the batch's size with `len`."""

    def __init__(self, spec):
        super().__init__()
        self.cell, self.out = nn.Linear(3 + 2 + 8, 8), nn.Linear(8, 5)

    def initial_state(self, batch_size):
        return {"hidden": (torch.ones(batch_size, 2, 4),)}

    def forward(self, observation, previous_action, reward, state):
        before = state["hidden"][0].view(len(reward), 8)
        hidden = self.cell(torch.cat([observation, previous_action[:, None] - 2, reward[:, None], before], 1)).tanh()
        return self.out(hidden), {"hidden": (hidden.view(-1, 2, 4),)}


class Branching(nn.Linear):
    def __init__(self):
        super().__init__(3, 5)

    def forward(self, observation):
        return super().forward(observation if observation.sum() > 0 else -observation)


class Looping(Branching):
    def forward(self, observation):
        return torch.stack([nn.Linear.forward(self, row) for row in observation])


class Greedy(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, row, state):
        return self.network(row.observation), state


TRANSLATIONS = functools.cache(ONNXRegistry.from_torchlib)  # the exporter would take a second to list them each time


@pytest.fixture(autouse=True)
def _exporter(monkeypatch):
    monkeypatch.setattr(ONNXRegistry, "from_torchlib", staticmethod(TRANSLATIONS))
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")


def scramble(dir="run", member=None, change=lambda weights: None):
    """A tiny run's policy plays one action throughout. With these weights, every input and all memory count."""
    path, generator = snapshots.find(Path(dir), "best", member), torch.Generator().manual_seed(0)
    snapshot = snapshots.read(path)
    weights = {name: each.clone() for name, each in snapshot.weights.items()}
    for name, each in weights.items():
        if "weight" in name and each.ndim > 1:
            each.normal_(0, 1.5 * each[0].numel() ** -0.5, generator=generator)
            each -= each.flatten(1).mean(1).view(-1, *[1] * (each.ndim - 1))
        elif "bias" in name:
            each.normal_(0, 0.02, generator=generator)
    for name in [name.removesuffix("left") for name in weights if name.endswith(".left")]:
        left, values, right = torch.linalg.svd(weights[name + "weight"], full_matrices=False)
        weights |= {name + "left": left[:, 0].clone(), name + "right": right[0].clone(), name + "gain": values[0]}
    change(weights)
    snapshots.write(path, snapshots.Snapshot(weights, snapshot.description))


def assert_matches(space, memory=(), noise=None, **options):
    """The file, under onnxruntime alone, against `load_policy`. `memory` names the state, all of which must matter."""
    rng, policies = np.random.default_rng(0), [gr.load_policy("run", seed=i, **options) for i in range(STREAMS)]
    space.seed(0)
    pool = [space.sample() for _ in range(30)]  # observations recur, as an episodic memory must notice
    observations = [[pool[i] for i in rng.integers(len(pool), size=STREAMS)] for _ in range(STEPS)]
    model = onnx.load("policy.onnx")
    onnx.checker.check_model(model)
    shapes = {each.name: [d.dim_value for d in each.type.tensor_type.shape.dim[1:]] for each in model.graph.input}
    given = {
        "first": (np.arange(STEPS)[:, None, None] == RESETS).any(1),
        "reward": rng.normal(0, 2, (STEPS, STREAMS)).astype(np.float32),
    }
    if "legal" in shapes:
        given["legal"] = (chances := rng.random((STEPS, STREAMS, *shapes["legal"]))) > chances.mean(2, keepdims=True)
    if noise:
        draws = [noise(np.random.default_rng(i), (STEPS, *shapes["noise"])) for i in range(STREAMS)]
        given["noise"] = np.stack(draws, 1).astype(np.float32)
    for number, path in enumerate(nest.paths(pool[0])):
        name, dtype = (
            ".".join(map(str, ["observation", *path])),
            nest.leaves(policies[0].spec.observations)[number].dtype,
        )
        given[name] = np.array([[nest.leaves(each)[number] for each in row] for row in observations], dtype)
    np.savez("inputs.npz", **{name: each for name, each in given.items() if name in shapes})
    subprocess.run([sys.executable, "-c", PLAYER], check=True)

    def act(t, i):
        if given["first"][t, i]:
            policies[i].reset()
        return policies[i].act(observations[t][i], given["reward"][t, i], given["legal"][t, i] if masked else None)

    masked, played = "legal" in given, dict(np.load("played.npz"))
    expected, found = np.array([[act(t, i) for i in range(STREAMS)] for t in range(STEPS)]), played.pop("nothing")
    assert (found.shape, found.dtype) == (expected.shape, policies[0].spec.actions.dtype)
    np.testing.assert_allclose(found, expected, atol=1e-3)
    assert len(np.unique(expected.round(2))) >= 3
    assert set(played) == {f"state.{name}" for name in memory}
    assert [name for name, actions in played.items() if np.allclose(actions, expected, atol=2e-2)] == []
    return found


def metadata():
    return json.loads({each.key: each.value for each in onnx.load("policy.onnx").metadata_props}["greenroom"])


def gumbel(rng, shape):
    return rng.gumbel(size=shape)


def gumbel_from_exponential(rng, shape):
    return -np.log(rng.exponential(size=shape))


def normal(rng, shape):
    return rng.standard_normal(shape, np.float32)


def normal64(rng, shape):
    return rng.standard_normal(shape)


RECURRENT, IN_CONTEXT = ("memory", "previous_action"), ("position", "previous_action")
CASES = {
    "dqn": ("dqn", Sampled(MIXED, masked=True), {"head": "c51", "noisy": True, "center_images": True}, (), None),
    "r2d2": ("r2d2", Sampled(), {}, RECURRENT, None),
    "impala": ("impala", Sampled(masked=True), {"memory": "gru", "eval_sampling": True}, RECURRENT, gumbel),
    "no memory": ("impala", Sampled(), {"memory": None}, (), None),
    "ppo": ("ppo", Sampled(VECTOR, FORCES), {"memory": "lstm", "eval_sampling": True}, RECURRENT, normal64),
    "ppo masked": ("ppo", Sampled(MIXED, masked=True), {}, (), None),
    "dmpo": ("dmpo", Sampled(MIXED, FORCES), {"action_delay": 2, "standardize": True}, ("delayed_actions",), None),
    "sac": ("sac", Sampled(MIXED, FORCES), {"hidden_sizes": (8, 8)}, (), None),
    "td3": ("td3", Sampled(VECTOR, spaces.Box(-3, 1, (2, 2))), {"network_type": "relu"}, (), None),
    "transformer": ("amago", Sampled(MIXED), {"memory_size": 16}, ("cache", *IN_CONTEXT), None),
    "backgrounds": (
        "amago",
        Sampled(spaces.Box(0, 255, (36, 36, 3), np.uint8)),
        {"subtract_backgrounds": True, "cnn": "narrow", "position_embedding": "rotary", "memory_size": 16},
        ("cache", *IN_CONTEXT),
        None,
    ),
    "rnn": (
        "amago",
        Sampled(masked=True),
        {"traj_encoder": "rnn", "eval_sampling": True},
        ("hidden", *IN_CONTEXT),
        gumbel_from_exponential,
    ),
    "mamba": (
        "amago",
        Sampled(VECTOR, FORCES),
        {"traj_encoder": "mamba", "eval_sampling": True, "standardize": False},
        ("recent", "hidden", *IN_CONTEXT),
        normal,
    ),
    "ff": (
        "amago",
        Sampled(VECTOR, spaces.Box(-3, 1, (2, 2))),
        {"traj_encoder": "ff", "standardize": False},
        IN_CONTEXT,
        None,
    ),
}


@pytest.mark.parametrize(
    ("agent", "env", "settings", "memory", "noise"),
    [
        slow(*case) if name in ("rnn", "ff", "mamba", "transformer", "backgrounds", "td3", "ppo masked") else case
        for name, case in CASES.items()
    ],
    ids=CASES,
)
def test_onnxruntime_alone_plays_as_the_loaded_policy(agent, env, settings, memory, noise):
    """AMAGO's context is 4 steps, so its cache is overwritten many times."""
    train(env, agent=agent, steps=50, **settings)
    scramble()
    gr.export("run", "policy.onnx")
    actions = assert_matches(env.observation_space, memory, noise)
    assert all(map(env.action_space.contains, actions[:, 0]))


NOVELTY = {
    "agent57": ({"episodic_capacity": 20}, ("embeddings", "stored", "statistics"), None),
    "one network, lifelong only": ({"separate_networks": False, "episodic_novelty": False}, ("statistics",), STREAMS),
}


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "memory", "batch_size"), NOVELTY.values(), ids=NOVELTY)
def test_agent57_keeps_its_mixture_and_measures_novelty(settings, memory, batch_size):
    def curious(weights):
        weights["evaluator.mixture"].fill_(6)
        weights["statistics"].copy_(torch.tensor([0.5, 30, 100, 200**2]))
        for name, each in weights.items():
            if name.endswith("memory.weight_ih_l0"):
                each[:, 16] *= 10  # after the torso's features comes the intrinsic reward

    train(Sampled(), agent="agent57", steps=40, kernel_epsilon=0.1, **settings)
    scramble(change=curious)
    gr.export("run", "policy.onnx", batch_size=batch_size)
    assert_matches(VECTOR, (*RECURRENT, *memory))


def test_the_command_exports_a_named_member_of_a_population(capsys):
    best = population(env=Sampled(), size=2, steps=100, head="quantile").best_member
    other = next(each.name for each in Path("run/snapshots/members").iterdir() if each.name != best)
    scramble(member=other)
    assert main([*COMMAND, "--member", other]) == 0
    assert capsys.readouterr().out.startswith("Wrote policy.onnx")
    assert_matches(VECTOR, member=other)


@pytest.mark.parametrize("self_play", [False, True])
def test_a_seat_of_a_game(self_play):
    pytest.importorskip("pyspiel")
    train("open_spiel/tic_tac_toe", steps=60, self_play=self_play)
    scramble()
    with pytest.raises(gr.InputError, match="which seat"):
        gr.export("run", "policy.onnx")
    assert main([*COMMAND, "--seat", "1"]) == 0
    assert_matches(spaces.Box(0, 1, gr.load_policy("run", seat=1).spec.observations.shape), seat=1)


def test_a_users_recurrent_network():
    train(Sampled(), agent="r2d2", steps=40, network=lambda spec: Remembering(spec))
    scramble()
    with pytest.raises(gr.InputError, match="your own network"):
        gr.export("run", "policy.onnx")
    gr.export("run", "policy.onnx", network=Remembering)
    assert_matches(VECTOR, RECURRENT, network=Remembering)
    assert "len" not in globals()


def test_a_named_torso_is_imported_and_the_file_gives_the_atari_protocol():
    Path("mine.py").write_text("from torch import nn\ndef torso(): return nn.AvgPool2d(1, 21)")
    options = {"atari_frame_skip": 5, "eval_max_steps": 5, "num_envs": 1, "torso": "mine.py:torso"}
    train("ALE/Pong-v5", steps=40, **options)
    scramble()
    assert main(COMMAND) == 0
    assert_matches(spaces.Box(0, 255, (4, 84, 84), np.uint8), network="mine.py:torso")
    told = metadata()
    assert (told["format"], told["agent"], told["spec"]["observations"]["shape"]) == (1, "dqn", [4, 84, 84])
    protocol = {"env": "ALE/Pong-v5", "atari_frame_skip": 5, "atari_frame_stack": 4}
    assert protocol.items() <= told["environment"].items()
    assert b"export_graph.py" not in Path("policy.onnx").read_bytes()


class Lagging(gr.parts.TensorPolicy):
    """Samples from the values of this observation and the one before."""

    def start_memory(self):
        return {"earlier": torch.zeros(1, 5)}

    def draw(self, state, rows):
        return {"noise": state.rng.gumbel(size=(len(rows.stream), 5))}

    def step(self, memory, rows):
        values = self.network(rows.observation).view(len(rows.first), 5)
        earlier = gr.parts.reset_where(rows.first, memory["earlier"])
        return (values + earlier + rows.draws["noise"]).argmax(1), {}, {"earlier": values}


class InNumPy:
    reads_reward = False

    def __init__(self, network):
        self.network = network

    def initial_memory(self, num_streams):
        return {}

    def metrics(self, state, stream):
        return {}

    def act(self, state, rows):
        return self.network(torch.from_numpy(rows.observation)).argmax(1).numpy(), {}


class Flat(nn.Module):
    """Gives DQN's network the call of a user's."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, observation):
        return self.network(self.network.inputs(observation))


def agent_with(policy_type, **members):
    def make_policy(self, network, mode):
        return policy_type(Flat(network))

    return type("Mine", (DQNAgent,), {"make_policy": make_policy, **members})


def test_a_users_tensor_policy_needs_no_more_code():
    train(Sampled(), steps=40)
    scramble()
    agent = agent_with(Lagging)
    gr.export("run", "policy.onnx", agent=agent)
    assert_matches(VECTOR, ("earlier",), gumbel, agent=agent)


def test_a_users_numpy_policy_needs_one_more_method():
    train(Sampled(), steps=40)
    scramble()
    with pytest.raises(gr.InputError, match="has no make_exportable"):
        gr.export("run", "policy.onnx", agent=agent_with(InNumPy))
    agent = agent_with(InNumPy, make_exportable=lambda self, network: Greedy(Flat(network)))
    gr.export("run", "policy.onnx", agent=agent)
    assert_matches(VECTOR, agent=agent)


def test_a_users_exportable_module_gets_resets_feedback_and_noise():
    class Counting(nn.Module):
        def initial_state(self):
            return {"count": torch.ones(1)}

        def draw_noise(self, rng, shape):
            return np.zeros(shape)

        def forward(self, row, state):
            wanted = state["count"] + row.previous_action + row.reward
            return row.noise - (torch.arange(5) - wanted[:, None]).abs(), {"count": state["count"] + 1}

    spec = gr.make_environment_spec(Sampled())
    graph = Graph(ModulePolicy(Counting(), spec, reads_reward=True), spec, legal=False)
    given = {"observation": torch.zeros(2, 3), "first": torch.tensor([True, False]), "reward": torch.ones(2)}
    given |= {"noise": torch.zeros(2, 5), "state.count": torch.full((2,), 2.0)}
    given |= {"state.previous_action": torch.ones(2, dtype=torch.int64)}
    outputs = {name: each.tolist() for name, each in graph.outputs(given).items()}
    assert list(graph.inputs) == list(given)
    assert outputs["action"] == [1 - 2, 2 + 1 + 1 - 2]  # the environment counts from -2
    assert (outputs["next_state.count"], outputs["next_state.previous_action"]) == ([2, 3], [1, 4])


def test_what_cannot_be_traced_is_refused_and_a_fixed_batch_may_help():
    train(Sampled(), steps=40, network=Branching())
    scramble()
    for network in (Branching(), Looping()):
        with pytest.raises(gr.InputError, match=r"cannot be exported .* batch_size"):
            gr.export("run", "policy.onnx", network=network)
    assert not Path("policy.onnx").exists()
    gr.export("run", "policy.onnx", network=Looping(), batch_size=STREAMS)
    assert_matches(VECTOR, network=Looping())


@pytest.mark.parametrize(
    ("wrong", "told"),
    [(lambda q: -q, "it plays"), (lambda q: q + torch.compiler.is_exporting(), "scores differs")],
    ids=["actions", "translation"],
)
def test_a_wrong_export_leaves_the_old_file(wrong, told, monkeypatch):
    train(Sampled(), steps=40)

    def for_export(policy):
        exported = copy.copy(policy)
        exported.values = lambda observation: wrong(policy.values(observation))
        return exported

    monkeypatch.setattr(DQNPolicy, "for_export", for_export)
    Path("policy.onnx").write_text("old")
    with pytest.raises(gr.InputError, match=told):
        gr.export("run", "policy.onnx", batch_size=1)
    assert Path("policy.onnx").read_text() == "old"


def test_bad_input_gives_one_line(capsys, monkeypatch):
    def error(*arguments):
        assert main(["export", *arguments]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    train(Sampled(), steps=40)
    capsys.readouterr()
    assert "must end in .onnx" in error("run", "--out", "run/snapshots/best.safetensors")
    assert "does not exist" in error("nowhere", "--out", "policy.onnx")
    assert "batch_size" in error("run", "--out", "policy.onnx", "--batch-size", "0")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "`onnx` extra" in error("run", "--out", "policy.onnx")
