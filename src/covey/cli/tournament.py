"""``covey tournament PLAYER PLAYER ...``"""

import argparse
import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from covey.api.env_resolution import ResolvedEnv, is_safe_name
from covey.api.tournaments import tournament
from covey.api.trained_on import env_for, name_from_here
from covey.cli import common, runs
from covey.policy.facade import Policy
from covey.util import shell


def configure(parser: argparse.ArgumentParser) -> None:
    add_players(parser)
    parser.add_argument("--games", metavar="N", default=200, help="for each pair; default 200")
    parser.add_argument("--seed", metavar="SEED", default=1, help="default 1")
    parser.add_argument("--json", action="store_true", help="print the standings as JSON")


def add_players(parser: argparse.ArgumentParser) -> None:
    """Who plays, how and where. ``covey cross-play`` takes these too."""
    parser.add_argument("players", metavar="PLAYER", nargs="+", help=f"{common.OPPONENT_HELP}; or NAME= one of those")
    parser.add_argument("--deterministic", metavar="BOOL", nargs="?", const=True, default=False, help="default false")
    parser.add_argument("--num-envs", metavar="N", help="how many envs to step together")
    common.add_sides(parser)
    common.add_env_args(parser)
    runs.add_run_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    with common.keeping_json_clean(arguments):
        players, given = (
            open_players(arguments),
            common.keywords(arguments, "games", "seed", "num_envs", "deterministic"),
        )
        standings = tournament(players, env_of(players, arguments), sides=common.sides_of(arguments), **given)
    if arguments.json:
        print(json.dumps(dataclasses.asdict(standings)))
        return
    rows, counts = [], (standings.wins, standings.draws, standings.losses)
    for name, elo in standings.ratings.items():
        low, high = standings.intervals[name]
        rows.append([name, f"{elo:z.0f}", f"{low:z.0f} to {high:z.0f}", *(f"{each[name]:,}" for each in counts)])
    common.print_table(["player", "Elo", "95% interval", "wins", "draws", "losses"], rows, numbers=True)


def open_players(arguments: argparse.Namespace) -> dict[str, Any]:
    entered = {}
    for word in arguments.players:
        name, equals, player = word.partition("=")
        name, player = (name, player) if equals and not Path(word).exists() else (word, word)
        if name in entered:
            raise ValueError(f"{name!r} is entered twice. To play it against itself, name each, as in a={player}")
        entered[name] = runs.open_opponent(player, arguments)
    return entered


def env_of(players: Mapping[str, Any], arguments: argparse.Namespace) -> ResolvedEnv:
    trained = next((player for player in players.values() if isinstance(player, Policy)), None)
    if (env := arguments.env or (name_from_here(trained) if trained else None)) is None:
        raise ValueError("no player is a run, so name the game with --env")
    if not arguments.env and not is_safe_name(env):
        flag = shell.command_line("--env", env)
        raise ValueError(f"this run uses your own code, which is imported only if you name it: add {flag}")
    return env_for(trained, env, common.key_values(arguments.env_args))
