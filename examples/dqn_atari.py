"""DQN on Atari with your own module, in alternating rounds of training and testing."""

import argparse
from pathlib import Path
from statistics import fmean

from torch import nn

import greenroom as gr


def q_network(spec):
    """It is given float32 images, channels first, in [0, 1]."""
    return nn.Sequential(
        *(nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, spec.actions.num_values)),
    )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="PongNoFrameskip-v4")
parser.add_argument("--rounds", type=int, default=40)
parser.add_argument("--train-steps", type=int, default=250_000, help="per round")
parser.add_argument("--test-episodes", type=int, default=30, help="per round")
parser.add_argument("--max-frames", type=int, default=108_000, help="per game")
parser.add_argument("--dir", type=Path, default=Path("runs/dqn-atari"), help="an earlier run here is continued")
args = parser.parse_args()

train_env, test_env = (gr.make_env(args.env, seed=seed, atari_max_frames=args.max_frames) for seed in (0, 1))
spec = gr.make_environment_spec(train_env)
counter = gr.Counter()
agent = gr.DQN(spec, network=q_network(spec), steps=args.rounds * args.train_steps, center_images=True, counter=counter)

training = gr.EnvironmentLoop(train_env, agent, counter=gr.Counter(counter, "train"), logger=gr.TerminalLogger("train"))
testing = gr.EnvironmentLoop(test_env, agent.eval_actor(), counter=gr.Counter(counter, "test"), should_update=False)
checkpointer = gr.Checkpointer({"agent": agent, "counter": counter}, args.dir / "checkpoints")
snapshotter = gr.Snapshotter(agent, args.dir / "snapshots", metric="test_return")
log = gr.CSVLogger(args.dir / "rounds.csv")

checkpointer.restore()
while counter.get_counts().get("rounds", 0) < args.rounds:
    training.run(num_steps=args.train_steps)
    returns = [episode["episode_return"] for episode in testing.run(num_episodes=args.test_episodes)]
    record = counter.increment(rounds=1) | {"test_return": fmean(returns)}
    snapshotter.save_if_best(record)
    checkpointer.save()
    log.write(record)
    print(record)
