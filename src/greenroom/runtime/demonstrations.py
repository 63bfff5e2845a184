"""Checks episodes against an environment's spec, and stores them as demonstrations."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from greenroom.core.actions import ActionMap
from greenroom.core.errors import InputError
from greenroom.core.nest import Nest
from greenroom.core.rows import Rows
from greenroom.core.specs import EnvironmentSpec, count_actions, first_action, is_continuous
from greenroom.envs.checks import Checker
from greenroom.replay import DiskReplay, MixedReplay, ReplayDesign
from greenroom.runs.episode_files import Episode, named_episodes


def require_support(design: ReplayDesign, agent_name: str) -> None:
    if not design.demonstrations:
        raise InputError(f"{agent_name} does not learn from demonstrations. Use dqn, r2d2 or amago.")
    if (players := design.spec.players) > 1:
        raise InputError(f"Demonstrations are for tasks with one player, and this game has {players}.")


def load_demonstrations(
    replay: MixedReplay | DiskReplay, source: Any, spec: EnvironmentSpec, *, use_legal: bool = True
) -> None:
    """Goes through the episodes twice, so that only one at a time is in memory uncompressed."""
    if isinstance(source, Iterator):
        source = list(source)
    if not (steps := sum(len(episode.actions) for _, episode in named_episodes(source))):
        raise InputError("The demonstrations hold no steps.")
    episodes = ((name, *_as_rows(each, name, spec, use_legal)) for name, each in named_episodes(source))
    replay.set_demonstrations(episodes, steps)


def _require_choice(action: Any, legal: np.ndarray | None, spec: EnvironmentSpec, name: str, step: int) -> None:
    allowed = (
        range(count_actions(spec.actions, "Learning from demonstrations")) if legal is None else legal.nonzero()[0]
    )
    own = [int(each) + first_action(spec.actions) for each in allowed]
    if np.size(action) != 1 or (action := np.asarray(action).item()) not in own:
        raise InputError(f"{name} has {action} in `actions` at step {step}, where the choices are {own}.")


def _as_rows(episode: Episode, name: str, spec: EnvironmentSpec, use_legal: bool) -> tuple[Rows, np.ndarray]:
    length, continuous = len(episode.actions), is_continuous(spec.actions)
    if not length:
        raise InputError(f"{name} has no actions. Leave it out.")

    def require(field: str, values: Any, expected: int) -> Any:
        if (found := len(values) if hasattr(values, "__len__") else 1) != expected:
            final = ", the final one included" if expected > length else ""
            raise InputError(f"{name} has {found} `{field}` for {length} actions, where it needs {expected}{final}.")
        return values

    def per_step(leaf: Nest, values: Any) -> Any:
        """Observations come step by step, or as a dict or tuple of columns."""
        if isinstance(leaf, dict) and isinstance(values, Mapping):
            columns = {key: per_step(leaf[key], values[key]) for key in leaf.keys() & values.keys()}
            return [{key: column[t] for key, column in columns.items()} for t in range(length + 1)]
        if isinstance(leaf, tuple) and isinstance(values, tuple) and len(values) == len(leaf):
            return list(zip(*map(per_step, leaf, values), strict=True))
        if isinstance(values, Mapping):
            raise InputError(f"{name} has a dict of `observations`, where the environment has none.")
        return require("observations", values, length + 1)

    observations, rewards = per_step(spec.observations, episode.observations), episode.rewards
    discounts = [1.0] * length if episode.discounts is None else list(require("discounts", episode.discounts, length))
    if episode.terminated:
        discounts[-1] = 0.0
    masks = [None] * (length + 1) if episode.legal is None else require("legal", episode.legal, length + 1)
    infos = [{} if mask is None else {"action_mask": mask} for mask in masks]

    checker = Checker(name, spec, use_action_mask=use_legal, recorded=True)
    steps, mapping = [checker.first(observations[0], infos[0])], ActionMap(spec.actions)
    actions = np.zeros((length + 1, *spec.actions.shape), np.float32 if continuous else np.int64)
    for t, action in enumerate(episode.actions):
        if not continuous:
            _require_choice(action, steps[t].legal, spec, name, t + 1)
        try:
            actions[t] = mapping.to_policy(action)
        except InputError as error:
            raise InputError(f"{name}, step {t + 1}: {error}") from None
        steps.append(checker.next(observations[t + 1], rewards[t], discounts[t], t + 1 == length, infos[t + 1]))
    rows = Rows.stack(steps)
    rows.stream[:] = 0
    return rows, actions
