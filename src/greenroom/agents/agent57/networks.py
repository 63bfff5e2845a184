"""Agent57's networks: the values of its two rewards, and those that measure novelty."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from greenroom.agents import sequence_networks
from greenroom.agents.agent57 import mixtures
from greenroom.agents.agent57.config import Agent57Config
from greenroom.agents.bandit import empty_windows
from greenroom.agents.definition import Compute, with_copied_modules
from greenroom.core.errors import InputError
from greenroom.core.nest import Nest
from greenroom.core.specs import EnvironmentSpec, count_actions
from greenroom.losses.returns import signed_hyperbolic, signed_parabolic
from greenroom.networks.custom import probe
from greenroom.networks.heads import QHead
from greenroom.networks.inputs import Inputs
from greenroom.networks.sequence import ComposedNetwork, SequenceNetwork, Steps
from greenroom.networks.torsos import NestTorso, dense_layers

MIXTURE, INTRINSIC_REWARD, STATISTICS = "mixture", "intrinsic_reward", "statistics"  # extras

_DISTILLED = 128  # the outputs that the predictor must match
_CLASSIFIER_WIDTH = 128


def _share_trained_weights(first: nn.Module, second: nn.Module) -> bool:
    trained = {parameter for parameter in first.parameters() if parameter.requires_grad}
    return not trained.isdisjoint(second.parameters())


class Values(SequenceNetwork):
    """The extrinsic and the intrinsic Q network side by side, or NGU's one: outputs [B, T, K, A], states joined."""

    betas: Tensor  # each mixture's weight on the intrinsic reward; with `relative_beta`, the learner moves them

    def __init__(
        self, spec: EnvironmentSpec, config: Agent57Config, compute: Compute, parts: Mapping[str, Any]
    ) -> None:
        users = [parts, with_copied_modules(parts)] if config.separate_networks else [parts]  # extrinsic first
        members = [
            sequence_networks.make_q_network(spec, config, compute, each, context=1 + config.num_mixtures)
            for each in users
        ]
        if len(members) > 1 and _share_trained_weights(*members):
            raise InputError("The two Q networks would share weights. The function must build a new module each time.")
        super().__init__(members[0].inputs, members[0].action_layout)
        for member in members:
            del member.inputs  # observations are encoded once for all
        self.members = nn.ModuleList(members)
        self.custom = members[0].custom
        self._widths = [member.initial_state.shape[1] for member in members]
        self._as_returns = config.combine == "transformed" and config.value_transform
        self.set_initial_state(torch.cat([member.initial_state for member in members], 1))
        betas = torch.tensor(mixtures.betas(config.num_mixtures, config.max_beta), dtype=torch.float32)
        self.register_buffer("betas", betas.to(compute.device), persistent=config.relative_beta)
        extrinsic_head = members[0].head if isinstance(members[0], ComposedNetwork) else None
        if config.relative_beta and config.separate_networks and isinstance(extrinsic_head, QHead):
            # The extrinsic values then stay exactly 0 until a reward is found, so no noise of theirs drowns novelty.
            extrinsic_head.start_at_zero()

    def context(self, extras: Mapping[str, Tensor]) -> Tensor:
        intrinsic_reward = extras[INTRINSIC_REWARD].tanh()[..., None]
        return torch.cat([intrinsic_reward, F.one_hot(extras[MIXTURE], len(self.betas))], -1)

    def forward(self, steps: Steps, state: Tensor) -> tuple[Tensor, Tensor]:
        outputs, states = [], []
        for member, own_state in zip(self.members, state.split(self._widths, 1), strict=True):
            output, next_state = member.forward(steps, own_state)
            outputs.append(output)
            states.append(next_state)
        return torch.stack(outputs, 2), torch.cat(states, 1)

    def combine(self, q: Tensor, mixture: Tensor) -> Tensor:
        """The values that a mixture acts on: [..., K, A] and [...] -> [..., A]."""
        if q.shape[-2] == 1:
            return q[..., 0, :]
        if self._as_returns:
            q = signed_parabolic(q)
        extrinsic, intrinsic = q.unbind(-2)
        combined = torch.addcmul(extrinsic, self.betas[mixture][..., None], intrinsic)
        return signed_hyperbolic(combined) if self._as_returns else combined


class _NoveltyEncoder(nn.Module):
    """Encoded observations -> [B, outputs]. The last layer is float32, since novelty lies in small differences."""

    def __init__(
        self, spec: EnvironmentSpec, config: Agent57Config, inputs: Inputs, outputs: int, bfloat16: bool
    ) -> None:
        super().__init__()
        torso = NestTorso(spec.observations, sequence_networks.image_torso(config))
        sizes = (probe(torso, inputs, "torso").shape[1], *config.novelty_sizes)
        self.body = nn.Sequential(torso, *dense_layers(sizes[0], sizes[1:]))
        self.output = nn.Linear(sizes[-1], outputs)
        self._bfloat16 = bfloat16

    def forward(self, encoded: Nest) -> Tensor:
        if not self._bfloat16:
            return self.output.forward(self.body(encoded))
        with torch.autocast(self.output.weight.device.type, torch.bfloat16):
            features = self.body(encoded)
        return self.output.forward(features.float())


class Agent57Network(nn.Module):
    """All that Agent57's policy reads.

    Attributes:
        values: The Q networks.
        embedding: What episodic memory compares observations by. `classifier` trains it to tell actions apart.
        predictor: Learns to copy the fixed network `random`, so that its error measures lifelong novelty.
        evaluator: The evaluator's bandit, and the mixture that it chose.
    """

    statistics: Tensor  # those of a recent actor, from which evaluation starts

    def __init__(
        self, spec: EnvironmentSpec, config: Agent57Config, compute: Compute, parts: Mapping[str, Any]
    ) -> None:
        super().__init__()
        self.values = Values(spec, config, compute, parts)
        plain = Inputs(spec.observations, center_images=False)  # for sizes alone

        def encoder(outputs: int) -> nn.Module:
            return _NoveltyEncoder(spec, config, plain, outputs, compute.bfloat16)

        if config.episodic_novelty:
            self.embedding = nn.Sequential(encoder(config.embedding_size), nn.ReLU())
            self.classifier = nn.Sequential(
                *dense_layers(2 * config.embedding_size, [_CLASSIFIER_WIDTH]),
                nn.Linear(_CLASSIFIER_WIDTH, count_actions(spec.actions, "Agent57")),
            )
        if config.lifelong_novelty:
            self.random = encoder(_DISTILLED).requires_grad_(False)
            self.predictor = encoder(_DISTILLED)
        self.register_buffer("statistics", torch.tensor([0.0, 0, 0, 1]))
        self.evaluator = nn.Module()
        self.evaluator.register_buffer(MIXTURE, torch.tensor(0))
        for name, array in empty_windows(1, config.eval_bandit_window).items():
            self.evaluator.register_buffer(name, torch.from_numpy(array))
        compute.place(self, self.values.inputs)

    @property
    def version(self) -> int:
        return self.values.version

    @version.setter
    def version(self, updates: int) -> None:
        self.values.version = updates

    def distillation_error(self, encoded: Nest) -> Tensor:
        """The predictor's squared error [B] on each encoded observation."""
        return (self.predictor(encoded) - self.random(encoded)).square().sum(1)
