"""`cross_play`."""

import itertools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from scipy import special

from covey.api import opponents
from covey.api.entrants import Roster, entrant_for
from covey.api.evaluation import usual_seed
from covey.core.env import Env
from covey.core.infos import TEAM_RETURN
from covey.core.sides import Sides
from covey.experiments import latex, tables
from covey.policy.assignment import assign
from covey.policy.facade import mapping_of
from covey.policy.specs import RANDOM
from covey.render.files import drafting
from covey.render.heat_maps import heat_map
from covey.training.episode_totals import Totals, figures_of
from covey.training.evaluation_episodes import play_episodes
from covey.training.matches import Entrant, Lineup
from covey.training.reward_probe import Side
from covey.training.rival_sides import rival_sides, shows_contest
from covey.util import options, seeds
from covey.util.torch_mode import standard_mode

Pair: TypeAlias = tuple[str, str]
Interval: TypeAlias = tuple[float, float]

_MOST_NAMED = 3  # agents, in a label


@dataclass(frozen=True, kw_only=True)
class CrossPlay:
    """What `covey.cross_play` returns. In the pair ``(a, b)``, a plays the `seats`, and b plays their `teammates`."""

    scores: Mapping[Pair, float]
    """The mean return of the team's agents, for each pair of names."""
    intervals: Mapping[Pair, Interval]
    """95% intervals for those, over the episodes."""
    self_play: float
    """The mean over the pairs ``(a, a)``."""
    self_play_interval: Interval
    """Over the episodes: it is for these players, not for other runs of their method."""
    cross_play: float
    """The mean over the other pairs."""
    cross_play_interval: Interval
    """Likewise."""
    seats: tuple[str, ...]
    """The agents that the first of a pair plays."""
    teammates: tuple[str, ...]
    """Those that the second plays."""
    team: "CrossPlay | None" = None
    """The same figures for ``info["team_return"]``, if the env gives that, and has no other side."""


@standard_mode()
def cross_play(
    players: Mapping[str, Any],
    env: Any = None,
    *,
    episodes: int = 200,
    seed: int | None = None,
    env_args: Mapping[str, Any] | None = None,
    num_envs: int | None = None,
    seats: Sequence[str] | None = None,
    sides: Sequence[Sequence[str]] | None = None,
    opponent: Any = None,
    deterministic: bool = False,
    out: str | os.PathLike[str] | None = None,
) -> CrossPlay:
    """Score a team for each ordered pair of players, in which the first plays the `seats`, and the second the rest.

    Args:
        players: By name, each as `opponent` in `covey.evaluate`.
        env: As in `covey.evaluate`; by default that of the trained players, with the options of the first.
        episodes: For each pair. All pairs get the same starts.
        seed: Decides the episodes, and any random actions.
        env_args: Keywords for `covey.make`.
        num_envs: How many envs share the episodes.
        seats: The groups or agents that the first of a pair plays. By default, the team's first group; or if it has
            only one, the first half of its agents, rounded down.
        sides: As in `covey.tournament`. In a contest, the team is the side that has the `seats`; by default, the first
            with several agents.
        opponent: In a contest, who plays the other sides, as in `covey.evaluate`; by default ``"random"``.
        deterministic: Whether a `Policy` takes its greedy actions.
        out: A folder for the tables, ``cross-play.md`` and ``.tex``, and the heat map, ``cross-play.png`` and ``.pdf``.
    """
    episodes = options.read("episodes", episodes, int, least=2)
    seed = usual_seed(None) if seed is None else options.read_seed(seed)
    deterministic, folder = options.read("deterministic", deterministic, bool), _folder(out)
    roster = Roster(players)
    if env is None:
        require_one_env(roster)
    with roster.arena(env, env_args, num_envs, episodes, seed) as arena:
        first, team = _seating(arena, roster.sides(arena, sides), seats, seed)
        others = [agent for agent in _everyone(arena) if agent not in team]
        if opponent is not None and not others:
            raise ValueError("opponent needs a contest, but this env's agents are all on one side. Pass sides")
        entrants = roster.entrants(arena, "take every seat of the team", but=others)
        opponent = RANDOM if opponent is None else opponents.loaded(opponent)
        rival = entrant_for("opponent", opponent, arena, "take the other sides", but=team)
        played = {}
        for a, b in itertools.product(entrants, repeat=2):
            rest = _joined(entrants[b], team, rival)
            act = Lineup(arena, first, entrants[a], rest, seed, deterministic=deterministic)
            played[a, b] = _figures(arena, act, team, episodes, seed)
        names = [(agent in first, arena.groups[agent[0]].names[agent[1]]) for agent in team]
    roles = {"seats": tuple(n for own, n in names if own), "teammates": tuple(n for own, n in names if not own)}
    key, of_team = f"info/{TEAM_RETURN}", None
    if not others and all(key in each and np.isfinite(each[key]).all() for each in played.values()):
        of_team = _summary({pair: each[key] for pair, each in played.items()}, **roles)
    result = _summary({pair: each["return"] for pair, each in played.items()}, **roles, team=of_team)
    if folder is not None:
        _write(result, folder)
    return result


