"""A deployed policy as one function of tensors, which an exporter can trace.

An agent's `make_exportable(network)` returns a module from a `Row` and a `State` to an output and the next state. The
output is scores [B, A], of which the best legal one is played, or canonical actions [B, D]. A module with memory has
`initial_state()`, for a batch of one; the exporter goes back to that on first rows. One that samples has
`draw_noise(rng, shape)`, which draws standard Gumbel or normal noise from the generator exactly as its policy does.
"""

from typing import NamedTuple

from torch import Tensor, nn

from greenroom.core.nest import Nest
from greenroom.networks.sequence import SequenceNetwork, Steps

State = dict[str, Tensor]


class Row(NamedTuple):
    """One step of each of B streams."""

    observation: Nest  # [B, ...] as the environment emits it
    first: Tensor  # [B] bool
    reward: Tensor  # [B] float32; 0 on first rows, and throughout unless the policy `reads_reward`
    previous_action: Tensor  # [B, ...] as the policy counts it; 0 likewise
    legal: Tensor | None  # [B, A] bool
    noise: Tensor | None  # shaped as the output


class ExportableSequence(nn.Module):
    """Steps the network, and gives its output."""

    def __init__(self, network: SequenceNetwork) -> None:
        super().__init__()
        self.network = network

    def initial_state(self) -> State:
        return {"memory": self.network.initial_state} if self.network.has_memory else {}

    def step(self, encoded: Nest, context: Tensor | None, row: Row, state: State) -> tuple[Tensor, State]:
        steps = Steps(encoded, row.previous_action[:, None], row.reward[:, None], context)
        output, after = self.network.forward(steps, state.get("memory", steps.reward[:, :0]))
        return output[:, 0], {"memory": after} if "memory" in state else {}

    def forward(self, row: Row, state: State) -> tuple[Tensor, State]:
        return self.step(self.network.inputs.forward(row.observation), None, row, state)
