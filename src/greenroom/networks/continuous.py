"""Policies and critics for continuous actions."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from greenroom.networks.matmul import linear

_CHUNK_NUMBERS = 2**19  # a layer's output for this many stays in a CPU's cache until the next layer reads it
_TRUNCATED_STD = 0.87962566  # of a standard normal that is cut at 2


def _normal_layer(inputs: int, outputs: int, variance: float) -> nn.Linear:
    layer, std = nn.Linear(inputs, outputs), math.sqrt(variance / inputs) / _TRUNCATED_STD
    nn.init.trunc_normal_(layer.weight, std=std, a=-2 * std, b=2 * std)
    nn.init.zeros_(layer.bias)
    return layer


class LayerNormMLP(nn.Module):
    """A layer with layer norm and tanh, which tames inputs of any scale, and then layers with ELU."""

    def __init__(self, inputs: int, sizes: Sequence[int]) -> None:
        super().__init__()
        layers = list(map(nn.Linear, [inputs, *sizes], sizes))
        for layer in layers:
            bound = math.sqrt(3 * 0.333 / layer.out_features)
            nn.init.uniform_(layer.weight, -bound, bound)
            nn.init.zeros_(layer.bias)
        self.first, self.norm, self.rest = layers[0], nn.LayerNorm(sizes[0]), nn.ModuleList(layers[1:])

    def forward(self, features: Tensor) -> Tensor:
        features = self.norm.forward(self.first.forward(features)).tanh()
        for layer in self.rest:
            features = F.elu(layer.forward(features))
        return features


class GaussianPolicy(nn.Module):
    """Gives a mean and a std. It starts with a mean near 0 and a std near `initial_std`."""

    def __init__(
        self,
        features: int,
        sizes: Sequence[int],
        actions: int,
        *,
        initial_std: float,
        min_std: float,
        fixed_std: bool,
        tanh_mean: bool,
    ) -> None:
        super().__init__()
        self.body = LayerNormMLP(features, sizes)
        self.mean = _normal_layer(sizes[-1], actions, 1e-4)
        self.std = None if fixed_std else _normal_layer(sizes[-1], actions, 1e-4)
        self._initial_std, self._min_std, self._tanh_mean = initial_std, min_std, tanh_mean

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.body.forward(features)
        mean = self.mean.forward(hidden)
        if self.std is None:
            std = torch.full_like(mean, self._initial_std)
        else:
            std = F.softplus(self.std.forward(hidden)) * (self._initial_std / math.log(2)) + self._min_std
        return mean.tanh() if self._tanh_mean else mean, std


class Critic(nn.Module):
    """Features [B, F] and an action [B, D] -> [B, outputs]. `bfloat16` is for the pass over samples alone."""

    def __init__(self, features: int, actions: int, sizes: Sequence[int], outputs: int, *, bfloat16: bool) -> None:
        super().__init__()
        self.body = LayerNormMLP(features + actions, sizes)
        self.output = _normal_layer(sizes[-1], outputs, 1.0)
        self._features, self._width, self._bfloat16 = features, max(sizes), bfloat16

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        return self.output.forward(self.body.forward(torch.cat([features, action], 1)))

    @torch.no_grad()
    def of_samples(self, features: Tensor, actions: Tensor) -> Tensor:
        """`forward` for N actions a state, [N, B, D] -> [N, B, outputs]. Most of a DMPO update is spent here.

        The features go through the first layer once, not N times.
        """
        body = self.body
        shared = F.linear(features, body.first.weight[:, : self._features], body.first.bias)
        for_actions = body.first.weight[:, self._features :].contiguous()

        def first_layer(some: Tensor) -> Tensor:
            return body.norm.forward(F.linear(some, for_actions).add_(shared)).tanh_().flatten(0, -2)

        layers: list[Callable[[Tensor], Tensor]] = []
        anchor = first_layer(actions[0]) if self._bfloat16 else None
        for layer in body.rest:
            weight, bias = layer.parameters()
            if anchor is None:
                layers.append(partial(linear, weight=weight, bias=bias))
            else:
                layers.append(partial(_near, anchor, output := linear(anchor, weight, bias), weight.bfloat16()))
                anchor = F.elu(output)
        chunk = max(1, _CHUNK_NUMBERS // (len(features) * self._width)) if features.is_cpu else len(actions)
        outputs = []
        for some in actions.split(chunk):
            hidden = first_layer(some)
            for apply in layers:
                hidden = _elu_(apply(hidden))
            outputs.append(linear(hidden, self.output.weight, self.output.bias))
        return torch.cat(outputs).unflatten(0, actions.shape[:2])


def _near(anchor: Tensor, output: Tensor, weight: Tensor, inputs: Tensor) -> Tensor:
    """A layer on [n * B, I], given its exact `output` for each state's `anchor` [B, I].

    Only the differences are multiplied in bfloat16. An action often moves a unit by less than that type's rounding
    step, and a state's samples would then be ranked by noise.
    """
    differences = inputs.unflatten(0, (-1, len(anchor))).sub_(anchor).bfloat16()
    return F.linear(differences, weight).float().add_(output).flatten(0, 1)


def _elu_(values: Tensor) -> Tensor:
    if not values.is_cpu:
        return F.elu_(values)
    # exp(x) - 1 is never below x, and where the two bounds cross the upper one wins. ELU's own kernel is far slower.
    return values.clamp_(values.new_zeros(()), values.exp().sub_(1))
