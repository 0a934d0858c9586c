import pytest
import torch

import covey
from tests.support.worlds import sandbox

DISCRETE = {"continuous_actions": False}
RIGHTWARD = [6, 7, 8]


def random_play(**options):
    env, touches, legal = covey.make("navigation", 200, **DISCRETE, **options), 0, []
    env.reset()
    for _ in range(100):
        frame = env.step(env.sample_actions())["agents"]
        touches += sum(env.world.touching("agents", team).sum() for team in env.world.teams if team != "goals")
        legal += [] if frame.mask is None else [frame.mask]
    return touches, legal and torch.stack(legal)


@pytest.mark.parametrize("options", [{}, {"walls": True, "n_agents": 8}])
def test_the_shield_prevents_a_random_policys_collisions_and_leaves_most_moves(options):
    (bare, _), (shielded, legal) = random_play(**options), random_play(shield=True, **options)
    assert bare > 200
    assert shielded <= 0.1 * bare
    assert legal.float().mean() >= 0.7
    assert legal.any(-1).all()


@pytest.mark.parametrize("obstacle", ["wall", "post", "teammate", "bound"])
def test_a_robot_that_charges_whenever_it_may_comes_near_but_never_touches(obstacle):
    def build(world):
        world.configure(x_bounds=(-2, 0.9 if obstacle == "bound" else 2))
        count = 1 + (obstacle == "teammate")
        world.add_agents("agents", count, covey.Disc(0.1), pos=[(0, 0), (1.1, 0)][:count])
        shape = covey.Line(1) if obstacle == "wall" else covey.Disc(0.1)
        world.add_bodies(
            "thing",
            1,
            shape,
            pos=(1.0 if obstacle == "wall" else 1.1, 0),
            angle=1.5708,
            collide=obstacle in ("wall", "post"),
        )

    env = sandbox(build, 1, DISCRETE, action_mask=lambda world: world.safe_moves("agents"))
    mask, me, xs = env.observe()["agents"].mask, env.world["agents"], []
    for _ in range(60):
        actions = torch.zeros(1, len(me), dtype=torch.long)
        actions[0, 0] = next(move for move in (6, 0, 3) if mask[0, 0, move])
        actions[0, 1:] = mask[0, 1:].float().argmax(-1)
        mask = env.step(actions)["agents"].mask
        xs.append(me.pos[0, 0, 0].item())
    assert 0.85 < max(xs) <= 0.9


def test_when_no_move_is_safe_the_hardest_braking_is_left():
    env = covey.make("navigation", n_agents=1, walls=True, shield=True, **DISCRETE)
    env.reset()
    env.world["agents"].pos, env.world["agents"].vel = (1.0, 0.0), (3.0, 0.0)
    mask = env.observe()["agents"].mask[0, 0]
    assert mask[3:6].any()
    assert not mask[[0, 1, 2, *RIGHTWARD]].any()
