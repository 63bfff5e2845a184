"""Holds an environment to its own spec, so that nothing bad reaches replay."""

import math
from collections.abc import Mapping
from operator import le
from typing import Any

import numpy as np
from dm_env import specs

from greenroom.core import nest
from greenroom.core.errors import InputError, notice_once
from greenroom.core.rows import TimeStep, time_step
from greenroom.core.specs import EnvironmentSpec, is_categorical, is_discrete

_LARGEST = float(np.finfo(np.float32).max)  # networks and replay work in float32
_FEW = 32  # up to this many numbers, Python compares faster than NumPy


class _Breach(Exception):
    """What the environment returned, in words."""


class _Leaf:
    def __init__(self, env_name: str, path: tuple[Any, ...], spec: specs.Array) -> None:
        self._env_name, self._path, self._spec = env_name, path, spec
        self._label = nest.label("observation", path)
        self._low: Any = -_LARGEST
        self._high: Any = _LARGEST
        if isinstance(spec, specs.BoundedArray):
            self._low = np.maximum(spec.minimum.astype(float), -_LARGEST)
            self._high = np.minimum(spec.maximum.astype(float), _LARGEST)
        whole_byte = spec.dtype == np.uint8 and np.all(self._low <= 0) and np.all(self._high >= 255)
        self._cannot_exceed = bool(whole_byte)
        ends = (np.broadcast_to(end, spec.shape).ravel() for end in (self._low, self._high))
        self._listed = [end.tolist() for end in ends] if math.prod(spec.shape) <= _FEW else None

    def read(self, observation: Any) -> np.ndarray:
        """A copy in the spec's type: environments often reuse their buffers."""
        try:
            for key in self._path:
                observation = observation[key]
            value = np.array(observation)
        except (LookupError, TypeError, ValueError):
            raise _Breach(f"an observation that has no array at {self._label}") from None
        if value.dtype.kind not in "biuf":
            raise _Breach(f"{self._label} of type {type(observation).__name__} where its spec says numbers")
        if value.shape != self._spec.shape:
            raise _Breach(f"{self._label} with shape {value.shape} where its spec says {self._spec.shape}")
        if self._cannot_exceed and value.dtype == np.uint8:
            return value
        if not self._within_bounds(value):
            self._out_of_bounds(value)
        converted = value.astype(self._spec.dtype, copy=False)
        if converted is not value and converted.dtype.kind != "f" and (converted != value).any():
            raise _Breach(f"{self._label} with {value.dtype} values that its spec's {converted.dtype} cannot hold")
        return converted

    def _within_bounds(self, value: np.ndarray) -> bool:
        if self._listed is None:
            return bool(((value >= self._low) & (value <= self._high)).all())
        (low, high), numbers = self._listed, value.ravel().tolist()
        return all(map(le, low, numbers)) and all(map(le, numbers, high))

    def _out_of_bounds(self, value: np.ndarray) -> None:
        if not (finite := np.abs(value.astype(float)) <= _LARGEST).all():
            raise _Breach(f"a non-finite {self._label} ({value[~finite].flat[0]})")
        if is_categorical(self._spec):
            raise _Breach(f"{self._label} = {value}, outside {self._spec.minimum}..{self._spec.maximum}")
        notice_once(f"{self._env_name} returned {self._label} outside its declared bounds. It is used as it is.")


class Checker:
    """Builds one stream's time steps, and names the environment, field and step of the first breach."""

    def __init__(self, name: str, spec: EnvironmentSpec, use_action_mask: bool, recorded: bool = False) -> None:
        self._name, self._recorded = name, recorded
        paths, leaves = nest.paths(spec.observations), nest.leaves(spec.observations)
        self._leaves = [_Leaf(name, path, leaf) for path, leaf in zip(paths, leaves, strict=True)]
        self._arrange = nest.builder(spec.observations)
        self._only = self._leaves[0] if paths == [()] else None  # the observation is one array
        self._actions = spec.actions
        self._masked: bool | None = None if use_action_mask and is_discrete(spec.actions) else False
        self.steps = 0
        self.episode_steps = 0

    def first(self, observation: Any, info: Mapping[str, Any]) -> TimeStep:
        self.episode_steps = 0
        return self._build(observation, 0.0, 1.0, True, False, info)

    def next(self, observation: Any, reward: Any, discount: Any, last: bool, info: Mapping[str, Any]) -> TimeStep:
        self.steps += 1
        self.episode_steps += 1
        return self._build(observation, reward, discount, False, last, info)

    def observation(self, observation: Any) -> Any:
        """A checked copy of an observation that is not a step of the stream."""
        try:
            return self._read(observation)
        except _Breach as breach:
            raise InputError(f"The policy was given {breach}.") from None

    def _read(self, observation: Any) -> Any:
        if self._only is not None:
            return self._only.read(observation)
        return self._arrange([leaf.read(observation) for leaf in self._leaves])

    def _build(
        self, observation: Any, reward: Any, discount: Any, first: bool, last: bool, info: Mapping[str, Any]
    ) -> TimeStep:
        try:
            reward, discount = _scalar("reward", reward), _scalar("discount", discount)
            if not 0 <= discount <= 1:
                raise _Breach(f"a discount of {discount}, outside 0..1")
            observation, legal = self._read(observation), self._legal(info, last)
        except _Breach as breach:
            if self._recorded:
                raise InputError(f"{self._name} has {breach} at step {self.steps}.") from None
            when = f"the reset after step {self.steps}" if first else f"step {self.steps}"
            where = "" if first else f" (step {self.episode_steps} of its episode)"
            raise InputError(f"{self._name} returned {breach} at {when}{where}. Fix the environment.") from None
        return time_step(observation, reward=reward, discount=discount, first=first, last=last, info=info, legal=legal)

    def _legal(self, info: Mapping[str, Any], last: bool) -> np.ndarray | None:
        if self._masked is None:
            self._masked = "action_mask" in info
        if not self._masked:
            return None
        count = int(self._actions.maximum) - int(self._actions.minimum) + 1
        if "action_mask" not in info:
            if last:  # all of them, so that a time limit still bootstraps
                return np.ones(count, bool)
            raise _Breach("no info['action_mask'], although its first reset gave one")
        legal = np.array(info["action_mask"], bool)
        if legal.shape != (count,):
            raise _Breach(f"info['action_mask'] with shape {legal.shape} for {count} actions")
        if not (last or legal.any()):
            raise _Breach("an info['action_mask'] that allows no move, in an episode that goes on")
        return legal


def _scalar(field: str, value: Any) -> float:
    try:
        number = float(value if isinstance(value, (float, int)) else np.asarray(value).item())
    except (TypeError, ValueError):
        raise _Breach(f"a {field} of {value!r} instead of one number") from None
    if not abs(number) <= _LARGEST:
        raise _Breach(f"a non-finite {field} ({number})")
    return number
