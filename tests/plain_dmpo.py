"""DMPO's update written straight from its formulas, in eager float32: an oracle, and a baseline for speed."""

import copy
import itertools
import math

import numpy as np
import torch
import torch.nn.functional as F
from dm_env import specs
from torch import nn
from torch.distributions import Normal, kl_divergence

from greenroom.agents.definition import Budget, Compute
from greenroom.agents.dmpo.agent import DMPOAgent
from greenroom.agents.dmpo.config import PRESETS, DMPOConfig
from greenroom.core.rows import Batch
from greenroom.core.specs import environment_spec


def stack(inputs, sizes, outputs):
    layers = [nn.Linear(inputs, sizes[0]), nn.LayerNorm(sizes[0]), nn.Tanh()]
    for before, after in itertools.pairwise(sizes):
        layers += [nn.Linear(before, after), nn.ELU()]
    return nn.Sequential(*layers, nn.Linear(sizes[-1], outputs))


def flat(weights):
    """A built-in network's tensors in the order of `stack`, with the policy's two heads as one."""
    tensors = list(weights.values())
    if "std.weight" not in weights:
        return tensors
    return [*tensors[:-4], torch.cat(tensors[-4::2]), torch.cat(tensors[-3::2])]


class PlainDMPO:
    def __init__(self, spec, config, state):
        """It starts from the networks in a learner's `state`."""
        self.config, self.steps = config, 0
        inputs, actions = spec.observations.shape[0], spec.actions.shape[0]
        self.low, self.high = torch.tensor(spec.actions.minimum), torch.tensor(spec.actions.maximum)
        self.atoms = torch.linspace(config.min_value, config.max_value, config.num_atoms)
        self.policy = stack(inputs, config.hidden_sizes, 2 * actions)
        self.critic = stack(inputs + actions, config.critic_sizes, 1 if self.is_scalar else config.num_atoms)
        for module, weights in ((self.policy, policy_of(state["online"])), (self.critic, state["critic"])):
            module.load_state_dict(dict(zip(module.state_dict(), flat(weights), strict=True)))
        self.target_policy, self.target_critic = copy.deepcopy(self.policy), copy.deepcopy(self.critic)
        self.duals = {name: nn.Parameter(value.clone()) for name, value in state["duals"].items()}
        self.optimizers = [
            torch.optim.Adam(self.policy.parameters(), config.learning_rate, eps=config.adam_epsilon),
            torch.optim.Adam(self.critic.parameters(), config.learning_rate, eps=config.adam_epsilon),
            torch.optim.Adam(self.duals.values(), config.dual_learning_rate, eps=config.adam_epsilon),
        ]

    @property
    def is_scalar(self):
        return self.config.critic_type == "scalar"

    def gaussian(self, policy, observation):
        mean, raw = policy(observation).chunk(2, 1)
        return mean, F.softplus(raw) * 0.7 / math.log(2) + 1e-6

    def dual(self, name):
        self.duals[name].data.clamp_(min=-18)
        return F.softplus(self.duals[name]) + 1e-8

    def weigh(self, values, name, epsilon):
        eta = self.dual(name)
        loss = eta * (epsilon + torch.logsumexp(values / eta, 0).mean() - math.log(len(values)))
        return torch.softmax(values / eta, 0).detach(), loss

    def cost(self, actions):
        if self.config.action_penalty == "real":
            return (self.low + 0.5 * (actions + 1) * (self.high - self.low)).norm(dim=2)
        return (actions if self.config.action_penalty == "canonical" else actions - actions.clamp(-1, 1)).norm(dim=2)

    def returns(self, batch):
        total, discount = torch.zeros(len(batch.reward)), torch.ones(len(batch.reward))
        for t in range(1, batch.reward.shape[1]):
            total = total + discount * batch.reward[:, t] * batch.valid[:, t]
            discount = torch.where(batch.valid[:, t], discount * self.config.discount * batch.discount[:, t], discount)
        return total, discount

    def critic_loss(self, batch, outputs):
        reward, discount = self.returns(batch)
        online = self.critic(torch.cat([batch.observation[:, 0], batch.action[:, 0].clamp(-1, 1)], 1))
        if self.is_scalar:
            return 0.5 * ((reward + discount * outputs.mean(0)[:, 0] - online[:, 0]) ** 2).mean()
        moved = (reward[:, None] + discount[:, None] * self.atoms).clamp(self.atoms[0], self.atoms[-1])
        nearness = (1 - (moved[:, :, None] - self.atoms).abs() / (self.atoms[1] - self.atoms[0])).clamp(min=0)
        return F.cross_entropy(online, torch.einsum("bi,bij->bj", outputs.softmax(2).mean(0), nearness))

    def update(self, batch, noise=None):
        config, following = self.config, batch.observation[:, 1]
        if self.steps % config.target_policy_period == 0:
            self.target_policy.load_state_dict(self.policy.state_dict())
        if self.steps % config.target_critic_period == 0:
            self.target_critic.load_state_dict(self.critic.state_dict())
        self.steps += 1
        with torch.no_grad():
            old_mean, old_std = self.gaussian(self.target_policy, following)
            actions = old_mean + old_std * (
                torch.randn(config.num_samples, *old_mean.shape) if noise is None else noise
            )
            outputs = self.target_critic(torch.cat([following.expand(len(actions), -1, -1), actions.clamp(-1, 1)], 2))
            q = outputs[..., 0] if self.is_scalar else outputs.softmax(2) @ self.atoms
        critic_loss = self.critic_loss(batch, outputs)

        weights, loss = self.weigh(q, "temperature", config.epsilon)
        if config.action_penalty is not None:
            more, penalty_loss = self.weigh(-self.cost(actions), "penalty_temperature", config.epsilon_penalty)
            weights, loss = weights + more, loss + penalty_loss
        mean, std = self.gaussian(self.policy, following)
        halves = {
            "alpha_mean": (Normal(mean, old_std, validate_args=False), config.epsilon_mean),
            "alpha_std": (Normal(old_mean, std, validate_args=False), config.epsilon_std),
        }
        for name, (half, epsilon) in halves.items():
            kl = kl_divergence(Normal(old_mean, old_std, validate_args=False), half).mean(0)
            kl, alpha = kl if config.per_dimension else kl.sum(), self.dual(name)
            loss = loss - (weights * half.log_prob(actions).sum(2)).sum(0).mean()
            loss = loss + (alpha.detach() * kl).sum() + (alpha * (epsilon - kl.detach())).sum()

        for optimizer in self.optimizers:
            optimizer.zero_grad()
        critic_loss.backward()
        loss.backward()
        for network in (self.policy, self.critic):
            nn.utils.clip_grad_norm_(network.parameters(), config.max_gradient_norm)
        for optimizer in self.optimizers:
            optimizer.step()
        return {"critic_loss": critic_loss.detach(), "policy_loss": loss.detach()}


