"""Trains with default settings until an evaluation reaches the target, then plays the best policy afresh.

`make bench-learning` and `make bench-pong`. Flags that this script does not know go to `greenroom train`. Each run's
evaluations replace those in benchmarks/curves, unless such a flag changes what is learned. With the same `--out`,
interrupted runs go on.
"""

import argparse
import collections
import json
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import curve_files

import greenroom as gr
from greenroom.envs.diagnostics import Chain


class Task(NamedTuple):
    flags: str
    seeds: int = 5
    fresh_episodes: int = 100


CUE = "--env greenroom/Cue-v0 --steps 100000 --stop-at 1 --eval-episodes 48"
BLIND = "--env greenroom/CartPoleNoVelocity-v0 --steps 200000 --stop-at 475 --eval-episodes 16"
CHAIN = "--env greenroom/Chain-v0 --steps 5000"
REPEAT = "--env popgym:popgym-RepeatPreviousEasy-v0 --steps 500000 --stop-at 0.999 --eval-episodes 16"
SPARSE = "--steps 1e6 --stop-at 0.6 --eval-episodes 32"
MAZE = f"--env minigrid:MiniGrid-MultiRoom-N4-S5-v1 {SPARSE}"
KEY_CORRIDOR = f"--env minigrid:MiniGrid-KeyCorridorS3R2-v0 {SPARSE}"
NEARLY_ALWAYS = "--steps 1e6 --stop-at 0.85 --eval-episodes 32"
LAVA = f"--env minigrid:MiniGrid-LavaCrossingS9N2-v0 {NEARLY_ALWAYS}"
DOOR_KEY = f"--env minigrid:MiniGrid-DoorKey-8x8-v0 {SPARSE}"
DISCO = (
    "agent57 --env greenroom/DiscoMaze-v0 --steps 8e5 --stop-at 0.52 --best-metric coverage --eval-every 25000 "
    "--observer greenroom.observers:Coverage --eval-episodes 32 --num-envs 32 --num-mixtures 1 --no-lifelong-novelty "
    "--discount 0.9 --epsilon-spread 2 --kernel-epsilon 0.01 --samples-per-insert 4 --trace-length 16 --burn-in 0 "
    "--novelty-steps 8 --max-beta 0.3"
)
CONTROL = "--eval-every 10000 --eval-episodes 2"
T_MAZE = "amago --env greenroom/TMaze-v0 --stop-at 0.99 --eval-episodes 32 --env-kwargs"
SIGNS = shlex.quote(str(Path(__file__).with_name("scales.py")))
SCALES = (
    f"amago --env {SIGNS}:small {SIGNS}:large --observer {SIGNS}:RightAnswers --best-metric right_answers "
    "--steps 200000 --stop-at 0.99 --eval-episodes 32"
)
MUJOCO = "--steps 1e6 --eval-every 100000 --eval-episodes 2"
SPREAD = "--steps 300000 --eval-every 300000 --eval-episodes 96"
BITS = "dqn --env greenroom/BitFlip-v0 --steps 40000 --num-envs 16 --discount 0.9 --eval-episodes 96"
POINT_MAZE = (
    "sac --env gymnasium_robotics:PointMaze_UMaze-v3 --steps 240000 --num-envs 16 --samples-per-insert 16 "
    "--discount 0.98 --initial-alpha 0.05 --eval-every 30000 --eval-episodes 48 --best-metric success_rate "
    "--stop-at 0.97"
)
SOLVED = "--best-metric success_rate --stop-at 0.95"
HIDDEN = "--env greenroom/HiddenGoal-v0 --trial-episodes 4 --steps 60000 --stop-at 2.2 --eval-episodes 192"
WAYPOINTS = f"amago --env greenroom/Waypoints-v0 --max-seq-len 20 --steps 150000 --eval-episodes 96 {SOLVED}"
TASKS = {
    "dqn-cartpole": Task("dqn --env CartPole-v1 --steps 100000 --stop-at 475"),
    "impala-cartpole": Task("impala --env CartPole-v1 --steps 500000 --stop-at 475"),
    "r2d2-cue": Task(f"r2d2 {CUE}"),
    "dqn-cue": Task(f"dqn {CUE}", seeds=1),
    "r2d2-no-velocity": Task(f"r2d2 {BLIND}"),
    "dqn-no-velocity": Task(f"dqn {BLIND}", seeds=1),
    "r2d2-repeat-previous": Task(f"r2d2 {REPEAT}", seeds=1),
    "impala-repeat-previous": Task(f"impala {REPEAT}", seeds=1),
    "dqfd-chain": Task(f"dqn {CHAIN} --demonstrations {{demonstrations}}"),
    "dqn-chain": Task(f"dqn {CHAIN}"),
    "dqn-tic-tac-toe": Task("dqn --env open_spiel/tic_tac_toe --steps 200000", fresh_episodes=2_000),
    "dqn-kuhn-poker": Task("dqn --env open_spiel/kuhn_poker(players=3) --steps 50000", seeds=1, fresh_episodes=2_000),
    "dmpo-pendulum": Task("dmpo --env Pendulum-v1 --steps 20000 --eval-every 5000 --eval-episodes 20"),
    "dmpo-swingup": Task(
        "dmpo --env dm_control/cartpole-swingup --steps 200000 --stop-at 820", seeds=3, fresh_episodes=10
    ),
    "ppo-cartpole": Task("ppo --env CartPole-v1 --steps 100000 --stop-at 475", seeds=3),
    "ppo-combination": Task(
        "ppo --env greenroom/Combination-v0 --steps 50000 --stop-at 1 --eval-episodes 200", seeds=3
    ),
    "ppo-spread": Task(f"ppo --env pettingzoo/mpe/simple_spread_v4 --self-play {SPREAD}", seeds=3),
    "ppo-half-cheetah": Task(f"ppo --env HalfCheetah-v5 {MUJOCO}", seeds=3, fresh_episodes=10),
    "ppo-hopper": Task(f"ppo --env Hopper-v5 {MUJOCO}", seeds=3, fresh_episodes=10),
    "sac-pendulum": Task("sac --env Pendulum-v1 --steps 20000 --eval-every 5000 --eval-episodes 20", seeds=3),
    "sac-walker": Task(f"sac --env dm_control/walker-walk --steps 100000 {CONTROL}", seeds=3, fresh_episodes=10),
    "sac-cheetah": Task(f"sac --env dm_control/cheetah-run --steps 100000 {CONTROL}", seeds=3, fresh_episodes=10),
    "d4pg-walker": Task(f"d4pg --env dm_control/walker-walk --steps 250000 {CONTROL}", seeds=1, fresh_episodes=10),
    "td3-walker": Task(f"td3 --env dm_control/walker-walk --steps 250000 {CONTROL}", seeds=1, fresh_episodes=10),
    "agent57-maze": Task(f"agent57 {MAZE}", seeds=3),
    "agent57-small-door-key": Task(f"agent57 --env minigrid:MiniGrid-DoorKey-6x6-v0 {NEARLY_ALWAYS}", seeds=1),
    "r2d2-maze": Task(f"r2d2 {MAZE} --num-envs 32 --samples-per-insert 4 --discount 0.97", seeds=3),
    "agent57-disco": Task(DISCO, seeds=1),
    "agent57-disco-random-embedding": Task(f"{DISCO} --no-learned-embedding", seeds=1),
    "amago-t-maze": Task(f"{T_MAZE} length=30 --steps 300000", seeds=3),
    "amago-t-maze-rnn": Task(f"{T_MAZE} length=10 --steps 100000 --traj-encoder rnn", seeds=3),
    "amago-t-maze-mamba": Task(f"{T_MAZE} length=10 --steps 100000 --traj-encoder mamba", seeds=3),
    "amago-t-maze-ff": Task(f"{T_MAZE} length=10 --steps 50000 --traj-encoder ff", seeds=3, fresh_episodes=400),
    "amago-two-arms": Task("amago --env greenroom/TwoArms-v0 --steps 30000 --stop-at 9.3 --eval-episodes 96", seeds=3),
    "amago-repeat-previous": Task(f"amago {REPEAT}", seeds=1),
    "amago-scales": Task(f"{SCALES} --agent-type multitask", seeds=3),
    "amago-scales-regression": Task(SCALES, seeds=1),
    "amago-pendulum": Task("amago --env Pendulum-v1 --steps 200000 --stop-at -200 --eval-episodes 32", seeds=3),
    "her-dqn-bits": Task(f"{BITS} {SOLVED} --hindsight future", seeds=3, fresh_episodes=400),
    "dqn-bits": Task(f"{BITS} {SOLVED}", seeds=3, fresh_episodes=400),
    "her-sac-point-maze": Task(f"{POINT_MAZE} --hindsight future", seeds=3, fresh_episodes=64),
    "sac-point-maze": Task(POINT_MAZE, seeds=3, fresh_episodes=64),
    "her-amago-waypoints": Task(f"{WAYPOINTS} --hindsight some", seeds=1, fresh_episodes=400),
    "amago-trials": Task(f"amago {HIDDEN} --learning-rate 1e-3", seeds=3, fresh_episodes=400),
    "r2d2-trials": Task(f"r2d2 {HIDDEN}", seeds=1, fresh_episodes=400),
    "ppo-trials": Task(f"ppo {HIDDEN} --memory gru", seeds=1, fresh_episodes=400),
}
# These take from half an hour to hours each, so they run only when they are named.
PONG = "--env PongNoFrameskip-v4 --steps 2e6"
FOUR_ON_PONG = "population --size 4 --env PongNoFrameskip-v4"  # a seed draws the same members under every scheme
BREAKOUT = "dqn --env ALE/Breakout-v5 --steps 300000 --eval-every 50000 --eval-episodes 16 --eval-epsilon 0.02"
LARGE_NETWORK = "--conv-filters 32 64 64 --conv-kernels 8 4 3 --conv-strides 4 2 1 --hidden-sizes 512"
FLY = "--env fly/walk_on_ball --action-repeat 5 --discount 0.95 --num-envs 4"
FLY_EVALUATION = "--eval-every 5000 --eval-episodes 1"  # every episode starts alike
SAC_ON_FLY = (
    "--steps 850000 --samples-per-insert 128 --batch-size 256 --policy-update-period 2 --max-replay-size 640000 "
    "--learning-rate-schedule cosine --learning-rate-decay-steps 640000 --learning-rate-floor 0.25 "
    "--target-entropy -0.3 --late-target-entropy -0.8 --late-entropy-updates 134504"
)
DMPO_ON_FLY = (
    "--steps 600000 --samples-per-insert 64 --normalize-observations --observation-clip 10 --n-step 3 "
    "--initial-std 0.25 --tanh-mean --critic-network residual --critic-sizes 256 512 --target-critic-period 50 "
    "--learning-rate 1e-4 --critic-learning-rate 3e-4"
)
LONG_TASKS = {
    "dqn-pong": Task(
        "dqn --env PongNoFrameskip-v4 --preset cpu --stop-at 15 --eval-every 20000 --eval-episodes 10",
        seeds=1,
        fresh_episodes=30,
    ),
    "dqn-sticky-pong": Task("dqn --env ALE/Pong-v5 --steps 1e6 --stop-at 15", seeds=1, fresh_episodes=16),
    "dqn-breakout": Task(BREAKOUT, seeds=1, fresh_episodes=32),
    "dqn-breakout-large": Task(f"{BREAKOUT} {LARGE_NETWORK}", seeds=1, fresh_episodes=32),
    "ppo-pong": Task(f"ppo {PONG} --stop-at 10", seeds=1, fresh_episodes=16),
    "impala-pong": Task(f"impala {PONG} --stop-at 15", seeds=1, fresh_episodes=16),
    "r2d2-pong": Task(f"r2d2 {PONG} --stop-at 10", seeds=1, fresh_episodes=16),
    "agent57-pong": Task(f"agent57 {PONG} --stop-at 10", seeds=1, fresh_episodes=16),
    "agent57-unlock": Task(f"agent57 --env minigrid:MiniGrid-Unlock-v0 {SPARSE}", seeds=1),
    "agent57-lava": Task(f"agent57 {LAVA}", seeds=1),
    "agent57-key-corridor": Task(f"agent57 {KEY_CORRIDOR}", seeds=1),
    "agent57-door-key": Task(f"agent57 {DOOR_KEY}", seeds=1),
    "amago-two-games": Task("amago --env ALE/Boxing-v5 ALE/Breakout-v5 --steps 2e6", seeds=1, fresh_episodes=64),
    "abps-pong": Task(f"{FOUR_ON_PONG} --scheme abps --steps 100000", seeds=1, fresh_episodes=16),
    "independent-pong": Task(f"{FOUR_ON_PONG} --scheme independent --steps 400000", seeds=1, fresh_episodes=16),
    "sac-fly": Task(f"sac {FLY} {SAC_ON_FLY} --stop-at 600 {FLY_EVALUATION}", seeds=1, fresh_episodes=1),
    "dmpo-fly": Task(f"dmpo {FLY} {DMPO_ON_FLY} --stop-at 400 {FLY_EVALUATION}", seeds=1, fresh_episodes=1),
}
ALL_TASKS = TASKS | LONG_TASKS
HARMLESS_FLAGS = {"--no-video", "--no-curves"}


