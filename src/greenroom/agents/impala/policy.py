"""Samples actions from the network's logits, and records how likely each was."""

import numpy as np
from torch import Tensor

from greenroom.agents.exportable import ExportableSequence, Row, State
from greenroom.agents.recurrent import SequencePolicy
from greenroom.core.protocols import PolicyState, Record
from greenroom.core.rows import Extras, Rows
from greenroom.losses.policy import log_policy
from greenroom.networks.inputs import to_tensors
from greenroom.networks.sequence import SequenceNetwork

LOG_MU = "log_mu"  # for every action, because a driver may execute another than the one chosen
ENV_STEPS = "env_steps"  # the run's count when the action was chosen


def _gumbel(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return rng.gumbel(size=shape)


class IMPALAPolicy(SequencePolicy):
    def __init__(self, network: SequenceNetwork, *, sample: bool) -> None:
        super().__init__(network)
        self._sample = sample

    def _choose(self, state: PolicyState, rows: Rows, output: Tensor) -> tuple[np.ndarray, Extras]:
        log_mu = log_policy(output[:, :-1], to_tensors(rows.legal, output.device)).numpy(force=True)
        scores = log_mu + _gumbel(state.rng, log_mu.shape) if self._sample else log_mu
        if rows.legal is not None:
            scores = np.where(rows.legal, scores, -np.inf)
        return scores.argmax(1), {LOG_MU: log_mu, ENV_STEPS: np.full(len(log_mu), state.env_steps)}

    def metrics(self, state: PolicyState, stream: int | None) -> Record:
        return {}


class ExportableIMPALA(ExportableSequence):
    def __init__(self, network: SequenceNetwork, *, sample: bool) -> None:
        super().__init__(network)
        self.draw_noise = _gumbel if sample else None

    def forward(self, row: Row, state: State) -> tuple[Tensor, State]:
        output, state = super().forward(row, state)
        log_mu = log_policy(output[:, :-1], row.legal)
        return log_mu if row.noise is None else log_mu + row.noise, state
