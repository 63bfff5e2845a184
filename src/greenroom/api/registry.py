"""Finds an agent by its name, its config, or the user's code."""

from typing import Any

from greenroom.agents.agent57.agent import Agent57Agent
from greenroom.agents.amago.agent import AMAGOAgent
from greenroom.agents.definition import Agent
from greenroom.agents.dmpo.agent import DMPOAgent
from greenroom.agents.dqn.agent import DQNAgent
from greenroom.agents.impala.agent import IMPALAAgent
from greenroom.agents.r2d2.agent import R2D2Agent
from greenroom.core import code
from greenroom.core.errors import InputError, unknown
from greenroom.core.protocols import require_methods

BUILT_IN: dict[str, type[Agent]] = {
    agent.name: agent for agent in (DQNAgent, R2D2Agent, IMPALAAgent, DMPOAgent, Agent57Agent, AMAGOAgent)
}


def find_agent(agent: Any) -> type[Agent]:
    if isinstance(agent, str) and not code.is_code(agent):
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
    return found


def saved_name(agent: Any) -> str:
    """What finds the same agent in a later process."""
    found = find_agent(agent)
    return found.name if found in BUILT_IN.values() else code.name_of(agent)
