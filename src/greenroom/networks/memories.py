"""Recurrent layers. Each maps inputs [B, T, F] and a state [B, S] to outputs [B, T, H] and the next state."""

import torch
from torch import Tensor, nn


class LSTM(nn.LSTM):
    def __init__(self, inputs: int, size: int) -> None:
        super().__init__(inputs, size, batch_first=True)
        self.state_size = 2 * size
        with torch.no_grad():  # a forget gate that starts half shut would halve memories and gradients each step
            self.get_parameter("bias_ih_l0")[size : 2 * size] += 1

    def unroll(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        hidden, cell = state.chunk(2, 1)
        if inputs.shape[1] == 1:  # the sequence kernel's set-up costs several single steps
            hidden, cell = torch.lstm_cell(inputs[:, 0], (hidden, cell), *self.all_weights[0])
            return hidden[:, None], torch.cat([hidden, cell], 1)
        outputs, (hidden, cell) = self.forward(inputs, (hidden[None].contiguous(), cell[None].contiguous()))
        return outputs, torch.cat([hidden[0], cell[0]], 1)


class GRU(nn.GRU):
    def __init__(self, inputs: int, size: int) -> None:
        super().__init__(inputs, size, batch_first=True)
        self.state_size = size
        with torch.no_grad():  # the update gate, which keeps the old state
            self.get_parameter("bias_ih_l0")[size : 2 * size] += 1

    def unroll(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        outputs, hidden = self.forward(inputs, state[None].contiguous())
        return outputs, hidden[0]


MEMORIES: dict[str, type[LSTM | GRU]] = {"lstm": LSTM, "gru": GRU}
