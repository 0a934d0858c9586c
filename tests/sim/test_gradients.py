import gc
import weakref

import pytest
import torch

import covey
from covey import dynamics
from tests.support.worlds import close, sandbox

FREE = {"movable": True, "rotatable": True}
KITE = [(0.6, 0), (0, 0.5), (-0.5, 0), (0, -0.6)]
DIFFERENTIABLE = {"differentiable": True}


def discs(world):
    world.configure(substeps=2, contact_stiffness=30)
    world.add_agents("agents", 1, covey.Disc(0.2))
    world.add_bodies("load", 1, covey.Disc(0.3), pos=(0.3, 0.15), **FREE)


def box_and_line(world):
    world.configure(substeps=2, contact_stiffness=10, linear_friction=0.1)
    world.add_agents("agents", 1, covey.Disc(0.3))
    world.add_bodies("load", 1, covey.Box(0.8, 0.6), pos=(0.5, 0.15), angle=0.2, **FREE)
    world.add_bodies("wall", 1, covey.Line(3), pos=(0, -0.2), angle=0.1)


def rod(world):
    world.configure(substeps=4, joint_stiffness=20)
    world.add_agents("agents", 1, covey.Disc(0.3))
    world.add_bodies("load", 1, covey.Box(0.8, 0.6), pos=(1.5, 0.5), **FREE)
    world.add_rods("rod", "agents", "load", 0.6, at_a=(0.5, 0), at_b=(-1, 0.5), locked=(False, True))


def hard_wall(world):
    world.configure(contact_stiffness=0)
    world.add_agents("agents", 1, covey.Disc(), controls=covey.Controls(scale=30))
    world.add_bodies("load", 1, covey.Line(9), pos=(0.3, 0), angle=1.2)


def impact(shape, load, **physics):
    def build(world):
        world.configure(contact_stiffness=1, **physics)
        world.add_agents("agents", 1, shape, angle=0.3, controls=covey.Controls(scale=30), rotatable=False)
        world.add_bodies("load", 1, load, pos=(0.85, 0.3), angle=0.2, mass=1, **FREE)

    return build


def rubbing(world):
    world.configure(substeps=2, contact_stiffness=10, contact_damping=1, contact_friction=0.2)
    world.add_agents("agents", 1, covey.Disc(0.3))
    world.add_bodies("load", 1, covey.Polygon(KITE), pos=(0.5, 0.3), **FREE)


def mapped(world):
    world.configure(contact_stiffness=10)
    sensors = {"lidar": covey.Lidar(3, 5.0, start=0.6, end=2.0)}
    world.add_agents("agents", 1, covey.Disc(0.3), dynamics=dynamics.Holonomic(rotation=True), sensors=sensors, mass=3)
    world.add_bodies("load", 1, covey.Polygon(KITE), pos=(1.1, 1.2), **FREE)
    world.add_bodies("goal", 1, covey.Disc(), pos=(3, 0.4), collide=False)
    world.add_map("walls", [[0, 0, 0, 0, 0]] * 2 + [[0, 0, 0, 1, 0]], origin=(-1.2, -0.35, 0.1), enclosed=True)


def vehicle(model):
    def build(world):
        world.configure(substeps=2, contact_stiffness=10)
        world.add_agents("agents", 1, covey.Disc(0.3), dynamics=model, controls=covey.Controls(delay=1))
        world.add_bodies("load", 1, covey.Disc(0.4), pos=(0.4, 0.3), **FREE)

    return build


def crates(world):
    world.configure(substeps=2, contact_stiffness=10)
    world.add_agents("agents", 1, covey.Box(1.0, 0.8), dynamics=dynamics.Kinematic())
    world.add_bodies("load", 1, covey.Box(0.8, 1.2), pos=(0.7, 0.1), angle=0.3, **FREE)


def sensing(world):
    sensors = {"lidar": covey.Lidar(3, 3.0, start=0.1, end=1.7), "near": covey.Neighbors(2, sees="load", frame="body")}
    world.add_agents("agents", 1, covey.Disc(0.5), dynamics=dynamics.Holonomic(rotation=True), sensors=sensors, mass=3)
    world.add_bodies("load", 1, covey.Disc(0.6), pos=(1.5, 0.2), **FREE)
    world.add_bodies("wall", 1, covey.Box(9, 0.4), pos=(0, 1.5), angle=0.1)


def pose(world):
    return world.join(*(getattr(world[team], f) for team in ("agents", "load") for f in ("pos", "vel", "angle")))


def sensed(world):
    return world.join(world["agents"].sense("lidar"), world["agents"].sense("near")["items"])


def queried(world):
    between = [query("agents", "load") for query in (world.offset, world.distance, world.clearance, world.nearest)]
    return world.join(*between, world.clearance_at(world["agents"].pos + 1, "load"))


