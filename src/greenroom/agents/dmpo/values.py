"""What a critic's outputs mean, and how they are trained: as a distribution over atoms, or as one number."""

import logging
from typing import Any

import torch
from torch import Tensor

from greenroom.agents.dmpo.config import DMPOConfig
from greenroom.core.errors import InputError
from greenroom.core.specs import NO_BOUND, EnvironmentSpec
from greenroom.losses.value import project

log = logging.getLogger("greenroom")

_MARGIN = 0.1  # of the values' range, left free at each end for the tails of their distributions
_GROWTH = 0.5  # of that range, added at an end that the targets have reached
_LONGEST_HORIZON = 1_000  # steps over which a reward is taken to repeat, where the discount is 1


class Scalar:
    def judge(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """From the target critic's outputs [N, B, 1]: each sample's value [N, B], and what to bootstrap from."""
        return outputs[..., 0], outputs[..., 0].mean(0)

    def loss(self, output: Tensor, reward: Tensor, discount: Tensor, following: Tensor) -> tuple[Tensor, Tensor]:
        """Each item's loss [B], and its target."""
        target = reward + discount * following
        return 0.5 * (target - output[:, 0]).square(), target

    def expectation(self, output: Tensor) -> Tensor:
        return output[..., 0]

    def metrics(self, target: Tensor) -> dict[str, Tensor]:
        return {}

    def review(self, reward: Tensor, discount: Tensor) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class Categorical:
    """Unless the settings fix them, the atoms start around the values that the rewards allow, and spread as needed.

    Moving them stretches all values alike, so it changes no state's order of actions.
    """

    def __init__(self, config: DMPOConfig, spec: EnvironmentSpec, device: torch.device) -> None:
        self._fixed = config.min_value is not None
        self._least_fading = config.n_step / _LONGEST_HORIZON
        self._range: tuple[float, float] | None = None  # of the values; the atoms reach a margin further
        # Lowest and highest so far: the value of repeating an item for ever, and the mean of a target.
        self._possible, self._reached = torch.zeros(2, device=device), torch.zeros(2, device=device)
        self.atoms, self._warned = torch.zeros(config.num_atoms, device=device), False
        low, high = (float(getattr(spec.rewards, end, torch.inf)) for end in ("minimum", "maximum"))
        if config.min_value is not None and config.max_value is not None:
            self._cover(config.min_value, config.max_value)
        elif -NO_BOUND < low < high < NO_BOUND:
            clip, steps = config.reward_clip or torch.inf, 1 / max(1 - config.discount, 1 / _LONGEST_HORIZON)
            self._cover(steps * max(min(low, 0), -clip), steps * min(max(high, 0), clip))

    def _cover(self, low: float, high: float) -> None:
        margin = 0 if self._fixed else _MARGIN * (high - low)
        self._range = (low, high)
        torch.linspace(low - margin, high + margin, len(self.atoms), out=self.atoms)

    def judge(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = outputs.softmax(-1)  # [N, B, M]
        return probabilities @ self.atoms, probabilities.mean(0)

    def loss(self, output: Tensor, reward: Tensor, discount: Tensor, following: Tensor) -> tuple[Tensor, Tensor]:
        returns = torch.addcmul(reward[:, None], discount[:, None], self.atoms)
        target = project(atoms=self.atoms, returns=returns, probabilities=following)
        self._reached.copy_(_hull(self._reached, (returns * following).sum(1)))
        self._possible.copy_(_hull(self._possible, self._repeated(reward, discount)))
        return -(target * output.log_softmax(-1)).sum(-1), target

    def _repeated(self, reward: Tensor, discount: Tensor) -> Tensor:
        return reward / (1 - discount).clamp(min=self._least_fading)

    def expectation(self, output: Tensor) -> Tensor:
        return output.softmax(-1) @ self.atoms

    def metrics(self, target: Tensor) -> dict[str, Tensor]:
        edges = {"edge_mass": (target[:, 0] + target[:, -1]).mean()}
        return edges if self._fixed else edges | {"min_value": self.atoms[0], "max_value": self.atoms[-1]}

    def review(self, reward: Tensor, discount: Tensor) -> None:
        """Comes with each copy of the critic to its target, and so before the first update."""
        if self._range is None:
            low, high = _hull(self._possible, self._repeated(reward, discount)).tolist()
            self._cover(*((low, high) if low < high else (-1.0, 1.0)))
            return
        (low, high), (lowest, highest) = self._range, self._reached.tolist()
        floor, ceiling = self._possible.tolist()  # beyond these, a target is an error of the critic's
        self._reached.zero_()
        if self._fixed:
            self._warn_if((lowest < low and floor < low) or (highest > high and ceiling > high))
            return
        step = _GROWTH * (high - low)
        self._cover(
            min(low, max(floor, lowest - step)) if lowest < low else low,
            max(high, min(ceiling, highest + step)) if highest > high else high,
        )

    def _warn_if(self, clipped: bool) -> None:
        if clipped and not self._warned:
            self._warned = True
            log.warning(
                "Returns reach beyond the critic's range of %g to %g, and are being clipped. Start again with a wider "
                "min_value and max_value, or with none for both.",
                *self.atoms[[0, -1]].tolist(),
            )

    def state_dict(self) -> dict[str, Any]:
        return {"fixed": self._fixed, "range": self._range, "possible": self._possible, "reached": self._reached}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (state["fixed"] or self._fixed) and (state["fixed"], state["range"]) != (self._fixed, self._range):
            raise InputError("The saved critic has another min_value and max_value. Leave them out to take its own.")
        self._possible.copy_(state["possible"])
        self._reached.copy_(state["reached"])
        if state["range"] is not None and not self._fixed:
            self._cover(*state["range"])


def _hull(ends: Tensor, values: Tensor) -> Tensor:
    return torch.stack(torch.cat([ends, values]).aminmax())
