"""Torsos: the layers from encoded observations to one vector of features."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from greenroom.core import nest
from greenroom.core.errors import InputError
from greenroom.core.nest import Nest
from greenroom.core.specs import EnvironmentSpec, ImageLayout, image_layout
from greenroom.networks.compute import Compute
from greenroom.networks.custom import probe
from greenroom.networks.inputs import Inputs
from greenroom.networks.matmul import linear

Convolutions = Sequence[tuple[int, int, int]]  # filters, kernel and stride of each layer

_NATURE_CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_NATURE_LEAST_SIDE = 36
_SMALL_CONVOLUTIONS = ((16, 3, 1),)
_NARROW_CONVOLUTIONS = ((16, 8, 4), (32, 4, 2))
_IMPALA_CHANNELS = (16, 32, 32)


class Encoder(nn.Module):
    """Turns any observations [B, ...], as the environment emits them, into float32 features [B, `size`].

    Categories become one-hot, images go through convolutions, and the parts of a dict or tuple are put side by side.
    Dense layers with ReLUs follow.

    Args:
        spec: The environment's.
        compute: As `make_network` was given it. The encoder takes its device, precision and memory layout.
        hidden_sizes: The widths of the dense layers.
        image_torso: Makes the module for an image, from its layout. The default is DQN's convolutions, or one small
            layer where a side is below 36 pixels.
        center_images: Whether to subtract the mean image of the learner's first batch.
        standardize: Whether to scale other numbers by their mean and deviation in that batch.
    """

    def __init__(
        self,
        spec: EnvironmentSpec,
        compute: Compute,
        hidden_sizes: Sequence[int] = (),
        *,
        image_torso: Callable[[ImageLayout], nn.Module] | None = None,
        center_images: bool = False,
        standardize: bool = False,
    ) -> None:
        super().__init__()
        self.inputs = Inputs(spec.observations, center_images=center_images, standardize=standardize)
        torso = NestTorso(spec.observations, image_torso or _default_image_torso)
        features = probe(torso, self.inputs, "torso").shape[1]
        self.layers = nn.Sequential(torso, *dense_layers(features, hidden_sizes))
        self.size = hidden_sizes[-1] if hidden_sizes else features
        self._compute = compute
        compute.place(self, self.inputs)

    def forward(self, observation: Nest) -> Tensor:
        encoded = self.inputs.forward(observation)
        if not self._compute.bfloat16:
            return self.layers(encoded)
        with torch.autocast(self._compute.device.type, torch.bfloat16):
            return self.layers(encoded).float()


def _default_image_torso(layout: ImageLayout) -> nn.Module:
    is_large = min(layout.height, layout.width) >= _NATURE_LEAST_SIDE
    return ConvTorso(layout, _NATURE_CONVOLUTIONS if is_large else _SMALL_CONVOLUTIONS)


class NestTorso(nn.Module):
    """Applies an `image_torso` to each image of the `observations`, flattens the rest, and puts all side by side."""

    def __init__(self, observations: Nest, image_torso: Callable[[ImageLayout], nn.Module]) -> None:
        super().__init__()
        layouts = [image_layout(spec) for spec in nest.leaves(observations)]
        self.parts = nn.ModuleList(image_torso(layout) if layout else Flatten() for layout in layouts)

    def forward(self, observation: Nest) -> Tensor:
        if isinstance(observation, Tensor):  # walking a nest costs as much as a small layer
            [part] = self.parts
            return part.forward(observation)
        features = [part.forward(leaf) for part, leaf in zip(self.parts, nest.leaves(observation), strict=True)]
        return features[0] if len(features) == 1 else torch.cat(features, 1)


class Flatten(nn.Module):
    """[B, ...] -> [B, F], also for a batch of scalars."""

    def forward(self, value: Tensor) -> Tensor:
        return value if value.ndim == 2 else value.reshape(len(value), -1)


def dense_layers(features: int, sizes: Sequence[int]) -> list[nn.Module]:
    """Linear layers from `features` through the widths in `sizes`, each followed by a ReLU."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise([features, *sizes]):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(inplace=True)]
    return layers


def leaky_mlp(*sizes: int) -> nn.Sequential:
    """Linear layers through these widths, with leaky ReLUs between them and none after the last."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), nn.LeakyReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])


class LayerNormMLP(nn.Module):
    """Acme's torso for control: a layer with layer norm and tanh, which tames any inputs, and then layers with ELU."""

    def __init__(self, inputs: int, sizes: Sequence[int]) -> None:
        super().__init__()
        layers = [nn.Linear(before, after) for before, after in itertools.pairwise([inputs, *sizes])]
        for layer in layers:
            bound = math.sqrt(3 * 0.333 / layer.out_features)
            nn.init.uniform_(layer.weight, -bound, bound)
            nn.init.zeros_(layer.bias)
        self.first = layers[0]
        self.norm = nn.LayerNorm(sizes[0])
        self.rest = nn.ModuleList(layers[1:])

    def forward(self, features: Tensor) -> Tensor:
        features = linear(features, self.first.weight, self.first.bias)
        features = self.norm.forward(features).tanh()
        for layer in self.rest:
            assert isinstance(layer, nn.Linear)
            features = F.elu(linear(features, layer.weight, layer.bias))
        return features


