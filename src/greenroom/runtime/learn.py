"""Joins one learner to one replay."""

import math
from typing import Any

import numpy as np
import torch

from greenroom.core.protocols import Learner, Record, Update
from greenroom.core.rows import Batch
from greenroom.replay import Replay
from greenroom.runtime.feed import Feed


class Learning:
    def __init__(self, name: str, learner: Learner, replay: Replay, device: torch.device, prefetch: bool) -> None:
        self.name, self.learner, self.replay = name, learner, replay
        self.round_size = learner.batch_size * learner.updates_per_round
        self.feed = Feed(replay, self.round_size, device, prefetch=prefetch)
        self.updates = 0
        self._sums: dict[str, torch.Tensor] = {}
        self._rounds = 0

    def catch_up(self) -> None:
        """Makes every round of updates that the data has earned since the first call."""
        limiter = self.replay.limiter
        limiter.join(self.name)
        while self.replay.num_items and limiter.batches_due(self.name, self.round_size):
            waiting = self.replay.num_items
            with self.feed.next() as (ids, batch), torch.enable_grad():
                update = self.learner.update(batch)
            if self.replay.is_queue:
                update.metrics["queue_depth"] = torch.tensor(waiting)
            limiter.record_sample(self.name, self.round_size)
            self._note(update, ids, batch)

    @property
    def pretraining(self) -> bool:
        return self.updates < self.learner.pretrain_updates

    def pretrain(self) -> None:
        """One round on demonstrations alone. The limiter hears nothing of it."""
        learner = self.learner
        ids, batch = self.feed.now(min(self.round_size, (learner.pretrain_updates - self.updates) * learner.batch_size))
        with torch.enable_grad():
            self._note(learner.update(batch), ids, batch)

    def _note(self, update: Update, ids: np.ndarray, batch: Batch) -> None:
        if update.priorities is not None and batch.probability is not None:
            self.replay.update_priorities(ids, update.priorities.cpu().numpy())
        self.updates += len(ids) // self.learner.batch_size
        self._sums = {name: value + self._sums.get(name, 0.0) for name, value in update.metrics.items()}
        self._rounds += 1

    def steps_before_first_update(self, num_streams: int) -> tuple[int, int]:
        """If every window were complete at once, and at most. Episodes that end publish their items sooner."""
        limiter, windows = self.replay.limiter, self.replay.windows
        earning = math.ceil(self.round_size / limiter.samples_per_insert) * (windows.period or 1)
        return limiter.min_size + earning, limiter.min_size + earning + windows.steps * num_streams

    def take_metrics(self) -> Record:
        """Means since the last call, and the state of replay."""
        means = {name: total.item() / self._rounds for name, total in self._sums.items()}
        self._sums, self._rounds = {}, 0
        limiter = self.replay.limiter
        counts = {"replay_size": self.replay.size, "replay_bytes": self.replay.nbytes}
        counts |= {"inserts": limiter.inserts, "samples": limiter.samples}
        ratio = {"samples_per_insert": limiter.samples / max(1, limiter.earning_inserts)}
        return {"updates": self.updates} | means | counts | ({} if self.replay.is_queue else ratio)

    def state_dict(self) -> dict[str, Any]:
        metrics = {"sums": self._sums, "rounds": self._rounds}
        return {"learner": self.learner.state_dict(), "updates": self.updates} | metrics

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.learner.load_state_dict(state["learner"])
        self.updates, self._sums, self._rounds = state["updates"], state["sums"], state["rounds"]
