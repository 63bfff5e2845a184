"""Drives one learner."""

import time
from typing import Any

import numpy as np
import torch

from greenroom.core.protocols import Learner, Record
from greenroom.core.rows import Batch
from greenroom.replay import BaseReplay
from greenroom.runtime.feed import Feed


class Trainer:
    """A learner, with the count of its updates and the sums of its metrics."""

    def __init__(self, learner: Learner) -> None:
        self.learner = learner
        self.updates = 0
        self._sums: dict[str, torch.Tensor] = {}
        self._rounds = 0

    def update(self, batch: Batch, queue_depth: int | None = None) -> np.ndarray | None:
        """One round. Returns the items' new priorities, if replay samples by them."""
        with torch.enable_grad():
            metrics, priorities = self.learner.update(batch)
        if queue_depth is not None:
            metrics["queue_depth"] = torch.tensor(queue_depth)
        self.updates += len(batch.valid) // self.learner.batch_size
        sums = self._sums  # a checkpoint's are on the CPU
        self._sums = {k: value + sums[k].to(value.device) if k in sums else value + 0.0 for k, value in metrics.items()}
        self._rounds += 1
        return None if priorities is None or batch.probability is None else priorities.numpy(force=True)

    def take_sums(self) -> tuple[dict[str, float], int]:
        """Of each metric since the last call, and the rounds that they cover.

        A vector gives a column for its mean, and one for each entry.
        """
        sums = {name: total.double().mean().item() for name, total in self._sums.items()}
        for name, total in self._sums.items():
            if total.numel() > 1:
                sums |= {f"{name}/{i}": each for i, each in enumerate(total.tolist())}
        taken = sums, self._rounds
        self._sums, self._rounds = {}, 0
        return taken

    def take_metrics(self) -> Record:
        """Means since the last call."""
        sums, rounds = self.take_sums()
        return {"updates": self.updates} | {name: total / rounds for name, total in sums.items()}

    def state_dict(self) -> dict[str, Any]:
        metrics = {"sums": self._sums, "rounds": self._rounds}
        return {"learner": self.learner.state_dict(), "updates": self.updates} | metrics

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.learner.load_state_dict(state["learner"])
        self.updates, self._sums, self._rounds = state["updates"], state["sums"], state["rounds"]


class Learning(Trainer):
    """One whose replay is in the same process."""

    def __init__(self, name: str, learner: Learner, replay: BaseReplay, device: torch.device, prefetch: bool) -> None:
        super().__init__(learner)
        self.name, self.replay = name, replay
        self.round_size = learner.batch_size * learner.updates_per_round
        self.feed = Feed(replay, self.round_size, device, prefetch=prefetch)
        self.seconds = {"replay": 0.0, "learning": 0.0}

    def catch_up(self) -> None:
        """Makes every round of updates that the data has earned since the first call."""
        replay, limiter = self.replay, self.replay.limiter
        limiter.join(self.name)
        while replay.num_items and limiter.batches_due(self.name, self.round_size):
            queue_depth = replay.num_items if replay.is_queue else None
            began = time.perf_counter()
            with self.feed.next() as (ids, batch):
                fed = time.perf_counter()
                priorities = self.update(batch, queue_depth)
                learning = time.perf_counter() - fed
            limiter.record_sample(self.name, self.round_size)
            self._reprioritize(ids, priorities)
            self.seconds["learning"] += learning
            self.seconds["replay"] += time.perf_counter() - began - learning

    @property
    def pretraining(self) -> bool:
        return self.updates < self.learner.pretrain_updates

    def pretrain(self) -> None:
        """One round on demonstrations alone. The limiter hears nothing of it."""
        learner = self.learner
        ids, batch = self.feed.now(min(self.round_size, (learner.pretrain_updates - self.updates) * learner.batch_size))
        self._reprioritize(ids, self.update(batch))

    def _reprioritize(self, ids: np.ndarray, priorities: np.ndarray | None) -> None:
        if priorities is not None:
            self.replay.update_priorities(ids, priorities)

    def take_metrics(self) -> Record:
        return super().take_metrics() | self.replay.metrics()
