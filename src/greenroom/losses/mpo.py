"""Maximum a posteriori policy optimisation (Abdolmaleki et al. 2018), for diagonal Gaussians.

N actions are drawn for each of B states from the target policy, as `target.mean + target.std * noise`.
"""

import math
from typing import NamedTuple

from torch import Tensor

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


class Gaussian(NamedTuple):
    """A distribution over canonical actions, with independent dimensions."""

    mean: Tensor  # [B, D]
    std: Tensor  # [B, D]


def mpo_weights(*, q: Tensor, temperature: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The E-step: each sample's weight [N, B], and the temperature's loss [].

    Args:
        q: [N, B], the samples' values.
        temperature: [], the dual.
        epsilon: The KL from uniform at which that loss holds the weights.
    """
    tempered = q.detach() / temperature
    loss = temperature * (epsilon - math.log(len(q)) + tempered.logsumexp(0).mean())
    return tempered.detach().softmax(0), loss


def kl_from_uniform(weights: Tensor) -> Tensor:
    """The mean KL [] of the samples' `weights` [N, B] from equal ones."""
    return (weights * (len(weights) * weights + 1e-8).log()).sum(0).mean()


def fit_loss(*, online: Gaussian, target: Gaussian, noise: Tensor, weights: Tensor) -> Tensor:
    """The M-step: the weighted samples' negative log-likelihood [B], under the online mean plus under the online std.

    Each of the two takes its other half from the target. They depend on the samples only through three sums, so no
    gradient passes through an [N, B, D] tensor.

    Args:
        online: The policy that is fitted.
        target: The one that was sampled.
        noise: [N, B, D].
        weights: [N, B].
    """
    weighted = weights[..., None] * noise
    total = weights.sum(0)[:, None]
    first = weighted.sum(0)  # the noise's weighted moments, [B, D]
    second = (weighted * noise).sum(0)
    shift = (online.mean - target.mean) / target.std
    squares = second * (1 + (target.std / online.std).square()) + shift * (total * shift - 2 * first)
    return (0.5 * squares + total * ((target.std * online.std).log() + 2 * _LOG_ROOT_TWO_PI)).sum(1)


def decoupled_kl(*, online: Gaussian, target: Gaussian) -> tuple[Tensor, Tensor]:
    """The KL from `target` to a policy with only `online`'s mean, and to one with only its std: [B, D] each."""
    of_mean = 0.5 * ((online.mean - target.mean) / target.std).square()
    # The bound on this one can be 1e-7, which is float32's rounding error in the textbook formula.
    log_ratio = ((target.std - online.std) / online.std).log1p()
    return of_mean, 0.5 * (2 * log_ratio).expm1() - log_ratio


def kl_penalty(*, kl: Tensor, alpha: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The policy's penalty [] for its KL, and the loss [] that raises `alpha` while the KL exceeds its bound.

    Args:
        kl: [D] or [].
        alpha: The Lagrange multipliers, one for each.
        epsilon: The bound.
    """
    return (alpha.detach() * kl).sum(), (alpha * (epsilon - kl.detach())).sum()
