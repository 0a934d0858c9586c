"""Tasks with known answers, most with a control that must fail."""

import json

import pytest
import torch

import covey
from covey.util import options
from tests.support.tasks import lure, robots
from tests.support.worlds import scenario

DISCRETE = {"continuous_actions": False, "max_steps": 10}


def blind(count):
    return lambda world: torch.ones(world.num_envs, count, 1)


def train(env, algo="ppo", steps=12_000, env_args=None, out=None, **settings):
    settings = {"rollout_steps": 8, "lr": 0.01, "hidden": (16, 16), "minibatch_size": 200} | settings
    return covey.train(
        env, algo, steps=steps, num_envs=50, env_args=env_args, algo_args=settings, out=out, verbose=False
    )


def learned_values(env, algo="ppo", max_steps=3, **settings):
    """Train, and return the critic's values ``[env, agent]`` as episodes start, and the step that they are for."""
    policy = train(env, algo, env_args={"max_steps": max_steps}, **{"gamma": 0.8} | settings)
    step = covey.make(env, 50, max_steps=max_steps).reset(seed=1)
    return policy.inspect(step).value, step


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("algo", ["ppo", "mappo"])
def test_a_task_cut_by_a_time_limit_learns_its_true_value(algo):
    endless = scenario(robots(), observe=blind(1), reward=lambda w: torch.ones(w.num_envs))
    assert learned_values(endless, algo, steps=30_000, lr_decay=False)[0].mean() == pytest.approx(
        1 / (1 - 0.8), abs=0.1
    )


def test_a_task_that_terminates_is_not_bootstrapped():
    ending = scenario(
        robots(), observe=blind(1), reward=lambda w: torch.ones(w.num_envs), terminated=lambda w: w.steps >= 1
    )
    assert learned_values(ending)[0].mean() == pytest.approx(1, abs=0.05)


def test_bootstrapping_uses_the_final_observation_and_not_the_next_episodes():
    """Only an episode's first step pays. Bootstrapping from the next episode's start would make it worth 2.8."""
    once = scenario(
        robots(), observe=lambda w: (w.steps == 0).float()[:, None, None], reward=lambda w: (w.steps == 1).float()
    )
    value, step = learned_values(once, max_steps=2)
    assert step["agents"].obs.all()
    assert value.mean() == pytest.approx(1, abs=0.1)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("source", ["teammate", "state"])
def test_only_a_central_critic_knows_what_an_agent_cannot_see(source):
    def secret(world):
        return world["agents"].angle[:, 1]

    hooks = {"observe": blind(2), "state": lambda w: secret(w)[:, None]}
    if source == "teammate":
        hooks = {"observe": lambda w: w["agents"].angle[..., None]}
    task = scenario(
        robots(2),
        reset=lambda w: setattr(w["agents"], "angle", w.uniform(2) * torch.tensor([0, 1])),
        reward=secret,
        terminated=lambda w: w.steps >= 1,
        **hooks,
    )
    errors = {}
    for algo in ("ppo", "mappo"):
        value, step = learned_values(task, algo)
        truth = step.state[:, 0] if source == "state" else step["agents"].obs[:, 1, 0]
        errors[algo] = (value[:, 0] - truth).abs().mean()
    assert errors["mappo"] < 0.05 < 0.15 < errors["ppo"]


@pytest.mark.parametrize("algo", ["ppo", "mappo"])
def test_a_masked_task_is_solved_without_one_illegal_action(algo):
    result = covey.evaluate(train(lure(), algo, env_args=DISCRETE), lure(), episodes=5, env_args=DISCRETE)
    assert result.return_mean == 7.5  # The env raises on an illegal action, in training too.


