"""A whole algorithm: advantage-weighted regression (Peng et al. 2019), on fresh rollouts.

    covey train navigation --algo examples/awr.py:AWR --env-args shared_rew=false

The critic regresses onto lambda returns, and the actor onto its own actions, weighted by how well they did.
"""

from dataclasses import dataclass

import covey


@dataclass(frozen=True, kw_only=True)
class AWR(covey.Algorithm):
    """Advantage-weighted regression."""

    temperature: float = covey.option(1.0, "lower is greedier; in deviations of the advantage", above=0)
    most_weight: float = covey.option(20.0, "no action weighs more than this", above=0)
    epochs: int = covey.option(3, "passes over each rollout", least=1)
    minibatch_size: int = covey.option(256, "env steps per gradient step", least=1)

    def actor(self, task):
        return covey.nn.StochasticActor(task, hidden=(64, 64))

    def build(self, nets):
        nets.critic = covey.nn.Critic(nets.task, hidden=(64, 64))

    def prepare(self, nets, batch):  # [time, env, agent], without gradients
        batch = batch.with_advantages(nets.critic, self.gamma, gae_lambda=0.9)
        deviation = batch.advantage[batch.valid].std(correction=0).nan_to_num() + 1e-8
        weight = (batch.advantage / (self.temperature * deviation)).exp().clamp(max=self.most_weight)
        return batch.replace(weight=weight, target=batch.value + batch.advantage)

    def minibatches(self, nets, batch):
        for _ in range(self.epochs):
            yield from batch.minibatches(self.minibatch_size, nets.generator)

    def phases(self, nets):
        return {"critic": covey.Phase(self.critic_loss, [nets.critic]), "actor": covey.Phase(self.loss, [nets.actor])}

    def critic_loss(self, nets, batch):  # [row, agent]
        return {"value_loss": 0.5 * (nets.critic(batch) - batch.target).square()}

    def loss(self, nets, batch):
        return {"policy_loss": -batch.weight * nets.actor(batch).log_prob(batch.action)}

    def estimate(self, nets, batch):
        return {"value": nets.critic(batch)}


if __name__ == "__main__":
    print(covey.evaluate(covey.train("navigation", AWR, env_args={"shared_rew": False})))
