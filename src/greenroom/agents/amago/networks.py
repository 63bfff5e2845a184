"""AMAGO's acting network: a timestep encoder, a trajectory encoder and the actor. Only the learner has critics."""

import contextlib
from collections.abc import Iterator
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from greenroom.agents.amago.config import AMAGOConfig
from greenroom.core import nest
from greenroom.core.actions import ActionLayout
from greenroom.core.goals import ACHIEVED
from greenroom.core.nest import Nest
from greenroom.core.specs import EnvironmentSpec, count_actions, image_layout, is_continuous
from greenroom.losses.two_hot import symlog
from greenroom.networks.augmentation import random_shift
from greenroom.networks.backgrounds import Backgrounds
from greenroom.networks.compute import Compute
from greenroom.networks.custom import as_module, probe
from greenroom.networks.distributions import Categorical, Distribution, SquashedGaussian
from greenroom.networks.inputs import Inputs
from greenroom.networks.moments import Standardizer
from greenroom.networks.torsos import flatten_image, leaky_cnn, leaky_mlp
from greenroom.networks.trajectories import FeedForward, Mamba, StackedGRU
from greenroom.networks.transformer import SigmaLinear, Transformer

_FEEDBACK_SIZE = 12  # the features for the reward and action, where nothing else stands beside an image's


class AMAGONetwork(nn.Module):
    """Holds the three parts, which policy and learner call in turn: `tokens`, `trajectories` and `actor`."""

    def __init__(self, spec: EnvironmentSpec, config: AMAGOConfig, compute: Compute, torso: Any) -> None:
        super().__init__()
        self.device = compute.device
        self.continuous = is_continuous(spec.actions)
        self.num_actions = (
            ActionLayout.of(spec.actions).num_continuous if self.continuous else count_actions(spec.actions, "AMAGO")
        )
        self.timesteps = TimestepEncoder(spec, config, self.num_actions, torso, compute.bfloat16)
        self.trajectories = _trajectory_encoder(config)
        self.actor = Actor(config, self.num_actions, self.continuous)
        compute.place(self, self.timesteps.inputs)

    def as_vectors(self, action: Tensor) -> Tensor:
        """Actions [B, T, ...] as vectors [B, T, A]: one-hot, or clipped as they were when executed."""
        if self.continuous:
            return action.reshape(*action.shape[:2], -1).float().clamp(-1, 1)
        return F.one_hot(action, self.num_actions).float()

    def tokens(
        self, observation: Nest, previous_action: Tensor, reward: Tensor, position: Tensor, valid: Tensor | None
    ) -> Tensor:
        """Each row's token [B, T, token_size]. At position 0 the previous action is ignored."""
        return self.timesteps.forward(observation, self._action_input(previous_action, position), reward, valid)

    @contextlib.contextmanager
    def one_batch(
        self, observation: Nest, previous_action: Tensor, reward: Tensor, position: Tensor, valid: Tensor
    ) -> Iterator[None]:
        """Moves the running statistics as one training pass over a batch would, and holds them for its pieces."""
        self.timesteps.update_scale(observation, self._action_input(previous_action, position), reward, valid)
        layers = [module for module in self.modules() if isinstance(module, SigmaLinear)]
        for layer in layers:
            if layer.weight.requires_grad:
                layer.iterate()
            layer.iterates = False
        self.timesteps.updates_scale = False
        try:
            yield
        finally:
            self.timesteps.updates_scale = True
            for layer in layers:
                layer.iterates = True

    def _action_input(self, previous_action: Tensor, position: Tensor) -> Tensor:
        return self.as_vectors(previous_action) * (position > 0)[..., None]


