"""Distributions over actions.

`FactoredDistribution` serves policy gradients in any action space. The others give samples that a gradient can pass
through, so their actions are vectors: one-hot if they are discrete.
"""

import itertools
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from greenroom.core.actions import ActionLayout

_ILLEGAL_LOGIT = -1e9
_GUMBEL_TEMPERATURE = 0.5
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Categorical:
    """A softmax over legal actions, in which none is ever quite impossible or quite certain.

    Args:
        logits: [..., A].
        legal: Flags that broadcast to that shape, or None. A row with no legal action allows all.
    """

    def __init__(self, logits: Tensor, legal: Tensor | None = None) -> None:
        if legal is not None:
            logits = logits.masked_fill(~legal & legal.any(-1, keepdim=True), _ILLEGAL_LOGIT)
        self.logits = logits
        bounded = logits.softmax(-1).clamp(0.001, 0.99) * (logits > _ILLEGAL_LOGIT)
        self.probabilities = bounded / bounded.sum(-1, keepdim=True)

    def sample(self) -> Tensor:
        return self.at(-torch.empty_like(self.probabilities).exponential_().log())

    def at(self, noise: Tensor) -> Tensor:
        """The one-hot action [..., A] that this Gumbel `noise` stands for, with the gradient of a Gumbel softmax."""
        scores = self.probabilities.clamp(min=1e-30).log() + noise
        hard = F.one_hot(scores.argmax(-1), scores.shape[-1]).float()
        if not scores.requires_grad:
            return hard
        soft = (scores / _GUMBEL_TEMPERATURE).softmax(-1)
        return hard + (soft - soft.detach())

    def log_probability(self, action: Tensor) -> Tensor:
        """Of a one-hot `action`: [..., A] -> [...]."""
        return (self.probabilities * action).sum(-1).clamp(min=1e-8).log()


class SquashedGaussian:
    """The tanh of a diagonal Gaussian.

    Args:
        output: [..., 2 * A]: the means, and then numbers that become log deviations between -5 and 2.
    """

    def __init__(self, output: Tensor) -> None:
        self.mean, raw = output.chunk(2, -1)
        self.log_deviation = -5 + 3.5 * (raw.tanh() + 1)

    def at(self, noise: Tensor) -> Tensor:
        """The action [..., A] that this standard normal `noise` stands for."""
        return torch.addcmul(self.mean, self.log_deviation.exp(), noise).tanh()

    def sample(self) -> Tensor:
        return self.at(torch.randn_like(self.mean))

    def log_probability(self, action: Tensor) -> Tensor:
        """[..., A] -> [...]. An action at a bound is read as one just inside it."""
        action = action.clamp(-0.99, 0.99)
        noise = (action.atanh() - self.mean) / self.log_deviation.exp()
        gaussian = -0.5 * noise.square() - self.log_deviation - 0.5 * math.log(2 * math.pi)
        log_tanh_slope = (-action.square()).log1p()
        return (gaussian - log_tanh_slope).sum(-1)


