"""Gathers a run's settings from preset, file and arguments, or from the run that is resumed."""

import dataclasses
import json
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from greenroom.agents.definition import Agent
from greenroom.api.registry import find_agent, saved_name
from greenroom.core import code
from greenroom.core.errors import InputError, unknown
from greenroom.core.settings import AUTO, Settings
from greenroom.envs.config import AtariConfig, EnvConfig
from greenroom.runs import config_file, episode_files
from greenroom.runtime.config import DeviceConfig, RunConfig

log = logging.getLogger("greenroom")

ENVIRONMENTS = ("env", "eval_env")
PLUG_INS = ("observers", "loggers", "evaluators")  # each a list
DEMONSTRATIONS = "demonstrations"


def setting_classes(agent: type[Agent]) -> list[type[Settings]]:
    return [RunConfig, EnvConfig, AtariConfig, DeviceConfig, agent.config_type]


def is_auto(value: Any) -> bool:
    return value is AUTO or (isinstance(value, str) and value == "auto")


def with_preset(agent: type[Agent], preset: str | None, values: Mapping[str, Any]) -> dict[str, Any]:
    if preset is not None and preset not in agent.presets:
        raise unknown(f"{agent.name} preset", preset, agent.presets)
    return {**({} if preset is None else agent.presets[preset]), **values}


def layered(config: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments on top of a TOML file or a config object."""
    if isinstance(config, Settings):
        return config.given() | dict(arguments)
    if config is not None and not isinstance(config, str | os.PathLike):
        raise InputError(f"config must be a TOML file or a config such as DQNConfig, not {type(config).__name__}.")
    return ({} if config is None else config_file.read(Path(config))) | dict(arguments)


@dataclass(frozen=True)
class Plan:
    """Valid settings, of which some are still to be chosen, and the user's code as objects or names."""

    agent: type[Agent]
    agent_name: str
    values: dict[str, Any]
    code: dict[str, Any]

    @classmethod
    def create(cls, agent: Any, given: Mapping[str, Any], *, apply_preset: bool = True) -> "Plan":
        agent_type, given = find_agent(agent), dict(given)
        name = saved_name(agent)
        if (named := given.pop("agent", name)) not in (name, code.UNNAMED):
            raise InputError(f"These settings are for the agent {named}, not {name}.")
        code_names = (*ENVIRONMENTS, *PLUG_INS, DEMONSTRATIONS, *agent_type.code_settings)
        known = [*code_names, *(each for part in setting_classes(agent_type) for each in part.names())]
        for key in given.keys() - known:
            raise unknown("setting", key, known)
        user_code = {key: given[key] for key in code_names if not _is_absent(given.get(key))}
        for key in user_code.keys() & PLUG_INS:
            user_code[key] = list(each) if isinstance(each := user_code[key], list | tuple) else [each]
        if isinstance(path := user_code.get(DEMONSTRATIONS), str | os.PathLike) and not _is_unnamed(path):
            user_code[DEMONSTRATIONS] = str(episode_files.locate(path))
        if "env" not in user_code:
            raise InputError("No environment was given. Name one, as in --env CartPole-v1.")
        if isinstance(given.get("init_from"), str | os.PathLike) and given["init_from"] not in (
            "none",
            "auto",
        ):
            given["init_from"] = os.path.abspath(given["init_from"])
        if not is_auto(given.get("env_kwargs", AUTO)):
            given["env_kwargs"] = _plain_kwargs(given["env_kwargs"])
        if apply_preset:
            given = with_preset(agent_type, RunConfig.pick(given).preset, given)
        values = {k: v for part in setting_classes(agent_type) for k, v in part.pick(given).given().items()}
        return cls(agent_type, name, values, _without_unnamed(user_code))

    @classmethod
    def for_resume(cls, saved: Mapping[str, Any], changes: Mapping[str, Any], retune: list[str]) -> "Plan":
        """The saved values stay, except those in `changes` and those that are to be tuned again."""
        given = {name: value for name, value in saved.items() if name not in retune}
        given |= {name: value for name, value in changes.items() if not is_auto(value) and name != "agent"}
        agent = changes.get("agent", saved.get("agent"))
        if agent in (None, code.UNNAMED):
            raise InputError("This run's config.toml names no agent that can be imported. Pass agent= again.")
        return cls.create(agent, given, apply_preset=False)

    def code_names(self) -> dict[str, Any]:
        return {
            key: [code.name_of(each) for each in value] if key in PLUG_INS else code.name_of(value)
            for key, value in self.code.items()
        }

    def parts(self) -> dict[str, Any]:
        """The user's replacements for parts of the agent, imported."""
        return {key: code.resolve(self.code[key]) for key in self.agent.code_settings if key in self.code}

    def require_resumable(self, before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
        """Refuses a change that would make the saved networks or replay mean something else."""
        fields = [field for part in setting_classes(self.agent) for field in dataclasses.fields(part)]
        fixed = [field.name for field in fields if field.metadata.get("fixed")]
        names = (before["env"], after["env"])
        if not all(name == code.UNNAMED or code.is_code(name) for name in names):  # code may have moved
            fixed.insert(0, "env")
        shown = (before.get(DEMONSTRATIONS), after.get(DEMONSTRATIONS))
        if shown[0] != shown[1] and (None in shown or code.UNNAMED not in shown):
            before, after = ({**each, DEMONSTRATIONS: each.get(DEMONSTRATIONS)} for each in (before, after))
            fixed.insert(0, DEMONSTRATIONS)
        for name in fixed:
            if name in before and name in after and before[name] != after[name]:
                raise InputError(
                    f"{name} cannot change when a run resumes: it is {before[name]!r}, not {after[name]!r}. Start "
                    "a new run instead, with --init-from to keep the weights."
                )


def _is_absent(value: Any) -> bool:
    return value is None or is_auto(value) or (isinstance(value, str) and value == "none")


def _plain_kwargs(kwargs: Any) -> Any:
    """As a later process will read them back, so that a resumed run builds the same environment."""
    try:
        return json.loads(kwargs if isinstance(kwargs, str) else json.dumps(kwargs))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"env_kwargs must be plain values that can be saved ({error}). For others, pass a factory as env."
        ) from None


def _without_unnamed(user_code: dict[str, Any]) -> dict[str, Any]:
    """A saved config marks the objects that it could not name. A run can do without plug-ins, but no more."""
    for key, value in user_code.items():
        if key in PLUG_INS:
            user_code[key] = [each for each in value if not _is_unnamed(each)]
            if len(user_code[key]) < len(value):
                log.warning("Going on without the %s that were Python objects. To keep them, pass them again.", key)
        elif key != DEMONSTRATIONS:  # checkpoints hold those
            require_named(key, value)
    return user_code


def require_named(key: str, value: Any) -> Any:
    if _is_unnamed(value):
        raise InputError(
            f"This run's {key} was a Python object, which is not saved. Give it again, as {key}= in Python or with "
            f"--{key.replace('_', '-')}."
        )
    return value


def _is_unnamed(value: Any) -> bool:
    return isinstance(value, str) and value == code.UNNAMED
