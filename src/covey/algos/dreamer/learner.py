"""Dreamer's two lessons: the model learns from replayed turns, and the actor and critic from imagined ones."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from covey.algos.base import Inputs, Task
from covey.algos.dreamer import maths
from covey.algos.dreamer.agent import Agent
from covey.algos.dreamer.predictions import Decoder, MaskHead
from covey.algos.dreamer.rssm import Head, State
from covey.algos.off_policy import ReplayLearner, Target, reviewed
from covey.algos.optimizer import Optimizer
from covey.core import nested
from covey.core.nested import Nested
from covey.core.resources import require_memory
from covey.parallel import process_group

if TYPE_CHECKING:
    from covey.algos.dreamer import Dreamer

_DYNAMICS_WEIGHT, _REPRESENTATION_WEIGHT, _REPLAYED_VALUE_WEIGHT = 1.0, 0.1, 0.3
_SLOW_CRITIC_RATE, _SPREAD_RATE = 0.02, 0.01


class Turns(NamedTuple):
    """Replayed turns in a row, ``[time, sequence, ...]``. A sequence is one agent's, and may span several lives."""

    obs: Nested
    mask: Nested
    action: list[Tensor]
    """Chosen after seeing this observation."""
    reward: Tensor
    """Earned on the way to this observation."""
    follows: Tensor
    """The turn before it in the sequence led to it. If not, its reward is unknown."""
    alive: Tensor
    """False if a life ended for good here, or if there is no such turn."""


class Dream(NamedTuple):
    """Imagined turns, ``[time, start, ...]``. `state` has one more than the rest."""

    state: State
    mask: Nested
    action: list[Tensor]


