"""R2D2 on Atari with the paper's network, and sequences short enough for one machine."""

import argparse

import greenroom as gr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="PongNoFrameskip-v4")
parser.add_argument("--steps", type=int, default=10_000_000)
parser.add_argument("--warm-up", type=int, default=20_000, help="steps before the first update")
parser.add_argument("--num-envs", type=int, default=16, help="each explores with an epsilon of its own")
parser.add_argument("--max-frames", type=int, default=108_000, help="per game")
parser.add_argument("--dir", default="runs/r2d2-atari", help="an earlier run here is continued")
args = parser.parse_args()

config = gr.R2D2Config(
    burn_in=10,
    trace_length=20,
    sequence_period=10,
    batch_size=16,
    target_update_period=400,
    min_replay_size=args.warm_up,
    max_replay_size=1_000_000,
)
settings = {"steps": args.steps, "num_envs": args.num_envs, "atari_max_frames": args.max_frames}
print(gr.train(config, args.env, preset="paper", dir=args.dir, resume=True, **settings))
