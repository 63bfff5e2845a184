"""Removes the still scenery from the frames of several games at once."""

import torch
from torch import Tensor, nn

from greenroom.core.specs import ImageLayout

_CAPACITY = 16  # backgrounds; further games share the nearest
_NEW_SCENE = 0.12  # the mean difference of pixels, from -1 to 1, beyond which a frame is not of a known background
_STRIDE = 8  # between the pixels by which a frame's background is recognised
_GAIN = 2  # what is left is faint


class Backgrounds(nn.Module):
    """Subtracts from each frame the nearest of a few mean images, so that only what moves is left.

    Scenery is the same input in every frame of a game. Under Adam it makes all features grow alike, and a later
    LayerNorm then divides a small ball away. One mean image would cure that for one game only.

    Args:
        layout: The frames'. Their pixels run from -1 to 1.
    """

    means: Tensor  # [K, C, H, W]
    counts: Tensor  # [K] the frames in each mean; 0 where there is no background yet

    def __init__(self, layout: ImageLayout) -> None:
        super().__init__()
        self.register_buffer("means", torch.zeros(_CAPACITY, layout.channels, layout.height, layout.width))
        self.register_buffer("counts", torch.zeros(_CAPACITY))

    def forward(self, frames: Tensor) -> Tensor:
        """[B, C, H, W] -> the same."""
        channels_last = self.means.to(frames.dtype).movedim(1, -1)  # as they lie in memory, so whole images are copied
        backgrounds = channels_last.index_select(0, self._nearest(frames)).movedim(-1, 1)
        return (frames - backgrounds).mul_(_GAIN)

    def _nearest(self, frames: Tensor) -> Tensor:
        """The index [B] of each frame's background."""
        pixels = frames[:, :, ::_STRIDE, ::_STRIDE].flatten(1)
        mean_pixels = self.means[:, :, ::_STRIDE, ::_STRIDE].flatten(1)
        differences = (pixels[:, None] - mean_pixels).abs().sum(2)  # [B, K]
        return differences.masked_fill(self.counts == 0, torch.inf).argmin(1)

    @torch.no_grad()
    def take_in(self, frames: Tensor) -> None:
        """Adds each of the `frames` [B, C, H, W] to the mean of its background, or starts a new one with it."""
        for frame in frames:
            known = int(self.counts.count_nonzero())
            index = int(self._nearest(frame[None]))
            is_new = (frame - self.means[index]).abs().mean() > _NEW_SCENE
            if is_new and known < _CAPACITY:
                index = known
            self.counts[index] += 1
            self.means[index] += (frame - self.means[index]) / self.counts[index]
