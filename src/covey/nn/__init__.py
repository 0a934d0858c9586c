"""Networks for an algorithm of your own. Each is called with a `Batch`, and keeps its agent axis."""

from covey.nn.actors import DeterministicActor, QActor, SquashedActor, StochasticActor
from covey.nn.critics import Critic, TwinCritic
from covey.nn.target import Target

__all__ = ["Critic", "DeterministicActor", "QActor", "SquashedActor", "StochasticActor", "Target", "TwinCritic"]