def _trajectory_encoder(config: AMAGOConfig) -> Transformer | StackedGRU | FeedForward | Mamba:
    sizes = (config.token_size, config.memory_size, config.memory_layers)
    if config.traj_encoder == "rnn":
        return StackedGRU(*sizes)
    if config.traj_encoder == "ff":
        return FeedForward(*sizes)
    if config.traj_encoder == "mamba":
        return Mamba(*sizes)
    return Transformer(
        *sizes,
        heads=config.attention_heads,
        context=config.max_seq_len,
        positions=config.position_embedding,
        max_position=config.max_position,
        dropout=config.dropout,
    )


class Actor(nn.Module):
    """States [..., D] -> a distribution for each of G discounts, [..., G, A]. The last is the one that acts."""

    def __init__(self, config: AMAGOConfig, actions: int, continuous: bool) -> None:
        super().__init__()
        self._num_discounts = len(config.extra_discounts) + 1
        self._continuous = continuous
        outputs = 2 * actions if continuous else actions
        self.layers = leaky_mlp(config.memory_size, *config.head_sizes, self._num_discounts * outputs)

    def forward(self, state: Tensor, legal: Tensor | None) -> Distribution:
        output = self.layers(state).unflatten(-1, (self._num_discounts, -1))
        if self._continuous:
            return SquashedGaussian(output)
        return Categorical(output, None if legal is None else legal[..., None, :])


