"""Opponents in any of their forms, and putting one on the other side of a game."""

import functools
import os
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch

from covey.api.loading import load
from covey.api.players import Act, is_run
from covey.core.env import Env
from covey.core.step import Step
from covey.policy.assignment import as_player
from covey.policy.config import RunConfig
from covey.policy.facade import Policy, mapping_of
from covey.policy.mapping import find_agent
from covey.policy.specs import HEURISTIC, RANDOM
from covey.training.matches import Entrant, Lineup
from covey.training.reward_probe import Side
from covey.training.rival_sides import declared_sides, learning_sides, rival_sides
from covey.training.run import Run
from covey.util import nested
from covey.util.nested import Nested


def loaded(choice: Any) -> Any:
    """With a `Policy` in place of a run's folder."""
    if is_run(choice) and not Run(choice).path.is_dir():
        raise ValueError(f"an opponent is 'random', 'heuristic' or a run, but there is no folder {os.fspath(choice)!r}")
    return load(choice) if is_run(choice) else choice


def all_loaded(choices: Any) -> Any:
    """The same for a dict, and the lists in it. A run is loaded once, so that it plays all its agents together."""
    if not isinstance(choices, Mapping):
        return choices
    load_once: Callable[[Any], Any] = functools.cache(loaded)

    def one(choice: Any) -> Any:
        return load_once(choice) if is_run(choice) else choice

    return {key: [*map(one, each)] if _is_list(each) else one(each) for key, each in choices.items()}


def for_training(policies: Any, env: Env, resumed: RunConfig | None, out: Any) -> tuple[Any, bool]:
    """`policies` with its paths loaded, and whether "heuristic" there is the scenario's. Other text is a name.

    A list has no names, so there a path needs no slash.
    """
    if not isinstance(policies, Mapping):
        return policies, False
    paths = {key: choice for key, choice in policies.items() if _is_path(choice) or _is_list(choice)}
    if any(each == HEURISTIC for listed in filter(_is_list, paths.values()) for each in listed):
        env.heuristic()  # It raises an error if there is none.
    names = {choice for key, choice in policies.items() if isinstance(choice, str) and key not in paths} - {RANDOM}
    names -= {name for name, spec in resumed.policies.items() if spec.learns} if resumed else set()
    has_heuristic = False
    for name in sorted(names):
        advice = None
        if name == HEURISTIC:
            try:
                has_heuristic = callable(env.heuristic())
            except ValueError as error:
                advice = f"It cannot be an opponent, since {error}"
        elif name.strip().lower() in (RANDOM, HEURISTIC):
            advice = f"For the opponent, write {name.strip().lower()!r}"
        elif name and Run(name).begun and (out is None or Run(name).path.resolve() != Run(out).path.resolve()):
            advice = f"To play against the run in that folder, write {'./' + name!r}"
        if advice:
            raise ValueError(f"{name!r} would be the name of a new policy to train. {advice}. Otherwise rename it")
    return {**policies, **all_loaded(paths)}, has_heuristic


def entrant(choice: Any, env: Env, but: Container[tuple[str, int]] = ()) -> Entrant:
    """Who would play each agent for an opponent."""
    return {
        name: [None if (name, i) in but else as_player(choice, group, i) for i in range(group.size)]
        for name, group in env.groups.items()
    }


def own_side(policy: Any, env: Env, member: str | None) -> Side:
    """The side that has that group or agent; by default the first, of those on which `policy` has learned."""
    mapping = mapping_of(policy) if isinstance(policy, Policy) else None
    sides = rival_sides(env.groups, declared_sides(mapping.config, env) if mapping else env.sides)
    if len(sides) < 2:
        raise ValueError("opponent needs an env with several agents")
    if member is None:
        agent = (learning_sides(mapping, env) if mapping else sides)[0][0]
    else:
        agent = (member, 0) if member in env.groups else find_agent(env.groups, member)
    return next(side for side in sides if agent in side)


def facing(act: Act, side: Side, opponent: Any, env: Env, seed: int, *, deterministic: bool) -> Act:
    """`act`, but the `opponent` plays everyone who is not on that `side`."""
    theirs = entrant(opponent, env, but=side)
    lineup = Lineup(env, side, theirs, theirs, seed, deterministic=deterministic)
    ours = {
        name: torch.tensor([[(name, i) in side for i in range(group.size)]], device=env.device)
        for name, group in env.groups.items()
        if name in dict(side)
    }

    def both(step: Step) -> dict[str, Any]:
        own, others = act(step), lineup(step)
        own = own if isinstance(own, Mapping) else dict.fromkeys(ours, own)
        if not own.keys() >= ours.keys():
            raise ValueError(f"the policy must give a dict of actions with the keys {list(ours)}")
        return others | {name: overriding(others[name], ours[name], own[name]) for name in ours}

    return both


def overriding(actions: Nested, where: torch.Tensor, chosen: Any) -> Nested:
    """A group's `actions`, but the `chosen` ones for the agents that `where` ``[1, agent]`` marks."""
    return nested.apply(
        lambda new, old: nested.select(where, torch.as_tensor(new, dtype=old.dtype, device=old.device), old),
        chosen,
        actions,
    )


def _is_list(choice: Any) -> bool:
    return isinstance(choice, list | tuple)


def _is_path(choice: Any) -> bool:
    """A policy's name cannot have a slash."""
    if not isinstance(choice, str):
        return isinstance(choice, os.PathLike)
    return "/" in choice or (os.sep in choice and Run(choice).begun)
