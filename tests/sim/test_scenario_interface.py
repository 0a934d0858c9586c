import pytest
import torch
from gymnasium import spaces as gym

import covey
from tests.support.tasks import robots
from tests.support.worlds import push, sandbox, scenario


def two_groups(world):
    world.add_agents("hunters", 2, covey.Disc(), collide=False)
    world.add_agents("prey", 3, covey.Disc(), collide=False)


def test_groups_have_their_own_spaces_rewards_and_numbered_names():
    env = sandbox(
        two_groups,
        4,
        {"max_steps": 1},
        observe=lambda w: {"hunters": w["hunters"].pos, "prey": {"me": w["prey"].vel, "on": w["prey"].active}},
        reward=lambda w: {"hunters": torch.ones(w.num_envs), "prey": {"x": w["prey"].vel[..., 0]}},
    )
    assert env.groups["prey"].names == ("prey_0", "prey_1", "prey_2")
    assert env.groups["hunters"].observation_space == gym.Box(-torch.inf, torch.inf, (2,))
    assert list(env.groups["prey"].observation_space) == ["me", "on"]
    step = env.step({"hunters": torch.zeros(4, 2, 2), "prey": torch.ones(4, 3, 2)})
    assert step["hunters"].reward.tolist() == [[1, 1]] * 4
    torch.testing.assert_close(step["prey"].reward, torch.full((4, 3), 0.1))
    assert step["prey"].truncated.tolist() == [[True] * 3] * 4
    with pytest.raises(ValueError, match=r"dict with keys \['hunters', 'prey'\]"):
        env.step(torch.zeros(4, 2, 2))


def test_hooks_run_in_the_documented_order():
    calls = []

    def noting(name, result=lambda world: None):
        return lambda world: (calls.append((name, world.steps[0].item())), result(world))[1]

    env = sandbox(
        robots(),
        before_step=noting("before_step"),
        after_step=noting("after_step"),
        reward=noting("reward", lambda world: torch.zeros(world.num_envs)),
        terminated=noting("terminated"),
        observe=noting("observe", lambda world: world["agents"].pos),
    )
    calls.clear()
    push(env)
    assert calls == [("before_step", 0), ("after_step", 1), ("reward", 1), ("terminated", 1), ("observe", 1)]


def test_a_mask_belongs_to_its_own_observation_across_a_restart():
    def action_mask(world):
        return (torch.arange(9) == world.steps[:, None, None]).expand(-1, 1, 9)

    env = sandbox(robots(), 1, {"continuous_actions": False, "max_steps": 2}, action_mask=action_mask)
    with pytest.raises(ValueError, match="illegal"):
        env.step(torch.tensor([[1]]))
    env.step(torch.tensor([[0]]))
    step = env.step(torch.tensor([[1]]))
    assert (step["agents"].mask.int().argmax().item(), step.final["agents"].mask.int().argmax().item()) == (0, 2)


@pytest.mark.parametrize(
    ("build", "hooks", "message"),
    [
        (lambda w: None, {}, "no agents"),
        (robots(0), {}, "team 'agents': the number of bodies must be at least 1, got 0"),
        (robots(mass=-1), {}, "team 'agents': mass must be above 0, got -1"),
        (robots(maas=1), {}, "Did you mean 'mass'"),
        (robots(pos=(1, 2, 3)), {}, r"pos must be numbers that broadcast to \[1, 2\]"),
        (robots(10**12), {}, "GiB of memory"),
        (robots(sensors={"lidar": covey.Lidar(sees="agent")}), {}, "unknown team 'agent'"),
        (lambda w: w.add_agents("agents", 1, "disc"), {}, "shape must be"),
        (lambda w: w.add_agents("agents", 1, covey.Disc(-1)), {}, "radius must be above 0"),
        (lambda w: w.configure(substep=2), {}, "Did you mean 'substeps'"),
        (lambda w: w["agents"], {}, "place bodies in reset"),
        (lambda w: (robots()(w), robots()(w)), {}, "already a team called 'agents'"),
        (robots(2), {"observe": lambda w: w["agents"].pos[:, 0, :1]}, r"Sandbox.observe must give .* \[env, agent\]"),
        (robots(2), {"observe": lambda w: None}, "got NoneType"),
        (robots(2), {"observe": lambda w: w["agents"].sense("lidar")}, "unknown sensor"),
        (robots(3), {"reward": lambda w: {"x": w["agents"].pos}}, r"Sandbox.reward\['x'\] must be"),
        (robots(3), {"reward": lambda w: torch.zeros(3)}, "Sandbox.reward must be"),
        (robots(2), {"terminated": lambda w: w["agents"].active}, r"terminated must return a bool tensor \[env\]"),
        (robots(), {"action_mask": lambda w: torch.ones(w.num_envs, 1, 9)}, "Box action cannot be masked"),
        (robots(), {"reset": lambda w: w.memory["x"]}, "world.remember"),
        (robots(), {"reset": lambda w: setattr(w["agents"], "mass", -2)}, "mass must be positive, got -2"),
        (robots(), {"reset": lambda w: w.scatter("agents", within=(1, -1))}, "low end of each axis first"),
        (two_groups, {"observe": lambda w: w["prey"].pos}, r"dict with the keys \['hunters', 'prey'\]"),
    ],
)
def test_make_names_the_mistake_in_a_scenario(build, hooks, message):
    with pytest.raises(ValueError, match=message):
        covey.make(scenario(build, **hooks))


def test_a_missing_hook_is_named():
    class Unfinished(covey.Scenario):
        def build(self, world):
            robots()(world)

    with pytest.raises(ValueError, match=r"Unfinished must define reset\(self, world\)"):
        covey.make(Unfinished)


def test_per_env_state_kept_on_the_scenario_is_refused():
    leaky = scenario(robots(), reset=lambda world: setattr(leaky, "goal", world.uniform(2)))
    with pytest.raises(ValueError, match=r"self.goal.*world.remember\('goal'"):
        covey.make(leaky)


def test_a_misspelt_field_cannot_be_assigned():
    with pytest.raises(AttributeError):
        sandbox(robots()).world["agents"].position = 0


def test_reward_terms_may_be_weighted_shared_or_true_and_false():
    def reward(world):
        yes = torch.ones(world.num_envs, dtype=torch.bool)
        return {"a": (0.5, yes), "b": (-2, world["agents"].mass * torch.tensor([1, 3])), "c": yes.long()[:, None]}

    frame = push(sandbox(robots(2), reward=reward))["agents"]
    assert {k: v.tolist() for k, v in frame.reward_terms.items()} == {"a": [[0.5, 0.5]], "b": [[-2, -6]], "c": [[1, 1]]}
    assert frame.reward.tolist() == [[-0.5, -4.5]]


def test_a_mask_cannot_come_and_go():
    def action_mask(world):
        return torch.ones(world.num_envs, 1, 9) if world.steps.any() else None

    with pytest.raises(ValueError, match="always be a mask or always None"):
        sandbox(robots(), make={"continuous_actions": False}, action_mask=action_mask).step(torch.tensor([[0]]))


def test_hooks_can_read_the_time_limit():
    assert covey.make("navigation", max_steps=7).world.max_steps == 7
