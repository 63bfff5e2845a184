"""Gymnasium's registry, by the ids that users write."""

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec


def registered(env_id: str) -> EnvSpec | None:
    """Gymnasium's entry. As in `gym.make`, an id without a version means the newest."""
    name = env_id.rpartition(":")[2]
    versions = [spec for key, spec in gym.registry.items() if key.rpartition("-v")[0] == name]
    return gym.registry.get(name) or max(versions, key=lambda spec: spec.version or 0, default=None)
