"""What the agents that learn from sequences have in common: building, stepping and unrolling their network."""

import itertools
import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from greenroom.agents.definition import Compute
from greenroom.agents.settings import MemorySettings, SequenceSettings
from greenroom.core import nest
from greenroom.core.errors import InputError
from greenroom.core.protocols import PREVIOUS_ACTION, PolicyState
from greenroom.core.rows import Batch, Extras, Rows
from greenroom.core.specs import EnvironmentSpec, ImageLayout, count_actions
from greenroom.networks.custom import as_module, describe_output, mode_dependent_layers, probe, training_mode
from greenroom.networks.heads import QHead
from greenroom.networks.inputs import Inputs, to_tensors
from greenroom.networks.residual import ResidualTorso
from greenroom.networks.sequence import Composed, Custom, SequenceNetwork, Steps
from greenroom.networks.torsos import ConvTorso, Flatten, NestTorso, dense_layers
from greenroom.replay import STATE, Windows

log = logging.getLogger("greenroom")

VERSION = "version"  # the extra that says which weights chose an action


def make_network(
    spec: EnvironmentSpec,
    config: MemorySettings,
    compute: Compute,
    parts: Mapping[str, Any],
    *,
    head: Callable[[int], nn.Module],
    join: Callable[[Any], Tensor],
    context: int = 0,
) -> SequenceNetwork:
    """`head` builds the layers after the memory. `join` gives a user's whole network's output the same form.

    `context` counts the further numbers that come with each step.
    """
    inputs = Inputs(spec.observations, center_images=config.center_images)
    actions = count_actions(spec.actions, "This agent")
    network: SequenceNetwork
    if "network" in parts:
        network = Custom(inputs, as_module(parts["network"], spec, "network"), join, actions, context, compute.device)
    else:
        custom = "torso" in parts
        torso = (
            as_module(parts["torso"], spec, "torso") if custom else NestTorso(spec.observations, image_torso(config))
        )
        features = probe(torso, inputs, "torso")[0].numel()
        network = Composed(
            inputs,
            nn.Sequential(torso, Flatten(), *dense_layers(features, config.hidden_sizes)),
            features=(features, *config.hidden_sizes)[-1],
            actions=actions,
            context=context,
            memory=config.memory,
            memory_size=config.memory_size,
            head=head,
            custom=custom,
            bfloat16=compute.bfloat16,
        )
    compute.place(network, inputs)
    if compute.bfloat16 and not network.custom:
        inputs.use_bfloat16()
    if layers := mode_dependent_layers(network):
        log.warning(
            "With %s in the network, the learner's outputs differ from the actor's even under the same weights, which "
            "distorts stored states and importance ratios. Prefer LayerNorm, or freeze that part.",
            " and ".join(layers),
        )
    return network


def make_q_network(
    spec: EnvironmentSpec, config: SequenceSettings, compute: Compute, parts: Mapping[str, Any], context: int = 0
) -> SequenceNetwork:
    actions = count_actions(spec.actions, "This agent")

    def join(output: Any) -> Tensor:
        if not isinstance(output, Tensor) or output.shape[-1:] != (actions,):
            raise InputError(
                f"The network's output is {describe_output(output)}, but this agent needs a value for each of "
                f"{actions} actions. To have the memory and the head added, pass it as torso."
            )
        return output

    options: dict[str, Any] = {"actions": actions, "outputs": 1, "dueling": config.dueling, "noise_sigma": None}
    head = partial(QHead, hidden_sizes=config.head_sizes, **options)
    network = make_network(spec, config, compute, parts, head=head, join=join, context=context)
    if config.memory is not None and not network.has_memory:
        raise InputError(
            "The network has no initial_state, so it would remember nothing. Pass it as torso to have a memory "
            "added, or set memory to none."
        )
    return network


def windows(config: SequenceSettings) -> Windows:
    return Windows(steps=config.trace_length, period=config.sequence_period, lead=config.burn_in)


def image_torso(config: MemorySettings) -> Callable[[ImageLayout], nn.Module]:
    if config.torso_type == "mlp":
        return lambda _: Flatten()
    if config.torso_type == "residual":
        return partial(ResidualTorso, norm=config.residual_norm)
    return partial(ConvTorso, convolutions=config.convolutions())


