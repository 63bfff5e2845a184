"""Plays an exported model beside the policy that it came from, on made-up observations."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from dm_env import specs

from greenroom.api.export_graph import NEXT, STATE, Graph
from greenroom.api.policy import TrainedPolicy
from greenroom.core import nest
from greenroom.core.actions import ActionMap
from greenroom.core.protocols import PREVIOUS_ACTION
from greenroom.core.specs import action_bounds, first_action

_STEPS = 16
_RESTART = 9  # stream i starts a second episode at this step plus i
_TOLERANCE = 1e-3  # relative to an array's largest number, or to 1 if that is less

Arrays = dict[str, np.ndarray]


class Mismatch(Exception):
    """What differed, in words."""


def zeros(graph: Graph, count: int) -> Arrays:
    return {name: np.zeros((count, *spec.shape), spec.dtype) for name, spec in graph.inputs.items()}


def check(session: Any, graph: Graph, make_policy: Callable[[int], TrainedPolicy], count: int) -> None:
    """Actions must be the policy's. Every output must be PyTorch's too, since a policy may ignore such observations."""
    rng, given, streams = np.random.default_rng(0), zeros(graph, count), np.arange(count)
    policies, generators = [make_policy(i) for i in range(count)], [np.random.default_rng(i) for i in range(count)]
    to_policy = ActionMap(graph.spec.actions).to_policy
    for step in range(_STEPS):
        first = np.equal(step, _RESTART + streams) | (step == 0)
        drawn = {name: _made_up(graph.inputs[name], count, rng) for name in graph.observations}
        drawn |= {"first": first, "reward": rng.standard_normal(count)}
        if "legal" in given:
            chances = rng.random(given["legal"].shape)
            drawn["legal"] = chances >= chances.max(1, keepdims=True) / 2
        if draw := graph.draw_noise:
            drawn["noise"] = np.concatenate([draw(each, given["noise"][:1].shape) for each in generators])
        given = {name: drawn.get(name, old).astype(old.dtype) for name, old in given.items()}
        found = dict(zip(graph.outputs, session.run(graph.outputs, given), strict=True))
        with torch.no_grad():
            expected = graph([torch.tensor(each) for each in given.values()])
        for name, tensor in zip(graph.outputs[1:], expected[1:], strict=True):
            if name != NEXT + STATE + PREVIOUS_ACTION and not _close(found[name], tensor.numpy()):
                raise Mismatch(f"its output {name} differs from PyTorch's at step {step}")
        actions = _act(policies, graph, given, first)
        if not _same_actions(graph, found, actions):
            raise Mismatch(f"it plays {found['action'].tolist()} at step {step}, and the policy {actions.tolist()}")
        given |= {name: found[NEXT + name] for name in given if name.startswith(STATE)}
        if STATE + PREVIOUS_ACTION in given:  # a tie or a rounding error must not grow by being fed back
            theirs, ours = (np.array([*map(to_policy, each)]) for each in (actions, found["action"]))
            given[STATE + PREVIOUS_ACTION] += theirs - ours


def _made_up(spec: specs.Array, count: int, rng: np.random.Generator) -> np.ndarray:
    shape = (count, *spec.shape)
    low, high = (np.asarray(getattr(spec, *end), float) for end in (("minimum", -np.inf), ("maximum", np.inf)))
    low = np.maximum(low, 0) if spec.dtype.kind in "bu" else low
    if not (high - low < 2**16).all():
        return rng.standard_normal(shape).clip(low, high)
    return rng.uniform(low, high, shape) if spec.dtype.kind == "f" else np.floor(rng.uniform(low, high + 1, shape))


def _act(policies: Sequence[TrainedPolicy], graph: Graph, given: Arrays, first: np.ndarray) -> np.ndarray:
    actions, arrange = [], nest.builder(graph.spec.observations)
    for i, policy in enumerate(policies):
        if first[i]:
            policy.reset()
        feedback = {name: given[name][i] for name in ("reward", "legal") if name in given}
        actions.append(policy.act(arrange([given[name][i] for name in graph.observations]), **feedback))
    return np.array(actions)


def _close(found: np.ndarray, expected: np.ndarray) -> bool:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(found, expected)
    return np.allclose(found, expected, 0, _TOLERANCE * np.abs(expected[np.isfinite(expected)]).max(initial=1))


def _same_actions(graph: Graph, found: Arrays, actions: np.ndarray) -> bool:
    """Two discrete ones count as the same if only rounding separates their scores."""
    if graph.discrete:
        offset, rows = first_action(graph.spec.actions), np.arange(len(actions))
        ours, theirs = (found["scores"][rows, each.astype(int) - offset] for each in (found["action"], actions))
        return np.allclose(ours, theirs, 1e-5, 1e-5)
    bounds = action_bounds(graph.spec.actions)
    return np.allclose(found["action"], actions, _TOLERANCE, _TOLERANCE * (bounds[1] - bounds[0] if bounds else 1))
