"""`make_env` and `make_environment_spec`."""

from typing import Any

from greenroom.core.errors import unknown
from greenroom.core.specs import EnvironmentSpec
from greenroom.envs.config import AtariConfig, EnvConfig
from greenroom.envs.single import Environment
from greenroom.envs.source import EnvSource

_SETTINGS = ("env_kwargs", "max_episode_steps", "action_mask", *AtariConfig.names())


def make_env(env: Any, *, seed: int | None = None, render: bool = False, **settings: Any) -> Environment:
    """A `dm_env.Environment` from an id, code, a factory, or a Gymnasium or dm_env object, which it wraps.

    `settings` are `env_kwargs`, `max_episode_steps`, `action_mask` and the `atari_*` ones. With `render`, an
    Atari game draws its full colour screen instead of its observation, at twice the cost.
    """
    for name in settings.keys() - _SETTINGS:
        raise unknown("environment setting", name, _SETTINGS)
    source = EnvSource.create(env, EnvConfig.pick(settings), AtariConfig.pick(settings))
    return source.single(seed=seed, role="actor", render=render, share=True)


def make_environment_spec(env: Any) -> EnvironmentSpec:
    """The `observations`, `actions`, `rewards` and `discounts` of a dm_env or Gymnasium environment."""
    return (env if isinstance(env, Environment) else make_env(env)).spec
