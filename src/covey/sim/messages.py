"""Delivering what agents said: range, loss and noise."""

from collections.abc import Callable

import torch
from torch import Tensor

from covey.sim import queries
from covey.sim.controls import Radio
from covey.sim.engine import Engine
from covey.sim.plan import as_names
from covey.util.tracing import is_tracing


def hear(engine: Engine, listeners: str, speakers: str) -> Callable[[], Tensor]:
    """See `World.hear`."""
    radio_of(engine, speakers)
    others = engine.model.pairs(listeners, speakers)[:, 1].long() - engine.plan.teams[speakers].bodies.start
    index = others.view(1, engine.count(listeners), engine.count(speakers) - (listeners == speakers))
    return lambda: deliver(engine, listeners, speakers, index.expand(engine.num_envs, -1, -1), "")


def deliver(engine: Engine, listeners: str, speakers: str, index: Tensor, stream: str) -> Tensor:
    """``[env, listener, k, channel]``: what arrives from the speakers at `index` ``[env, listener, k]``."""
    radio, us, them = radio_of(engine, speakers), engine.views[listeners], engine.views[speakers]
    stream = f"{listeners} hears {speakers} {stream}"
    arrives = us["active"][..., None] & picked(them["active"][..., None], index)[..., 0]
    if radio.range is not None:
        arrives &= (picked(them["pos"], index) - us["pos"][:, :, None]).norm(dim=-1) <= radio.range
    if radio.blocked_by:
        look = engine.prepared(queries.sight_lines, listeners, index.shape[-1], as_names(radio.blocked_by))
        arrives &= look(index + engine.plan.teams[speakers].bodies.start)
    if radio.loss:
        arrives &= queries.noise(engine, arrives, f"{stream} loss", gaussian=False) >= radio.loss
    heard = picked(engine.views[f"{speakers}."]["message"], index)
    if radio.noise:
        heard = heard + radio.noise * queries.noise(engine, heard, f"{stream} noise")
    return heard * arrives[..., None]


def deliver_among(engine: Engine, listeners: str, teams: tuple[str, ...], found: Tensor, stream: str) -> Tensor:
    """Likewise from indices on the body axis, or -1. Short messages, and a silent team's, are padded with zeros."""
    speakers = [team for team in map(engine.plan.team, dict.fromkeys(teams)) if team.agent and team.agent.radio]
    channels = max(radio_of(engine, team.name).channels for team in speakers or map(engine.plan.team, teams))
    parts = []
    for team in speakers:
        index = found - team.bodies.start
        heard = deliver(engine, listeners, team.name, index.clamp(0, team.count - 1), stream)
        heard = heard * ((index >= 0) & (index < team.count))[..., None]
        parts.append(torch.nn.functional.pad(heard, (0, channels - heard.shape[-1])))
    return sum(parts[1:], parts[0])


def picked(values: Tensor, index: Tensor) -> Tensor:
    """``[env, a, k, n]``: the rows of `values` ``[env, body, n]`` at `index` ``[env, a, k]``."""
    rows = torch.arange(len(index), device=index.device)[:, None, None]
    if is_tracing():
        return values[rows, index]
    return torch.embedding(values.flatten(0, 1), index + values.shape[1] * rows)  # It is quicker.


def radio_of(engine: Engine, team: str) -> Radio:
    agent = engine.plan.team(team).agent
    if agent is None or agent.radio is None:
        raise ValueError(f"team {team!r} cannot be heard: give it radio=covey.Radio(...) in add_agents")
    return agent.radio
