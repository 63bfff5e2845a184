"""Images in replay: each frame is compressed and kept once, and stacks are rebuilt when sampled."""

from collections.abc import Callable, Sequence
from typing import Any

import lz4.block
import numpy as np
from dm_env import specs

from greenroom.core.errors import InputError
from greenroom.core.specs import FrameStack


class FrameCodec:
    """Serves one image of the observation."""

    def __init__(self, spec: specs.Array, label: str) -> None:
        self._spec = spec
        self._label = label
        self.depth: int = spec.shape[0] if isinstance(spec, FrameStack) else 1
        self.frame_bytes = int(np.prod(spec.shape)) * spec.dtype.itemsize // self.depth
        self._blank = bytes(self.frame_bytes) if getattr(spec, "padding", None) == "zero" else None
        self._expected: dict[int, bytes] = {}  # by stream: the older frames that its next stack must hold

    def compress(self, images: np.ndarray, stream: np.ndarray, first: np.ndarray) -> list[bytes]:
        """The newest frame of each row."""
        frames = []
        for image, name, starts in zip(images, stream.tolist(), first.tolist(), strict=True):
            stack = image.tobytes()
            newest = stack[-self.frame_bytes :]
            if self.depth > 1:
                padding = (self._blank or newest) * (self.depth - 1) if starts else None
                if not stack.startswith(padding or self._expected.get(name, b"")):
                    raise InputError(
                        f"{self._label} is declared as a stack of frames, but its older frames are not the "
                        "ones seen before, so replay would rebuild it wrongly. A wrapper that changes "
                        "stacked frames must declare a plain array in its observation spec."
                    )
                self._expected[name] = stack[self.frame_bytes :]
            frames.append(lz4.block.compress(newest, store_size=False))
        return frames

    def rebuild(self, histories: np.ndarray, fetch: Callable[[np.ndarray], Sequence[Any]]) -> np.ndarray:
        """Images for `histories` [..., rows], whose last axis runs up to each image's own row."""
        rows = histories[..., -self.depth :]
        unique, position = np.unique(rows, return_inverse=True)
        frames = [lz4.block.decompress(frame, self.frame_bytes) for frame in fetch(unique)]
        position = position.reshape(rows.shape)
        if self._blank is not None:
            position[..., :-1][rows[..., :-1] == rows[..., 1:]] = len(frames)
            frames.append(self._blank)
        joined = bytearray().join([frames[i] for i in position.ravel().tolist()])
        return np.frombuffer(joined, self._spec.dtype).reshape(*rows.shape[:-1], *self._spec.shape)

    def forget_streams(self) -> None:
        self._expected.clear()
