"""IMPALA on Atari in an EnvironmentLoop, with overlapping unrolls, for a number of episodes."""

import argparse

import greenroom as gr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="PongNoFrameskip-v4")
parser.add_argument("--episodes", type=int, default=1_000)
parser.add_argument("--max-frames", type=int, default=108_000, help="per game")
parser.add_argument("--dir", default="runs/impala-atari")
args = parser.parse_args()

env = gr.make_env(args.env, seed=0, atari_max_frames=args.max_frames)
agent = gr.IMPALA(
    gr.make_environment_spec(env),
    torso_type="nature",
    batch_size=16,
    sequence_period=10,
    logger=gr.TerminalLogger("learner"),
)
gr.EnvironmentLoop(env, agent, logger=gr.TerminalLogger("train")).run(num_episodes=args.episodes)
print(f"Saved {gr.Snapshotter(agent, args.dir).save()} after {agent.updates} updates.")
