"""A causal transformer over the steps of an episode, with a key-value cache for acting."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from greenroom.networks.matmul import linear


class Transformer(nn.Module):
    """AMAGO's trajectory encoder: a Normformer with sigma-reparametrised matrices. See `networks.trajectories`.

    Args:
        inputs: The size of a token.
        width: That of the layers and the output.
        layers: How many there are.
        heads: Of attention. Each must get an even share of `width`.
        context: The steps that the cache holds while acting.
        positions: "fixed", "learned" or "rotary". A position is the step within the episode, wherever a window starts.
        max_position: With learned positions, how many there are. Later steps share the last.
        dropout: In training.
    """

    def __init__(
        self,
        inputs: int,
        width: int,
        layers: int,
        *,
        heads: int,
        context: int,
        positions: str = "fixed",
        max_position: int = 10_000,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self._width = width
        self._heads = heads
        self._context = context
        self._rotary = positions == "rotary"
        self._dropout = dropout
        self.input = nn.Linear(inputs, width)
        self.norm = nn.LayerNorm(width)
        self.places = nn.Embedding(max_position, width) if positions == "learned" else None
        self.layers = nn.ModuleList(_Layer(width, heads, dropout) for _ in range(layers))

    def forward(self, tokens: Tensor, position: Tensor) -> Tensor:
        x, rotation = self._embed(tokens, position)
        for layer in self.layers:
            assert isinstance(layer, _Layer)
            query, key, value = layer.project(x, rotation)
            x = layer.finish(x, F.scaled_dot_product_attention(query, key, value, is_causal=True))
        return self.norm.forward(x)

    def initial_state(self, streams: int) -> dict[str, Tensor]:
        shape = (streams, len(self.layers), 2, self._heads, self._context, self._width // self._heads)
        return {"cache": torch.zeros(shape)}

    def step(self, tokens: Tensor, position: Tensor, state: dict[str, Tensor]) -> Tensor:
        """The cache is a ring. Slots beyond the position hold an earlier episode, and are masked instead of cleared."""
        streams = torch.arange(len(tokens), device=tokens.device)
        slot = position % self._context
        mask = torch.arange(self._context, device=tokens.device) <= position[:, None, None, None]
        x, rotation = self._embed(tokens[:, None], position[:, None])
        for depth, layer in enumerate(self.layers):
            assert isinstance(layer, _Layer)
            cache = state["cache"][:, depth]  # writing through `unbind` would fix an export's batch size
            query, key, value = layer.project(x, rotation)
            cache[streams, :, :, slot] = torch.stack([key[:, :, 0], value[:, :, 0]], 1)
            x = layer.finish(x, F.scaled_dot_product_attention(query, cache[:, 0], cache[:, 1], mask))
        return self.norm.forward(x[:, 0])

    def _embed(self, tokens: Tensor, position: Tensor) -> tuple[Tensor, Tensor | None]:
        """The first layer's input, and with rotary positions the angles by which queries and keys turn."""
        x = self.input.forward(tokens)
        rotation = None
        if self.places is not None:
            x = x + self.places(position.clamp(max=self.places.num_embeddings - 1))
        elif self._rotary:
            rotation = _angles(position, self._width // self._heads)[:, None]
        else:
            angles = _angles(position, self._width)
            x = x + torch.stack([angles.sin(), angles.cos()], -1).flatten(-2)
        return F.dropout(x, self._dropout, self.training), rotation


def _angles(position: Tensor, width: int) -> Tensor:  # [...] -> [..., width / 2]
    frequencies = 10_000 ** -(torch.arange(0, width, 2, device=position.device) / width)
    return position[..., None] * frequencies


def _rotated(value: Tensor, angles: Tensor) -> Tensor:
    even, odd = value[..., 0::2], value[..., 1::2]
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


class _Layer(nn.Module):
    """One layer but for its attention, which comes between `project` and `finish`."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self._heads = heads
        self._dropout = dropout
        self.norms = nn.ModuleList(nn.LayerNorm(size) for size in (width, width, width, 4 * width))
        self.projection = SigmaLinear(width, 3 * width, bias=False)
        self.output = SigmaLinear(width, width)
        self.head_gains = nn.Parameter(torch.ones(heads, 1, 1))
        self.widen = SigmaLinear(width, 4 * width)
        self.narrow = SigmaLinear(4 * width, width)

    def project(self, x: Tensor, rotation: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """[B, T, D] -> queries, keys and values, each [B, H, T, D / H]."""
        joint = self.projection.forward(self.norms[0].forward(x)).unflatten(2, (3, self._heads, -1))
        query, key, value = joint.permute(2, 0, 3, 1, 4).unbind()
        if rotation is None:
            return query, key, value
        return _rotated(query, rotation), _rotated(key, rotation), value

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        """Adds the attention's result [B, H, T, D / H] to `x`, and applies the feed-forward part."""
        _, attention_norm, input_norm, hidden_norm = self.norms
        joined_heads = (self.head_gains * attended).transpose(1, 2).flatten(2)
        x = x + attention_norm.forward(self.output.forward(joined_heads))
        hidden = F.leaky_relu(self.widen.forward(input_norm.forward(x)))
        return x + F.dropout(self.narrow.forward(hidden_norm.forward(hidden)), self._dropout, self.training)


class SigmaLinear(nn.Linear):
    """A linear layer whose matrix is scaled to a learned spectral norm (Zhai et al. 2023).

    `left` and `right` estimate its top singular vectors, by one power iteration in each training pass. While
    `iterates` is false, as when one batch takes several passes, that is left to a call of `iterate`.
    """

    left: Tensor
    right: Tensor

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__(inputs, outputs, bias)
        nn.init.trunc_normal_(self.weight, std=0.02)
        if bias:
            nn.init.zeros_(self.bias)
        left, _, right = torch.linalg.svd(self.weight.detach(), full_matrices=False)
        self.register_buffer("left", left[:, 0].clone())
        self.register_buffer("right", right[0].clone())
        self.gain = nn.Parameter(torch.ones(()))
        self.iterates = True

    @torch.no_grad()
    def iterate(self) -> None:
        """Makes one power iteration."""
        self.left.copy_(F.normalize(self.weight @ self.right, dim=0))
        self.right.copy_(F.normalize(self.left @ self.weight, dim=0))

    def forward(self, value: Tensor) -> Tensor:
        if self.training and self.iterates:
            self.iterate()
        spectral_norm = self.left @ self.weight @ self.right
        weight = self.weight * (self.gain / spectral_norm)
        return linear(value.flatten(0, -2), weight, self.bias).unflatten(0, value.shape[:-1])
