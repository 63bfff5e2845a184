"""AMAGO's learner. One loss trains the encoders, the actor and the critics, at every step of each window.

Shapes: B windows of T rows give N = B * (T - 1) steps. There are G discounts, E critics and A actions.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from greenroom.agents.amago.config import AMAGOConfig
from greenroom.agents.amago.networks import AMAGONetwork
from greenroom.core import nest, seeding
from greenroom.core.nest import Nest
from greenroom.core.protocols import Update
from greenroom.core.rows import Batch
from greenroom.learning.learner import BaseLearner, LossOutput
from greenroom.learning.optimizers import OptimizerFactory
from greenroom.learning.sequences import trim_padding
from greenroom.losses.policy import entropy
from greenroom.losses.returns import clip_rewards, n_step_targets
from greenroom.losses.two_hot import bin_centres, expected_value, two_hot_loss
from greenroom.networks.compute import Compute
from greenroom.networks.critics import CriticEnsemble
from greenroom.networks.custom import training_mode
from greenroom.networks.distributions import Categorical, Distribution
from greenroom.networks.moments import PopArt
from greenroom.replay import POSITION

_BASELINE_SAMPLES = 3
_BACKGROUND_UPDATES = 100  # whose batches the backgrounds are measured on: enough to have met every game


def cloning_weights(advantage: Tensor, kind: str | None) -> Tensor:
    """Returns the weight with which each action is cloned. No weight is negative.

    Args:
        advantage: How much better each action is than the policy's own.
        kind: The `cloning_filter` setting.
    """
    if kind is None:
        return torch.ones_like(advantage)
    if kind == "exp":
        return advantage.clamp(max=5).exp()
    is_better = (advantage > 0).float()
    if kind == "binary":
        return is_better
    # AMAGO's ramp is 0.01 at an advantage of 0. Its slope is 1/40 up to an advantage of 0.01, and 1/2 beyond.
    ramp = 0.01 + advantage / 40 + (1 / 2 - 1 / 40) * F.relu(advantage - 0.01)
    return is_better + ramp.clamp(1e-7, 10)


def of_two_critics(values: Tensor, *, pessimistic: bool) -> Tensor:
    """Draws two critics for each value, with replacement, and takes the lower or the mean. [E, ...] -> [...]."""
    critics = torch.randint(len(values), (2, *values.shape[1:]), device=values.device)
    drawn = values.gather(0, critics)
    return drawn.amin(0) if pessimistic else drawn.mean(0)


def _network_inputs(batch: Batch) -> tuple[Nest, Tensor, Tensor, Tensor, Tensor]:
    """The arguments of `AMAGONetwork.tokens` for a batch."""
    previous_action = torch.cat([batch.previous_action[:, None], batch.action[:, :-1]], 1)
    return batch.observation, previous_action, batch.raw_reward, batch.extras[POSITION], batch.valid


class AMAGOLearner(BaseLearner):
    """Trains the network and an ensemble of critics, which only the learner has.

    Args:
        network: The encoders and the actor.
        config: The agent's settings.
        compute: As `make_learner` was given it.
        seed: Of the critics' first weights, and of every update's dropout, shifts and samples.
        optimizer: The user's, in place of Adam.
    """

    network: AMAGONetwork
    config: AMAGOConfig

    def __init__(
        self,
        network: AMAGONetwork,
        config: AMAGOConfig,
        compute: Compute,
        seed: int,
        optimizer: OptimizerFactory | None,
    ) -> None:
        super().__init__(network, config, compute)
        self._seed = seed
        discounts = torch.tensor([*config.extra_discounts, config.discount])
        self._discounts = discounts.to(compute.device)
        self._multitask = config.agent_type == "multitask"  # its critics give the logits of two-hot bins
        self._bin_centres = bin_centres(config.num_bins, config.max_value).to(compute.device)
        with seeding.isolated(seed):
            self.critics = CriticEnsemble(
                config.memory_size,
                network.num_actions,
                config.head_sizes,
                num_critics=config.num_critics,
                discounts=discounts,
                continuous=network.continuous,
                num_bins=config.num_bins if self._multitask else None,
                dueling=config.dueling,
            ).to(compute.device)
        self.popart = PopArt(len(discounts)).to(compute.device)
        self.modules |= {"critics": self.critics, "scale": self.popart}

        heads = nn.ModuleList([network.actor, self.critics])
        self.target_actor, self.target_critics = self.add_target(heads, "targets", tau=config.target_update_tau)
        self.add_optimizer(nn.ModuleList([network, self.critics]), factory=optimizer, weight_decay=config.weight_decay)

    def loss(self, batch: Batch) -> LossOutput:
        states = self.states(batch)
        target = self.td_targets(states, batch)
        num_valid = self._take_in_targets(target, batch)
        return self._loss_terms(states, batch, target, self._noise(len(target), self._actor_draws()), num_valid)

    def compute_gradients(self, batch: Batch) -> Update:
        """With `gradient_accumulation`, sums the gradient of `loss` over pieces of the batch.

        PopArt must see every target before any error is measured, so a first pass without gradients finds those.
        """
        if self.config.gradient_accumulation == 1:
            return super().compute_gradients(batch)
        size = math.ceil(len(batch.valid) / self.config.gradient_accumulation)
        pieces = [Batch(**columns) for columns in nest.split(batch.columns(), size)]
        steps, piece_steps = batch.valid[:, 1:].numel(), pieces[0].valid[:, 1:].numel()
        with self.network.one_batch(*_network_inputs(batch)):
            with torch.no_grad():
                noises = self._noise(steps, 1).split(piece_steps)
                pairs = zip(pieces, noises, strict=True)
                next_values = [self._next_values(self.states(piece), piece, noise) for piece, noise in pairs]
                target = self._n_step_targets(torch.cat(next_values, 1), batch)
            num_valid = self._take_in_targets(target, batch)

            for optimizer in self.optimizers.values():
                optimizer.zero_grad()
            totals: dict[str, Tensor] = {}
            noises = self._noise(steps, self._actor_draws()).split(piece_steps)
            for piece, own_target, noise in zip(pieces, target.split(piece_steps), noises, strict=True):
                loss, metrics, _ = self._loss_terms(self.states(piece), piece, own_target, noise, num_valid)
                loss.backward()
                totals = {name: value.detach() + totals.get(name, 0) for name, value in metrics.items()}
        return Update(totals, None)

    def _take_in_targets(self, target: Tensor, batch: Batch) -> Tensor:
        """Updates PopArt from a whole batch's targets, and returns the count of its valid steps, for each rank."""
        valid = batch.valid[:, 1:].flatten()
        self.popart.update(target, valid)
        return self.ranks.mean(valid.sum())

    def _loss_terms(self, states: Tensor, batch: Batch, target: Tensor, noise: Tensor, num_valid: Tensor) -> LossOutput:
        """What these windows add to the loss and the metrics of a whole batch that has `num_valid` steps."""
        config, network, popart = self.config, self.network, self.popart
        valid = batch.valid[:, 1:].flatten()  # [N]

        def mean(values: Tensor) -> Tensor:  # [N, G] -> []
            return torch.where(valid, values.mean(1), 0).sum() / num_valid

        state = states[:, :-1].flatten(0, 1)  # [N, D]
        legal = None if batch.legal is None else batch.legal[:, :-1].flatten(0, 1)
        action = network.as_vectors(batch.action[:, :-1]).flatten(0, 1)
        action = action[:, None].expand(-1, len(self._discounts), -1)  # [N, G, A]
        policy = network.actor(state, legal)

        output = self.critics(state, action)
        if self._multitask:
            errors = two_hot_loss(output, target, self._bin_centres)
        else:
            errors = (popart.normalized(self.values(output)) - popart.normalized(target)).square()
        value = self.values(output.detach()).mean(0)  # [N, G]
        metrics = {"critic_loss": mean(errors.mean(0)), "q_value": mean(value[:, -1:]) / config.reward_multiplier}
        loss = config.critic_coeff * metrics["critic_loss"]

        if config.online_coeff:  # the actor climbs the lowest critic
            policy_values = self.values(self.critics(state.detach(), self._actions_of(policy, noise), frozen=True))
            metrics["online_loss"] = -mean(popart.normalized(policy_values.amin(0)))
            loss = loss + config.online_coeff * metrics["online_loss"]

        if config.offline_coeff:  # it clones the actions that did better than its own would have
            unused_noise = noise[:, 1:] if config.online_coeff else noise
            advantage = self._advantages(state, action, value, policy, unused_noise)
            weights = cloning_weights(advantage, config.cloning_filter)
            metrics["cloning_loss"] = -mean(weights * policy.log_probability(action))
            metrics["cloned_share"] = mean(weights)
            loss = loss + config.offline_coeff * metrics["cloning_loss"]

        if isinstance(policy, Categorical) and config.entropy_coeff:
            # Of the softmax itself, since the bounded probabilities have no gradient at their bounds.
            metrics["entropy"] = mean(entropy(policy.logits.log_softmax(-1)))
            loss = loss - config.entropy_coeff * metrics["entropy"]
        return LossOutput(loss, metrics)

    def states(self, batch: Batch) -> Tensor:
        """The trajectory encoder's outputs [B, T, D]. Row t reads the action of row t - 1, never its own."""
        with training_mode(self.network):
            tokens = self.network.tokens(*_network_inputs(batch))
            return self.network.trajectories(tokens, batch.extras[POSITION])

    def values(self, output: Tensor) -> Tensor:
        """The critics' `output` as values, in the units of the multiplied reward."""
        if self._multitask:
            return expected_value(output.softmax(-1), self._bin_centres)
        return self.popart.real(output)

    @torch.no_grad()
    def td_targets(self, states: Tensor, batch: Batch) -> Tensor:
        """Each step's n-step target for each discount, [N, G]."""
        noise = self._noise(batch.valid[:, 1:].numel(), 1)
        return self._n_step_targets(self._next_values(states, batch, noise), batch)

    def _next_values(self, states: Tensor, batch: Batch, noise: Tensor) -> Tensor:
        """What each target critic expects of the target actor after each step, [E, N, G]."""
        next_state = states[:, 1:].flatten(0, 1)
        next_legal = None if batch.legal is None else batch.legal[:, 1:].flatten(0, 1)
        next_action = self._actions_of(self.target_actor(next_state, next_legal), noise)
        return self.values(self.target_critics(next_state, next_action))

    def _n_step_targets(self, next_values: Tensor, batch: Batch) -> Tensor:
        config = self.config
        size, length = batch.valid.shape
        next_value = of_two_critics(next_values, pessimistic=config.online_coeff > 0).view(size, length - 1, -1)
        value = F.pad(next_value.permute(2, 0, 1), (1, 0))  # [G, B, T]; row 0 is never bootstrapped from

        reward = config.reward_multiplier * clip_rewards(batch.reward, config.reward_clip)
        discount = batch.discount
        if batch.legal is not None:
            discount = discount * batch.legal.any(-1)  # no move left, so nothing to bootstrap from
        num_discounts = len(self._discounts)
        target = n_step_targets(  # on G * B sequences
            reward=reward.repeat(num_discounts, 1),
            discount=(self._discounts[:, None, None] * discount).flatten(0, 1),
            valid=batch.valid.repeat(num_discounts, 1),
            value=value.flatten(0, 1),
            n=config.n_step,
        )
        return target.reshape(num_discounts, -1).T

    def _actor_draws(self) -> int:
        """How many actions the actor's losses sample at each step."""
        baseline_samples = _BASELINE_SAMPLES if self._multitask else 1
        return bool(self.config.online_coeff) + baseline_samples * bool(self.config.offline_coeff)

    def _noise(self, steps: int, draws: int) -> Tensor:
        """The random numbers [N, draws, G, A] of sampled actions. A batch's are drawn whole, however it is split."""
        if not (self.network.continuous or self._multitask):  # nothing is sampled
            draws = 0
        noise = self._discounts.new_empty(draws, steps, len(self._discounts), self.network.num_actions)
        for draw in noise:
            if self.network.continuous:
                draw.normal_()
            else:
                draw.exponential_().log_().neg_()  # Gumbel
        return noise.transpose(0, 1)

    def _actions_of(self, policy: Distribution, noise: Tensor) -> Tensor:
        """What the critics are asked about: a sample, or all the probabilities where they have a table of values."""
        if isinstance(policy, Categorical) and not self._multitask:
            return policy.probabilities
        return policy.at(noise[:, 0])

    @torch.no_grad()
    def _advantages(self, state: Tensor, action: Tensor, value: Tensor, policy: Distribution, noise: Tensor) -> Tensor:
        """By how much the `value` [N, G] of each stored action exceeds that of the policy's own."""
        if not self._multitask:
            baseline = self.values(self.critics(state, self._actions_of(policy, noise))).mean(0)
            _, deviation = self.popart.current()
            return (value - baseline) / deviation
        samples = torch.stack([policy.at(draw) for draw in noise.unbind(1)]).detach()
        gaps = value - self.values(self.critics(state, samples)).mean(0)
        differs = (samples != action).any(-1)  # rounding must not make an action better than itself
        return (gaps * differs).mean(0)

    def minibatches(self, batches: Batch) -> Iterator[Batch]:
        if self.network.timesteps.backgrounds and self.updates < _BACKGROUND_UPDATES:
            self._update_backgrounds(batches)
        yield trim_padding(batches)

    def _update_backgrounds(self, batch: Batch) -> None:
        """Takes each window's last row. The frame stacks at an episode's start are partly blank."""
        windows = torch.arange(len(batch.valid), device=batch.valid.device)
        last_rows = batch.valid.sum(1) - 1
        observation = nest.apply(lambda leaf: leaf[windows, last_rows], batch.observation)
        self.network.timesteps.update_backgrounds(self.ranks.concatenate(observation))

    def seeded(self) -> AbstractContextManager[None]:
        """Seeds the device's own generator, since dropout takes no other."""
        return seeding.torch_seeded(seeding.derive(self._seed, self.updates), self.compute.device)