def chain_demonstrations(folder):
    if not folder.exists():
        moves = [Chain.right_move(position) for position in range(20)]
        episode = gr.Episode(observations=list(range(21)), actions=moves, rewards=[0] * 19 + [1], terminated=True)
        gr.save_episodes([episode] * 5, folder)
    return folder


def returns_without_memory(folder, trials, seed):
    """Each attempt's mean return, if the policy starts every attempt as it does a trial's first."""
    policy = gr.load_policy(folder, seed=seed)
    totals = collections.Counter()
    with policy.make_env() as env:
        for _ in range(trials):
            step, attempt = env.reset(), 0
            while not step.last():
                if step.observation["trial"][0]:
                    policy.reset()
                    attempt += 1
                step.observation["trial"][2] = 0  # the share of attempts used
                step = env.step(policy.act(step.observation, reward=step.reward))
                totals[attempt] += step.reward
    return [total / trials for total in totals.values()]


def run(name, seed, out, further):
    task, folder = ALL_TASKS[name], out / f"{name}-{seed}"
    flags = task.flags.format(demonstrations=shlex.quote(str(chain_demonstrations(out / "chain-episodes"))))
    flags = [*shlex.split(flags), "--seed", str(seed), "--dir", str(folder), "--resume", "--no-progress", *further]
    started = time.monotonic()
    subprocess.run([sys.executable, "-m", "greenroom", "train", *flags], check=True, stdout=sys.stderr)
    seconds = time.monotonic() - started
    if set(further) <= HARMLESS_FLAGS:
        command = f"greenroom train {task.flags} --seed SEED".replace(SIGNS, "benchmarks/scales.py")
        curve_files.keep(curve_files.FOLDER / f"{name}.csv", command, seed, folder)
    best = json.loads((folder / "summary.json").read_text())["best"]
    fresh = gr.evaluate(folder, episodes=task.fresh_episodes, seed=1000 + seed)
    seats = [f"; seat {i} wins {s['win_rate']:.1%}, loses {s['loss_rate']:.1%}" for i, s in enumerate(fresh.seats)]
    attempts = [f"{value:.2f}" for key, value in fresh.metrics.items() if re.fullmatch(r"attempt_\d+_return", key)]
    if attempts:
        cleared = [f"{value:.2f}" for value in returns_without_memory(folder, task.fresh_episodes, 1000 + seed)]
        seats.append(f"; attempts {' '.join(attempts)}, and with memory cleared between them {' '.join(cleared)}")
    print(
        f"{name}, seed {seed}: best evaluation {best['value']:.2f} at {best['env_steps']:,} steps, {seconds:,.0f} s "
        f"from launch to exit; {fresh.episodes} fresh episodes: {fresh.return_mean:.2f} (std {fresh.return_std:.2f})",
        *seats,
        *(
            f"; {k} {v:.3f}"
            for k, v in fresh.metrics.items()
            if k.endswith(("/return_mean", "coverage", "success_rate"))
        ),
        sep="",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    choices = f"by default {', '.join(TASKS)}; and only if named, {', '.join(LONG_TASKS)}"
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=choices)
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--out", type=Path, default=Path("runs") / time.strftime("benchmark-%Y%m%d-%H%M%S"))
    arguments, further = parser.parse_known_args()
    if strangers := set(arguments.tasks) - set(ALL_TASKS):
        parser.error(f"unknown task: {', '.join(strangers)}")
    for name in arguments.tasks or TASKS:
        for seed in arguments.seeds or range(ALL_TASKS[name].seeds):
            run(name, seed, arguments.out, further)


if __name__ == "__main__":
    main()
