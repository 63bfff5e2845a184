"""AMAGO's settings, its presets, and the defaults that follow from the environment and the budget."""

from dataclasses import dataclass
from typing import Any, Literal

from greenroom.agents import defaults
from greenroom.agents.definition import Budget
from greenroom.agents.settings import LearnerSettings
from greenroom.core.errors import InputError
from greenroom.core.settings import Count, Counts, Fraction, Natural, NonNegative, Numbers, Positive, setting
from greenroom.core.specs import EnvironmentSpec, has_large_images, image_layouts, is_continuous


@dataclass(frozen=True, kw_only=True)
class AMAGOConfig(LearnerSettings):
    """AMAGO's settings. One that is left out comes from the preset, or else from the environment and the budget."""

    agent_type: Literal["agent", "multitask"] = setting("values by regression, or as classes", architecture=True)
    max_seq_len: Count = setting("steps of a training window, and of the transformer's context", fixed=True)
    samples_per_insert: Positive | None = setting("windows that are learned from for each step collected")
    min_replay_size: Count = setting("steps collected before learning starts")
    max_replay_size: Count = setting("steps that replay holds")

    hidden_sizes: Counts = setting("hidden widths of the encoder of vectors", architecture=True)
    token_size: Count = setting("numbers that each step is encoded in", architecture=True)
    cnn: Literal["nature", "impala", "narrow", "small"] = setting("the encoder of images", architecture=True)
    subtract_backgrounds: bool = setting("it reads each frame less its game's mean frame", architecture=True)
    shift: Natural = setting("in training, images move by up to this many pixels (DrQv2)")
    standardize: bool = setting("scale vectors by their running mean and deviation", architecture=True)
    observe_reward: bool = setting("the network reads the last reward", architecture=True)
    observe_action: bool = setting("and the last action", architecture=True)
    observe_achieved_goal: bool = setting("and an observation's achieved_goal, if it has one", architecture=True)

    traj_encoder: Literal["transformer", "rnn", "ff", "mamba"] = setting("the memory; rnn is a GRU", architecture=True)
    memory_size: Count = setting("its width", architecture=True)
    memory_layers: Count = setting("its depth", architecture=True)
    attention_heads: Count = setting("of the transformer", architecture=True)
    position_embedding: Literal["fixed", "learned", "rotary"] = setting("of the transformer", architecture=True)
    max_position: Count = setting("learned positions; later steps share the last", architecture=True)
    dropout: Fraction = setting("in the transformer")

    head_sizes: Counts = setting("hidden widths of the actor and of each critic", architecture=True)
    discount: Fraction = setting("gamma of the policy that acts")
    extra_discounts: Numbers = setting("further gammas, each with a policy and values of its own", architecture=True)
    num_critics: Count = setting("in the ensemble; each target draws two", architecture=True)
    dueling: bool = setting("a critic learns a state's value and each action's advantage", architecture=True)
    num_bins: Count = setting("multitask: classes of a value", architecture=True)
    max_value: Positive = setting("multitask: the largest value, after the multiplier", architecture=True)
    n_step: Count = setting("rewards summed before bootstrapping")
    target_update_tau: Fraction = setting("share by which the target heads follow at each update")
    reward_multiplier: Positive = setting("scale of rewards in the loss")
    online_coeff: NonNegative = setting("weight of the actor's loss through the critics")
    offline_coeff: NonNegative = setting("weight of filtered cloning")
    cloning_filter: Literal["binary", "exp", "leaky_relu"] | None = setting("an action's weight, from its advantage")
    entropy_coeff: NonNegative = setting("with discrete actions: weight of a bonus for the policy's entropy")
    critic_coeff: NonNegative = setting("weight of the critics' loss")
    gradient_accumulation: Count = setting("pieces that each batch is learned from in turn, to save memory")
    learning_rate_schedule: Literal["constant", "linear", "cosine"] = setting("how the learning rate falls")
    learning_rate_floor: Fraction = setting("the share of learning_rate at which it stops falling")
    warmup_updates: Natural = setting("updates over which the learning rate rises from 0")
    weight_decay: NonNegative = setting("decoupled, as in AdamW")

    sample_actions: bool = setting("actors draw from the policy; else they take its likeliest action")
    eval_sampling: bool = setting("evaluation draws from it too")
    epsilon_start: Fraction = setting("chance of a random action at step 0, or the deviation of continuous noise")
    epsilon_end: Fraction = setting("the same after the decay")
    epsilon_decay_steps: Natural = setting("steps of linear decay, over all environments")
    random_epsilon: bool = setting("each episode scales epsilon by a uniform draw")
    bilevel_horizon: Count | None = setting("steps over which epsilon moves, within an episode, to the late values")
    late_epsilon_start: Fraction = setting("bilevel: epsilon at that horizon, at step 0")
    late_epsilon_end: Fraction = setting("bilevel: the same after the decay")


