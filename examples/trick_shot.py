"""A task solved by gradient descent through the simulator: python examples/trick_shot.py

A robot must knock a ball to a target, which is different in each env. There is no policy and no trial and error:
the forces of all 25 steps are parameters, and their gradient comes back through the contact.
"""

from dataclasses import dataclass

import torch

import covey

STEPS = 25


@dataclass
class TrickShot(covey.Scenario):
    """A robot and a ball, on ice."""

    def build(self, world):
        world.configure(substeps=4, drag=0.1, contact_stiffness=30)
        world.add_agents("agents", 1, covey.Disc(0.15), pos=(-0.4, 0))
        world.add_bodies("ball", 1, covey.Disc(0.15), movable=True, mass=0.5)
        world.add_bodies("target", 1, covey.Disc(0.03), collide=False)

    def reset(self, world):
        world.scatter("target", within=((0.5, 0.9), (-0.4, 0.4)))

    def observe(self, world):
        return world.offset("ball", "target")

    def reward(self, world):
        return -world.distance("ball", "target")


def solve(rounds=100, num_envs=16):
    """Yields how far each ball ends from its target, ``[env]`` m, in each round."""
    env = covey.make(TrickShot, num_envs, differentiable=True)
    env.reset()
    start = env.snapshot()
    forces = torch.tensor([0.3, 0.0]).repeat(STEPS, num_envs, 1, 1).requires_grad_()  # N. They must touch the ball.
    optimiser = torch.optim.Adam([forces], lr=0.03, betas=(0.7, 0.99))
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, rounds)
    for _ in range(rounds):
        env.restore(start)
        for force in forces:
            step = env.step(force)
        miss = -step["agents"].reward[:, 0]
        optimiser.zero_grad()
        miss.square().sum().backward()
        optimiser.step()
        schedule.step()
        yield miss.detach()


if __name__ == "__main__":
    for number, miss in enumerate(solve(), 1):
        if number == 1 or number % 20 == 0:
            print(f"round {number:3}: the balls miss by {miss.mean():.3f} m, and at worst by {miss.max():.3f} m")