def squashed_sample(*, mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """An action of a tanh-squashed Gaussian and its log-probability, both with a gradient, as SAC needs them.

    Args:
        mean: [..., A], before the tanh.
        log_std: [..., A].
        noise: [..., A] standard normal.

    Returns:
        The action [..., A], and its log-probability [...].
    """
    unsquashed = torch.addcmul(mean, log_std.exp(), noise)
    # ln(1 - tanh(u)^2) = 2 (ln 2 - u - softplus(-2u)), which stays exact where the tanh rounds to 1.
    log_tanh_slope = 2 * (math.log(2) - unsquashed - F.softplus(-2 * unsquashed))
    gaussian = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
    return unsquashed.tanh(), (gaussian - log_tanh_slope).sum(-1)


Distribution = Categorical | SquashedGaussian


class FactoredDistribution:
    """A policy over any action space: a softmax for each factor, and a Gaussian for each continuous dimension.

    All are independent, so log-probabilities and entropies are sums. Actions have the form of `core.actions`, and
    continuous ones are neither squashed nor clipped.

    Args:
        layout: The action space's.
        parameters: [..., K]: the factors' logits end to end, the D means, and then the D log deviations.
        legal: [..., layout.mask_size], or None.
        normalized: Whether the parameters come from `normalized_parameters`.
    """

    def __init__(
        self, layout: ActionLayout, parameters: Tensor, legal: Tensor | None = None, *, normalized: bool = False
    ) -> None:
        self._layout = layout
        self._leading = parameters.shape[:-1]
        self._is_one_choice = layout.shape == () and not layout.bounded  # the usual case, which needs no reshaping
        logits = parameters
        if layout.num_continuous:
            widths = [layout.mask_size, layout.num_continuous, layout.num_continuous]
            logits, self.mean, self.log_std = parameters.split(widths, -1)
        if legal is not None:
            logits = logits.masked_fill(~legal, _ILLEGAL_LOGIT)
        self._log_probabilities = logits  # [..., mask_size]
        if self._is_one_choice and not normalized:
            self._log_probabilities = logits.log_softmax(-1)
        elif layout.sizes and not normalized:
            self._log_probabilities = _side_by_side([run.log_softmax(-1).flatten(-2) for run in self._by_run(logits)])

    @staticmethod
    def width(layout: ActionLayout) -> int:
        """K, the number of parameters."""
        return layout.mask_size + 2 * layout.num_continuous

    @staticmethod
    def draw_noise(layout: ActionLayout, rng: np.random.Generator, count: int) -> np.ndarray:
        """The noise for `count` actions: a Gumbel number for each logit, and then a normal one for each dimension."""
        gumbel = rng.gumbel(size=(count, layout.mask_size))
        if not layout.num_continuous:
            return gumbel
        return np.concatenate([gumbel, rng.standard_normal((count, layout.num_continuous))], 1, dtype=np.float32)

    def _by_run(self, values: Tensor) -> list[Tensor]:
        """[..., mask_size] -> [..., factors, size] for each run of factors that have the same size."""
        runs = _runs_of_equal_size(self._layout.sizes)
        pieces = values.split([count * size for count, size in runs], -1) if runs else ()
        return [piece.unflatten(-1, run) for piece, run in zip(pieces, runs, strict=True)]

    def normalized_parameters(self) -> Tensor:
        """The parameters [..., K] with log-probabilities for logits. They describe the same policy without a mask."""
        if not self._layout.num_continuous:
            return self._log_probabilities
        logits = [self._log_probabilities] if self._layout.sizes else []
        return torch.cat([*logits, self.mean, self.log_std], -1)

    def choose(self, noise: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The action that `noise` from `draw_noise` stands for, or with None the likeliest one.

        Returns:
            The action, and the scores [..., mask_size] of which each factor took its largest, if there are factors.
        """
        layout, parts, scores = self._layout, [], None
        if self._is_one_choice:
            scores = self._log_probabilities if noise is None else self._log_probabilities + noise
            return scores.argmax(-1), scores
        if layout.sizes:
            scores = self._log_probabilities
            if noise is not None:
                scores = scores + noise[..., : layout.mask_size]
            parts = [run.argmax(-1) for run in self._by_run(scores)]
        if layout.num_continuous:
            continuous = self.mean
            if noise is not None:
                continuous = torch.addcmul(continuous, self.log_std.exp(), noise[..., layout.mask_size :])
            parts = [*(part.float() for part in parts), continuous]
        return _side_by_side(parts).reshape(*self._leading, *layout.shape), scores

    def log_probability(self, action: Tensor) -> Tensor:
        """[..., *layout.shape] -> [...]."""
        if self._is_one_choice:
            return self._log_probabilities.gather(-1, action.unsqueeze(-1)).squeeze(-1)
        runs = self._by_run(self._log_probabilities)
        widths = [*(run.shape[-2] for run in runs), self._layout.num_continuous]
        *choices, continuous = action.reshape(*self._leading, -1).split(widths, -1)
        terms = []
        for run, choice in zip(runs, choices, strict=True):
            terms.append(run.gather(-1, choice.long().unsqueeze(-1)).squeeze(-1))
        if self._layout.num_continuous:
            noise = (continuous - self.mean) / self.log_std.exp()
            terms.append(-0.5 * noise.square() - (self.log_std + _HALF_LOG_TWO_PI))
        return _side_by_side(terms).sum(-1)

    def entropy(self) -> Tensor:
        """[...]."""
        terms = []
        if self._layout.sizes:
            terms.append(-(self._log_probabilities.exp() * self._log_probabilities))
        if self._layout.num_continuous:
            terms.append(self.log_std + (0.5 + _HALF_LOG_TWO_PI))
        return _side_by_side(terms).sum(-1)


def encode_action(layout: ActionLayout, action: Tensor) -> Tensor:
    """A network's input for actions [B, T, ...]: each factor one-hot, and the tanh of each continuous dimension."""
    runs = _runs_of_equal_size(layout.sizes)
    flat = action.reshape(*action.shape[:2], -1)
    *choices, continuous = flat.split([*(count for count, _ in runs), layout.num_continuous], -1)
    parts = [F.one_hot(choice.long(), size).flatten(2) for choice, (_, size) in zip(choices, runs, strict=True)]
    if layout.num_continuous:
        parts = [*(part.float() for part in parts), continuous.tanh()]
    return _side_by_side(parts)


def _runs_of_equal_size(sizes: tuple[int, ...]) -> list[tuple[int, int]]:
    """(count, size) of each run of neighbouring factors with one size. A run's softmaxes take one operation."""
    return [(len(list(run)), size) for size, run in itertools.groupby(sizes)]


def _side_by_side(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)
