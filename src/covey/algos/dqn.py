"""Q-learning: DQN for agents that learn apart, and VDN and QMIX for a team that learns one value together."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from covey.algos.base import Layered, Networks, Terms, layers_of
from covey.algos.off_policy import OffPolicy
from covey.algos.settings import falling
from covey.data.batch import Batch, joined
from covey.nn.actors import Actor, QActor
from covey.nn.memory import MemoryKind
from covey.nn.mixers import ChosenValues, QMixer, VDNMixer
from covey.nn.target import Target
from covey.nn.task import Task
from covey.util.options import PairingError, option


@dataclass(frozen=True, kw_only=True)
class QLearning(Layered):
    """What does not depend on where the targets come from: the network, exploration and the error."""

    continuous: ClassVar[bool] = False

    dueling: bool = option(True, "a dueling network, with a state value and advantages")
    layer_norm: bool = option(False, "layer normalisation before the activation of each hidden layer")
    huber_delta: float | None = option(None, "the Huber loss's threshold; None for the squared error", above=0)
    exploration: Literal["epsilon", "soft"] = option("epsilon", "epsilon-greedy, or soft-Q's Boltzmann distribution")
    final_epsilon: float = option(0.05, "the final chance of a random legal action", least=0, most=1)
    epsilon_decay_share: float = option(0.1, "the share of the run over which epsilon falls from 1", least=0, most=1)
    temperature: float = option(1.0, "the temperature of soft exploration, in units of return", above=0)
    memory: MemoryKind | None = option(None, "gru, lstm or mingru, for a policy that remembers its episode")
    memory_units: int = option(64, "the width of the recurrent memory", least=1, most=8192)

    def actor(self, task: Task) -> Actor:
        return self._actor(task, scaled=False)

    def _actor(self, task: Task, *, scaled: bool) -> Actor:
        for head in task.heads:
            if head.box is not None:
                raise PairingError(
                    f"{self.name} needs discrete actions, but {head.name} is {head.box}. Use sac, td3, ddpg, ppo, "
                    "their central forms, a2c, pg or dreamer; or for a scenario, continuous_actions=False. A Box of "
                    "integers is discrete if each entry has at most 1,024 values"
                )
        return QActor(
            task,
            **layers_of(self),
            memory=self.memory,
            memory_units=self.memory_units,
            dueling=self.dueling,
            layer_norm=self.layer_norm,
            scaled=scaled,
            epsilon=self.final_epsilon,
            temperature=self.temperature if self.exploration == "soft" else None,
        )

    def diagnostics(self, nets: Networks, batch: Batch) -> Terms:
        q = self._value_of(nets, batch, self._q(nets, batch))
        epsilon = {"epsilon": q.new_zeros(()) + self._epsilon(nets)} if self.exploration == "epsilon" else {}
        return {"q_mean": q} | epsilon

    def estimate(self, nets: Networks, batch: Batch) -> dict[str, Any]:
        return {"value": self._value_of(nets, batch, self._highest_q(nets, batch))}

    def _q(self, nets: Networks, batch: Batch) -> Tensor:
        """``[row, agent]``: of the actions that were taken."""
        return joined([actor(part).of(part.action) for actor, part in zip(nets.actors, batch.parts, strict=True)])

    def _highest_q(self, nets: Networks, batch: Batch) -> Tensor:
        """``[row, agent]``: of the best legal actions."""
        return joined([actor(part).highest(part.mask) for actor, part in zip(nets.actors, batch.parts, strict=True)])

    def _td_loss(self, q: Tensor, target: Tensor) -> Tensor:
        """Half the squared error, which grows only linearly beyond `huber_delta`."""
        if self.huber_delta is None:
            return 0.5 * (q - target).square()
        return nn.functional.huber_loss(q, target, reduction="none", delta=self.huber_delta)

    def _value_of(self, nets: Networks, batch: Batch, q: Tensor) -> Tensor:
        """``[row, agent]``: the return that each agent expects, given its `q`."""
        return q

    def _epsilon(self, nets: Networks) -> Any:
        return falling(1, self.final_epsilon, self.epsilon_decay_share, nets.progress)


@dataclass(frozen=True, kw_only=True)
class DQN(OffPolicy, QLearning):
    """Deep Q-learning (Mnih et al. 2015), for discrete actions. Each agent learns from its own rewards."""

    name: ClassVar[str] = "dqn"

    double: bool = option(True, "double Q-learning")
    td_lambda: float | None = option(None, "use lambda returns; None for n_step, or 0.6 with memory", least=0, most=1)
    sequence_length: int = option(16, "with memory or td_lambda: how many turns in a row are replayed", least=2)

    @property
    def replayed_turns(self) -> int:
        return self.sequence_length if self.memory or self.td_lambda is not None else 1

    def build(self, nets: Networks) -> None:
        nets.target_actors = nn.ModuleList(Target(actor, self.target_rate) for actor in nets.actors)

    def explore(self, nets: Networks, actor: Any, batch: Batch) -> dict[str, Any]:
        action, memory = actor.act(batch, nets.generator, self._epsilon(nets))
        return {"action": action, "next_memory": memory}

    def prepare(self, nets: Networks, batch: Batch) -> Batch:
        next_q = self._next_values(nets, batch.next).q
        return batch.replace(target=self._return(batch, batch.reward, batch.discount, next_q, batch.valid))

    def loss(self, nets: Networks, batch: Batch) -> Terms:
        return {"q_loss": self._td_loss(self._q(nets, batch), batch.target)}

    def _return(self, batch: Batch, reward: Tensor, discount: Tensor, next_q: Tensor, valid: Tensor) -> Tensor:
        if self.replayed_turns == 1:
            return reward + discount * next_q
        return batch.lambda_return(reward, discount, next_q, valid, 0.6 if self.td_lambda is None else self.td_lambda)

    def _next_values(self, nets: Networks, batch: Batch) -> ChosenValues:
        """Of the best legal actions, by the target networks."""
        policies = []
        for task, actor, target, part in zip(nets.tasks, nets.actors, nets.target_actors, batch.parts, strict=True):
            q = target(part)
            policies.append((task, q, (actor(part) if self.double else q).best(part.mask)))
        return ChosenValues(batch, policies)


@dataclass(frozen=True, kw_only=True)
class VDN(DQN):
    """Value decomposition (Sunehag et al. 2018): the values of a side's agents add up to that of their mean reward."""

    name: ClassVar[str] = "vdn"
    joint: ClassVar[bool] = True

    def mixer(self, nets: Networks) -> nn.Module:
        """The network that gives each side's value, such as a `covey.nn.Mixer`. It also gets a target network."""
        return VDNMixer(nets.teams)

    def build(self, nets: Networks) -> None:
        super().build(nets)
        nets.mixer = self.mixer(nets)
        if not isinstance(nets.mixer, nn.Module):
            raise ValueError(f"{type(self).__name__}.mixer must return a covey.nn.Mixer, got {nets.mixer!r}")
        nets.target_mixer = Target(nets.mixer, self.target_rate)

    def prepare(self, nets: Networks, batch: Batch) -> Batch:
        """Its `target` and `plays` are ``[row, side]``."""
        mean = nets.teams / nets.teams.sum(0)
        next_q = self._checked(nets, nets.target_mixer(self._next_values(nets, batch.next), batch.next), batch)
        plays = batch.valid.float() @ nets.teams > 0
        target = self._return(batch, batch.reward @ mean, batch.discount @ mean, next_q, plays)
        return batch.replace(target=target, plays=plays)

    def loss(self, nets: Networks, batch: Batch) -> Terms:
        return {"q_loss": (self._td_loss(self._mixed(nets, batch), batch.target) * batch.plays).sum(-1)}

    def diagnostics(self, nets: Networks, batch: Batch) -> Terms:
        return super().diagnostics(nets, batch) | {"q_mean": self._mixed(nets, batch) @ nets.teams.T}

    def estimate(self, nets: Networks, batch: Batch) -> dict[str, Any]:
        return {"value": self._mixed(nets, batch, greedy=True) @ nets.teams.T}

    def _mixed(self, nets: Networks, batch: Batch, *, greedy: bool = False) -> Tensor:
        """``[row, side]``: the value of the actions that were taken, or else of the best legal ones."""
        policies = []
        for task, actor, part in zip(nets.tasks, nets.actors, batch.parts, strict=True):
            q = actor(part)
            policies.append((task, q, q.best(part.mask) if greedy else part.action))
        return self._checked(nets, nets.mixer(ChosenValues(batch, policies), batch), batch)

    def _checked(self, nets: Networks, value: Any, batch: Batch) -> Tensor:
        """A mixer's output. One of another shape might broadcast."""
        shape = (batch.alive.shape[0], nets.teams.shape[1])
        if not isinstance(value, Tensor) or value.shape != shape:
            found = list(value.shape) if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise ValueError(f"{type(nets.mixer).__name__} must give [row, side] = {list(shape)}, got {found}")
        return value


@dataclass(frozen=True, kw_only=True)
class QMIX(VDN):
    """QMIX (Rashid et al. 2018): like VDN, but a network that sees all the agents mixes the values."""

    name: ClassVar[str] = "qmix"
    centralized = True

    mixer_units: int = option(16, "the width of the mixing network", least=1, most=4096)

    def mixer(self, nets: Networks) -> nn.Module:
        return QMixer(nets.tasks, nets.teams, self.mixer_units)