class SequencePolicy:
    """Steps the network, and keeps each stream's state and previous action. A subclass chooses the actions."""

    def __init__(self, network: SequenceNetwork) -> None:
        self._network = network
        self.reads_reward = network.has_memory

    def initial_memory(self, num_streams: int) -> dict[str, Any]:
        initial = self._network.initial_state.numpy(force=True)
        return {STATE: initial.repeat(num_streams, 0), PREVIOUS_ACTION: np.zeros(num_streams, np.int64)}

    def _context(self, state: PolicyState, rows: Rows) -> Extras:
        """The extras that the network's `context` reads."""
        return {}

    def _choose(self, state: PolicyState, rows: Rows, output: Tensor) -> tuple[np.ndarray, Extras]:
        raise NotImplementedError

    @torch.inference_mode()
    def act(self, state: PolicyState, rows: Rows) -> tuple[np.ndarray, Extras]:
        network, memory = self._network, state.memory
        before, initial = memory[STATE][rows.stream], network.initial_state  # a copy, for replay
        if before.size and rows.first.any():
            before[rows.first] = initial.numpy(force=True)
        previous = np.where(rows.first, 0, memory[PREVIOUS_ACTION][rows.stream])
        reward, device = rows.reward.astype(np.float32), initial.device
        observation = network.inputs.forward(to_tensors(rows.observation, device))
        context = network.context({k: to_tensors(v[:, None], device) for k, v in self._context(state, rows).items()})
        steps = Steps(observation, to_tensors(previous[:, None], device), to_tensors(reward[:, None], device), context)
        output, after = network.forward(steps, to_tensors(before, device))
        actions, extras = self._choose(state, rows, output[:, 0])
        memory[PREVIOUS_ACTION][rows.stream] = actions
        extras[VERSION] = np.full(len(actions), network.version)
        if before.size:
            memory[STATE][rows.stream], extras[STATE] = after.numpy(force=True), before
        return actions, extras


def without_idle_rows(batch: Batch) -> Batch:
    """Drops the trailing rows that are padding in every window. On a GPU, a fixed shape is worth more."""
    if not batch.valid.is_cpu or (end := int(batch.valid.any(0).nonzero()[-1]) + 1) == batch.valid.shape[1]:
        return batch
    return Batch(**nest.apply(lambda leaf: leaf[:, :end], batch.timed_columns()), **batch.item_columns())


def steps_of(network: SequenceNetwork, batch: Batch, rows: slice) -> Steps:
    """The inputs that the policy had at these rows."""
    earlier = torch.where(batch.valid[:, :-1], batch.action[:, :-1], 0)
    previous = torch.cat([batch.previous_action[:, None], earlier], 1)
    steps = network.steps(*nest.apply(lambda leaf: leaf[:, rows], (batch.observation, previous, batch.reward)))
    return steps._replace(context=network.context({name: each[:, rows] for name, each in batch.extras.items()}))


def unroll_both(
    online: SequenceNetwork, target: SequenceNetwork, batch: Batch, config: SequenceSettings
) -> tuple[Tensor, Tensor]:
    """Their outputs after the burn-in. Only the first has a gradient."""
    online_state, target_state = _burn_in((online, target), batch, config)
    steps = steps_of(online, batch, slice(config.burn_in, None))
    with torch.no_grad():
        target_output, _ = target(steps, target_state)
    with training_mode(online):
        return online(steps, online_state)[0], target_output


@torch.no_grad()
def _burn_in(networks: tuple[SequenceNetwork, ...], batch: Batch, config: SequenceSettings) -> list[Tensor]:
    """The stored state came from older weights, so each network replays a prefix to refresh its own.

    Near an episode's start that prefix is shorter, by whole periods. It is replayed a period at a time, so
    that each stretch is either all padding or all real, and fused recurrent kernels need no mask.
    """
    states = [start_state(networks[0], batch, stored=config.stored_state)] * len(networks)
    edges = sorted({0, *range(config.burn_in, 0, -config.sequence_period)})
    for start, end in itertools.pairwise(edges):
        real = batch.valid[:, start, None]
        if networks[0].has_memory and (not real.is_cpu or real.any()):
            steps = steps_of(networks[0], batch, slice(start, end))
            states = [torch.where(real, net(steps, old)[1], old) for net, old in zip(networks, states, strict=True)]
    return states


def start_state(network: SequenceNetwork, batch: Batch, *, stored: bool = True) -> Tensor:
    """No policy recorded a state for a demonstration, so that starts from the initial one."""
    initial = network.initial_state.expand(len(batch.valid), -1)
    if batch.state is None or not stored:
        return initial
    return (
        batch.state if batch.demonstration is None else torch.where(batch.demonstration[:, None], initial, batch.state)
    )


def fit_inputs(network: SequenceNetwork, batch: Batch) -> None:
    network.inputs.fit(nest.apply(lambda leaf: leaf[batch.valid], batch.observation))


def policy_lag(network: SequenceNetwork, batch: Batch, row: int) -> Tensor:
    """Mean updates since the agent's own items began."""
    own = torch.ones_like(batch.valid[:, 0]) if batch.demonstration is None else ~batch.demonstration
    age = network.version - batch.extras[VERSION][:, row] if VERSION in batch.extras else 0
    return (age * own).sum() / own.sum().clamp(min=1)
