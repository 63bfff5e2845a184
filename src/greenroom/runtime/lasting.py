"""Hands the part of a policy's memory that outlives its episodes from one set of collectors to the next."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from greenroom.core.protocols import LASTING

Lasting = dict[str, np.ndarray]  # indexed by stream


def inherit(shares: Mapping[int, Lasting], index: int, streams: int) -> Lasting:
    """For collector `index`. Where the run has more environments than before, the new ones copy older ones."""
    if index in shares and all(len(array) == streams for array in shares[index].values()):
        return {name: array.copy() for name, array in shares[index].items()}
    ordered, own = [shares[each] for each in sorted(shares)], range(index * streams, (index + 1) * streams)
    return {name: np.concatenate([each[name] for each in ordered]).take(own, 0, mode="wrap") for name in ordered[0]}


def shares_in(collector: Mapping[str, Any]) -> dict[int, Lasting]:
    """By collector, from that part of a checkpoint, whichever runner wrote it."""
    memory = collector.get("memory", {})
    return {0: memory[LASTING]} if LASTING in memory else collector.get(LASTING, {})
