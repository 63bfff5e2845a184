"""A causal Normformer with sigma-reparametrised matrices, and a key-value cache for each stream."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from greenroom.agents.amago.config import AMAGOConfig

State = dict[str, Tensor]


def angles(position: Tensor, width: int) -> Tensor:  # [...] -> [..., width / 2]
    return position[..., None] * 10_000 ** -(torch.arange(0, width, 2, device=position.device) / width)


class SigmaLinear(nn.Linear):
    """Its matrix is divided by its largest singular value, and scaled by a learned number (Zhai et al. 2023)."""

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

    def forward(self, value: Tensor) -> Tensor:
        if self.training:
            with torch.no_grad():
                self.left.copy_(F.normalize(self.weight @ self.right, dim=0))
                self.right.copy_(F.normalize(self.left @ self.weight, dim=0))
        return F.linear(value, self.weight * (self.gain / (self.left @ self.weight @ self.right)), self.bias)


def _rotated(value: Tensor, turn: Tensor) -> Tensor:
    even, odd = value[..., 0::2], value[..., 1::2]
    return torch.stack([even * turn.cos() - odd * turn.sin(), even * turn.sin() + odd * turn.cos()], -1).flatten(-2)


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self._heads, self._dropout = heads, dropout
        self.norms = nn.ModuleList(nn.LayerNorm(size) for size in (width, width, width, 4 * width))
        self.projection, self.output = SigmaLinear(width, 3 * width, bias=False), SigmaLinear(width, width)
        self.head_gains = nn.Parameter(torch.ones(heads, 1, 1))
        self.widen, self.narrow = SigmaLinear(width, 4 * width), SigmaLinear(4 * width, width)

    def project(self, x: Tensor, turn: Tensor | None) -> tuple[Tensor, ...]:
        """[B, T, D] -> queries, keys and values, each [B, H, T, D / H]."""
        joint = self.projection.forward(self.norms[0].forward(x)).unflatten(2, (3, self._heads, -1))
        query, key, value = joint.permute(2, 0, 3, 1, 4).unbind()
        return (query, key, value) if turn is None else (_rotated(query, turn), _rotated(key, turn), value)

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        _, after, before, inner = self.norms
        x = x + after.forward(self.output.forward((self.head_gains * attended).transpose(1, 2).flatten(2)))
        hidden = inner.forward(F.leaky_relu(self.widen.forward(before.forward(x))))
        return x + F.dropout(self.narrow.forward(hidden), self._dropout, self.training)


class Transformer(nn.Module):
    """A position is the step within the episode, wherever the window starts."""

    def __init__(self, config: AMAGOConfig) -> None:
        super().__init__()
        self._config, width = config, config.memory_size
        self.input, self.norm = nn.Linear(config.token_size, width), nn.LayerNorm(width)
        self.places = nn.Embedding(config.max_position, width) if config.position_embedding == "learned" else None
        self.layers = nn.ModuleList(
            _Layer(width, config.attention_heads, config.dropout) for _ in range(config.memory_layers)
        )

    def _embed(self, tokens: Tensor, position: Tensor) -> tuple[Tensor, Tensor | None]:
        config, x, turn = self._config, self.input.forward(tokens), None
        if self.places is not None:
            x = x + self.places(position.clamp(max=config.max_position - 1))
        elif config.position_embedding == "rotary":
            turn = angles(position, config.memory_size // config.attention_heads)[:, None]
        else:
            phase = angles(position, config.memory_size)
            x = x + torch.stack([phase.sin(), phase.cos()], -1).flatten(-2)
        return F.dropout(x, config.dropout, self.training), turn

    def forward(self, tokens: Tensor, position: Tensor) -> Tensor:
        x, turn = self._embed(tokens, position)
        for layer in self.layers:
            assert isinstance(layer, _Layer)
            query, key, value = layer.project(x, turn)
            x = layer.finish(x, F.scaled_dot_product_attention(query, key, value, is_causal=True))
        return self.norm.forward(x)

    def initial_state(self, streams: int) -> State:
        config = self._config
        shape = (config.memory_layers, 2, config.attention_heads, config.max_seq_len)
        return {"cache": torch.zeros(streams, *shape, config.memory_size // config.attention_heads)}

    def step(self, tokens: Tensor, position: Tensor, state: State) -> Tensor:
        """The cache is a ring. Slots beyond the position hold an earlier episode, and are masked instead of cleared."""
        length, each = self._config.max_seq_len, torch.arange(len(tokens), device=tokens.device)
        slot, mask = position % length, torch.arange(length, device=tokens.device) <= position[:, None, None, None]
        x, turn = self._embed(tokens[:, None], position[:, None])
        for depth, layer in enumerate(self.layers):
            assert isinstance(layer, _Layer)
            cache = state["cache"][:, depth]  # writing through `unbind` would fix an export's batch size
            query, key, value = layer.project(x, turn)
            cache[each, :, :, slot] = torch.stack([key[:, :, 0], value[:, :, 0]], 1)
            x = layer.finish(x, F.scaled_dot_product_attention(query, cache[:, 0], cache[:, 1], mask))
        return self.norm.forward(x[:, 0])
