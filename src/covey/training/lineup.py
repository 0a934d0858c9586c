"""From the user's map of groups and agents to policies, to `Role`s and players."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from covey.algos import Algorithm
from covey.core import nested, options, sets
from covey.core.step import Group
from covey.training import files
from covey.training.pilot import Pilot, Player
from covey.training.policy import Policy, find_agent
from covey.training.roles import RANDOM, Piece, Role


def assign(groups: Mapping[str, Group], policies: Mapping[Any, Any] | None) -> dict[tuple[str, int], Any]:
    """What was given for each (group, column). An agent's own entry beats its group's."""
    if not isinstance(policies, Mapping | None):
        raise ValueError(f"policies must map groups or agents to policies, got {policies!r}")
    entries = (policies or {}).items()
    whole = {(name, i): choice for name, choice in entries if name in groups for i in range(groups[name].size)}
    return whole | {find_agent(groups, name): choice for name, choice in entries if name not in groups}


def plan_roles(
    groups: Mapping[str, Group], algo: Algorithm, policies: Mapping[Any, Any] | None, connectors: Any, encoder: Any
) -> dict[str, Role]:
    """An agent that `policies` leaves out is played by a learning policy named after its group."""
    chosen = assign(groups, policies)
    cast: dict[Any, tuple[Any, dict[str, list[int]]]] = {}
    for name, group in groups.items():
        for column in range(group.size):
            choice = chosen.get((name, column), name)
            player = choice if isinstance(choice, str) else as_player(choice, group, column)
            _, seats = cast.setdefault(player if isinstance(player, str) else id(player), (player, {}))
            seats.setdefault(name, []).append(column)

    learners = [player for player, _ in cast.values() if isinstance(player, str) and player != RANDOM]
    if not learners:
        raise ValueError("every agent is random, scripted or frozen, so there is nothing to train")
    roles = {}
    for player, seats in cast.values():
        first = next(iter(seats))
        name = player if isinstance(player, str) else f"opponent of {groups[first].names[seats[first][0]]}"
        if isinstance(player, Pilot):
            weights = nested.apply(lambda x: x.clone(), dict(player.state_dict()))
            roles[name] = replace(player.role, seats=seats, frozen=files.checksum(weights), weights=weights)
        elif player in learners:
            if "/" in name or not name:
                raise ValueError(f"a policy's name cannot be empty or hold a slash, got {name!r}")
            for other in seats:
                require_alike(groups[first], groups[other], f"policy {name!r} cannot play both {first!r} and {other!r}")
            listed, own = (
                _for_policy(what, value, name, learners)
                for what, value in (("connectors", connectors), ("encoder", encoder))
            )
            if not isinstance(listed, Sequence | None) or isinstance(listed, str):
                raise ValueError(f"connectors must be a list of covey.Connector objects, got {listed!r}")
            pieces = [Piece.of(connector) for connector in listed or ()]
            net = None if own is None else Piece.of(own)
            if net and isinstance(encoder, Mapping) and not net.class_is_enough:  # Each object is asked for apart.
                net = replace(net, name=f"{name}.{net.name}")
            roles[name] = Role(seats=seats, algo=algo, connectors=pieces, encoder=net)
        else:
            roles[name] = Role(seats=seats, script=None if player == RANDOM else Piece.of(player))
    _require_distinct_names([piece for role in roles.values() for piece in role.pieces()])
    return roles


def as_player(choice: Any, group: Group, column: int) -> Player:
    """For a `Policy`, the pilot with which it would play that agent."""
    if isinstance(choice, Policy):
        own = choice._players.get(group.name, [])
        learners = [pilot for pilot in choice._pilots.values() if pilot.role.learns]
        same_seat = [player for player in [*own[column : column + 1], *own] if player in learners]
        pilot = next(iter(same_seat), learners[0])
        assert isinstance(pilot, Pilot)
        require_alike(pilot.group, group, f"{choice} cannot play group {group.name!r}", any_set_size=pilot.pools)
        return pilot
    if choice != RANDOM and not callable(choice):
        raise ValueError(
            f"an opponent is 'random', a covey.Policy, or a function from a Frame to actions; got {choice!r}"
        )
    return None if choice == RANDOM else choice


def require_alike(trained: Group, given: Group, problem: str, *, any_set_size: bool = False) -> None:
    if any_set_size:
        trained, given = (
            replace(g, observation_space=sets.resized(g.observation_space, lambda _: 1)) for g in (trained, given)
        )
    if trained.raw.inverted != given.raw.inverted:
        raise ValueError(f"{problem}: only one has invert_mask=True")
    for kind in ("observation_space", "action_space", "parents"):
        if getattr(trained, kind) != getattr(given, kind):
            raise ValueError(
                f"{problem}: one has the {kind} {getattr(trained, kind)}, the other {getattr(given, kind)}"
            )


def _for_policy(what: str, value: Any, name: str, learners: Sequence[str]) -> Any:
    """`value` is for all learning policies, or is a dict by policy."""
    if not isinstance(value, Mapping):
        return value
    for key in value:
        if key not in learners:
            raise options.unknown(f"policy in {what}:", key, learners)
    return value.get(name)


def _require_distinct_names(pieces: Sequence[Piece]) -> None:
    """A saved run asks for the user's code by name."""
    seen: dict[str, Any] = {}
    for piece in pieces:
        kind = piece.source if hasattr(piece.source, "__name__") else type(piece.source)
        if piece.code and seen.setdefault(piece.name, kind) is not kind:
            raise ValueError(
                f"two different pieces of your code are both called {piece.name}: give them their own names"
            )