def test_the_first_ratio_is_one_because_masks_and_normalised_inputs_are_stored(tmp_path):
    for i, (env, env_args) in enumerate([(lure(), DISCRETE), ("navigation", {})]):
        train(env, steps=2000, env_args=env_args, epochs=1, minibatch_size=400, out=tmp_path / str(i))
        rows = map(json.loads, (tmp_path / str(i) / "metrics.jsonl").read_text().splitlines())
        assert max(abs(row["agents/kl"]) for row in rows) < 1e-9


@pytest.mark.parametrize(("share", "expected"), [(False, 1.0), (True, 0.0)])
def test_only_separate_weights_let_agents_that_see_alike_act_apart(share, expected):
    opposite = scenario(robots(2), observe=blind(2), reward=lambda w: w["agents"].force[..., 0] * torch.tensor([1, -1]))
    policy = train(opposite, env_args={"max_steps": 1}, share_weights=share, epochs=6)
    assert covey.evaluate(policy, opposite, env_args={"max_steps": 1}).return_mean == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(("normalize", "solved"), [(True, True), (False, False)])
def test_normalising_rescues_a_badly_scaled_observation(normalize, solved):
    faint = scenario(
        robots(),
        reset=lambda w: setattr(w["agents"], "angle", (w.uniform(1) - 0.5).sign()),
        observe=lambda w: 100 + 0.01 * w["agents"].angle[..., None],
        reward=lambda w: w["agents"].force[..., 0] * w["agents"].angle,
    )
    policy = train(faint, env_args={"max_steps": 1}, normalize_obs=normalize)
    assert (covey.evaluate(policy, faint, env_args={"max_steps": 1}).return_mean > 0.9) == solved


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "mappo"])
def test_each_group_learns_its_own_task(algo):
    def build(world):
        world.add_agents("east", 1, covey.Disc(), collide=False)
        world.add_agents("west", 2, covey.Disc(), collide=False)

    rivals = scenario(
        build,
        observe=lambda w: {"east": w["east"].pos, "west": {"vel": w["west"].vel, "on": w["west"].active}},
        reward=lambda w: {"east": w["east"].force[..., 0], "west": -2 * w["west"].force[..., 0]},
    )
    # A short horizon: a critic that sees only the position takes it for the time, and would learn to fear moving.
    policy = train(rivals, algo, 24_000, DISCRETE, gamma=0.5)
    result = covey.evaluate(policy, rivals, episodes=2, env_args=DISCRETE)
    assert [group.return_mean for group in result.groups.values()] == [10, 20]
    assert result.return_mean == pytest.approx(50 / 3)


def test_the_rate_falls_linearly(tmp_path):
    train("navigation", steps=1600, out=tmp_path)
    rates = [json.loads(line)["agents/lr"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert rates == pytest.approx([0.01, 0.0075, 0.005, 0.0025])


CHANGED = {
    "novelty_coef": 0.1,
    "memory": "gru",
    "communication": "gnn",
    "link_range": 0.5,
    "epochs": 2,
    "rollout_steps": 4,
    "value_clip": 0.01,
    "entropy_coef": 0.1,
    "activation": "tanh",
    "hidden": (8,),
    "minibatch_size": 50,
}


@pytest.mark.slow_after(6)
@pytest.mark.parametrize("name", [name for name in options.fields(covey.PPO) if name != "image_axes"])
def test_every_setting_has_an_effect(name):
    default = getattr(covey.PPO(), name)
    changed = CHANGED.get(name) or (not default if isinstance(default, bool) else type(default)(default / 4))
    needs = {"memory": "lstm", "rollout_steps": 32} if name in ("memory_units", "sequence_length") else {}
    needs |= {"communication": "gnn"} if name in ("message_units", "link_range") else {}
    env = covey.make("navigation", 3)
    steps = 50 * max(16, needs.get("rollout_steps", 0))
    policies = [train("navigation", steps=steps, **needs | {name: value}) for value in (default, changed)]
    usual, other = (policy(env.reset(seed=0))["agents"] for policy in policies)
    assert not torch.equal(usual, other)
