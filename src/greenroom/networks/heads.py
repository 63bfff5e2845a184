"""Heads: the layers from features to action values, or to a policy."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from greenroom.networks.matmul import rectified_linear
from greenroom.networks.noisy import NoisyLinear
from greenroom.networks.torsos import LayerNormMLP

_TRUNCATED_STD = 0.87962566  # of a standard normal that is cut at 2


class QHead(nn.Module):
    """Dense layers from features [B, F] to action values: [B, A], or with several `outputs` [B, A, outputs].

    Args:
        features: F.
        hidden_sizes: The widths of the hidden layers.
        actions: A.
        outputs: The numbers for each action, such as atoms or quantiles.
        dueling: Whether the last hidden layer exists twice, once for the state's value and once for the advantages.
        noise_sigma: If given, the layers are noisy, and start with this scale of noise.
    """

    def __init__(
        self,
        features: int,
        hidden_sizes: Sequence[int] = (),
        *,
        actions: int,
        outputs: int = 1,
        dueling: bool = False,
        noise_sigma: float | None = None,
    ) -> None:
        super().__init__()
        linear: Callable[[int, int], nn.Module] = nn.Linear
        if noise_sigma is not None:
            linear = partial(NoisyLinear, sigma=noise_sigma)
        sizes = [features, *hidden_sizes]
        width = sizes[-1]
        self._split = dueling and bool(hidden_sizes)
        if self._split:
            sizes[-1] *= 2  # both streams in one matrix product
        self.hidden = nn.ModuleList(linear(before, after) for before, after in itertools.pairwise(sizes))
        self.actions = linear(width, actions * outputs)
        self.value = linear(width, outputs) if dueling else None
        self._shape = (actions, outputs) if outputs > 1 else None

    def forward(self, features: Tensor) -> Tensor:
        for layer in self.hidden:  # layers are called through `forward`: at these sizes `__call__` costs as much
            if type(layer) is nn.Linear:
                features = rectified_linear(features, layer.weight, layer.bias)
            else:
                features = layer.forward(features).relu_()
        if torch.is_autocast_enabled(features.device.type):
            # bfloat16 has too few digits to tell the values of similar actions apart.
            with torch.autocast(features.device.type, enabled=False):
                return self._outputs(features.float())
        return self._outputs(features)

    def start_at_zero(self) -> None:
        """Makes every value 0, by clearing the output layers."""
        for layer in filter(None, (self.actions, self.value)):
            for parameter in layer.parameters():
                nn.init.zeros_(parameter)

    def streams(self, features: Tensor) -> Sequence[Tensor]:
        """Splits the last hidden layer's output into what the advantages read, and what the value reads."""
        return features.chunk(2, 1) if self._split else (features, features)

    def _outputs(self, features: Tensor) -> Tensor:
        for_actions, for_value = self.streams(features)
        q = self.actions.forward(for_actions)
        if self._shape:
            q = q.unflatten(1, self._shape)
        if self.value is None:
            return q
        value = self.value.forward(for_value)
        if self._shape:
            value = value[:, None]
        return q + (value - q.mean(1, keepdim=True))


class GaussianHead(nn.Module):
    """Dense layers from features [B, F] to the mean and std [B, D] of a policy. The mean starts near 0.

    Args:
        features: F.
        sizes: The widths of the hidden layers.
        actions: D.
        initial_std: Where the std starts.
        min_std: Added to the std.
        fixed_std: Whether it stays at `initial_std`.
        tanh_mean: Whether the mean stays between -1 and 1.
    """

    def __init__(
        self,
        features: int,
        sizes: Sequence[int],
        actions: int,
        *,
        initial_std: float = 0.7,
        min_std: float = 1e-6,
        fixed_std: bool = False,
        tanh_mean: bool = False,
    ) -> None:
        super().__init__()
        self.body = LayerNormMLP(features, sizes)
        self.mean = truncated_normal_linear(sizes[-1], actions, 1e-4)
        self.std = None if fixed_std else truncated_normal_linear(sizes[-1], actions, 1e-4)
        self._initial_std = initial_std
        self._min_std = min_std
        self._tanh_mean = tanh_mean

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.body.forward(features)
        mean = self.mean.forward(hidden)
        if self.std is None:
            std = torch.full_like(mean, self._initial_std)
        else:
            std = F.softplus(self.std.forward(hidden)) * (self._initial_std / math.log(2)) + self._min_std
        if self._tanh_mean:
            mean = mean.tanh()
        return mean, std


def truncated_normal_linear(inputs: int, outputs: int, scale: float) -> nn.Linear:
    """A linear layer whose weights start with a variance of `scale / inputs`, and whose biases start at 0."""
    layer = nn.Linear(inputs, outputs)
    std = math.sqrt(scale / inputs) / _TRUNCATED_STD
    nn.init.trunc_normal_(layer.weight, std=std, a=-2 * std, b=2 * std)
    nn.init.zeros_(layer.bias)
    return layer
