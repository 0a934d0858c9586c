"""Real VMAS, as the reference for parity."""

import torch
from vmas.simulator import core

import covey

POSITION, VELOCITY, OBSERVATION, REWARD = 2e-6, 2e-5, 1e-5, 1e-4  # one-step tolerances for tasks
MOST_LEFT_OUT = 0.02  # the share of transitions that a mended defect may excuse

SHAPES = {
    "disc": covey.Disc(0.08),
    "line": covey.Line(0.5),
    "box": covey.Box(0.4, 0.25),
    "hollow": covey.Box(0.5, 0.35, hollow=True),
}


def vmas_shape(shape):
    if isinstance(shape, covey.Disc):
        return core.Sphere(shape.radius)
    return (
        core.Line(shape.length) if isinstance(shape, covey.Line) else core.Box(shape.length, shape.width, shape.hollow)
    )


def shake(entity, spread, centre=0.0):
    """Give an entity a different random state in each env."""
    state = entity.state
    state.pos = centre + spread * (2 * torch.rand_like(state.pos) - 1)
    state.vel = 0.3 * torch.randn_like(state.vel)
    state.rot = 3.2 * (2 * torch.rand_like(state.rot) - 1)
    state.ang_vel = torch.randn_like(state.ang_vel)


def state_of(entities):
    """As covey lays it out."""
    return {
        "pos": torch.stack([e.state.pos for e in entities], 1),
        "vel": torch.stack([e.state.vel for e in entities], 1),
        "angle": torch.cat([e.state.rot for e in entities], 1),
        "spin": torch.cat([e.state.ang_vel for e in entities], 1),
    }


def copy_state(teams, world):
    for team, entities in teams.items():
        for field, value in state_of(entities).items():
            setattr(world[team], field, value)


def errors(teams, world):
    """For each field, the largest difference in each env."""
    found = {}
    for team, entities in teams.items():
        for field, value in state_of(entities).items():
            error = (getattr(world[team], field) - value).abs().flatten(1).amax(1)
            found[field] = torch.maximum(error, found.get(field, error))
    return found