def require_one_env(roster: Roster) -> None:
    """For when the user names none."""
    homes = {mapping_of(player).config.env.rpartition(":")[2]: name for name, player in roster.trained.items()}
    if len(homes) > 1:
        listed = " and ".join(f"{name!r} on {home}" for home, name in homes.items())
        raise ValueError(f"the players were trained on different envs, {listed}. Name the env to play in")


def tables_for(result: CrossPlay, *, narrow: bool = False) -> list[tables.Table]:
    """For the team return, if there is one, and then for the return. A `narrow` cell has half its interval's width."""
    found = []
    for metric, each in _by_metric(result).items():
        names, decimals = _names(each), _decimals(each)
        cells = {pair: _shown(score, each.intervals[pair], decimals, narrow) for pair, score in each.scores.items()}
        title = f"Mean {metric}, with its 95% interval. Rows play {_label(each.seats)}, and columns play "
        title += f"{_label(each.teammates)}. {_means(each)}"
        found.append(tables.Table(title, ["", *names], [[a, *(cells[a, b] for b in names)] for a in names]))
    return found


def _seating(env: Env, declared: Sides | None, seats: Any, seed: int) -> tuple[Side, Side]:
    """The agents that the first of a pair plays, and the whole team."""
    sides = [_everyone(env)]
    if declared is None:
        is_contest = len(sides[0]) > 1 and shows_contest(
            env, lambda _: env.sample_actions(), seeds.derived(seed, "probing")
        )
    else:
        is_contest = len(declared) > 1
    sides = rival_sides(env.groups, declared) if is_contest else sides
    if not (teams := [side for side in sides if len(side) > 1]):
        advice = ". To compare rivals, hold a covey.tournament; or if they cooperate, pass sides" * is_contest
        raise ValueError(f"cross-play needs teammates, but no side of this env has more than one agent{advice}")
    if seats is None:
        team = teams[0]
        group = [agent for agent in team if agent[0] == team[0][0]]
        return group if len(group) < len(team) else team[: len(team) // 2], team
    named = options.read("seats", [seats] if isinstance(seats, str) else seats, list[str])
    first = list(assign(env.groups, dict.fromkeys(named)))
    for team in teams:
        if first and set(first) < set(team):
            return first, team
    raise ValueError(f"seats must be some of the agents of one side, and leave it a teammate, got {named}")


def _everyone(env: Env) -> Side:
    return [(name, i) for name, group in env.groups.items() for i in range(group.size)]


def _joined(ours: Entrant, team: Side, theirs: Entrant) -> Entrant:
    return {g: [(ours if (g, i) in team else theirs)[g][i] for i in range(len(each))] for g, each in ours.items()}


def _figures(env: Env, act: Lineup, team: Side, episodes: int, seed: int) -> Totals:
    """Of that `team`. With one seed, each row is of the same start."""
    counted = {g: torch.tensor([float((g, i) in team) for i in range(each.size)]) for g, each in env.groups.items()}
    figures = figures_of([play_episodes(env, act, episodes, seed).in_order()], env.groups, counted)
    if not np.isfinite(figures["return"]).all():
        raise FloatingPointError("the return of an episode has overflowed. Check the env for huge rewards")
    return figures


def _summary(values: Mapping[Pair, np.ndarray], **rest: Any) -> CrossPlay:
    """Each of the `values` is ``[episode]``. Pairs share their starts, so they are averaged start by start."""
    alike, mixed = (np.mean([x for (a, b), x in values.items() if (a == b) is same], 0) for same in (True, False))
    return CrossPlay(
        scores={pair: float(each.mean()) for pair, each in values.items()},
        intervals={pair: _interval(each) for pair, each in values.items()},
        self_play=float(alike.mean()),
        self_play_interval=_interval(alike),
        cross_play=float(mixed.mean()),
        cross_play_interval=_interval(mixed),
        **rest,
    )


def _interval(values: np.ndarray) -> Interval:
    """Student's, for their mean."""
    margin = special.stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / math.sqrt(len(values))
    return float(values.mean() - margin), float(values.mean() + margin)


def _folder(out: Any) -> Path | None:
    if out is None:
        return None
    if not isinstance(out, str | os.PathLike) or (path := Path(out).expanduser()).is_file():
        raise ValueError(f"out must be a folder, got {out!r}")
    if path.suffix.lower() in (".png", ".pdf", ".md", ".tex") and not path.is_dir():
        raise ValueError(f"out must be a folder, which gets cross-play{path.suffix.lower()} among others; got {out!r}")
    return path


def _write(result: CrossPlay, folder: Path) -> None:
    found, (metric, shown) = tables_for(result), next(iter(_by_metric(result).items()))
    names = _names(shown)
    files = {"md": tables.markdown(found, []).encode(), "tex": latex.document(found, []).encode()}
    labels = {"rows": f"plays {_label(shown.seats)}", "columns": f"plays {_label(shown.teammates)}", "unit": metric}
    matrix = np.array([[shown.scores[a, b] for b in names] for a in names])
    for form in ("png", "pdf"):
        files[form] = heat_map(matrix, names, title=_means(shown), decimals=_decimals(shown), form=form, **labels)
    for form, content in files.items():
        with drafting(folder / f"cross-play.{form}") as draft:
            draft.write_bytes(content)


def _by_metric(result: CrossPlay) -> dict[str, CrossPlay]:
    return ({"team return": result.team} if result.team else {}) | {"return per agent": result}


def _names(result: CrossPlay) -> list[str]:
    return [a for a, b in result.scores if a == b]


def _decimals(result: CrossPlay) -> int:
    """For three digits in the largest score."""
    largest = max(map(abs, result.scores.values()))
    return max(0, 2 - math.floor(math.log10(largest))) if largest else 0


def _shown(score: float, interval: Interval, decimals: int, narrow: bool = False) -> str:
    if narrow:
        return f"{score:z.{decimals}f} ±{interval[1] - score:z.{decimals}f}"
    return f"{score:z.{decimals}f} [{interval[0]:z.{decimals}f}, {interval[1]:z.{decimals}f}]"


def _means(result: CrossPlay) -> str:
    alike = _shown(result.self_play, result.self_play_interval, decimals := _decimals(result))
    return f"Self-play {alike}, cross-play {_shown(result.cross_play, result.cross_play_interval, decimals)}"


def _label(agents: Sequence[str]) -> str:
    return ", ".join(agents) if len(agents) <= _MOST_NAMED else f"{agents[0]} and {len(agents) - 1} more"