def on_the_map(world):
    between = world.clearance("agents", "walls"), world.clearance("load", "walls"), world.clearance("agents", "load")
    return world.join(world["agents"].sense("lidar"), *between, world.path_distance("agents", "goal", around="walls"))


CASES = {
    "discs": (discs, pose),
    "box_and_line": (box_and_line, pose),
    "rod": (rod, pose),
    "hard_wall": (hard_wall, pose),
    "impact": (impact(covey.Disc(0.2), covey.Box(0.8, 1.6)), pose),
    "impact_of_outlines": (impact(covey.Box(0.3, 0.2), covey.Box(0.8, 1.6), contact_friction=0.1), pose),
    "rubbing_a_polygon": (rubbing, pose),
    "map": (mapped, on_the_map),
    "diff_drive": (vehicle(dynamics.DiffDrive()), pose),
    "bicycle": (vehicle(dynamics.Bicycle()), pose),
    "crates": (crates, pose),
    "pid": (vehicle(dynamics.VelocityController()), pose),
    "sensors": (sensing, sensed),
    "queries": (box_and_line, queried),
}


def outcome(case, inputs, **make):
    """For `inputs` ``[env, 12]``: a start, two masses, a size and two steps' actions."""
    build, observe = CASES[case]
    env = sandbox(build, len(inputs), make, observe=observe, reward=lambda world: world.progress("agents", "load"))
    me, load = env.world["agents"], env.world["load"]
    me.pos, me.vel = 0.1 * inputs[:, None, :2], inputs[:, None, 2:4]
    me.mass, load.mass, load.size = (
        me.mass + inputs[:, 4:5],
        1 + inputs[:, 5:6],
        load.size + inputs[:, 6, None, None] / 9,
    )
    width = env.groups["agents"].action_space.shape[0]
    steps = [env.step(inputs[:, None, 7 + k : 7 + k + width]) for k in (0, 2, 1)]
    return torch.cat([steps[-1]["agents"].obs[:, 0], sum(step["agents"].reward for step in steps)], -1)


@pytest.mark.parametrize("case", CASES)
def test_gradients_match_finite_differences_of_the_fast_engine(case):
    point = torch.tensor([0.1, -0.2, 0.15, 0.05, 0.2, 0.3, 0.1, 0.4, 0.2, 0.3, -0.1, 0.2])
    nudges = 2e-3 * torch.eye(len(point))
    numeric = ((outcome(case, point + nudges) - outcome(case, point - nudges)) / 4e-3).T  # [output, input]
    inputs = point.repeat(len(numeric), 1).requires_grad_()
    outputs = outcome(case, inputs, **DIFFERENTIABLE)
    close(outputs.detach(), outcome(case, point[None]))
    outputs.diagonal().sum().backward()
    assert (numeric.abs().amax(0) > 5e-3).sum() >= 7
    torch.testing.assert_close(inputs.grad, numeric, atol=1e-3, rtol=0.01)


@pytest.mark.parametrize("model", [None, dynamics.Kinematic(), dynamics.DiffDrive(), dynamics.PositionController()])
def test_gradients_are_finite_at_rest_with_every_limit_and_with_bodies_on_one_spot(model):
    def build(world):
        world.configure(substeps=2, linear_friction=0.1, angular_friction=0.1, x_bounds=(-1, 1))
        limits = {"max_speed": 1} | ({} if model and model.drive != "force" else {"max_force": 1, "max_torque": 1})
        world.add_agents("agents", 2, covey.Disc(), dynamics=model, sensors={"lidar": covey.Lidar()}, **limits)
        world.add_bodies("load", 2, covey.Box(), **FREE)
        world.add_pins("agents", "load", locked=True)

    def observe(world):
        return world.join(pose(world), queried(world), world["agents"].sense("lidar"))

    env, actions = sandbox(build, 1, DIFFERENTIABLE, observe=observe), torch.zeros(1, 2, 2, requires_grad=True)
    sum(env.step(actions)["agents"].obs.sum() for _ in range(3)).backward()
    assert actions.grad.isfinite().all()
    assert actions.grad.any()


@pytest.mark.parametrize("name", ["navigation", "balance"])
def test_a_differentiable_env_plays_the_same_episodes(name):
    fast, slow = (covey.make(name, 8, max_steps=6, differentiable=flag) for flag in (False, True))
    fast.reset(), slow.reset()
    for t in range(15):
        actions = fast.sample_actions()["agents"].requires_grad_()
        ours, expected = slow.step(actions)["agents"], fast.step(actions)["agents"]
        assert not expected.reward.requires_grad
        close(ours.obs.detach(), expected.obs)
        close(ours.reward.detach(), expected.reward, 1e-5)
        if t == 2:
            fast.reset(where=torch.arange(8) < 3), slow.reset(where=torch.arange(8) < 3)