_PAPER: dict[str, Any] = {
    "max_seq_len": 80,
    "subtract_backgrounds": False,
    "position_embedding": "fixed",
    "n_step": 1,
    "batch_size": 24,
    "samples_per_insert": 2,
    "hidden_sizes": (512, 512),
    "token_size": 256,
    "shift": 0,
    "memory_size": 256,
    "memory_layers": 3,
    "attention_heads": 8,
    "dropout": 0.05,
    "head_sizes": (256, 256),
    "discount": 0.999,
    "extra_discounts": (0.1, 0.9, 0.95, 0.97, 0.99, 0.995),
    "num_bins": 128,
    "target_update_tau": 0.003,
    "learning_rate": 1e-4,
    "warmup_updates": 500,
    "eval_sampling": True,
    "epsilon_decay_steps": 12_000_000,
}
PRESETS: dict[str, dict[str, Any]] = {
    "paper": _PAPER,
    "atari": _PAPER
    | {
        "atari_protocol": "amago",
        "cnn": "impala",
        "shift": 4,
        "reward_multiplier": 0.25,
        "max_replay_size": 20_000 * 240,
    },
}


# The defaults. The network never depends on the budget, which separate collectors are not given.

_COMMON: dict[str, Any] = {
    "agent_type": "agent",
    "max_seq_len": 32,
    "standardize": True,
    "observe_reward": True,
    "observe_action": True,
    "observe_achieved_goal": True,
    "traj_encoder": "transformer",
    "memory_layers": 2,
    "attention_heads": 4,
    "position_embedding": "fixed",
    "max_position": 10_000,
    "dropout": 0,
    "discount": 0.99,
    "extra_discounts": (0.9,),
    "num_critics": 4,
    "dueling": False,
    "num_bins": 64,
    "max_value": 100_000,
    "n_step": 1,
    "target_update_tau": 0.05,
    "reward_clip": None,
    "reward_multiplier": 10,
    "cloning_filter": "binary",
    "entropy_coeff": 0,
    "critic_coeff": 10,
    "learning_rate": 3e-4,  # at 1e-3, attention can lose sight of an early cue before any reward depends on it
    "learning_rate_schedule": "constant",
    "learning_rate_floor": 0,
    "gradient_accumulation": 1,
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
# For frames without their backgrounds. What is left may be a ball of a few pixels, which fixed codes of a position in a
# long game would hide.
_ARCADE: dict[str, Any] = _IMAGES | {
    "cnn": "narrow",
    "shift": 0,
    "position_embedding": "rotary",
    "max_seq_len": 16,
    "batch_size": 16,
    "n_step": 5,
    "learning_rate": 5e-4,
}
# Steps that the policy looks ahead. In a short run, a far horizon's errors would drown the differences between actions.
_SHORT_HORIZON, _LONG_HORIZON = 33, 100
_LONG_HORIZON_STEPS = 50_000_000
_COEFFICIENTS: dict[str, dict[str, Any]] = {
    "agent": {"online_coeff": 1, "offline_coeff": 0.1},
    "multitask": {"online_coeff": 0, "offline_coeff": 1},
}


def with_defaults(config: AMAGOConfig, spec: EnvironmentSpec, budget: Budget, custom: bool = False) -> AMAGOConfig:
    """Fills in the settings that were left out, and refuses values that cannot work together.

    Args:
        config: The user's settings, on top of any preset.
        spec: The environment's.
        budget: The run's steps, environments and demonstrations.
        custom: Whether a user's module reads the observations.
    """
    config = config.fill(subtract_backgrounds=not custom and _suits_subtraction(config, spec))
    config = config.fill(**_COMMON | _recipe(config, spec, budget))
    config = config.fill(
        **_COEFFICIENTS[config.agent_type],
        **defaults.replay_sizes(config, spec, budget),
        cnn="nature" if defaults.smallest_image_side(spec) >= 36 else "small",
        epsilon_decay_steps=budget.horizon(spec) // 4,
        eval_sampling=defaults.is_arcade(spec),
    )
    _check(config)
    _check_against_task(config, spec, custom)
    return config


def _suits_subtraction(config: AMAGOConfig, spec: EnvironmentSpec) -> bool:
    """Whether these are an arcade game's frames, and neither the user nor a saved run says how to read them."""
    given = config.given()
    is_chosen = "cnn" in given or given.get("shift", 0) > 0
    return defaults.is_arcade(spec) and has_large_images(spec.observations) and not is_chosen


def _recipe(config: AMAGOConfig, spec: EnvironmentSpec, budget: Budget) -> dict[str, Any]:
    if not has_large_images(spec.observations):
        return _SMALL_INPUTS
    if not config.subtract_backgrounds:
        return _IMAGES
    return _ARCADE | _against_noise(config, spec, budget)


def _against_noise(config: AMAGOConfig, spec: EnvironmentSpec, budget: Budget) -> dict[str, Any]:
    """Defaults for arcade games, where one action changes the return by less than the critics' errors do."""
    steps = budget.horizon(spec)
    horizon = defaults.interpolate(_SHORT_HORIZON, _LONG_HORIZON, steps=steps, published_steps=_LONG_HORIZON_STEPS)
    values: dict[str, Any] = {"discount": round(1 - 1 / horizon, 3)}
    given = config.given()
    has_end = budget.steps or budget.updates
    if has_end and "learning_rate_schedule" not in given:
        values |= {"learning_rate_schedule": "linear", "learning_rate_floor": 0.1}

    has_tables = given.get("agent_type", "agent") == "agent" and not is_continuous(spec.actions)
    if has_tables:
        values["dueling"] = True
    needs_cloning = given.get("online_coeff") == 0 or budget.demonstrations or budget.dataset
    if has_tables and not needs_cloning:  # its filter would clone an action for an advantage of any size, noise too
        values |= {"offline_coeff": 0, "entropy_coeff": 0.01}
    return values


def _check(config: AMAGOConfig) -> None:
    if config.subtract_backgrounds and config.shift:
        raise InputError("A shifted frame no longer lies on its background. Give shift=0 with subtract_backgrounds.")
    if max(config.discount, *config.extra_discounts, 0) >= 1:
        raise InputError("discount and each of extra_discounts must be below 1.")
    if config.traj_encoder == "transformer" and config.memory_size % (2 * config.attention_heads):
        raise InputError(
            f"memory_size={config.memory_size} must give each of {config.attention_heads} heads an even width."
        )
    if config.num_bins < 2 or not config.head_sizes:
        raise InputError("num_bins must be at least 2, and head_sizes must have at least one width.")
    if config.gradient_accumulation > config.batch_size:
        raise InputError(
            f"gradient_accumulation={config.gradient_accumulation} splits each batch into so many pieces, but "
            f"batch_size is only {config.batch_size}. Give the whole batch's size."
        )
    if not (config.online_coeff or config.offline_coeff):
        raise InputError("With online_coeff and offline_coeff both 0, the policy would never learn.")


def _check_against_task(config: AMAGOConfig, spec: EnvironmentSpec, custom: bool) -> None:
    """Refuses the settings that would have no effect here."""
    if config.entropy_coeff and is_continuous(spec.actions):
        raise InputError("entropy_coeff is for discrete actions, and this task's are continuous.")
    if config.dueling and (config.agent_type == "multitask" or is_continuous(spec.actions)):
        raise InputError("dueling needs a table of values, which only agent_type=agent has, with discrete actions.")
    if config.subtract_backgrounds and (custom or not image_layouts(spec.observations)):
        raise InputError("subtract_backgrounds needs images that AMAGO's own CNN reads, with no torso of yours.")
