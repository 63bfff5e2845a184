"""Ensembles of dense networks: E members with weights of their own, mostly in one batched product a layer.

Each maps inputs [B, I], which the members share, to outputs [E, B, O]. A lone network is an ensemble of one.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from greenroom.networks.heads import truncated_normal_linear
from greenroom.networks.matmul import linear, suits_onednn
from greenroom.networks.torsos import LayerNormMLP

_LEAST_BFLOAT16_ROWS = 64  # for fewer, casting the weights costs more than the product saves


class EnsembleLinear(nn.Module):
    """A linear layer for each member, [E, B, I] -> [E, B, O]. It computes in the precision of its inputs.

    Args:
        members: E.
        inputs: I.
        outputs: O.
        initialize: Fills one member's weights [O, I], whose biases then start at 0. None is `nn.Linear`'s start.
    """

    def __init__(
        self, members: int, inputs: int, outputs: int, initialize: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        super().__init__()
        if initialize is None:
            bound = 1 / math.sqrt(inputs)
            weight = torch.empty(members, inputs, outputs).uniform_(-bound, bound)
            bias = torch.empty(members, 1, outputs).uniform_(-bound, bound)
        else:
            weight = torch.stack([initialize(torch.empty(outputs, inputs)).T for _ in range(members)])
            bias = torch.zeros(members, 1, outputs)
        self.weight = nn.Parameter(weight.contiguous())
        self.bias = nn.Parameter(bias)

    def forward(self, inputs: Tensor) -> Tensor:
        if len(self.weight) == 1 and suits_onednn(inputs[0], self.weight):  # which has no batched product
            return linear(inputs.squeeze(0), self.weight.squeeze(0).T, self.bias.flatten()).unsqueeze(0)
        if inputs.dtype == self.weight.dtype:
            return torch.baddbmm(self.bias, inputs, self.weight)
        return torch.baddbmm(self.bias.to(inputs.dtype), inputs, self.weight.to(inputs.dtype))


class EnsembleLayerNorm(nn.Module):
    """Layer normalisation of [E, B, `width`], with a gain and a bias for each of the `members`."""

    def __init__(self, members: int, width: int) -> None:
        super().__init__()
        shape = (width,) if members == 1 else (members, 1, width)
        self.weight = nn.Parameter(torch.ones(shape))
        self.bias = nn.Parameter(torch.zeros(shape))
        self._shape = (width,)

    def forward(self, inputs: Tensor) -> Tensor:
        if self.weight.ndim == 1:
            return F.layer_norm(inputs, self._shape, self.weight, self.bias)
        return torch.addcmul(self.bias, F.layer_norm(inputs, self._shape), self.weight)


class ReluEnsemble(nn.Module):
    """Linear layers with ReLUs between them.

    Args:
        inputs: I.
        sizes: The widths of the hidden layers.
        outputs: O.
        members: E.
        bfloat16: Whether large batches go from one hidden layer to the next in bfloat16.
    """

    def __init__(
        self, inputs: int, sizes: Sequence[int], outputs: int, *, members: int = 1, bfloat16: bool = False
    ) -> None:
        super().__init__()
        self.first = EnsembleLinear(members, inputs, sizes[0])
        self.hidden = nn.ModuleList(EnsembleLinear(members, *pair) for pair in itertools.pairwise(sizes))
        self.output = EnsembleLinear(members, sizes[-1], outputs)
        self._members = members
        self._bfloat16 = bfloat16

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.first.forward(inputs.expand(self._members, -1, -1)).relu_()
        if self._bfloat16 and inputs.shape[0] >= _LEAST_BFLOAT16_ROWS:
            hidden = hidden.bfloat16()
        for layer in self.hidden:
            hidden = layer.forward(hidden).relu_()
        return self.output.forward(hidden.float())


class ResidualEnsemble(nn.Module):
    """SimBa's network (Lee et al. 2025): a linear layer, residual blocks, a layer norm and a linear output.

    Args:
        inputs: I.
        sizes: The width between the blocks, and then the inner width of each block. SimBa's critic is 512, 2048, 2048.
        outputs: O.
        members: E.
        bfloat16: Whether the blocks multiply large batches in bfloat16. Their sum stays float32.
    """

    def __init__(
        self, inputs: int, sizes: Sequence[int], outputs: int, *, members: int = 1, bfloat16: bool = False
    ) -> None:
        super().__init__()
        width, *inner_widths = sizes
        self.first = EnsembleLinear(members, inputs, width, nn.init.orthogonal_)
        self.blocks = nn.ModuleList(_Block(members, width, inner_width) for inner_width in inner_widths)
        self.norm = EnsembleLayerNorm(members, width)
        self.output = EnsembleLinear(members, width, outputs, nn.init.orthogonal_)
        self._members = members
        self._bfloat16 = bfloat16

    def forward(self, inputs: Tensor) -> Tensor:
        bfloat16 = self._bfloat16 and inputs.shape[0] >= _LEAST_BFLOAT16_ROWS
        hidden = self.first.forward(inputs.expand(self._members, -1, -1))
        for block in self.blocks:
            hidden = hidden + block.forward(hidden, bfloat16)
        return self.output.forward(self.norm.forward(hidden))


class _Block(nn.Module):
    def __init__(self, members: int, width: int, inner_width: int) -> None:
        super().__init__()
        self.norm = EnsembleLayerNorm(members, width)
        self.expand = EnsembleLinear(members, width, inner_width, nn.init.kaiming_normal_)
        self.contract = EnsembleLinear(members, inner_width, width, nn.init.kaiming_normal_)

    def forward(self, hidden: Tensor, bfloat16: bool) -> Tensor:
        hidden = self.norm.forward(hidden)
        if bfloat16:
            hidden = hidden.bfloat16()
        return self.contract.forward(self.expand.forward(hidden).relu_()).float()


class LayerNormEnsemble(nn.Module):
    """Acme's network for control: a `LayerNormMLP` and a linear output that starts near 0. Members run in turn.

    Args:
        inputs: I.
        sizes: The widths of the hidden layers.
        outputs: O.
        members: E.
    """

    def __init__(self, inputs: int, sizes: Sequence[int], outputs: int, *, members: int = 1) -> None:
        super().__init__()
        self.members = nn.ModuleList(
            nn.Sequential(LayerNormMLP(inputs, sizes), truncated_normal_linear(sizes[-1], outputs, 1e-4))
            for _ in range(members)
        )

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.stack([member(inputs) for member in self.members])
