"""What SAC and DDPG have in common, whose `nets.critic` is a `TwinCritic`."""

from typing import Any

import torch

from covey.algos.base import Networks, Terms
from covey.data.batch import Batch
from covey.nn.distribution import ActionDistribution


def q_loss(nets: Networks, batch: Batch) -> tuple[Terms, dict[str, Any]]:
    """Half the squared error of each critic; and their `context`, as a column for the later phases."""
    context = nets.critic.context(batch)
    q = nets.critic.values(context, nets.critic.scaled(batch.action)).of(batch.action)  # [critic, row, agent]
    return {"q_loss": 0.5 * (q - batch.target).square().sum(0)}, {"context": context}


def acted(nets: Networks, batch: Batch, policy: ActionDistribution, generator: torch.Generator | None) -> Batch:
    """`batch`, with the actions of `policy` and of the teammates: drawn with `generator`, or else deterministic."""
    action = policy.mode() if generator is None else policy.sample(generator)
    teammates = {name: (actor, batch.others[name]) for name, actor in nets.teammates.items()}
    others = {name: seen.replace(action=actor.act(seen, generator)[0]) for name, (actor, seen) in teammates.items()}
    return batch.replace(action=action, others=others)
