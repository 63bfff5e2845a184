"""Two DQN agents learn tic-tac-toe from each other, and then each plays a random opponent. Needs the `games` extra."""

import argparse

import greenroom as gr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=100_000, help="moves by both players")
parser.add_argument("--games", type=int, default=1_000, help="against random play, in each seat")
args = parser.parse_args()

env = gr.make_env("open_spiel/tic_tac_toe", seed=0)
spec = gr.make_environment_spec(env)
agents = [gr.DQN(spec, seed=seat, steps=args.steps // 2) for seat in range(spec.players)]
gr.EnvironmentLoop(env, agents, logger=gr.TerminalLogger("train")).run(num_steps=args.steps)

for seat, agent in enumerate(agents):
    players = [agent.eval_actor() if each == seat else gr.testing.RandomActor(spec) for each in range(spec.players)]
    games = gr.EnvironmentLoop(env, players, should_update=False).run(num_episodes=args.games)
    returns = [game[f"seat_{seat}_return"] for game in games]
    print(f"Seat {seat}: {returns.count(1)} wins, {returns.count(0)} draws, {returns.count(-1)} losses.")