def rollout(env, steps):
    """Each step's actions, and the last reward."""
    actions = [torch.full((env.num_envs, 4, 2), 0.3, requires_grad=True) for _ in range(steps)]
    return actions, [env.step(each) for each in actions][-1]["agents"].reward.sum()


def test_gradients_stop_at_a_restart_and_at_detach():
    env = covey.make("navigation", 2, differentiable=True)
    env.reset()
    (early,), _ = rollout(env, 1)
    env.reset(where=[True, False])
    rollout(env, 2)[1].backward()
    assert early.grad.flatten(1).any(1).tolist() == [False, True]

    (early,), _ = rollout(env, 1)
    env.detach()
    rollout(env, 2)[1].backward()
    assert early.grad is None


@pytest.mark.parametrize("then", ["step", "reset", "detach"])
def test_no_history_outlives_a_backward_pass(then):
    env = covey.make("navigation", 2, differentiable=True)
    env.reset()
    actions, reward = rollout(env, 5)
    reward.backward()
    alive = [weakref.ref(each) for each in actions]
    del actions, reward
    assert all(ref() is not None for ref in alive[:1])
    rollout(env, 1)[1].backward() if then == "step" else getattr(env, then)()
    gc.collect()
    assert [ref() for ref in alive] == [None] * 5


def test_tensors_do_not_pile_up_over_many_backward_passes():
    def held():
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    env, counts = covey.make("navigation", 2, max_steps=6, differentiable=True), []
    env.reset()
    for turn in range(12):
        rollout(env, 4)[1].backward()
        counts += [held()] if turn % 3 == 2 else []
    assert counts[1] == counts[-1]


def test_a_mass_is_recovered_by_gradient_descent_across_episodes():
    def glide(env, mass):
        env.world["agents"].mass = mass
        env.reset()
        return [env.step(torch.ones(1, 1, 2)) for _ in range(5)][-1]["agents"].obs

    env, guess = sandbox(discs, 1, DIFFERENTIABLE), torch.tensor(1.0, requires_grad=True)
    measured, optimiser = glide(env, 1.7).detach(), torch.optim.Rprop([guess], 0.1)
    for _ in range(40):
        optimiser.zero_grad()
        (glide(env, guess) - measured).square().sum().backward()
        optimiser.step()
    close(guess.detach(), 1.7, 0.01)


def test_hooks_may_edit_the_world_in_place_and_draw_starts_from_parameters():
    start = torch.tensor([0.2, 0.0], requires_grad=True)

    def reset(world):
        world["agents"].pos[:, 0] = start

    def after_step(world):
        world["agents"].pos *= 2

    def build(world):
        world.add_agents("agents", 1, covey.Disc())

    env = sandbox(build, 3, DIFFERENTIABLE, reset=reset, after_step=after_step)
    sum(env.step(torch.zeros(3, 1, 2))["agents"].obs.sum() for _ in range(2)).backward()
    close(start.grad, 3 * (2 + 4))


@pytest.mark.parametrize("hooks", [{}, {"advance": lambda world, inputs: world["agents"].pos.mul_(1 + inputs)}])
def test_a_backward_pass_cuts_its_own_episode_and_not_the_next(hooks):
    start, still = torch.tensor([0.2, 0.0], requires_grad=True), torch.zeros(1, 1, 2, requires_grad=True)

    def reset(world):
        world["agents"].pos = start

    env = sandbox(
        lambda world: world.add_agents("agents", 1, covey.Disc()),
        1,
        DIFFERENTIABLE | {"max_steps": 4},
        reset=reset,
        **hooks,
    )
    for steps, expected in ((4, 4), (4, 4), (2, 2), (1, 0)):
        start.grad = torch.zeros(2)
        sum(((step := env.step(still)).final or step)["agents"].obs.sum() for _ in range(steps)).backward()
        close(start.grad, expected)


def test_gravity_that_a_hook_computes_allows_one_backward_pass_after_another():
    env = covey.make("wind_flocking", 2, seed=0, differentiable=True)
    env.reset()
    for _ in range(2):
        actions = torch.full((2, 2, 2), 0.1, requires_grad=True)
        sum(env.step(actions)["agents"].reward.sum() for _ in range(3)).backward()
        assert actions.grad.isfinite().all()
        assert actions.grad.any()


def test_a_mass_whose_history_was_freed_is_an_error_and_not_a_missing_gradient():
    env, log_mass = covey.make("simple", 2, differentiable=True), torch.zeros(1, requires_grad=True)
    env.reset()
    env.world["agents"].mass = log_mass.exp()
    env.step(torch.ones(2, 1, 2))["agents"].obs.sum().backward()
    assert log_mass.grad < 0
    with pytest.raises(RuntimeError, match="a second time"):
        env.step(torch.ones(2, 1, 2))["agents"].obs.sum().backward()


def test_only_a_scenario_is_differentiable():
    with pytest.raises(ValueError, match="only a covey scenario"):
        covey.make("gym:CartPole-v1", differentiable=True)
