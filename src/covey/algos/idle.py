"""The options of the built-in algorithms that do nothing without another setting, or without a kind of action."""

import inspect
from collections.abc import Iterator, Sequence

from covey.algos import ALGORITHMS
from covey.algos.base import Algorithm, Layered
from covey.algos.ddpg import DDPG
from covey.algos.dqn import DQN, QLearning
from covey.algos.dreamer import Dreamer
from covey.algos.policy_gradient import PG, PPO
from covey.algos.pqn import PQN
from covey.algos.sac import SAC
from covey.nn.task import Task
from covey.util.options import Schedule
from covey.util.reachable import names_in

OVERRULED = ("n_step", "lr_decay")
"""Another setting can take their place, so that even their default values would not hold."""

_BOX = "without continuous actions, which this env does not have"
_CHOICE = "without discrete actions, which this env does not have"


def idle_options(algorithm: Algorithm, tasks: Sequence[Task] = (), *, one_step: bool = False) -> dict[str, str]:
    """For each option that has no effect, words that say when it has none.

    Args:
        tasks: Those of the learning policies, if they are known.
        one_step: Whether each rollout gets only one gradient step.
    """
    idle = {name: why for is_idle, why, *names in _rules(algorithm, tasks, one_step) if is_idle for name in names}
    own = set(_names_in_own_code(type(algorithm)))
    return {name: why for name, why in idle.items() if name not in own}


def _rules(algo: Algorithm, tasks: Sequence[Task], one_step: bool) -> Iterator[tuple[object, str, *tuple[str, ...]]]:
    """Whether the rule applies, why, and to which options. The last that applies to an option explains it."""
    heads = [head for task in tasks for head in task.heads]
    no_box, no_choice = (tasks and all((head.box is None) == kind for head in heads) for kind in (True, False))
    yield not algo.communication, "without communication='attention' or 'gnn'", "message_units"
    alone = algo.communication and tasks and all(task.agents == 1 for task in tasks)
    yield alone, "while each policy has only one agent. If their spaces are alike, group them", "communication"
    if isinstance(algo, Layered):
        yield algo.lr_decay and isinstance(algo.lr, Schedule), "with a schedule for lr", "lr_decay"
    if isinstance(algo, PG | QLearning):
        yield not algo.memory, "without memory='gru', 'lstm' or 'mingru'", "memory_units"
    if isinstance(algo, PG | PQN):
        yield not algo.memory, "without memory='gru', 'lstm' or 'mingru'", "sequence_length"
    if isinstance(algo, PG):
        yield no_box, _BOX, "initial_std"
    if isinstance(algo, PPO):
        yield one_step, "with one gradient step on each rollout. It needs epochs=2 or more", "clip", "value_clip"
    if isinstance(algo, DQN):
        yield algo.replayed_turns == 1, "without memory or td_lambda", "sequence_length"
        yield algo.replayed_turns > 1, "with memory or td_lambda, whose targets td_lambda sets", "n_step"
    if isinstance(algo, QLearning):
        yield algo.exploration != "soft", "without exploration='soft'", "temperature"
        yield algo.final_epsilon == 1, "with final_epsilon=1", "epsilon_decay_share"
        yield algo.exploration != "epsilon", "without exploration='epsilon'", "final_epsilon", "epsilon_decay_share"
    if isinstance(algo, SAC):
        shares = "target_entropy_share", "target_entropy_decay_share"
        yield not algo.learn_temperature, "without learn_temperature=True", "target_entropy", *shares
        yield no_box, f"{_BOX}. For discrete ones, use target_entropy_share", "target_entropy"
        yield no_choice, f"{_CHOICE}. For continuous ones, use target_entropy", *shares
    if isinstance(algo, DDPG):
        yield not algo.target_noise, "without a target_noise above 0", "target_noise_clip"
        yield no_box, _BOX, "exploration_noise", "target_noise_clip"
        yield no_box and algo.target_noise, _BOX, "target_noise"
        yield no_choice, _CHOICE, "gumbel_temperature"
    if isinstance(algo, Dreamer) and tasks:
        yield not any(any(task.masked) for task in tasks), "in an env without action masks", "imagine_masks"
        most = algo.minibatch_size * max(task.agents for task in tasks)
        why = f"beyond the {most} turns of a minibatch. It needs a larger minibatch_size"
        yield (algo.imagined_starts or 0) > most, why, "imagined_starts"


def _names_in_own_code(kind: type[Algorithm]) -> Iterator[str]:
    """The attributes that the methods of a user's subclass read. They may give an option a new use."""
    stock = {base for each in ALGORITHMS.values() for base in each.__mro__}
    for base in set(kind.__mro__) - stock:
        members = [getattr(member, "fget", member) for name, member in vars(base).items() if not name.startswith("__")]
        for function in filter(inspect.isfunction, members):
            yield from names_in(inspect.unwrap(function).__code__)
