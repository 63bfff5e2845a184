"""Acts on the network's values."""

import numpy as np
import torch

from greenroom.agents.dqn.networks import QNetwork
from greenroom.agents.exploration import Explorer
from greenroom.agents.exportable import Row, State
from greenroom.core.protocols import PolicyState
from greenroom.core.rows import Extras, Rows
from greenroom.networks.inputs import to_tensors
from greenroom.networks.noisy import set_noise


class DQNPolicy:
    reads_reward = False

    def __init__(self, network: QNetwork, explorer: Explorer, *, noisy: bool) -> None:
        self._network, self._explorer, self._noisy = network, explorer, noisy
        self.initial_memory, self.metrics = explorer.initial_memory, explorer.metrics

    def act(self, state: PolicyState, rows: Rows) -> tuple[np.ndarray, Extras]:
        network = self._network
        set_noise(network.noisy_layers, state.rng if self._noisy else None)
        with torch.inference_mode():
            encoded = network.inputs.forward(to_tensors(rows.observation, network.device))
            q = network.values(network.forward(encoded)).numpy(force=True)
        return self._explorer.choose(state, rows, q), {}


class ExportableDQN(torch.nn.Module):
    def __init__(self, network: QNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, row: Row, state: State) -> tuple[torch.Tensor, State]:
        network = self.network
        return network.values(network.forward(network.inputs.forward(row.observation))), state
