"""Chooses the settings that the user left out. The network never depends on the budget, which collectors lack."""

from typing import Any

from greenroom.agents import defaults
from greenroom.agents.amago.config import AMAGOConfig
from greenroom.agents.definition import Budget
from greenroom.core.errors import InputError
from greenroom.core.specs import EnvironmentSpec, has_large_images, image_layouts

_COMMON: dict[str, Any] = {
    "agent_type": "agent",
    "max_seq_len": 32,
    "standardize": True,
    "observe_reward": True,
    "observe_action": True,
    "traj_encoder": "transformer",
    "memory_layers": 2,
    "attention_heads": 4,
    "position_embedding": "fixed",
    "max_position": 10_000,
    "dropout": 0,
    "discount": 0.99,
    "extra_discounts": (0.9,),
    "num_critics": 4,
    "num_bins": 64,
    "max_value": 100_000,
    "n_step": 1,
    "target_update_tau": 0.05,
    "reward_clip": None,
    "reward_multiplier": 10,
    "cloning_filter": "binary",
    "critic_coeff": 10,
    "learning_rate": 3e-4,  # at 1e-3, attention can lose sight of an early cue before any reward depends on it
    "warmup_updates": 50,
    "weight_decay": 1e-3,
    "adam_epsilon": 1e-8,
    "max_gradient_norm": 1,
    "sample_actions": True,
    "epsilon_start": 1,
    "epsilon_end": 0.05,
    "random_epsilon": True,
    "bilevel_horizon": None,
    "late_epsilon_start": 0.8,
    "late_epsilon_end": 0.01,
}
_SMALL_INPUTS: dict[str, Any] = {
    "hidden_sizes": (64,),
    "token_size": 64,
    "memory_size": 64,
    "head_sizes": (64, 64),
    "shift": 0,
    "batch_size": 16,
    "samples_per_insert": 0.5,
}
_IMAGES: dict[str, Any] = {
    "hidden_sizes": (256,),
    "token_size": 256,
    "memory_size": 128,
    "head_sizes": (128, 128),
    "shift": 4,
    "batch_size": 8,
    "samples_per_insert": 0.25,
}
_COEFFICIENTS: dict[str, dict[str, Any]] = {
    "agent": {"online_coeff": 1, "offline_coeff": 0.1},
    "multitask": {"online_coeff": 0, "offline_coeff": 1},
}


def with_defaults(config: AMAGOConfig, spec: EnvironmentSpec, budget: Budget) -> AMAGOConfig:
    side = min((min(each.height, each.width) for each in image_layouts(spec.observations)), default=0)
    config = config.fill(**_COMMON | (_IMAGES if has_large_images(spec.observations) else _SMALL_INPUTS))
    config = config.fill(
        **_COEFFICIENTS[config.agent_type] | defaults.replay_sizes(config, spec, budget),
        cnn="nature" if side >= 36 else "small",
        epsilon_decay_steps=budget.horizon(spec) // 4,
        eval_sampling=defaults.is_arcade(spec),
    )
    if max(config.discount, *config.extra_discounts, 0) >= 1:
        raise InputError("discount and each of extra_discounts must be below 1.")
    if config.traj_encoder == "transformer" and config.memory_size % (2 * config.attention_heads):
        raise InputError(
            f"memory_size={config.memory_size} must give each of {config.attention_heads} heads an even width."
        )
    if config.num_bins < 2 or not config.head_sizes:
        raise InputError("num_bins must be at least 2, and head_sizes must have at least one width.")
    if not (config.online_coeff or config.offline_coeff):
        raise InputError("With online_coeff and offline_coeff both 0, the policy would never learn.")
    return config
