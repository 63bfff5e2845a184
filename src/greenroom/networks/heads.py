"""From features to values per action."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from greenroom.networks.matmul import rectified_linear
from greenroom.networks.noisy import NoisyLinear


class QHead(nn.Module):
    """Dense layers with `outputs` values for each action: [B, A] if that is 1, or else [B, A, outputs].

    A dueling head has the last hidden layer twice, once for the state's value and once for the advantages.
    Layers are called through `forward`: at these sizes `__call__` costs as much as they do.
    """

    def __init__(
        self,
        features: int,
        hidden_sizes: Sequence[int],
        *,
        actions: int,
        outputs: int,
        dueling: bool,
        noise_sigma: float | None,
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
        self.hidden = nn.ModuleList(map(linear, sizes, sizes[1:]))
        self.actions = linear(width, actions * outputs)
        self.value = linear(width, outputs) if dueling else None
        self._shape = (actions, outputs) if outputs > 1 else None

    def forward(self, features: Tensor) -> Tensor:
        for layer in self.hidden:
            if type(layer) is nn.Linear:
                features = rectified_linear(features, layer.weight, layer.bias)
            else:
                features = layer.forward(features).relu_()
        if torch.is_autocast_enabled(features.device.type):
            # bfloat16 has too few digits to tell the values of similar actions apart.
            with torch.autocast(features.device.type, enabled=False):
                return self._outputs(features.float())
        return self._outputs(features)

    def streams(self, features: Tensor) -> Sequence[Tensor]:
        """What the advantages read, and what the value reads."""
        return features.chunk(2, 1) if self._split else (features, features)

    def _outputs(self, features: Tensor) -> Tensor:
        for_actions, for_value = self.streams(features)
        q = self.actions.forward(for_actions)
        if self._shape:
            q = q.unflatten(1, self._shape)
        if self.value is None:
            return q
        value = self.value.forward(for_value)
        return q + ((value[:, None] if self._shape else value) - q.mean(1, keepdim=True))
