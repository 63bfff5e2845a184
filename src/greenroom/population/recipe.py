"""What sets one member apart from the others."""

from dataclasses import dataclass
from typing import Any

STEP_FRAMES = 4  # pool files count emulator frames, whatever the environment


@dataclass(frozen=True, kw_only=True)
class Recipe:
    settings: dict[str, Any]  # the agent's, where they differ from those that the pool has in common
    family: str = "agent_deep"  # only a label
    id: int  # a copy gets a new one
    parent_id: int | None = None

    def label(self, values: dict[str, Any]) -> str:
        """`values` are all the member's settings."""
        filters, widths = ((values.get(name) or [0])[0] for name in ("conv_filters", "hidden_sizes"))
        decay = f"-edecay{values['epsilon_decay_steps'] * STEP_FRAMES}" if "epsilon_decay_steps" in values else ""
        parent = self.id if self.parent_id is None else self.parent_id
        return (
            f"{self.family}_conv{filters}_fc{widths}-{self.id}-{parent}-lr{values.get('learning_rate', 0):.3g}{decay}"
        )
