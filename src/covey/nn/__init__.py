"""Networks for an algorithm of your own. Each is called with a `Batch`, and keeps its agent axis."""

from covey.nn.actors import DeterministicActor, QActor, SquashedActor, StochasticActor
from covey.nn.autoregressive import AutoregressiveActor
from covey.nn.critics import Critic, TwinCritic
from covey.nn.mixers import Mixer
from covey.nn.target import Target

__all__ = [
    "AutoregressiveActor",
    "Critic",
    "DeterministicActor",
    "Mixer",
    "QActor",
    "SquashedActor",
    "StochasticActor",
    "Target",
    "TwinCritic",
]