def policy_of(weights):
    return {name.removeprefix("policy."): value for name, value in weights.items() if name.startswith("policy.")}


def make_learner(inputs, actions, bfloat16=False, compile=False, parts=None, **settings):
    """Our learner, its spec and its config, with the published settings and uneven action bounds."""
    low, high = np.linspace(-0.15, 0, actions, dtype=np.float32), np.linspace(2, 1, actions, dtype=np.float32)
    spec = environment_spec(specs.Array((inputs,), np.float32), specs.BoundedArray((actions,), np.float32, low, high))
    agent = DMPOAgent(spec, DMPOConfig(**PRESETS["paper"] | settings), Budget(steps=None, num_envs=1), parts or {})
    compute = Compute(device=torch.device("cpu"), bfloat16=bfloat16, compile=compile)
    return agent.make_learner(agent.make_network(compute), compute, 0), spec, agent.config


def random_batch(spec, config, batches=1):
    """Some windows end early, by termination or by a time limit, and some actions lie out of bounds."""
    size, rows = batches * config.batch_size, config.n_step + 1
    length = torch.randint(1, 2 * rows, (size, 1))
    valid, ended = torch.arange(rows) <= length, torch.arange(rows) >= length
    return Batch(
        observation=torch.randn(size, 2, *spec.observations.shape),
        action=torch.randn(size, rows, *spec.actions.shape),
        reward=torch.rand(size, rows),
        discount=1 - (ended & (torch.rand(size, 1) < 0.5)).float(),
        last=ended,
        valid=valid,
        legal=None,
        extras={},
        probability=None,
    )
