"""Turns each step, an observation with the reward and action that led to it, into one vector."""

import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from greenroom.agents.amago.config import AMAGOConfig
from greenroom.core import nest
from greenroom.core.errors import InputError
from greenroom.core.nest import Nest
from greenroom.core.specs import EnvironmentSpec, ImageLayout, image_layout
from greenroom.losses.two_hot import symlog
from greenroom.networks.custom import as_module, probe
from greenroom.networks.inputs import Inputs
from greenroom.networks.moments import Standardizer

_CONVOLUTIONS = {"nature": ((32, 8, 4), (64, 4, 2), (64, 3, 1)), "small": ((16, 3, 1),)}
_LEAST_SIDE = {"nature": 36, "impala": 15, "small": 3}
_FEEDBACK_SIZE = 12


def mlp(*sizes: int) -> nn.Sequential:
    """With no activation after the last layer."""
    layers = [each for pair in itertools.pairwise(sizes) for each in (nn.Linear(*pair), nn.LeakyReLU(inplace=True))]
    return nn.Sequential(*layers[:-1])


class _Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.norm = nn.GroupNorm(4, channels)

    def forward(self, image: Tensor) -> Tensor:
        return self.norm(image + self.second(F.leaky_relu_(self.first(F.leaky_relu(image)))))


def make_cnn(kind: str, layout: ImageLayout) -> nn.Sequential:
    if min(layout.height, layout.width) < _LEAST_SIDE[kind]:
        raise InputError(f"An image of {layout.height}x{layout.width} is too small for cnn={kind}. Use small.")
    layers, channels = nn.Sequential(), layout.channels
    if kind == "impala":
        for before, width in itertools.pairwise((channels, 16, 32, 32)):
            layers.extend([nn.Conv2d(before, width, 3, padding=1), nn.MaxPool2d(3, 2), _Block(width), _Block(width)])
        return layers
    for filters, kernel, stride in _CONVOLUTIONS[kind]:
        layer = nn.Conv2d(channels, filters, kernel, stride)
        if kind == "nature":  # only the centre tap starts above zero
            weight, _ = (nn.init.zeros_(each).detach() for each in layer.parameters())
            weight[:, :, kernel // 2, kernel // 2] = nn.init.orthogonal_(torch.empty(filters, channels), math.sqrt(2))
        layers.extend([layer, nn.LeakyReLU(inplace=True)])
        channels = filters
    return layers


def shifted(images: Tensor, pixels: int, clean: int) -> Tensor:
    """[N, C, H, W]. Each but the first `clean` moves on its own, and its edge repeats."""
    count, _, height, width = images.shape
    offsets = torch.randint(-pixels, pixels + 1, (2, count, 1), device=images.device)
    offsets[:, :clean] = 0
    ys, xs = (
        (torch.arange(side, device=images.device) + by).clamp(0, side - 1)
        for side, by in zip((height, width), offsets, strict=True)
    )
    starts = torch.arange(count, device=images.device)[:, None, None] * height
    pixels_in_order = images.permute(0, 2, 3, 1).flatten(0, 2)
    moved = pixels_in_order.index_select(0, ((starts + ys[:, :, None]) * width + xs[:, None]).flatten())
    return moved.view(count, height, width, -1).permute(0, 3, 1, 2)


class TimestepEncoder(nn.Module):
    """[B, T, ...] -> [B, T, token_size]. A user's `torso` reads the whole observation, in place of the CNNs."""

    def __init__(self, spec: EnvironmentSpec, config: AMAGOConfig, actions: int, torso: Any, bfloat16: bool) -> None:
        super().__init__()
        self._config, self._bfloat16 = config, bfloat16
        self.inputs = Inputs(spec.observations, center_images=False)
        self._layouts = [image_layout(leaf) for leaf in nest.leaves(spec.observations)]
        self.torso = None if torso is None else as_module(torso, spec, "torso")
        self.cnns = nn.ModuleList(make_cnn(config.cnn, each) for each in self._layouts if each and torso is None)
        self._sees = self.torso is not None or bool(self.cnns)
        if self.torso is not None:
            probe(self.torso, self.inputs, "torso")
        with torch.no_grad():
            encoded = self.inputs(self.inputs.example(1))
            vector = self._vector(encoded, torch.zeros(1, 1 + actions)).shape[1]
            features = self._features(encoded).shape[1] if self._sees else 0
        self.scale = Standardizer(vector) if config.standardize and not self._sees else None
        if self._sees:
            beside = _FEEDBACK_SIZE if vector == 1 + actions else config.token_size
            self.seen, self.beside = nn.Linear(features, config.token_size), nn.Linear(vector, beside)
            self.body = nn.Sequential(nn.LeakyReLU(), nn.Linear(config.token_size + beside, config.token_size))
        else:
            self.body = mlp(vector, *config.hidden_sizes, config.token_size)
        self.norm = nn.LayerNorm(config.token_size)

    def _vector(self, encoded: Nest, feedback: Tensor) -> Tensor:
        pairs = zip(nest.leaves(encoded), self._layouts, strict=True)
        plain = [leaf.reshape(len(leaf), -1) for leaf, layout in pairs if not layout and self.torso is None]
        return torch.cat([*plain, feedback], 1)

    def _features(self, encoded: Nest) -> Tensor:
        if self.torso is not None:
            return self.torso(nest.apply(torch.clone, encoded)).flatten(1)
        images = [leaf for leaf, layout in zip(nest.leaves(encoded), self._layouts, strict=True) if layout]
        with torch.autocast(images[0].device.type, torch.bfloat16, enabled=self._bfloat16):
            maps = [cnn(image.mul(255 / 128).sub_(1)) for cnn, image in zip(self.cnns, images, strict=True)]
        return torch.cat([each.permute(0, 2, 3, 1).flatten(1) for each in maps], 1).float()

    def forward(self, observation: Nest, action: Tensor, reward: Tensor, valid: Tensor | None = None) -> Tensor:
        """`action` is a vector, and 0 on first rows. A learner gives `valid`, which moves the statistics and images."""
        config, (batch, length) = self._config, reward.shape
        encoded = self.inputs.forward(nest.apply(lambda leaf: leaf.flatten(0, 1), observation))
        feedback = torch.cat([reward[..., None] * config.observe_reward, action * config.observe_action], 2)
        vector = self._vector(encoded, feedback.flatten(0, 1))
        if self._sees:
            if valid is not None and config.shift:
                clean, pairs = (
                    min(-(-batch // 4), batch - 1) * length,
                    zip(nest.leaves(encoded), self._layouts, strict=True),
                )
                encoded = nest.builder(encoded)([shifted(x, config.shift, clean) if image else x for x, image in pairs])
            vector = torch.cat([self.seen(self._features(encoded)), self.beside(symlog(vector))], 1)
        elif self.scale is not None:
            if valid is not None:
                self.scale.update(vector, valid.flatten())
            vector = self.scale.forward(vector)
        return self.norm.forward(self.body(vector)).unflatten(0, (batch, length))
