"""Greenroom: actor-learner reinforcement learning in PyTorch.

Names are imported when first used, so that `greenroom --help` and environment workers never load torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from greenroom.agents.agent57.config import Agent57Config
    from greenroom.agents.agent57.loss import Traces
    from greenroom.agents.amago.config import AMAGOConfig
    from greenroom.agents.dmpo.config import DMPOConfig
    from greenroom.agents.dmpo.loss import Candidates
    from greenroom.agents.dqn.config import DQNConfig
    from greenroom.agents.dqn.loss import Transitions
    from greenroom.agents.impala.config import IMPALAConfig
    from greenroom.agents.impala.loss import Unrolls
    from greenroom.agents.r2d2.config import R2D2Config
    from greenroom.agents.r2d2.loss import Sequences
    from greenroom.api.actors import AMAGO, DMPO, DQN, IMPALA, R2D2, Agent57
    from greenroom.api.attaching import attach
    from greenroom.api.counter import Counter
    from greenroom.api.distributed import DistributedProgram
    from greenroom.api.environments import make_env, make_environment_spec
    from greenroom.api.evaluation import EvalResult, evaluate
    from greenroom.api.exporting import export
    from greenroom.api.loop import EnvironmentLoop
    from greenroom.api.policy import TrainedPolicy, load_policy
    from greenroom.api.recording import record, record_episodes
    from greenroom.api.reporting import report
    from greenroom.api.run import TrainResult
    from greenroom.api.savers import Checkpointer, Snapshotter
    from greenroom.api.storage import delete_replay
    from greenroom.api.training import resume, train
    from greenroom.core.errors import InputError, RunError
    from greenroom.core.protocols import Actor, Logger, Observer
    from greenroom.core.specs import EnvironmentSpec
    from greenroom.population.config import PopulationConfig
    from greenroom.runs.episode_files import Episode, load_episodes, save_episodes
    from greenroom.runs.loggers import CSVLogger, InMemoryLogger, TensorBoardLogger, TerminalLogger
    from greenroom.runs.trackers import MLflowLogger, WandbLogger

_MODULES = {
    "agents.agent57.config": ("Agent57Config",),
    "agents.agent57.loss": ("Traces",),
    "agents.amago.config": ("AMAGOConfig",),
    "agents.dmpo.config": ("DMPOConfig",),
    "agents.dmpo.loss": ("Candidates",),
    "agents.dqn.config": ("DQNConfig",),
    "agents.dqn.loss": ("Transitions",),
    "agents.impala.config": ("IMPALAConfig",),
    "agents.impala.loss": ("Unrolls",),
    "agents.r2d2.config": ("R2D2Config",),
    "agents.r2d2.loss": ("Sequences",),
    "api.actors": ("AMAGO", "DMPO", "DQN", "IMPALA", "R2D2", "Agent57"),
    "api.attaching": ("attach",),
    "api.counter": ("Counter",),
    "api.distributed": ("DistributedProgram",),
    "api.environments": ("make_env", "make_environment_spec"),
    "api.evaluation": ("EvalResult", "evaluate"),
    "api.exporting": ("export",),
    "api.loop": ("EnvironmentLoop",),
    "api.policy": ("TrainedPolicy", "load_policy"),
    "api.recording": ("record", "record_episodes"),
    "api.reporting": ("report",),
    "api.run": ("TrainResult",),
    "api.savers": ("Checkpointer", "Snapshotter"),
    "api.storage": ("delete_replay",),
    "api.training": ("resume", "train"),
    "core.errors": ("InputError", "RunError"),
    "core.protocols": ("Actor", "Logger", "Observer"),
    "core.specs": ("EnvironmentSpec",),
    "population.config": ("PopulationConfig",),
    "runs.episode_files": ("Episode", "load_episodes", "save_episodes"),
    "runs.loggers": ("CSVLogger", "InMemoryLogger", "TensorBoardLogger", "TerminalLogger"),
    "runs.trackers": ("MLflowLogger", "WandbLogger"),
}

__all__ = [
    "AMAGO",
    "DMPO",
    "DQN",
    "IMPALA",
    "R2D2",
    "AMAGOConfig",
    "Actor",
    "Agent57",
    "Agent57Config",
    "CSVLogger",
    "Candidates",
    "Checkpointer",
    "Counter",
    "DMPOConfig",
    "DQNConfig",
    "DistributedProgram",
    "EnvironmentLoop",
    "EnvironmentSpec",
    "Episode",
    "EvalResult",
    "IMPALAConfig",
    "InMemoryLogger",
    "InputError",
    "Logger",
    "MLflowLogger",
    "Observer",
    "PopulationConfig",
    "R2D2Config",
    "RunError",
    "Sequences",
    "Snapshotter",
    "TensorBoardLogger",
    "TerminalLogger",
    "Traces",
    "TrainResult",
    "TrainedPolicy",
    "Transitions",
    "Unrolls",
    "WandbLogger",
    "attach",
    "delete_replay",
    "evaluate",
    "export",
    "load_episodes",
    "load_policy",
    "make_env",
    "make_environment_spec",
    "record",
    "record_episodes",
    "report",
    "resume",
    "save_episodes",
    "train",
]


def __getattr__(name: str) -> Any:
    if name in ("observers", "parts", "testing"):
        return importlib.import_module(f"greenroom.{name}")
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("greenroom")
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"greenroom.{module}"), name)
    raise AttributeError(f"module 'greenroom' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "observers", "parts", "testing"]
