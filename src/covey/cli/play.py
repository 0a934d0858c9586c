"""``covey play RUN_OR_ENV``"""

import argparse

from covey.api import envs, keyboard, opponents, players
from covey.api.recording import usual_trail
from covey.cli import runs
from covey.util import options

_USUAL_FPS = 15.0


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"{keyboard.HELP.capitalize()}. A run's policy plays the other agents; without one they stand by."
    parser.add_argument("--steps", metavar="N", help="leave after this many")
    runs.add_subject(parser)


def run(arguments: argparse.Namespace) -> None:
    steps = options.read("steps", arguments.steps, int | None, least=1)
    fps, seed = options.read("fps", arguments.fps, float | None, above=0), options.read_seed(arguments.seed)
    policy, source = runs.open_subject("play", arguments)
    opponent = runs.open_opponent(arguments.opponent, arguments)
    with envs.opened(source.drawable(), num_envs=1, seed=seed, eager=True) as env:
        others = keyboard.standing_by(env) if policy is None else players.actor(policy, env, seed)
        agents = [(name, i) for name, group in env.groups.items() for i in range(group.size)]
        if opponent is not None or arguments.side is not None:
            agents = opponents.own_side(policy, env, arguments.side)
        if opponent is not None:
            others = opponents.facing(others, agents, opponent, env, seed, deterministic=True)
        shot = runs.shot_of(arguments) | {"trail": usual_trail(env, arguments.trail)}
        print(f"Keys: {keyboard.HELP}.", flush=True)
        with players.admitting(policy, env):
            keyboard.play(env, others, agents, fps=fps or (1 / env.dt if env.dt else _USUAL_FPS), steps=steps, **shot)
