"""Reads from a scheduler's variables which nodes a job has, and which roles each is for."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

from greenroom.core.errors import InputError

VERTEX_POOLS = ("learner", "actor", "replay", "evaluator")  # in the order of Vertex AI's worker pools
_VERTEX_PORT = 2222


@dataclass(frozen=True)
class Layout:
    """Node 0 is the head: it runs the command, and so holds the run folder."""

    head: str
    port: int  # on which the head tells the others where Ray is, and when the job is over
    pools: tuple[str, ...]  # by node
    rank: int

    @property
    def roles(self) -> list[str]:
        """This node's. The head takes in an evaluator that has no pool, and replay follows the learner."""
        return [self.pools[self.rank]] + ["evaluator"] * (self.rank == 0 and "evaluator" not in self.pools)


def read(variables: Mapping[str, str], *, port: int | None = None, own_replay_node: bool = False) -> Layout:
    if "CLUSTER_SPEC" in variables:
        return _from_vertex(variables["CLUSTER_SPEC"], port)
    if "SLURM_JOB_ID" in variables:
        return _from_slurm(variables, port, own_replay_node)
    raise InputError("Neither CLUSTER_SPEC nor SLURM_JOB_ID is set, so this is no node of a Vertex AI or Slurm job.")


def _from_vertex(text: str, port: int | None) -> Layout:
    try:
        spec = json.loads(text)
        task = (spec["task"]["type"], int(spec["task"]["index"]))
        pools = {f"workerpool{number}": role for number, role in enumerate(VERTEX_POOLS)}
        nodes = [(pool, index) for pool in pools for index, _ in enumerate(spec["cluster"].get(pool) or ())]
        [head] = spec["cluster"]["workerpool0"]
        host, _, own_port = head.partition(":")
        return Layout(host, port or int(own_port or _VERTEX_PORT), tuple(pools[p] for p, _ in nodes), nodes.index(task))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"Cannot use CLUSTER_SPEC ({type(error).__name__}: {error}). It must be JSON with one host in workerpool0, "
            'and a task that is in a pool, as in {"cluster": {"workerpool0": ["a:2222"], "workerpool1": ["b:2222"]}, '
            '"task": {"type": "workerpool1", "index": 0}}.'
        ) from None


def first_host(node_list: str) -> str:
    """Of a list such as "gpu[07-09,12],cpu3"."""
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", node_list).partition(",")[0]


def _from_slurm(variables: Mapping[str, str], port: int | None, own_replay_node: bool) -> Layout:
    try:
        count, rank = int(variables["SLURM_JOB_NUM_NODES"]), int(variables["SLURM_NODEID"])
        head, job = first_host(variables["SLURM_JOB_NODELIST"]), int(variables["SLURM_JOB_ID"])
    except (KeyError, ValueError) as error:
        raise InputError(f"Cannot read Slurm's variables ({error}). Start this with srun, once on each node.") from None
    pools = ("learner", *["replay"] * own_replay_node, *["actor"] * count)[:count]
    return Layout(head, port or 20_000 + job % 10_000, pools, rank)  # jobs that share a host get different ports
