"""Critics: networks from a state's features and an action to its value."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from greenroom.networks.heads import truncated_normal_linear
from greenroom.networks.matmul import bulk_linear, linear, may_call_onednn, prefers_onednn
from greenroom.networks.torsos import LayerNormMLP

_CHUNK_NUMBERS = 2**19  # a layer's output for this many stays in a CPU's cache until the next layer reads it


class Critic(nn.Module):
    """DMPO's critic: features [B, F] and a continuous action [B, D] -> [B, outputs].

    Args:
        features: F.
        actions: D.
        sizes: The widths of the hidden layers.
        outputs: 1 for a value, or the number of atoms.
        bfloat16: Whether `of_samples` may use it.
    """

    def __init__(
        self, features: int, actions: int, sizes: Sequence[int], outputs: int = 1, *, bfloat16: bool = False
    ) -> None:
        super().__init__()
        self.body = LayerNormMLP(features + actions, sizes)
        self.output = truncated_normal_linear(sizes[-1], outputs, 1.0)
        self._features = features
        self._width = max(sizes)
        self._bfloat16 = bfloat16

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        return self.output.forward(self.body.forward(torch.cat([features, action], 1)))

    @torch.no_grad()
    def of_samples(self, features: Tensor, actions: Tensor) -> Tensor:
        """`forward` for N actions a state, [N, B, D] -> [N, B, outputs]. Most of a DMPO update is spent here.

        The features go through the first layer once, not N times.
        """
        first = self.body.first
        from_features = linear(features, first.weight[:, : self._features].contiguous(), first.bias)
        action_weight = first.weight[:, self._features :].contiguous()

        def first_layer(some_actions: Tensor) -> Tensor:
            from_actions = linear(some_actions.flatten(0, -2), action_weight)
            summed = from_actions.unflatten(0, (-1, len(features))).add_(from_features)
            return _tanh_(self.body.norm.forward(summed)).flatten(0, 1)

        layers = self._hidden_layers(anchor=first_layer(actions[0]) if self._bfloat16 else None)
        chunk_size = len(actions)
        if features.is_cpu:
            chunk_size = max(1, _CHUNK_NUMBERS // (len(features) * self._width))
        outputs = []
        for chunk in actions.split(chunk_size):
            hidden = first_layer(chunk)
            for layer in layers:
                hidden = _elu_(layer(hidden))
            outputs.append(bulk_linear(hidden, self.output.weight, self.output.bias))
        return torch.cat(outputs).unflatten(0, actions.shape[:2])

    def _hidden_layers(self, anchor: Tensor | None) -> list[Callable[[Tensor], Tensor]]:
        """The layers after the first. Given its output for one sample of each state, they work in bfloat16."""
        layers: list[Callable[[Tensor], Tensor]] = []
        for layer in self.body.rest:
            weight, bias = layer.parameters()
            if anchor is None:
                layers.append(partial(bulk_linear, weight=weight, bias=bias))
            else:
                anchor_output = linear(anchor, weight, bias)
                layers.append(partial(_linear_near_anchor, anchor, anchor_output, weight.bfloat16()))
                anchor = F.elu(anchor_output)
        return layers


def _linear_near_anchor(anchor: Tensor, anchor_output: Tensor, weight: Tensor, inputs: Tensor) -> Tensor:
    """A layer on `inputs` [n * B, I], given its exact output for each state's `anchor` [B, I].

    Only the differences are multiplied in bfloat16. An action often moves a unit by less than that type's rounding
    step, and a state's samples would then be ranked by noise.
    """
    differences = inputs.unflatten(0, (-1, len(anchor))).sub_(anchor).bfloat16()
    return F.linear(differences, weight).float().add_(anchor_output).flatten(0, 1)


def _tanh_(values: Tensor) -> Tensor:
    if not (values.is_cpu and may_call_onednn() and prefers_onednn()):
        return values.tanh_()
    # tanh(x) is 2 * sigmoid(2x) - 1. Its own kernel is MKL's, which is several times slower on these processors.
    return values.mul_(2).sigmoid_().mul_(2).sub_(1)


def _elu_(values: Tensor) -> Tensor:
    if not values.is_cpu:
        return F.elu_(values)
    # exp(x) - 1 is never below x, and where the two bounds cross the upper one wins. ELU's own kernel is far slower.
    return values.clamp_(values.new_zeros(()), values.exp().sub_(1))


class Critics(nn.Module):
    """E critics: features [B, F] and a continuous action [B, D] -> [E, B, outputs].

    Args:
        body: One of the networks in `ensembles`, with F + D inputs.
    """

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        return self.body.forward(torch.cat([features, action], 1))


class CriticEnsemble(nn.Module):
    """AMAGO's E critics for G discounts: states [N, D] and actions [..., N, G, A] -> values [E, ..., N, G].

    With discrete actions and no bins, each critic outputs a table of all actions and discounts, and `action` may be a
    distribution. Otherwise the action and the discount are inputs.

    Args:
        features: D.
        actions: A. Discrete actions are one-hot.
        sizes: The widths of the hidden layers.
        num_critics: E.
        discounts: [G].
        continuous: Whether actions are.
        num_bins: If given, each value is this many logits, along a further axis.
        dueling: Whether a table is a state's value plus each action's advantage (Wang et al. 2016).
    """

    horizons: Tensor

    def __init__(
        self,
        features: int,
        actions: int,
        sizes: Sequence[int],
        *,
        num_critics: int,
        discounts: Tensor,
        continuous: bool,
        num_bins: int | None = None,
        dueling: bool = False,
    ) -> None:
        super().__init__()
        self._features = features
        self._continuous = continuous
        self._value_shape = () if num_bins is None else (num_bins,)
        self._tabular = not continuous and num_bins is None
        self._dueling = dueling and self._tabular
        if self._tabular:
            columns = 1 + actions if self._dueling else actions
            inputs, outputs = features, len(discounts) * columns
        else:
            inputs, outputs = features + actions + 1, num_bins or 1
        self.weights = nn.ParameterList()
        self.biases = nn.ParameterList()
        for before, after in itertools.pairwise((inputs, *sizes, outputs)):
            self.weights.append(torch.empty(num_critics, before, after).uniform_(-1, 1) / before**0.5)
            self.biases.append(torch.empty(num_critics, 1, after).uniform_(-1, 1) / before**0.5)
        if self._dueling:  # all actions start equal, so the actor does not settle on the critics' first noise
            for parameter in (self.weights[-1], self.biases[-1]):
                parameter.detach().unflatten(2, (len(discounts), -1))[..., 1:] = 0
        if not self._tabular:
            # As one small input among the state's many, the action would be ignored until the policy had settled.
            active_inputs = actions if continuous else 1
            self.weights[0].detach()[:, features:-1] *= (inputs / active_inputs) ** 0.5
        self.register_buffer("horizons", (1 + 1 / (1 - discounts)).log()[:, None], persistent=False)

    def forward(self, state: Tensor, action: Tensor, *, frozen: bool = False) -> Tensor:
        """With `frozen`, a gradient reaches the inputs alone."""
        weights, biases = list(self.weights), list(self.biases)
        if frozen:
            weights = [weight.detach() for weight in weights]
            biases = [bias.detach() for bias in biases]
        count = len(weights[0])
        hidden = torch.baddbmm(biases[0], state.expand(count, -1, -1), weights[0][:, : self._features])  # [E, N, H]
        if not self._tabular:
            hidden = self._add_action(hidden, action, weights[0][:, self._features :])
        for weight, bias in zip(weights[1:], biases[1:], strict=True):
            hidden = torch.baddbmm(bias, F.leaky_relu_(hidden), weight)
        if not self._tabular:
            return hidden.view(count, *action.shape[:-1], *self._value_shape)
        table = hidden.view(count, *[1] * (action.ndim - 3), *action.shape[-3:-1], -1)
        if self._dueling:
            value, advantages = table[..., :1], table[..., 1:]
            table = value + advantages - advantages.mean(-1, keepdim=True)
        return (table * action).sum(-1)

    def _add_action(self, from_state: Tensor, action: Tensor, weight: Tensor) -> Tensor:
        """Completes the first layer for each action and discount, [E, ... * N * G, H]. The state's part is shared."""
        if self._continuous:
            action = action.clamp(-0.999, 0.999)
        inputs = torch.cat([action, self.horizons.expand(*action.shape[:-1], 1)], -1)
        count, num_states, width = from_state.shape
        from_action = (inputs.flatten(0, -2) @ weight).view(count, -1, num_states, len(self.horizons), width)
        return (from_action + from_state[:, None, :, None]).flatten(1, 3)
