"""A population of DQN agents on an Atari game, with the flags of Google Research's `abps`. Run it again to go on.

Flags that are not listed here go to `greenroom train population`, such as --actors N to spread members over Ray.
"""

import argparse
import os
import sys
from pathlib import Path

FRAMES_PER_STEP = 4
PASSED_ON = {  # where one is left out, the preset or the scheme has the original default
    "pbt_period": "episodes of each member, or with ABPS rounds, between exploits",
    "pbt_percent_low": "share that may be replaced",
    "pbt_percent_top": "share that may be copied",
    "architect_prob": "chances of the deep, normal, wide and small networks, with commas",
    "learning_rate": "of members whose entry has none; a drawn pool ignores it",
    "ucb_coeff": "for best_online_ucb",
    "bandit_ucb_coeff": "c of the bandit's bonus",
    "bandit_buffer_size": "rounds that the bandit remembers",
    "epsilon_decay_selection": "rounds over which random picks become rare",
    "online_eval_use_train": "members explore in the episodes that choose among them",
}
RENAMED = {
    "n_step_update": "n_step",
    "num_iterations": "iterations",
    "replay_buffer_capacity": "max_replay_size",
    "update_policy_iteration": "round_episodes",
    "train_agents": "train_members",
}
IN_FRAMES = {
    "train_steps_per_iteration": "iteration_steps",
    "eval_steps_per_iteration": "eval_steps",
    "initial_collect_steps": "min_replay_size",
}
MEANINGLESS = {
    "enable_functions": "there is no TensorFlow graph",
    "pbt_low": "members are ranked by their mean, as the original's bonus of 0 did",
    "pbt_high": "members are ranked by their mean, as the original's bonus of 0 did",
    "eval_agents": "every member is evaluated after each iteration",
}


def boolean(text):
    if text.lower() not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError("give true or false")
    return text.lower() in ("true", "1")


parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("--root_dir", type=Path, required=True, help="the run folder")
parser.add_argument("--game_name", default="Pong")
parser.add_argument("--select_policy_way", help="independent, or a rule of ABPS (default: random)")
parser.add_argument("--hparam_path", type=Path, help="the pool (default: hparam-0.json beside root_dir)")
parser.add_argument("--num_worker", type=int, help="size of a drawn pool (default: 16, or 2 with ABPS)")
parser.add_argument("--dqn_type", choices=("dqn", "ddqn"), help="default: dqn")
parser.add_argument("--eval_parallel_size", help="environments that evaluation steps together (default: 25)")
for name, default, text in (("pbt", True, "exploit and explore"), ("create_hparam", False, "draw a missing pool")):
    parser.add_argument(f"--{name}", nargs="?", const=True, default=default, type=boolean, metavar="BOOL", help=text)
    parser.add_argument(f"--no{name}", dest=name, action="store_false", help=argparse.SUPPRESS)
for name, text in PASSED_ON.items():
    parser.add_argument(f"--{name}", nargs="?", const="true", help=text)
parser.add_argument("--noonline_eval_use_train", dest="online_eval_use_train", action="store_const", const="false")
for name, ours in RENAMED.items():
    parser.add_argument(f"--{name}", help=f"Greenroom's {ours}")
for name, ours in IN_FRAMES.items():
    parser.add_argument(f"--{name}", type=float, metavar="FRAMES", help=f"{FRAMES_PER_STEP} times Greenroom's {ours}")
for name, reason in MEANINGLESS.items():
    parser.add_argument(f"--{name}", nargs="?", const="true", help=f"has no meaning here: {reason}")
args, further = parser.parse_known_args()
given = {name: value for name, value in vars(args).items() if value is not None}

if args.select_policy_way == "controller":
    parser.error("there is no separate controller: the run with --select_policy_way=independent also exploits")
for name in MEANINGLESS.keys() & given.keys():
    print(f"--{name} has no meaning here: {MEANINGLESS[name]}.", file=sys.stderr)
shared, pool = (
    args.select_policy_way != "independent",
    args.hparam_path or args.root_dir.absolute().parent / "hparam-0.json",
)
resuming = (args.root_dir / "config.toml").exists()
if not (pool.exists() or args.create_hparam or resuming):
    parser.error(f"there is no pool at {pool}. Give --create_hparam to draw one, or --hparam_path")

settings = {
    "scheme": ("abps-pbt" if args.pbt else "abps") if shared else ("pbt" if args.pbt else "independent"),
    "env": f"{args.game_name}NoFrameskip-v0",
    "dir": args.root_dir,
    "pool": pool,
    "create_pool": args.create_hparam,
    "draw": "architecture,learning_rate,epsilon_decay_steps",
}
settings |= {"double": args.dqn_type == "ddqn"} if args.dqn_type else {}
settings |= {"eval_num_envs": args.eval_parallel_size or 25} if args.eval_parallel_size or not resuming else {}
if shared and (args.select_policy_way or not resuming):
    settings["select_policy_way"] = args.select_policy_way or "random"
if args.update_policy_iteration and not shared:
    print("--update_policy_iteration has no meaning without ABPS: --eval-episodes sizes evaluations.", file=sys.stderr)
settings |= {} if pool.exists() or resuming else {"size": given.get("num_worker", 2 if shared else 16)}
settings |= {RENAMED.get(name, name): value for name, value in given.items() if name in PASSED_ON | RENAMED}
settings |= {ours: int(given[name] // FRAMES_PER_STEP) for name, ours in IN_FRAMES.items() if name in given}
command = ["train", "population", "--preset=atari", "--resume", *(f"--{k}={v}" for k, v in settings.items()), *further]
os.execv(sys.executable, [sys.executable, "-m", "greenroom", *command])