class ConvTorso(nn.Module):
    """Unpadded `convolutions`, each followed by a ReLU, on images of this `layout`."""

    def __init__(self, layout: ImageLayout, convolutions: Convolutions) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        channels, side = layout.channels, min(layout.height, layout.width)
        for filters, kernel, stride in convolutions:
            if side < kernel:
                raise InputError(
                    f"An image of {layout.height}x{layout.width} is too small for these convolutions: a kernel "
                    f"of {kernel} meets a side of {side}. Change conv_filters, conv_kernels and conv_strides."
                )
            self.layers.append(nn.Conv2d(channels, filters, kernel, stride))
            channels = filters
            side = (side - kernel) // stride + 1

    def forward(self, image: Tensor) -> Tensor:
        for layer in self.layers:
            image = layer(image).relu_()
        return flatten_image(image)


def flatten_image(image: Tensor) -> Tensor:
    """[B, C, H, W] -> [B, H * W * C]. That order is free in the channels-last layout."""
    return image.permute(0, 2, 3, 1).flatten(1)


class ResidualTorso(nn.Module):
    """IMPALA's torso (Espeholt et al. 2018): three groups, each of which halves the image. `norm` adds layer norm."""

    def __init__(self, layout: ImageLayout, norm: bool = False) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for before, channels in itertools.pairwise((layout.channels, *_IMPALA_CHANNELS)):
            self.layers.extend([nn.Conv2d(before, channels, 3, padding=1), nn.MaxPool2d(3, 2, padding=1)])
            self.layers.extend([_ResidualBlock(channels, norm), _ResidualBlock(channels, norm)])

    def forward(self, image: Tensor) -> Tensor:
        return flatten_image(self.layers(image).relu())


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int, norm: bool) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for _ in range(2):
            if norm:  # one group: over channels, height and width together
                self.layers.append(nn.GroupNorm(1, channels, eps=1e-6))
            self.layers.extend([nn.ReLU(), nn.Conv2d(channels, channels, 3, padding=1)])

    def forward(self, image: Tensor) -> Tensor:
        return image + self.layers(image)


def leaky_cnn(kind: str, layout: ImageLayout) -> nn.Sequential:
    """AMAGO's variants of these convolutions, with leaky ReLUs. The output is a feature map [B, C, H, W].

    Args:
        kind: "nature", "impala", "narrow" or "small".
        layout: The image's.
    """
    least_side = {"nature": _NATURE_LEAST_SIDE, "impala": 15, "small": 3, "narrow": 20}[kind]
    if min(layout.height, layout.width) < least_side:
        raise InputError(f"An image of {layout.height}x{layout.width} is too small for cnn={kind}. Use small.")
    layers = nn.Sequential()
    if kind == "impala":
        for before, channels in itertools.pairwise((layout.channels, *_IMPALA_CHANNELS)):
            layers.extend([nn.Conv2d(before, channels, 3, padding=1), nn.MaxPool2d(3, 2)])
            layers.extend([_LeakyResidualBlock(channels), _LeakyResidualBlock(channels)])
        return layers
    make_layer = _delta_orthogonal_convolution if kind == "nature" else nn.Conv2d
    convolutions = {"nature": _NATURE_CONVOLUTIONS, "small": _SMALL_CONVOLUTIONS, "narrow": _NARROW_CONVOLUTIONS}
    channels = layout.channels
    for filters, kernel, stride in convolutions[kind]:
        layers.extend([make_layer(channels, filters, kernel, stride), nn.LeakyReLU(inplace=True)])
        channels = filters
    return layers


def _delta_orthogonal_convolution(channels: int, filters: int, kernel: int, stride: int) -> nn.Conv2d:
    """A convolution that starts at zero, but for an orthogonal matrix at its centre tap."""
    layer = nn.Conv2d(channels, filters, kernel, stride)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    centre = nn.init.orthogonal_(torch.empty(filters, channels), math.sqrt(2))
    layer.weight.detach()[:, :, kernel // 2, kernel // 2] = centre
    return layer


class _LeakyResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)
        self.norm = nn.GroupNorm(4, channels)

    def forward(self, image: Tensor) -> Tensor:
        hidden = F.leaky_relu_(self.first(F.leaky_relu(image)))
        return self.norm(image + self.second(hidden))
