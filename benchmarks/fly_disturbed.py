"""Plays a trained fly with its actions slightly disturbed, for a fairer return than that of its one evaluation.

`python benchmarks/fly_disturbed.py RUN`. Every episode of the task starts alike, so an evaluation is a single episode.
But the task is chaotic: if each action shrinks at random by up to 0.1%, returns differ by hundreds.
"""

import argparse

import numpy as np

import greenroom as gr

MOST_SHRINKAGE = 1e-3


def disturbed_return(policy, env, rng):
    """The return of one episode."""
    policy.reset()
    step = env.reset()
    total = 0.0
    while not step.last():
        action = policy.act(step.observation)
        shrinkage = MOST_SHRINKAGE * rng.random(action.shape)
        step = env.step(action * (1 - shrinkage))
        total += step.reward
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("run", help="the folder of a run on fly/walk_on_ball")
    parser.add_argument("--which", choices=["best", "latest"], default="best")
    parser.add_argument("--episodes", type=int, default=8)
    arguments = parser.parse_args()

    policy = gr.load_policy(arguments.run, which=arguments.which)
    rng = np.random.default_rng(0)
    with policy.make_env() as env:
        returns = [disturbed_return(policy, env, rng) for _ in range(arguments.episodes)]
    print(f"{len(returns)} episodes: mean {np.mean(returns):.0f}, from {min(returns):.0f} to {max(returns):.0f}")


if __name__ == "__main__":
    main()
