"""Acts on the recurrent network's values."""

from typing import Any

import numpy as np
from torch import Tensor

from greenroom.agents.exploration import Explorer
from greenroom.agents.recurrent import SequencePolicy
from greenroom.core.protocols import PolicyState
from greenroom.core.rows import Extras, Rows
from greenroom.networks.sequence import SequenceNetwork


class R2D2Policy(SequencePolicy):
    def __init__(self, network: SequenceNetwork, explorer: Explorer) -> None:
        super().__init__(network)
        self._explorer, self.metrics = explorer, explorer.metrics

    def initial_memory(self, num_streams: int) -> dict[str, Any]:
        return super().initial_memory(num_streams) | self._explorer.initial_memory(num_streams)

    def _choose(self, state: PolicyState, rows: Rows, output: Tensor) -> tuple[np.ndarray, Extras]:
        return self._explorer.choose(state, rows, output.numpy(force=True)), {}