class TimestepEncoder(nn.Module):
    """Turns each step, an observation with the reward and action that led to it, into one token.

    Images go through CNNs, and all else is one vector. A user's `torso` reads the whole observation instead.
    """

    def __init__(self, spec: EnvironmentSpec, config: AMAGOConfig, actions: int, torso: Any, bfloat16: bool) -> None:
        super().__init__()
        self._config = config
        self._bfloat16 = bfloat16
        self.updates_scale = True  # in each of a learner's passes
        self._layouts = [image_layout(leaf) for leaf in nest.leaves(spec.observations)]
        self.inputs = Inputs(spec.observations, center_images=False)
        self.torso = None if torso is None else as_module(torso, spec, "torso")
        self.cnns = nn.ModuleList()
        self.backgrounds = nn.ModuleList()  # one before each CNN, or none
        if self.torso is None:
            layouts = [layout for layout in self._layouts if layout]
            self.cnns.extend(leaky_cnn(config.cnn, layout) for layout in layouts)
            if config.subtract_backgrounds:
                self.backgrounds.extend(Backgrounds(layout) for layout in layouts)
                if bfloat16:
                    self.inputs.use_bfloat16()
        else:
            probe(self.torso, self.inputs, "torso")
        self._has_torso = self.torso is not None or bool(self.cnns)

        example = self.inputs(self.inputs.example(1))
        feedback_size = 1 + actions
        vector_size = self._vector(example, torch.zeros(1, feedback_size)).shape[1]
        self.scale = Standardizer(vector_size) if config.standardize and not self._has_torso else None
        if self._has_torso:
            with torch.no_grad():
                torso_size = self._torso_features(example).shape[1]
            beside_size = _FEEDBACK_SIZE if vector_size == feedback_size else config.token_size
            self.seen = nn.Linear(torso_size, config.token_size)  # reads the torso's features
            self.beside = nn.Linear(vector_size, beside_size)  # reads the vector
            self.body = nn.Sequential(nn.LeakyReLU(), nn.Linear(config.token_size + beside_size, config.token_size))
        else:
            self.body = leaky_mlp(vector_size, *config.hidden_sizes, config.token_size)
        self.norm = nn.LayerNorm(config.token_size)

    def forward(self, observation: Nest, action: Tensor, reward: Tensor, valid: Tensor | None = None) -> Tensor:
        """Returns the tokens [B, T, token_size].

        Args:
            observation: [B, T, ...] as the environment emits it.
            action: [B, T, A] the previous one as a vector; 0 on first rows.
            reward: [B, T].
            valid: [B, T]. Only a learner gives it, and then the statistics are updated and the images shifted.
        """
        config = self._config
        size, length = reward.shape
        encoded, vector = self._encode(observation, action, reward)
        if self._has_torso:
            if valid is not None and config.shift:
                encoded = self._shift_images(encoded, size, length)
            vector = torch.cat([self._see(encoded), self.beside(symlog(vector))], 1)
        elif self.scale is not None:
            if valid is not None and self.updates_scale:
                self.scale.update(vector, valid.flatten())
            vector = self.scale.forward(vector)
        return self.norm.forward(self.body(vector)).unflatten(0, (size, length))

    def update_scale(self, observation: Nest, action: Tensor, reward: Tensor, valid: Tensor) -> None:
        """Updates the statistics as `forward` would, and does nothing else."""
        if self.scale is not None:
            _, vector = self._encode(observation, action, reward)
            self.scale.update(vector, valid.flatten())

    def update_backgrounds(self, observation: Nest) -> None:
        """Adds these observations [B, ...] to the mean frames."""
        images = self._images(self.inputs.forward(observation))
        for backgrounds, image in zip(self.backgrounds, images, strict=True):
            cast(Backgrounds, backgrounds).take_in(image)

    def _encode(self, observation: Nest, action: Tensor, reward: Tensor) -> tuple[Nest, Tensor]:
        """Each of the B * T rows' encoded observation and its vector, with zeros for what is not to be observed."""
        config = self._config
        encoded = self.inputs.forward(nest.apply(lambda leaf: leaf.flatten(0, 1), observation))
        if not config.observe_achieved_goal and isinstance(encoded, dict) and ACHIEVED in encoded:
            encoded = encoded | {ACHIEVED: nest.apply(torch.zeros_like, encoded[ACHIEVED])}
        feedback = torch.cat([reward[..., None] * config.observe_reward, action * config.observe_action], 2)
        return encoded, self._vector(encoded, feedback.flatten(0, 1))

    def _vector(self, encoded: Nest, feedback: Tensor) -> Tensor:
        """What no torso reads of the observation, followed by the reward and the action."""
        parts = []
        for leaf, layout in zip(nest.leaves(encoded), self._layouts, strict=True):
            if not layout and self.torso is None:
                parts.append(leaf.reshape(len(leaf), -1))
        return torch.cat([*parts, feedback], 1)

    def _see(self, encoded: Nest) -> Tensor:
        """The torso's features, reduced to `token_size`."""
        features = self._torso_features(encoded)
        with torch.autocast(features.device.type, torch.bfloat16, enabled=self._bfloat16 and self.torso is None):
            return self.seen(features).float()

    def _torso_features(self, encoded: Nest) -> Tensor:
        if self.torso is not None:
            return self.torso(nest.apply(torch.clone, encoded)).flatten(1)
        images = self._images(encoded)
        if self.backgrounds:
            images = [backgrounds(image) for backgrounds, image in zip(self.backgrounds, images, strict=True)]
        with torch.autocast(images[0].device.type, torch.bfloat16, enabled=self._bfloat16):
            maps = [cnn(image) for cnn, image in zip(self.cnns, images, strict=True)]
        return torch.cat([flatten_image(feature_map) for feature_map in maps], 1)

    def _images(self, encoded: Nest) -> list[Tensor]:
        """Each CNN's input, with pixels from -1 to 1."""
        images = [leaf for leaf, layout in zip(nest.leaves(encoded), self._layouts, strict=True) if layout]
        return [image.mul(255 / 128).sub_(1) for image in images]

    def _shift_images(self, encoded: Nest, size: int, length: int) -> Nest:
        """Shifts the images of three quarters of the `size` windows, and of at least one."""
        unshifted = min((size + 3) // 4, size - 1) * length
        leaves = []
        for leaf, layout in zip(nest.leaves(encoded), self._layouts, strict=True):
            leaves.append(random_shift(leaf, self._config.shift, unshifted) if layout else leaf)
        return nest.builder(encoded)(leaves)
