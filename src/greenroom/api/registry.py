"""Finds an agent by its name, its config, or the user's code, and checks that the user's is whole."""

import inspect
from collections.abc import Iterable
from typing import Any, cast

import torch

from greenroom.agents.agent57.agent import Agent57Agent
from greenroom.agents.amago.agent import AMAGOAgent
from greenroom.agents.definition import Agent, Compute
from greenroom.agents.dmpo.agent import DMPOAgent
from greenroom.agents.dqn.agent import DQNAgent
from greenroom.agents.impala.agent import IMPALAAgent
from greenroom.agents.r2d2.agent import R2D2Agent
from greenroom.core import code, seeding
from greenroom.core.errors import InputError, unknown
from greenroom.core.protocols import Learner, Policy, require_methods
from greenroom.core.settings import Settings
from greenroom.replay import ReplayDesign

BUILT_IN: dict[str, type[Agent]] = {
    agent.name: agent for agent in (DQNAgent, R2D2Agent, IMPALAAgent, DMPOAgent, Agent57Agent, AMAGOAgent)
}


def find_agent(agent: Any) -> type[Agent]:
    if isinstance(agent, str) and not code.is_code(agent):
        if agent.endswith(".py"):
            raise InputError(f"Name the agent's class too, as in {agent}:MyAgent.")
        if agent not in BUILT_IN:
            raise unknown("agent", agent, {*BUILT_IN, "population"} - {agent})
        return BUILT_IN[agent]
    for built_in in BUILT_IN.values():
        if isinstance(agent, built_in.config_type):
            return built_in
    found = code.resolve(agent)
    if not isinstance(found, type):
        raise InputError(f"{agent!r} is not an agent's name, config or class. Try {', '.join(BUILT_IN)}.")
    require_methods(found, Agent)
    _require_attributes(found, ("name", "config_type", "presets", "code_settings", "default_num_envs"))
    config = cast(type[Agent], found).config_type
    is_settings = isinstance(config, type) and issubclass(config, Settings)
    if not is_settings or inspect.get_annotations(config).keys() - config.__dataclass_fields__.keys():
        raise InputError(
            f"{found.__name__}.config_type must be a subclass of greenroom.parts.Settings, under "
            "@dataclass(frozen=True, kw_only=True)."
        )
    return found


def _require_attributes(value: Any, names: Iterable[str]) -> None:
    if missing := [name for name in names if not hasattr(value, name)]:
        owner = getattr(value, "__name__", type(value).__name__)
        raise InputError(f"{owner} lacks the attribute{'s' * (len(missing) > 1)} {', '.join(missing)}.")


def _require_result(agent: Agent, method: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise InputError(f"{type(agent).__name__}.{method} must return a {kind.__name__}, not {type(value).__name__}.")


def check_parts(agent: Agent) -> None:
    """Builds each part of a user's agent once, so that a gap shows now, and not later in some other process."""
    if type(agent) in BUILT_IN.values():
        return
    _require_attributes(agent, ("spec", "config"))
    _require_result(agent, "replay_design", agent.replay_design(), ReplayDesign)
    compute = Compute(device=torch.device("cpu"))
    with seeding.isolated(0):
        _require_result(agent, "make_network", network := agent.make_network(compute), torch.nn.Module)
        parts = {Policy: agent.make_policy(network, "train"), Learner: agent.make_learner(network, compute, 0)}
    for protocol, part in parts.items():
        require_methods(part, protocol)
        _require_attributes(part, protocol.__annotations__)


def saved_name(agent: Any) -> str:
    """What finds the same agent in a later process."""
    found = find_agent(agent)
    return found.name if found in BUILT_IN.values() else code.name_of(agent)
