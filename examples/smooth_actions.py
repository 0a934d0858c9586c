"""An extra loss term: MAPPO that also keeps each action close to the one that it will take next.

    covey train navigation --algo examples/smooth_actions.py:Smooth --algo-args beta=0.5

That is the temporal term of CAPS (Mysore et al. 2021), which spares a real robot's motors.
"""

from dataclasses import dataclass

import covey


@dataclass(frozen=True, kw_only=True)
class Smooth(covey.MAPPO):
    """MAPPO, with a penalty on the change of a Box action from one step to the next."""

    beta: float = covey.option(0.1, "weight of that penalty", least=0)

    def loss(self, nets, batch):
        (now,), (following,) = nets.actor(batch).mode(), nets.actor(batch.next).mode()  # [row, agent, input]
        change = (following - now).square().sum(-1) * ~batch.terminated  # [row, agent]
        return super().loss(nets, batch) | {"smoothness_loss": self.beta * change}


if __name__ == "__main__":
    print(covey.evaluate(covey.train("navigation", Smooth)))
