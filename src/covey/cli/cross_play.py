"""``covey cross-play PLAYER PLAYER ...``"""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

from covey.api.entrants import Roster
from covey.cli import common, runs, tournament
from covey.experiments.cross_playing import CrossPlay, cross_play, require_one_env, tables_for


def configure(parser: argparse.ArgumentParser) -> None:
    tournament.add_players(parser)
    parser.add_argument("--episodes", metavar="N", default=200, help="for each pair; default 200")
    parser.add_argument("--seed", metavar="SEED", help="by default, one whose episodes the runs have not seen")
    meaning = "the groups or agents that the first of a pair plays; by default the team's first group, or first half"
    common.add_list(parser, "--seats", meaning, "AGENT")
    parser.add_argument("--opponent", metavar="RUN", help=f"in a contest, for the other sides: {common.OPPONENT_HELP}")
    parser.add_argument("--out", metavar="DIR", help="write the tables and the heat map there")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> None:
    with common.keeping_json_clean(arguments):
        players = tournament.open_players(arguments)
        if not arguments.env:
            require_one_env(Roster(players))
        result = cross_play(
            players,
            tournament.env_of(players, arguments),
            seats=arguments.seats or None,
            sides=common.sides_of(arguments),
            opponent=runs.open_opponent(arguments.opponent, arguments),
            **common.keywords(arguments, "episodes", "seed", "num_envs", "deterministic", "out"),
        )
    if arguments.json:
        print(json.dumps(_as_json(result)))
        return
    for table in tables_for(result, narrow=True):
        common.say(table.title)
        common.print_table(table.header, table.rows, numbers=True)
    if arguments.out is not None:
        common.say(f"Wrote {Path(arguments.out, 'cross-play')}.png, .pdf, .md and .tex")


def _as_json(result: CrossPlay) -> dict[str, Any]:
    """A pair becomes two keys, one within the other."""
    data = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    for key in ("scores", "intervals"):
        by_pair, data[key] = data[key], {}
        for (a, b), value in by_pair.items():
            data[key].setdefault(a, {})[b] = value
    return data | {"team": result.team and _as_json(result.team)}
