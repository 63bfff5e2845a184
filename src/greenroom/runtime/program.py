"""A collector, named replays and named learners, wired together: all that a checkpoint must hold."""

import logging
from dataclasses import dataclass
from typing import Any

from greenroom.core import seeding
from greenroom.core.protocols import Record
from greenroom.replay import MixedReplay, Replay
from greenroom.runs.checkpoints import REPLAY
from greenroom.runtime.collect import Collector
from greenroom.runtime.learn import Learning

log = logging.getLogger("greenroom")


@dataclass(frozen=True)
class Program:
    collector: Collector
    replays: dict[str, Replay]
    learnings: dict[str, Learning]

    @property
    def updates(self) -> int:
        return sum(learning.updates for learning in self.learnings.values())

    def learn(self) -> None:
        for learning in self.learnings.values():
            learning.catch_up()

    def pretraining(self) -> list[Learning]:
        return [learning for learning in self.learnings.values() if learning.pretraining]

    def _mixed(self) -> dict[str, MixedReplay]:
        return {name: replay for name, replay in self.replays.items() if isinstance(replay, MixedReplay)}

    def take_metrics(self) -> Record:
        """With several learners, each one's columns carry its name."""
        return {
            f"{name}/{column}" if len(self.learnings) > 1 else column: value
            for name, learning in self.learnings.items()
            for column, value in learning.take_metrics().items()
        }

    def parts(self, *, with_replay: bool) -> dict[str, Any]:
        parts = {
            "collector": self.collector.state_dict(),
            "learners": {name: learning.state_dict() for name, learning in self.learnings.items()},
            "generators": seeding.global_state(),
        }
        if mixed := self._mixed():  # in every checkpoint, so that a run never needs their source again
            parts["demonstrations"] = {name: replay.demonstrations_state() for name, replay in mixed.items()}
        if with_replay:
            parts[REPLAY] = {
                "replays": {name: replay.state_dict() for name, replay in self.replays.items()},
                "feeds": {name: learning.feed.state_dict() for name, learning in self.learnings.items()},
            }
        return parts

    def load_parts(self, parts: dict[str, Any]) -> None:
        for name, learning in self.learnings.items():
            learning.load_state_dict(parts["learners"][name])
        for name, mixed in self._mixed().items():
            mixed.load_demonstrations(parts["demonstrations"][name])
        if saved := parts.get(REPLAY):
            for name, replay in self.replays.items():
                replay.load_state_dict(saved["replays"][name])
            for name, learning in self.learnings.items():
                learning.feed.load_state_dict(saved["feeds"][name])
        else:
            log.warning("This checkpoint holds no replay, so replay starts empty and warms up again.")
        if not self.collector.load_state_dict(parts["collector"], continue_episodes=bool(saved)):
            log.info("The episodes that were under way end as truncations, and new ones begin.")
            for replay in self.replays.values():
                replay.cut()
        seeding.restore_globals(parts["generators"])
