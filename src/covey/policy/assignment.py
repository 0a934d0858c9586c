"""From the user's map of groups and agents to policies, to `PolicySpec`s and players."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from covey.algos import Algorithm
from covey.core import sets, spaces
from covey.core.step import Group
from covey.policy.centering import origins_for
from covey.policy.config import RunConfig
from covey.policy.facade import Policy, mapping_of
from covey.policy.mapping import find_agent
from covey.policy.module import PolicyModule
from covey.policy.runner import Partners, Player
from covey.policy.specs import HEURISTIC, RANDOM, AlgorithmSpec, ComponentSpec, PolicySpec, StackScaling
from covey.util import files, nested, options


def assign(groups: Mapping[str, Group], policies: Mapping[Any, Any] | None) -> dict[tuple[str, int], Any]:
    """What was given for each (group, column). An agent's own entry beats its group's. A list becomes `Partners`."""
    if not isinstance(policies, Mapping | None):
        raise ValueError(f"policies must map groups or agents to policies, got {policies!r}")
    entries = policies or {}
    keys = {(name, i): name for name in entries if name in groups for i in range(groups[name].size)}
    keys |= {find_agent(groups, name): name for name in entries if name not in groups}
    chosen = {agent: entries[key] for agent, key in keys.items()}
    for key, listed in entries.items():
        if isinstance(listed, list | tuple):
            if not listed:
                raise ValueError(f"the list of partners for {key!r} is empty")
            agents = [agent for agent in keys if keys[agent] == key]
            lineups = [{i: as_player(each, groups[name], i) for name, i in agents} for each in listed]
            chosen |= dict.fromkeys(agents, Partners(lineups))
    return chosen


def plan_policies(
    groups: Mapping[str, Group],
    algo: Algorithm,
    policies: Mapping[Any, Any] | None,
    connectors: Any,
    encoders: Mapping[str, Any],
    *,
    has_heuristic: bool = False,
) -> dict[str, PolicySpec]:
    """An agent that `policies` leaves out is played by a learning policy named after its group."""
    stock = (RANDOM, HEURISTIC) if has_heuristic else (RANDOM,)
    parts = _parts(groups, assign(groups, policies))
    learners = [player for player, _, at in parts if isinstance(player, str) and player not in stock and at is None]
    if not learners:
        raise ValueError("every agent is random, scripted or frozen, so there is nothing to train")
    specs = {}
    for player, columns, partner in parts:
        agent = groups[first := next(iter(columns))].names[columns[first][0]]
        name = player if isinstance(player, str) else f"opponent of {agent}"
        name = name if partner is None else f"partner {partner[1]} of {agent}"
        if isinstance(player, PolicyModule):
            specs[name] = replace(_frozen(player, columns, groups[first]), partner=partner)
        elif player in learners and partner is None:
            if "/" in name or not name:
                raise ValueError(f"a policy's name cannot be empty or hold a slash, got {name!r}")
            for other in columns:
                require_alike(groups[first], groups[other], f"policy {name!r} cannot play both {first!r} and {other!r}")
            listed = _for_policy("connectors", connectors, name, learners)
            if not isinstance(listed, Sequence | None) or isinstance(listed, str):
                raise ValueError(f"connectors must be a list of covey.Connector objects, got {listed!r}")
            spec = PolicySpec(
                columns=columns,
                algo=AlgorithmSpec.of(algo),
                connectors=[ComponentSpec.of(connector) for connector in listed or ()],
                encoders=_encoders_for(name, encoders, learners),
                ids=max(groups[group].size for group in columns) if algo.agent_ids else 0,
            )
            if algo.communication and "team_encoder" in spec.encoders:
                raise ValueError("communication is a team_encoder of covey's, so give only one of the two")
            origins = origins_for(spec, groups[first])
            specs[name] = replace(spec, stack_scaling=_stack_scaling(spec), origins=origins)
        elif isinstance(player, str):
            specs[name] = PolicySpec(columns=columns, heuristic=player == HEURISTIC, partner=partner)
        else:
            specs[name] = PolicySpec(columns=columns, script=ComponentSpec.of(player), partner=partner)
    _require_distinct_names([component for spec in specs.values() for component in spec.components(needed=True)])
    return specs


def _frozen(module: PolicyModule, columns: Mapping[str, list[int]], group: Group) -> PolicySpec:
    """A copy of it, for those `columns`. `group` is the first of theirs."""
    copies, agents = module.actor.copies, sum(map(len, columns.values()))
    if copies not in (1, agents, group.size):
        raise ValueError(
            f"a frozen policy with separate weights for {copies} agents cannot play {agents} of {group.name!r}"
        )
    weights = nested.apply(lambda x: x.clone(), dict(module.state_dict()))
    acting = {key: each for key, each in module.spec.encoders.items() if key != "critic_encoder"}
    frozen = replace(module.spec, frozen=files.checksum(weights), weights=weights)
    return replace(frozen, columns=columns, encoders=acting, whole_group=copies not in (1, agents))


def _parts(
    groups: Mapping[str, Group], chosen: Mapping[tuple[str, int], Any]
) -> list[tuple[Any, dict[str, list[int]], tuple[str, int] | None]]:
    """Each distinct player or name, with its `PolicySpec.columns` and its `PolicySpec.partner`."""
    found: dict[Any, tuple[Any, dict[str, list[int]], tuple[str, int] | None]] = {}
    for name, group in groups.items():
        for column in range(group.size):
            choice = chosen.get((name, column), name)
            players: dict[Any, Any] = {None: choice if isinstance(choice, str) else as_player(choice, group, column)}
            if isinstance(choice, Partners):
                first = group.names[min(choice.lineups[0])]
                players = {(first, place): lineup[column] for place, lineup in enumerate(choice.lineups)}
            for partner, player in players.items():
                player = RANDOM if player is None else player
                key = partner, player if isinstance(player, str) else id(player)
                found.setdefault(key, (player, {}, partner))[1].setdefault(name, []).append(column)
    return list(found.values())


def as_player(choice: Any, group: Group, column: int) -> Player:
    """For a `Policy`, the module with which it would play that agent: one that has learned, if any fits."""
    if isinstance(choice, Policy):
        mapping = mapping_of(choice)
        own, learners = mapping.players.get(group.name, []), list(mapping.learning.values())
        playing = [player for player in [*own[column : column + 1], *own] if isinstance(player, PolicyModule)]
        misfits = []
        for module in [*(each for each in playing if each in learners), *learners, *playing]:
            try:
                require_alike(
                    module.group, group, f"{choice} cannot play group {group.name!r}", any_set_size=module.pools
                )
            except ValueError as error:
                misfits.append(error)
            else:
                module.require_ids(column, group)
                return module
        raise misfits[0]
    if isinstance(choice, str) and choice in (RANDOM, HEURISTIC):
        return None if choice == RANDOM else HEURISTIC
    if not callable(choice) and not isinstance(choice, Partners):
        raise ValueError(
            "an opponent is 'random', 'heuristic', a covey.Policy, a run's folder, or a function from a Frame to "
            f"actions; got {choice!r}"
        )
    player: Player = choice
    return player


def resuming(config: RunConfig, saved: RunConfig) -> RunConfig:
    """`config`, with all that the `saved` run decided for itself as it began."""
    policies = dict(config.policies)
    for name in policies.keys() & saved.policies.keys():
        kept = {key: getattr(saved.policies[name], key) for key in ("conventions", "stack_scaling", "origins")}
        kept |= {"ids": saved.policies[name].ids} if policies[name].ids else {}
        policies[name] = replace(policies[name], **kept)
    kept = {key: getattr(saved, key) for key in ("critics_see_opponents", "refuses_unfit_env")}
    return replace(config, policies=policies, **kept)


def starting_from(config: RunConfig, source: RunConfig) -> RunConfig:
    """`config`, with observations scaled, centred and given ids as the weights of `source` expect."""
    policies = dict(config.policies)
    for name, spec in config.policies.items():
        if spec.learns:
            theirs = source.policies[origin_of(name, spec, source)]
            if bool(spec.ids) != bool(theirs.ids):
                raise ValueError(f"init_from was trained with agent_ids={bool(theirs.ids)}, so this run needs that too")
            kept: dict[str, Any] = {"stack_scaling": theirs.stack_scaling, "origins": theirs.origins or spec.origins}
            policies[name] = replace(spec, **kept, ids=theirs.ids)
    return replace(config, policies=policies)


def origin_of(name: str, spec: PolicySpec, source: RunConfig) -> str:
    """The policy of another run that a learning one starts from: if possible, one that played the same agents."""
    networks = {key: other for key, other in source.policies.items() if other.algo}

    def preference(key: str) -> tuple[bool, ...]:
        other = networks[key]
        overlaps = any(set(columns) & set(other.columns.get(group, ())) for group, columns in spec.columns.items())
        chosen = key == name and name not in source.groups  # A name that the user gave says which policy is meant.
        return chosen, overlaps and other.learns, overlaps and _build(other) == _build(spec), key == name, overlaps

    best = max(networks, key=preference)
    if len(networks) > 1 and not any(preference(best)):
        raise ValueError(f"init_from has no policy {name!r}, only {list(networks)}")
    return best


def _build(spec: PolicySpec) -> tuple[Any, ...]:
    """What decides the shape of its actor, as far as is known without building it."""
    assert spec.algo is not None
    shaping = ("hidden", "share_weights", "memory", "communication", "normalize_obs", "agent_ids")
    return spec.algo.name, [spec.algo.settings.get(key) for key in shaping], [each.name for each in spec.connectors]


def require_alike(trained: Group, given: Group, problem: str, *, any_set_size: bool = False) -> None:
    def plain(group: Group) -> Group:
        obs = sets.resized(group.observation_space, lambda _: 1) if any_set_size else group.observation_space
        action = spaces.with_wide_choices(group.action_space)
        return replace(group, observation_space=spaces.with_narrow_floats(obs), action_space=action)

    trained, given = plain(trained), plain(given)
    if trained.raw.inverted != given.raw.inverted:
        raise ValueError(f"{problem}: only one has invert_mask=True")
    for kind in ("observation_space", "action_space", "parents"):
        if (ours := getattr(trained, kind)) != (theirs := getattr(given, kind)):
            raise ValueError(f"{problem}: one has the {kind} {ours}, the other {theirs}")


def _stack_scaling(spec: PolicySpec) -> StackScaling:
    """Covey's CNN scales bytes by itself. The user's own networks, mixers and central critics need them normalised."""
    own = spec.encoders or (spec.algo is not None and spec.algo.needs_code)
    return "connectors" if own or spec.algorithm.centralized or spec.algorithm.joint else "cnn"


def _encoders_for(name: str, given: Mapping[str, Any], learners: Sequence[str]) -> dict[str, ComponentSpec]:
    encoders: dict[str, ComponentSpec] = {}
    for key, value in given.items():
        if (own := _for_policy(key, value, name, learners)) is not None:
            spec = ComponentSpec.of(own)
            # Objects of one class may differ, so a saved run asks for each by a name of its own.
            prefix = [name] * isinstance(value, Mapping) + [key] * any(
                e.name.endswith(spec.name) for e in encoders.values()
            )
            encoders[key] = spec if spec.class_is_enough else replace(spec, name=".".join([*prefix, spec.name]))
    if "encoder" in encoders and "team_encoder" in encoders:
        raise ValueError(
            "a team_encoder takes the place of the encoder, so give only one: it may have the other inside"
        )
    return encoders


def _for_policy(what: str, value: Any, name: str, learners: Sequence[str]) -> Any:
    """`value` is for all learning policies, or is a dict by policy."""
    if not isinstance(value, Mapping):
        return value
    for key in value:
        if key not in learners:
            raise options.unknown(f"policy in {what}:", key, learners)
    return value.get(name)


def _require_distinct_names(components: Sequence[ComponentSpec]) -> None:
    """A saved run asks for the user's code by name."""
    seen: dict[str, Any] = {}
    for component in components:
        kind = component.source if hasattr(component.source, "__name__") else type(component.source)
        if component.code and seen.setdefault(component.name, kind) is not kind:
            raise ValueError(
                f"two different pieces of your code are both called {component.name}: give them their own names"
            )
