"""The residual image torso of IMPALA (Espeholt et al. 2018)."""

from torch import Tensor, nn

from greenroom.core.specs import ImageLayout

_GROUP_CHANNELS = (16, 32, 32)


class _Block(nn.Module):
    def __init__(self, channels: int, norm: bool) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for _ in range(2):
            if norm:  # one group: over channels, height and width together
                self.layers.append(nn.GroupNorm(1, channels, eps=1e-6))
            self.layers.extend([nn.ReLU(), nn.Conv2d(channels, channels, 3, padding=1)])

    def forward(self, image: Tensor) -> Tensor:
        return image + self.layers(image)


class ResidualTorso(nn.Module):
    """Three groups, each of which halves the image, rounding up."""

    def __init__(self, layout: ImageLayout, norm: bool) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for before, channels in zip((layout.channels, *_GROUP_CHANNELS), _GROUP_CHANNELS, strict=False):
            self.layers.extend([nn.Conv2d(before, channels, 3, padding=1), nn.MaxPool2d(3, 2, padding=1)])
            self.layers.extend([_Block(channels, norm), _Block(channels, norm)])

    def forward(self, image: Tensor) -> Tensor:
        return self.layers(image).relu().permute(0, 2, 3, 1).flatten(1)
