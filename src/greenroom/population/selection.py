"""The rules by which ABPS picks the member that acts (Liu et al. 2020)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from greenroom.agents.exploration import linear

if TYPE_CHECKING:
    from greenroom.population.config import PopulationConfig

_BANDIT_WORDS = {"bandit", "greedy", "ucb", "epsilon", "softmax", "discount"}
_ONLINE_ENDINGS = ("", "_ucb", "_variance", "_epsilon")


class Window:
    """The scores of the last rounds. A member that was not scored in a round is absent from it, since 0 is a score."""

    def __init__(self, length: int, discount: float = 1.0) -> None:
        self._length, self._discount = length, discount
        self.rounds: list[dict[str, float]] = []  # newest last

    def add(self, scores: Mapping[str, float]) -> None:
        self.rounds = [*self.rounds, dict(scores)][-self._length :]

    def _weighted(self, name: str) -> list[tuple[float, float]]:
        return [(self._discount**age, each[name]) for age, each in enumerate(reversed(self.rounds)) if name in each]

    def mean(self, name: str) -> float:
        """Infinite for a member that has no score."""
        pulls = self._weighted(name)
        total = sum(weight for weight, _ in pulls)
        return sum(weight * score for weight, score in pulls) / total if total else math.inf

    def upper_bound(self, name: str, coefficient: float) -> float:
        pulls, rounds = sum(w for w, _ in self._weighted(name)), sum(self._discount**age for age in range(len(self)))
        return self.mean(name) + math.sqrt(coefficient * math.log(rounds) / pulls) if pulls else math.inf

    def is_stale(self, name: str, rounds: int = 10) -> bool:
        return not any(name in each for each in self.rounds[-rounds - 1 :])

    def inherit(self, child: str, parent: str) -> None:
        for scores in self.rounds:
            scores.pop(child, None)
            scores |= {child: scores[parent]} if parent in scores else {}

    def __len__(self) -> int:
        return len(self.rounds)


def softmax(values: Sequence[float]) -> np.ndarray:
    """Infinite values share all the probability."""
    array = np.array(values, float)
    weights = np.isposinf(array) if np.isposinf(array).any() else np.exp(array - array.max())
    return weights / weights.sum()


@dataclass(frozen=True)
class Rule:
    kind: Literal["default", "random", "bandit", "online"]
    words: frozenset[str] = frozenset()
    member: str | None = None

    @classmethod
    def parse(cls, name: str) -> "Rule":
        words = frozenset(name.replace("discounted", "discount").split("_"))
        if name.startswith("default_"):
            return cls("default", member=name.removeprefix("default_"))
        if name == "random":
            return cls("random")
        if name in ["best_online" + ending for ending in _ONLINE_ENDINGS]:
            return cls("online", words)
        if "bandit" in words and words <= _BANDIT_WORDS and not {"epsilon", "softmax"} <= words:
            return cls("bandit", words)
        raise ValueError(
            "give random; default_MEMBER; best_online, alone or with _ucb, _variance or _epsilon; or bandit, with any "
            "of _greedy, _ucb, _discount, and _epsilon or _softmax"
        )

    def values(
        self, names: Sequence[str], window: Window, trials: Mapping[str, list[float]], config: "PopulationConfig"
    ) -> list[float]:
        """`trials` are each member's fresh returns, for the online rules."""
        if self.kind == "online":
            spread = 1.0 if "variance" in self.words else config.ucb_coeff * ("ucb" in self.words)
            weight = "variance" not in self.words
            return [float(weight * np.mean(trials[name]) + spread * np.std(trials[name])) for name in names]
        if "ucb" in self.words:
            return [window.upper_bound(name, config.bandit_ucb_coeff) for name in names]
        return list(map(window.mean, names))

    def choose(
        self,
        names: Sequence[str],
        window: Window,
        trials: Mapping[str, list[float]],
        config: "PopulationConfig",
        rounds: int,
        rng: np.random.Generator,
    ) -> str:
        """Of equals, the first. While the default member is away, a random one stands in."""
        if self.member in names:
            return str(self.member)
        epsilon = linear(1.0, 0.01, rounds, config.epsilon_decay_selection) * ("epsilon" in self.words)
        if self.kind in ("random", "default") or rng.random() < epsilon:
            return names[int(rng.integers(len(names)))]
        values = self.values(names, window, trials, config)
        return names[int(rng.choice(len(names), p=softmax(values)) if "softmax" in self.words else np.argmax(values))]
