"""The deployed policy in tensors: the evaluator's best mixture, with the novelty that its networks read."""

import torch
from torch import Tensor

from greenroom.agents.agent57.config import Agent57Config
from greenroom.agents.agent57.curiosity import DISTANCE, modulator, note_distances
from greenroom.agents.agent57.episodic import episodic_reward
from greenroom.agents.agent57.networks import INTRINSIC_REWARD, MIXTURE, STATISTICS, Agent57Network
from greenroom.agents.exportable import ExportableSequence, Row, State
from greenroom.core.nest import Nest


class ExportableAgent57(ExportableSequence):
    def __init__(self, network: Agent57Network, config: Agent57Config) -> None:
        super().__init__(network.values)
        self.whole, self._config, self._mixture = network, config, int(network.evaluator.get_buffer(MIXTURE))

    def initial_state(self) -> State:
        config, state = self._config, super().initial_state() | {STATISTICS: self.whole.statistics[None]}
        if config.episodic_novelty:
            state["embeddings"] = torch.zeros(1, config.episodic_capacity, config.embedding_size)
            state["stored"] = torch.zeros(1, dtype=torch.int64)
        return state

    def forward(self, row: Row, state: State) -> tuple[Tensor, State]:
        encoded = self.network.inputs.forward(row.observation)
        reward, remembered = self._novelty(encoded, row.first, state)
        mixture = torch.full_like(row.previous_action, self._mixture)
        context = self.network.context({INTRINSIC_REWARD: reward[:, None], MIXTURE: mixture[:, None]})
        q, memory = self.step(encoded, context, row, state)
        return self.whole.values.combine(q, mixture), memory | remembered

    def _novelty(self, encoded: Nest, first: Tensor, state: State) -> tuple[Tensor, State]:
        """As `Curiosity.reward`, with masks in place of its selections, and a search of the whole memory."""
        config, statistics = self._config, state[STATISTICS].clone()
        alpha = torch.ones_like(statistics[:, 0])
        if config.lifelong_novelty:
            alpha = modulator(statistics, self.whole.distillation_error(encoded), torch).clip(1.0, config.max_modulator)
            alpha, statistics = alpha.masked_fill(first, 1), torch.where(first[:, None], state[STATISTICS], statistics)
        if not config.episodic_novelty:
            return alpha - 1, {STATISTICS: statistics}
        capacity, embedding = config.episodic_capacity, self.whole.embedding(encoded)[:, None]  # [B, 1, E]
        slots, stored = torch.arange(capacity), state["stored"][:, None]
        distances = (state["embeddings"] - embedding).square().sum(2).masked_fill(slots >= stored, torch.inf)
        nearest = distances.topk(min(config.num_neighbours, capacity), largest=False).values
        note_distances(statistics, nearest, torch)
        reward = episodic_reward(nearest, statistics[:, DISTANCE], config, torch) * alpha
        embeddings = torch.where((slots == stored % capacity)[..., None], embedding, state["embeddings"])
        return reward.masked_fill(first, 0), {
            STATISTICS: statistics,
            "embeddings": embeddings,
            "stored": stored[:, 0] + 1,
        }
