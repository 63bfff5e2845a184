"""Trains a fruit fly to walk on a ball, with DMPO's published settings, until it is stopped.

It joins the Ray cluster at --address or RAY_ADDRESS, or else starts one. Run it again to go on from where it stopped.
"""

import argparse
import logging
import sys

import greenroom as gr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="fly/walk_on_ball", help="or one of flybody's: flybody.fly_envs:walk_on_ball")
parser.add_argument("--dir", help="default: runs/fly, or with --test runs/fly-test")
parser.add_argument("--address", metavar="HOST:PORT")
parser.add_argument("--actors", type=int, help="default: 32; each takes about 0.8 GB")
parser.add_argument("--steps", help="stop here, earlier steps included")
parser.add_argument("--max-replay-size", help="default: 4e6 steps, which take 5.8 GB")
parser.add_argument("--checkpoint", metavar="RUN/checkpoints[/STEP]", help="start a new run from another's networks")
parser.add_argument("--test", action="store_true", help="one actor, a minimum replay of 40, a log line every 10 s")
args = parser.parse_args()


class LearnerLines(gr.TerminalLogger):
    """A few of the columns of learner.csv."""

    def write(self, record):
        if "learner/updates" in record:
            names = ("updates", "steps_per_second", "critic_loss", "q_value", "dual_temperature", "pi_stddev_mean")
            shown = {name: record[f"learner/{name}"] for name in names if f"learner/{name}" in record}
            super().write({"steps": record["env_steps"]} | shown)


logging.basicConfig(format="%(message)s")
logging.getLogger("greenroom").setLevel(logging.INFO)
settings = {"actors": 1, "min_replay_size": 40, "log_every_seconds": 10} if args.test else {"actors": 32}
flags = {"actors": args.actors, "max_replay_size": args.max_replay_size, "init_from": args.checkpoint}
settings |= {name: value for name, value in flags.items() if value is not None}
try:
    result = gr.train(
        "dmpo",
        args.env,
        preset="fly",
        dir=args.dir or ("runs/fly-test" if args.test else "runs/fly"),
        resume=True,
        steps=args.steps,
        address=args.address,
        loggers=[LearnerLines("learner")],
        video=False,
        **settings,
    )
except gr.InputError as error:
    parser.error(str(error))
except KeyboardInterrupt:
    sys.exit(130)
print(f"Best return {result.best_score}. To film it: greenroom eval {result.dir} --episodes 1 --video fly.mp4")