class DreamLearner(ReplayLearner):
    spread: Tensor
    """Of recent returns."""

    def __init__(
        self, settings: "Dreamer", task: Task, agent: Agent, example: Inputs, generator: torch.Generator
    ) -> None:
        super().__init__(settings, task, example, generator, joint=False, span=settings.sequence_length)
        self._settings, size = settings, agent.rssm.size
        self._agent: Agent
        vars(self)["_agent"] = agent  # Not as a submodule: the policy saves its weights.
        turns = settings.minibatch_size * task.agents
        rows = turns + min(turns, settings.imagined_starts or turns) * settings.imagined_steps
        floats = 4 * maths.BINS + 2 * size.state + 8 * size.layers * size.units
        require_memory(4 * rows * floats, f"a minibatch of {rows:,} real and imagined turns", task.device)
        self.decoder = Decoder(task.observation_space, size)
        self.reward, self.goes_on = Head(size, maths.BINS, gain=0, of_the_past=True), Head(size, 1)
        self.legal = None if example.mask is None else MaskHead(task.heads, example.mask, size)
        model = [*agent.senses.parameters(), *agent.rssm.parameters(), *self.parameters()]
        self.critic = Head(size, maths.BINS, gain=0)
        self.register_buffer("spread", torch.zeros(()))
        self.to(task.device)
        trained = model, [*agent.policy.parameters(), *self.critic.parameters()]
        self._optimizers = [Optimizer(each, settings.max_grad_norm) for each in trained]
        self.optimizer = nn.ModuleList(self._optimizers)
        self.target = Target([self.critic])

    def _explore(self, inputs: Inputs, *, warm: bool) -> tuple[list[Tensor], Tensor]:
        state = self._agent.state(inputs.obs, inputs.mask, inputs.memory, self._generator)
        action = self._agent.policy(state, inputs.mask).sample(self._generator) if warm else self._random(inputs)
        return action, self._agent.advance(state, action)

    def _learn(self, count: int) -> dict[str, float]:
        for _ in range(count):
            turns = self.turns()
            loss, states, figures = self.model_loss(turns)
            grad_norm = self._optimizers[0].step(loss, self._settings.lr)
            loss, more = self.behaviour_loss(*self.imagine(states, turns))
            loss = loss + _REPLAYED_VALUE_WEIGHT * self.replayed_value_loss(states, turns)
            self._optimizers[1].step(loss, self._settings.policy_lr)
            self.target.follow(_SLOW_CRITIC_RATE, 1)
        return {"grad_norm": grad_norm} | {name: value.item() for name, value in (figures | more).items()}

    @torch.no_grad()
    def turns(self) -> Turns:
        length, replay = self._settings.sequence_length, self._replay
        start = replay.draw(self._settings.minibatch_size // length, self._generator, room=length - 1)
        at = start.later(torch.arange(length, device=self._task.device)[:, None, None])
        facts, seen, action = replay.facts(at), replay.seen_in_turn(at), replay.actions(at)
        reward = reviewed(self._task, seen, action, facts, one_life=False) if self._task.review else facts.reward
        reward, follows = (torch.cat([torch.zeros_like(x[:1]), x[:-1]]) for x in (reward, facts.taken))
        turns = Turns(seen.obs, seen.mask, action, reward * follows, follows, facts.alive)
        result: Turns = nested.apply(lambda part: part.flatten(1, 2), turns)
        return result

    def model_loss(self, turns: Turns) -> tuple[Tensor, State, dict[str, Tensor]]:
        """The loss, the states ``[time * sequence, ...]`` to imagine from, and figures to log."""
        agent = self._agent
        seen, action = agent.senses(turns.obs, turns.mask), agent.policy.features(turns.action)
        observed = agent.rssm.observe(seen, action, turns.follows, self._generator)
        (state, posterior), turns = nested.apply(lambda part: part.flatten(0, 1), (observed, turns))
        real, follows, alive = map(_shares, (turns.alive | turns.follows, turns.follows, turns.alive))
        dynamics, representation = maths.kl_losses(posterior, agent.rssm.prior(state.recurrent))
        goes_on = self.goes_on(state)[:, 0]
        terms = {
            "obs_loss": real @ self.decoder.loss(state, turns.obs),
            "reward_loss": follows @ maths.two_hot_loss(self.reward(state).log_softmax(-1), turns.reward),
            "continue_loss": nn.functional.binary_cross_entropy_with_logits(
                goes_on, turns.alive.float(), follows, reduction="sum"
            ),
        }
        errors: dict[str, Tensor] = {}
        if self.legal is not None:
            mask_loss, errors = self.legal.loss(state, turns.mask, alive)
            terms["mask_loss"] = alive @ mask_loss
        loss = real @ (_DYNAMICS_WEIGHT * dynamics + _REPRESENTATION_WEIGHT * representation) + sum(terms.values())
        return loss, state, terms | errors | {"kl": real @ dynamics}

    @torch.no_grad()
    def imagine(self, states: State, turns: Turns) -> tuple[Dream, Tensor]:
        """Episodes from some of the replayed states, and whether each began within a life. The first masks are real."""
        agent, settings, size = self._agent, self._settings, self._agent.rssm.size
        alive = turns.alive.flatten()
        order = (torch.rand(alive.shape, generator=self._generator, device=alive.device) + alive).argsort(
            descending=True
        )
        starts = order[: settings.imagined_starts]
        latent = agent.rssm.draw(states.latent[starts].unflatten(1, (size.classes, -1)), None)
        visited, taken = [State(states.recurrent[starts], latent)], []
        legal = self.legal if settings.imagine_masks else None
        mask = legal and nested.apply(lambda part: part.flatten(0, 1)[starts], turns.mask)
        for t in range(settings.imagined_steps):
            mask = legal(visited[-1]) if legal and t else mask
            taken.append((mask, action := agent.policy(visited[-1], mask).sample(self._generator)))
            recurrent = agent.advance(visited[-1], action)
            visited.append(State(recurrent, agent.rssm.draw(agent.rssm.prior(recurrent), self._generator)))
        return Dream(_stacked(visited), *_stacked(taken)), alive[starts]

    def behaviour_loss(self, dream: Dream, real: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The actor's loss plus the critic's, and figures to log."""
        settings = self._settings
        now, then = (State(*(part[times] for part in dream.state)) for times in (slice(-1), slice(1, None)))
        log_probs = self.critic(now).log_softmax(-1)
        with torch.no_grad():
            last = self.critic(State(*(part[-1:] for part in dream.state))).softmax(-1)
            value = torch.cat([maths.two_hot_mean(log_probs.exp()), maths.two_hot_mean(last)])
            slow, reward = (
                maths.two_hot_mean(x.softmax(-1)) for x in (self.target.networks[0](now), self.reward(then))
            )
            discount = settings.gamma * self.goes_on(then)[..., 0].sigmoid()
            returns = maths.lambda_returns(reward, discount, value[1:], settings.gae_lambda)
            weight = torch.cat([real[None].float(), discount[:-1]]).cumprod(0) / returns.numel()
            self.spread.lerp_(process_group.current().average(maths.spread(returns)), _SPREAD_RATE)
            advantage = maths.scaled(returns - value[:-1], self.spread)
        policy = self._agent.policy(now, dream.mask)
        entropy = (weight * policy.entropy(dream.action)).sum()
        policy_loss = -(weight * advantage * policy.log_prob(dream.action)).sum() - settings.entropy_coef * entropy
        value_loss = (weight * maths.two_hot_loss(log_probs, returns, slow)).sum()
        figures = {"policy_loss": policy_loss, "value_loss": value_loss, "imagined_return": returns[0].mean()}
        return policy_loss + value_loss, figures | {"entropy": entropy / weight.sum().clamp_min(1e-9)}

    def replayed_value_loss(self, states: State, turns: Turns) -> Tensor:
        """The critic also learns from real rewards and endings, which the model may fail to imagine."""
        log_probs = self.critic(State(*map(Tensor.detach, states))).log_softmax(-1).unflatten(0, turns.alive.shape)
        with torch.no_grad():
            value, known = maths.two_hot_mean(log_probs.exp()), turns.follows[1:]
            # Where it is not known what a turn led to, its return is just its value.
            reward, discount = turns.reward[1:].where(known, value[:-1]), self._settings.gamma * known * turns.alive[1:]
            returns = maths.lambda_returns(reward, discount, value[1:], self._settings.gae_lambda)
        return (_shares(known) * maths.two_hot_loss(log_probs[:-1], returns)).sum()


def _shares(flags: Tensor) -> Tensor:
    """Weights that take the mean over the turns that are flagged."""
    return flags / flags.sum().clamp_min(1)


def _stacked(steps: list[Nested]) -> Nested:
    return nested.apply(lambda *each: torch.stack(each), *steps)
