"""The trajectory encoders. Each reads whole windows with `forward`, and one step of each stream with `step`.

`step` changes its state in place, and begins anew wherever the position is 0.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from greenroom.agents.amago.config import AMAGOConfig
from greenroom.agents.amago.timesteps import mlp
from greenroom.agents.amago.transformer import State, Transformer

_STATE_SIZE, _KERNEL, _EXPANSION = 16, 4, 2  # Mamba's


def _forget(state: State, position: Tensor) -> None:
    for each in state.values():
        each.masked_fill_((position == 0).view(-1, *[1] * (each.ndim - 1)), 0)


class FeedForward(nn.Module):
    def __init__(self, config: AMAGOConfig) -> None:
        super().__init__()
        width = config.memory_size
        self.input = nn.Linear(config.token_size, width)
        self.blocks = nn.ModuleList(mlp(width, 4 * width, width) for _ in range(config.memory_layers))
        self.output = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))

    def forward(self, tokens: Tensor, position: Tensor) -> Tensor:
        x = F.leaky_relu(self.input(tokens))
        for block in self.blocks:
            x = x + F.leaky_relu(block(x))
        return self.output(x)

    def initial_state(self, streams: int) -> State:
        return {}

    def step(self, tokens: Tensor, position: Tensor, state: State) -> Tensor:
        return self.forward(tokens, position)


class Recurrent(nn.Module):
    def __init__(self, config: AMAGOConfig) -> None:
        super().__init__()
        width = config.memory_size
        self.gru = nn.GRU(config.token_size, width, config.memory_layers, batch_first=True)
        self.output = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))

    def forward(self, tokens: Tensor, position: Tensor) -> Tensor:
        return self.output(self.gru(tokens)[0])

    def initial_state(self, streams: int) -> State:
        return {"hidden": torch.zeros(streams, self.gru.num_layers, self.gru.hidden_size)}

    def step(self, tokens: Tensor, position: Tensor, state: State) -> Tensor:
        _forget(state, position)
        outputs, hidden = self.gru(tokens[:, None], state["hidden"].transpose(0, 1).contiguous())
        state["hidden"].copy_(hidden.transpose(0, 1))
        return self.output(outputs[:, 0])


class _MambaBlock(nn.Module):
    """A selective state-space layer (Gu and Dao 2023), scanned a step at a time."""

    def __init__(self, width: int) -> None:
        super().__init__()
        inner, self._rank = _EXPANSION * width, math.ceil(width / 16)
        self.norm, self.input = nn.LayerNorm(width), nn.Linear(width, 2 * inner, bias=False)
        self.taps = nn.Parameter(torch.empty(_KERNEL + 1, inner).uniform_(-0.5, 0.5))  # the last row is the bias
        self.select = nn.Linear(inner, self._rank + 2 * _STATE_SIZE, bias=False)
        self.pace = nn.Linear(self._rank, inner)
        self.pace.bias.detach().uniform_(math.log(1e-3), math.log(0.1)).exp_().expm1_().log_()
        self.log_decay = nn.Parameter(torch.arange(1.0, _STATE_SIZE + 1).log()[:, None].repeat(1, inner))
        self.skip, self.output = nn.Parameter(torch.ones(inner)), nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor, recent: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[B, T, D], the convolution's earlier inputs [B, 3, E] and the state [B, N, E] -> the same three."""
        inputs, gate = self.input(self.norm(x)).chunk(2, 2)
        length, padded = x.shape[1], torch.cat([recent, inputs], 1)
        mixed = F.silu(sum((padded[:, k : k + length] * self.taps[k] for k in range(_KERNEL)), self.taps[-1]))
        pace, into, out_of = self.select(mixed).split([self._rank, _STATE_SIZE, _STATE_SIZE], 2)
        pace, rate, outputs = F.softplus(self.pace(pace)), -self.log_decay.exp(), []
        steps = (
            each.unbind(1)
            for each in (pace[:, :, None], (pace * mixed)[:, :, None], into[..., None], out_of[:, :, None])
        )
        for elapsed, amount, direction, reading in zip(*steps, strict=True):
            hidden = torch.baddbmm((elapsed * rate).exp() * hidden, direction, amount)
            outputs.append(reading.bmm(hidden))
        y = torch.addcmul(torch.cat(outputs, 1), self.skip, mixed) * F.silu(gate)
        return x + self.output(y), padded[:, length:], hidden


class Mamba(nn.Module):
    def __init__(self, config: AMAGOConfig) -> None:
        super().__init__()
        self._inner = _EXPANSION * config.memory_size
        self.input, self.norm = nn.Linear(config.token_size, config.memory_size), nn.LayerNorm(config.memory_size)
        self.blocks = nn.ModuleList(_MambaBlock(config.memory_size) for _ in range(config.memory_layers))

    def forward(self, tokens: Tensor, position: Tensor) -> Tensor:
        x = self.input(tokens)
        recent, hidden = (x.new_zeros(len(x), size, self._inner) for size in (_KERNEL - 1, _STATE_SIZE))
        for block in self.blocks:
            x, _, _ = block(x, recent, hidden)
        return self.norm(x)

    def initial_state(self, streams: int) -> State:
        sizes = {"recent": _KERNEL - 1, "hidden": _STATE_SIZE}
        return {name: torch.zeros(streams, len(self.blocks), size, self._inner) for name, size in sizes.items()}

    def step(self, tokens: Tensor, position: Tensor, state: State) -> Tensor:
        _forget(state, position)
        x, recent, hidden = self.input(tokens[:, None]), state["recent"], state["hidden"]
        for depth, block in enumerate(self.blocks):
            x, recent[:, depth], hidden[:, depth] = block(x, recent[:, depth], hidden[:, depth])
        return self.norm(x[:, 0])


Encoder = Transformer | Recurrent | FeedForward | Mamba
ENCODERS: dict[str, type[Encoder]] = {"transformer": Transformer, "rnn": Recurrent, "ff": FeedForward, "mamba": Mamba}
