"""Settings of a run with actors. In one process they have no effect."""

from dataclasses import dataclass
from typing import Literal

from greenroom.core.settings import Amounts, Count, Paths, Positive, Settings, Variables, setting


@dataclass(frozen=True, kw_only=True)
class ClusterConfig(Settings):
    block_steps: Count = setting("steps of each of an actor's environments that travel to replay together")
    weights_every: Count = setting("steps of each of an actor's environments between requests for new weights")
    actor_timeout: Positive = setting("seconds of silence after which an actor or the evaluator is replaced")
    max_failures: Count = setting("early failures in a row of one role that end the run")
    replay_node: Literal["learner", "own"] = setting("replay lives beside the learner, or on a node of its own")
    ship: Paths = setting("files and folders that workers need besides the imported code")
    dashboard: bool = setting("serve the dashboard of a private Ray, on loopback")

    learner_resources: Amounts = setting("Ray resources for the learner, as in GPU=1 CPU=4")
    replay_resources: Amounts = setting("for replay, as in memory=3e10")
    actor_resources: Amounts = setting("for each actor")
    evaluator_resources: Amounts = setting("for the evaluator")
    learner_env_vars: Variables = setting("environment variables of the learner")
    replay_env_vars: Variables = setting("of replay")
    actor_env_vars: Variables = setting("of each actor, as in MUJOCO_GL=egl")
    evaluator_env_vars: Variables = setting("of the evaluator")

    def for_budget(self, horizon: int, actors: int, num_envs: int) -> "ClusterConfig":
        """A block is large enough to repay its call, and too small to hold a noticeable part of the run."""
        block = max(1, min(max(20, 100 // num_envs), horizon // (100 * actors * num_envs)))
        config = self.fill(block_steps=block)
        return config.fill(weights_every=config.block_steps, actor_timeout=120, max_failures=3)

    def resources(self, role: str) -> dict[str, float]:
        return dict(self.given().get(f"{role}_resources", {}))

    def env_vars(self, role: str) -> dict[str, str]:
        return dict(self.given().get(f"{role}_env_vars", {}))
