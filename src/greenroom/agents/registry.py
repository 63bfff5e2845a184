"""The list of built-in agents, and how to find any agent from its name, its config or its code.

To add a built-in agent, write its folder and add a line to `_AGENTS`. The command line and the names in `greenroom`
follow from that line. This module imports an agent only when it is asked for, so importing it does not load torch.
"""

import importlib
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from greenroom.core import code
from greenroom.core.errors import InputError, unknown

if TYPE_CHECKING:
    from greenroom.agents.definition import Agent


class _Entry(NamedTuple):
    """A built-in agent. Its folder has its name, `<title>Agent` in `agent.py` and `<title>Config` in `config.py`."""

    title: str  # also the name of its Acme-style actor, as in `gr.DQN`
    loss_input: str | None = None  # as module:Class, what a user's loss function receives
    folder: str | None = None  # if it is a variant of another agent, and lives in that one's


_AGENTS = {
    "dqn": _Entry("DQN", "learner:Transitions"),
    "r2d2": _Entry("R2D2", "learner:Sequences"),
    "impala": _Entry("IMPALA", "learner:Unrolls"),
    "dmpo": _Entry("DMPO", "learner:Candidates"),
    "agent57": _Entry("Agent57", "learner:Traces"),
    "amago": _Entry("AMAGO"),
    "sac": _Entry("SAC", "learner:Proposals"),
    "d4pg": _Entry("D4PG"),
    "td3": _Entry("TD3", folder="d4pg"),
    "ppo": _Entry("PPO", "learner:RolloutSteps"),
    "bc": _Entry("BC"),
    "iql": _Entry("IQL"),
}


class _BuiltInAgents(Mapping[str, "type[Agent]"]):
    """Each built-in agent's class, by its name."""

    def __getitem__(self, name: str) -> "type[Agent]":
        entry = _AGENTS[name]
        return getattr(importlib.import_module(f"greenroom.agents.{entry.folder or name}.agent"), f"{entry.title}Agent")

    def __iter__(self) -> Iterator[str]:
        return iter(_AGENTS)

    def __len__(self) -> int:
        return len(_AGENTS)


BUILT_IN = _BuiltInAgents()

ACTOR_NAMES = {entry.title: name for name, entry in _AGENTS.items()}
"""The agent's name for each Acme-style actor class, as in {"DQN": "dqn"}."""


def public_names() -> dict[str, str]:
    """The names that the built-in agents add to `greenroom`, each with the module that holds it."""
    modules = {}
    for name, entry in _AGENTS.items():
        modules[f"{entry.title}Config"] = f"greenroom.agents.{entry.folder or name}.config"
        if entry.loss_input is not None:
            module, class_name = entry.loss_input.split(":")
            modules[class_name] = f"greenroom.agents.{name}.{module}"
    return modules


def find_agent(agent: Any) -> "type[Agent]":
    """Returns an agent's class.

    Args:
        agent: A built-in agent's name or config, or a user's class, or its `module:Class` or `file.py:Class`.
    """
    if isinstance(agent, str) and not code.is_code(agent):
        if agent.endswith(".py"):
            raise InputError(f"Name the agent's class too, as in {agent}:MyAgent.")
        if agent not in BUILT_IN:
            raise unknown("agent", agent, {*BUILT_IN, "population"} - {agent})
        return BUILT_IN[agent]
    by_config = {built_in.config_type: built_in for built_in in BUILT_IN.values()}
    for config_type in type(agent).__mro__:  # a variant's config inherits from another agent's
        if config_type in by_config:
            return by_config[config_type]
    found = code.resolve(agent)
    if not isinstance(found, type):
        raise InputError(f"{agent!r} is not an agent's name, config or class. Try {', '.join(BUILT_IN)}.")

    from greenroom.agents.checks import check_class  # it loads torch

    check_class(found)
    return found


def is_built_in(agent_type: "type[Agent]") -> bool:
    """Whether this is one of our classes. A user's subclass of one is not."""
    return BUILT_IN.get(agent_type.name) is agent_type


def saved_name(agent: Any) -> str:
    """The text from which `find_agent` finds the same agent in a later process."""
    agent_type = find_agent(agent)
    return agent_type.name if is_built_in(agent_type) else code.name_of(agent)


class OptionalMembers(NamedTuple):
    """The members that an agent may leave out, with the values that then apply.

    Attributes:
        wide: Whether its dense layers are large enough to gain from threads, bfloat16 or a GPU.
        default_storage: Where its replay is kept unless the user says: "memory" or "disk".
        not_in_snapshots: Names, in words, the networks that only its learner has.
        prepare_evaluation: `(network, play, rng) -> columns`, called before each evaluation. It may play unreported
            episodes, and keep what it learns in the weights whose names start with `EVALUATORS`.
        make_exportable: `(network) -> nn.Module`, for exporting a policy that is no `TensorPolicy`.
        enumerates_actions: Whether it is given discrete actions of several factors as one choice among their
            combinations.
        loop_defaults: Settings that it has as an actor in a user's loop, unless a preset or the user says otherwise.
            Such an actor's checkpoints state no settings, so a default that shapes them cannot change there.
    """

    wide: bool = False
    default_storage: str = "memory"
    not_in_snapshots: str | None = None
    prepare_evaluation: Callable[..., dict[str, Any]] | None = None
    make_exportable: Callable[..., Any] | None = None
    enumerates_actions: bool = False
    loop_defaults: Mapping[str, Any] = MappingProxyType({})


def optional_members(agent: "Agent | type[Agent]") -> OptionalMembers:
    """Reads the optional members of an agent, or those that its class already has."""
    present = {name: getattr(agent, name) for name in OptionalMembers._fields if hasattr(agent, name)}
    return OptionalMembers(**present)
