"""Dreamer's two phases: the model learns from replayed turns, and the actor and critic from imagined ones."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from covey.algos.base import Networks, Phase, Terms
from covey.algos.dreamer import maths
from covey.algos.dreamer.agent import DreamerActor
from covey.algos.dreamer.predictions import Decoder, MaskHead
from covey.algos.dreamer.rssm import ModelState, Size, StateMLP
from covey.algos.off_policy import Replaying
from covey.data.batch import Batch
from covey.nn.actors import Actor
from covey.nn.target import Target
from covey.nn.task import Task
from covey.parallel import process_group
from covey.util import nested
from covey.util.nested import Nested
from covey.util.options import Scheduled, inherit, option
from covey.util.resources import require_memory

SIZES = {
    "tiny": Size(state=96, units=64, latents=16, classes=8, layers=1),
    "xxs": Size(state=512, units=64, latents=32, classes=4, layers=3),
    "xs": Size(state=256, units=256, latents=32, classes=32, layers=1),
    "s": Size(state=512, units=512, latents=32, classes=32, layers=2),
    "m": Size(state=1024, units=640, latents=32, classes=32, layers=3),
}
_DYNAMICS_WEIGHT, _REPRESENTATION_WEIGHT, _REPLAYED_VALUE_WEIGHT = 1.0, 0.1, 0.3
_SLOW_CRITIC_RATE, _SPREAD_RATE = 0.02, 0.01


@dataclass(frozen=True, kw_only=True)
class Dreamer(Replaying):
    """DreamerV3 (Hafner et al. 2023): it learns a model of the env, and a policy from episodes that it imagines."""

    name: ClassVar[str] = "dreamer"
    models: ClassVar[bool] = True

    lr: Scheduled = inherit(Replaying, "lr", 3e-3)
    gamma: float = inherit(Replaying, "gamma", 0.997)
    updates_per_step: float = inherit(Replaying, "updates_per_step", 0.5)
    minibatch_size: int = inherit(Replaying, "minibatch_size", 512)
    max_grad_norm: float | None = inherit(Replaying, "max_grad_norm", 100.0)
    model_size: Literal["tiny", "xxs", "xs", "s", "m"] = option("tiny", "tiny, xxs, xs, s or m")
    sequence_length: int = option(16, "how many steps back the memory's gradient reaches", least=2)
    imagined_steps: int = option(15, "the length of each imagined episode", least=1, most=1000)
    imagined_starts: int | None = option(
        256, "imagined episodes per gradient step; None for one per replayed turn", least=1
    )
    imagine_masks: bool = option(True, "imagined actions keep to the masks that the model predicts")
    policy_lr: Scheduled = option(1e-3, "the learning rate of the actor and the critic; lr is the model's", above=0)
    gae_lambda: float = option(0.95, "the lambda of generalised advantage estimation (GAE)", least=0, most=1)
    entropy_coef: Scheduled = option(3e-4, "weight of the entropy bonus, or a schedule for it", least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.minibatch_size < self.sequence_length:
            raise ValueError(
                f"minibatch_size must hold a sequence of sequence_length={self.sequence_length}, "
                f"got {self.minibatch_size}"
            )

    def actor(self, task: Task) -> Actor:
        return DreamerActor(task, SIZES[self.model_size])

    def build(self, nets: Networks) -> None:
        task, size = nets.task, SIZES[self.model_size]
        turns = self.minibatch_size * task.agents
        rows = turns + min(turns, self.imagined_starts or turns) * self.imagined_steps
        floats = 4 * maths.BINS + 2 * size.state + 8 * size.layers * size.units
        if task.masked:  # It is empty when a run is only opened.
            require_memory(4 * rows * floats, f"a minibatch of {rows:,} real and imagined turns", task.device)
        nets.decoder = Decoder(task.observation_space, size)
        nets.reward, nets.goes_on = StateMLP(size, maths.BINS, gain=0, of_the_past=True), StateMLP(size, 1)
        nets.register_module("legal", MaskHead(task.heads, task.masked, size) if any(task.masked) else None)
        nets.critic = StateMLP(size, maths.BINS, gain=0)
        nets.target_critic = Target(nets.critic, _SLOW_CRITIC_RATE)
        nets.register_buffer("spread", torch.zeros(()))  # of recent returns

    def phases(self, nets: Networks) -> dict[str, Phase]:
        model = [nets.actor.senses, nets.actor.rssm, nets.decoder, nets.reward, nets.goes_on, nets.legal]
        return {
            "model": Phase(self.model_loss, [part for part in model if part is not None]),
            "actor": Phase(self.loss, [nets.actor.policy, nets.critic], lr=self.policy_lr, prepare=self.imagine),
        }

    def explore(self, nets: Networks, actor: Any, batch: Batch) -> dict[str, Any]:
        state = actor.state(batch, nets.generator)
        action = actor.policy(state, batch.mask).sample(nets.generator)
        return {"action": action, "next_memory": actor.advance(state, action)}

    def prepare(self, nets: Networks, batch: Batch) -> Batch:
        """A turn `follows` if the one before it in the sequence led to it. Its `reward` is what was earned on the way.

        The `*_weight`s turn a mean over the `valid` turns into one over those that follow, or that are alive.
        """
        reward, follows = (torch.cat([torch.zeros_like(x[:1]), x[:-1]]) for x in (batch.reward, batch.valid))
        valid = batch.alive | follows
        weights = {
            name: flags * (valid.sum() / flags.sum().clamp_min(1))
            for name, flags in {"follows_weight": follows, "alive_weight": batch.alive}.items()
        }
        return batch.replace(reward=reward * follows, follows=follows, valid=valid, **weights)

    def minibatches(self, nets: Networks, batch: Batch) -> Iterable[Batch]:
        return [batch.map(lambda x: x.flatten(0, 1)).replace(time=self.sequence_length)]

    def model_loss(self, nets: Networks, batch: Batch) -> tuple[Terms, dict[str, Any]]:
        """The actor's phase starts from the same `model_state`, ``[row * agent, ...]``."""
        actor, turns = nets.actor, batch.map(lambda x: x.flatten(0, 1))  # Each agent's sequence stands alone.
        columns = actor.senses(turns.obs, turns.mask), actor.policy.features(turns.action), turns.follows
        observed = actor.rssm.observe(*(x.unflatten(0, (batch.time, -1)) for x in columns), nets.generator)
        state, posterior = nested.apply(lambda x: x.flatten(0, 1), observed)
        dynamics, representation = maths.kl_losses(posterior, actor.rssm.prior(state.recurrent))
        goes_on, alive = nets.goes_on(state)[:, 0], turns.alive.float()
        terms = {
            "obs_loss": nets.decoder.loss(state, turns.obs),
            "reward_loss": turns.follows_weight * maths.two_hot_loss(nets.reward(state).log_softmax(-1), turns.reward),
            "continue_loss": nn.functional.binary_cross_entropy_with_logits(
                goes_on, alive, turns.follows_weight, reduction="none"
            ),
            "kl_loss": _DYNAMICS_WEIGHT * dynamics + _REPRESENTATION_WEIGHT * representation,
        }
        if nets.legal is not None:
            terms["mask_loss"] = turns.alive_weight * nets.legal.loss(state, turns.mask)
        terms = {name: term.view_as(batch.valid) for name, term in terms.items()}
        return terms, {"model_state": state, "kl": dynamics.view_as(batch.valid)}

    def imagine(self, nets: Networks, batch: Batch) -> Batch:
        """Adds a `dream` ``[time, start]`` from some of the replayed turns, with its lambda returns and advantages."""
        actor, alive = nets.actor, batch.alive.flatten()
        luck = torch.rand(alive.shape, generator=nets.generator, device=alive.device)
        starts = (luck + alive).argsort(descending=True)[: self.imagined_starts]
        recurrent, latent = (part[starts] for part in batch.model_state)
        visited = [ModelState(recurrent, actor.rssm.draw(latent.unflatten(1, (actor.rssm.size.classes, -1)), None))]
        legal, taken = nets.legal if self.imagine_masks else None, []
        mask = legal and nested.apply(lambda part: part.flatten(0, 1)[starts], batch.mask)  # The first masks are real.
        for t in range(self.imagined_steps):
            mask = legal(visited[-1]) if legal and t else mask
            taken.append((mask, action := actor.policy(visited[-1], mask).sample(nets.generator)))
            recurrent = actor.advance(visited[-1], action)
            visited.append(ModelState(recurrent, actor.rssm.draw(actor.rssm.prior(recurrent), nets.generator)))

        states, (mask, action) = _stacked(visited), _stacked(taken)
        state, next_state = (ModelState(*(part[times] for part in states)) for times in (slice(-1), slice(1, None)))
        value, reward = _mean(nets.critic(states)), _mean(nets.reward(next_state))
        discount = self.gamma * nets.goes_on(next_state)[..., 0].sigmoid()
        returns = maths.lambda_returns(reward, discount, value[1:], self.gae_lambda)
        nets.spread.lerp_(process_group.current().average(maths.spread(returns)), _SPREAD_RATE)
        dream = Batch(
            model_state=state,
            mask=mask,
            action=action,
            starts=starts,
            returns=returns,
            advantage=maths.scaled(returns - value[:-1], nets.spread),
            slow_value=_mean(nets.target_critic(state)),
            weight=torch.cat([alive[starts][None].float(), discount[:-1]]).cumprod(0) / returns.numel(),
        )
        return batch.replace(dream=dream, turns=batch.valid.sum().clamp_min(1))

    def loss(self, nets: Networks, batch: Batch) -> Terms:
        """The actor's and the critic's. What is lost in a dream counts towards the turn from which it started."""
        dream = batch.dream
        policy = nets.actor.policy(dream.model_state, dream.mask)
        log_probs = nets.critic(dream.model_state).log_softmax(-1)
        imagined = {
            "policy_loss": -dream.advantage * policy.log_prob(dream.action),
            "entropy_loss": -self.entropy_coef * policy.entropy(dream.action),
            "value_loss": maths.two_hot_loss(log_probs, dream.returns, dream.slow_value),
        }
        nothing, weight = batch.reward.new_zeros(batch.valid.numel()), dream.weight * batch.turns
        terms = {name: nothing.index_add(0, dream.starts, (weight * term).sum(0)) for name, term in imagined.items()}
        terms["replayed_value_loss"] = _REPLAYED_VALUE_WEIGHT * self._replayed_value_loss(nets, batch)
        return {name: term.view_as(batch.valid) for name, term in terms.items()}

    def diagnostics(self, nets: Networks, batch: Batch) -> Terms:
        dream = batch.dream
        entropy = nets.actor.policy(dream.model_state, dream.mask).entropy(dream.action)
        figures = {"kl": batch.kl, "imagined_return": dream.returns[0].mean()}
        figures["entropy"] = (dream.weight * entropy).sum() / dream.weight.sum().clamp_min(1e-9)
        if nets.legal is not None:
            turns = batch.map(lambda x: x.flatten(0, 1))
            figures |= nets.legal.errors(batch.model_state, turns.mask, turns.alive.float())
        return figures

    def estimate(self, nets: Networks, batch: Batch) -> dict[str, Any]:
        return {"value": _mean(nets.critic(nets.actor.state(batch, None)))}

    def _replayed_value_loss(self, nets: Networks, batch: Batch) -> Tensor:
        """The critic also learns from real rewards and endings, which the model may fail to imagine."""
        log_probs = nets.critic(batch.model_state).log_softmax(-1).unflatten(0, (batch.time, -1))
        after = batch.map(lambda x: x.view(batch.time, -1)[1:])
        value = maths.two_hot_mean(log_probs.detach().exp())
        # Where it is not known what a turn led to, its return is just its value.
        reward, discount = after.reward.where(after.follows, value[:-1]), self.gamma * after.follows * after.alive
        returns = maths.lambda_returns(reward, discount, value[1:], self.gae_lambda)
        loss = after.follows_weight * maths.two_hot_loss(log_probs[:-1], returns)
        return torch.cat([loss, torch.zeros_like(loss[:1])])


def _mean(logits: Tensor) -> Tensor:
    return maths.two_hot_mean(logits.softmax(-1))


def _stacked(steps: list[Nested]) -> Nested:
    return nested.apply(lambda *each: torch.stack(each), *steps)
