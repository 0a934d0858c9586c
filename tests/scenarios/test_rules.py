"""Every scenario of VMAS's against the real one. VMAS plays on by itself, and covey takes each step from its state.

covey's physics is compared, and then overwritten with VMAS's, so that both judge and observe the very same state.
In half of the envs, bodies are moved next to each other now and then; those do not count for the physics.
"""

import collections

import pytest
import torch

import covey
from covey.scenarios import BUILT_IN
from tests.support import peer
from tests.support.mirror import Mirror

ENVS, EPISODES, STEPS = 200, 2, 14
PENALTIES = {"collision_reward": -0.3, "energy_reward_coeff": 0.2}
VARIANTS = [
    ("ball_passage", {"n_passages": 3, "fixed_passage": True}),
    ("ball_trajectory", {"joints": False, "pos_shaping_factor": 2, "dist_shaping_factor": 0.5}),
    ("discovery", {"targets_respawn": False, "n_targets": 2, "use_agent_lidar": True, "shared_reward": True}),
    ("discovery", {"agent_collision_penalty": -0.5, "time_penalty": -0.1, "agents_per_target": 1}),
    ("dispersion", {"share_reward": True, "penalise_by_time": True, "n_food": 2}),
    ("give_way", {"mirror_passage": True, "observe_rel_pos": True, "dt_delay": 2, "done_on_completion": True}),
    ("give_way", {"use_velocity_controller": False, "energy_rew_coeff": 1, "agent_collision_penalty": -1}),
    ("joint_passage", {"asym_package": False, "n_passages": 3, "use_controller": True, "all_passed_rot": False}),
    ("joint_passage", {"observe_joint_angle": True, "fixed_passage": False} | PENALTIES),
    ("joint_passage_size", {"n_passages": 4, "middle_angle_180": True, "asym_package": True, "energy_reward_coeff": 1}),
    ("multi_give_way", {"shared_rew": False, "pos_shaping_factor": 0}),
    ("passage", {"n_passages": 3, "shared_reward": True}),
    ("sampling", {"shared_rew": False, "norm": False, "n_gaussians": 2, "cov": 0.1, "ydim": 0.5}),
    ("simple_adversary", {"n_agents": 5, "n_adversaries": 2}),
    (
        "simple_tag",
        {"num_good_agents": 2, "shape_agent_rew": True, "shape_adversary_rew": True, "respawn_at_catch": True},
    ),
    ("simple_tag", {"num_good_agents": 2, "observe_same_team": False, "observe_pos": False, "agents_share_rew": True}),
    ("transport", {"n_packages": 2, "package_mass": 3, "package_width": 0.3}),
    ("wind_flocking", {"pos_shaping_factor": 1, "rot_shaping_factor": 2, "energy_shaping_factor": 3}),
    ("wind_flocking", {"observe_rel_pos": True, "observe_rel_vel": True, "cover_angle_tolerance": 1.2}),
]
OUR_OWN = ("connect_four", "fleet", "football", "maze", "road_traffic", "warehouse")
FROM_VMAS = [name for name in BUILT_IN if name not in OUR_OWN]
# Their nearly closed pins magnify rounding over 15 substeps, so VMAS misses its own result in over 1% of steps if a
# position changes by one bit. covey may miss it no more often than that.
STIFF = ("ball_trajectory", "buzz_wire")


def differences(a, b):
    """``[env, 2]``: the largest in any position or angle, and in any velocity or spin."""
    by_kind = [
        [(a[key] - b[key]).abs().flatten(1) for key in b if key[1] in kind]
        for kind in (("pos", "angle"), ("vel", "spin"))
    ]
    return torch.stack([torch.cat(each, 1).amax(1) for each in by_kind], -1)


def mended(name, options, rewards):
    """What VMAS's rewards would be without its slips."""
    rewards = [reward.flatten() for reward in rewards]
    if name == "ball_trajectory":  # Only the first robot is paid.
        return [rewards[0]] * 2
    return [rewards[-1]] * len(rewards) if name == "passage" and options else rewards  # Only the last sum is whole.


def excused(mirror):
    """VMAS penalises a near miss in `navigation` only if that pair touches in some other env."""
    if mirror.name != "navigation":
        return torch.zeros(ENVS, dtype=torch.bool)
    gaps = mirror.world.clearance("agents", "agents", all_pairs=True)
    return ((gaps > 0) & (gaps <= 0.005) & ~(gaps <= 0).any(0)).flatten(1).any(1)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("name", "options"), [(name, {}) for name in FROM_VMAS] + VARIANTS, ids=str)
def test_physics_observations_rewards_and_endings_match_vmas(name, options):
    mirror, lured = Mirror(name, ENVS, **options), torch.arange(ENVS) % 2 == 1
    theirs, env, engine = mirror.theirs, mirror.env, mirror.env._engine
    their_physics, our_physics, moved, errors = theirs.world.step, engine.simulate, {}, []
    left_out, own_errors, terms = [], [], collections.Counter()

    def note_their_physics():
        nudged = mirror.nudged(their_physics) if name in STIFF and env._plan.pins else None
        their_physics()
        moved.update(mirror.their_state())
        own_errors.extend([differences(nudged, moved)[~lured]] if nudged else [])

    def compare_and_overwrite():
        our_physics()
        ours = {(team, field): getattr(env.world[team], field) for team, field in moved}
        errors.append(differences(ours, moved)[~lured])
        for key, value in moved.items():
            ours[key].copy_(value)

    theirs.world.step, engine.simulate = note_their_physics, compare_and_overwrite
    for t in range(EPISODES * STEPS):
        if t % STEPS == 0:
            theirs.reset()
            playing = torch.ones(ENVS, dtype=torch.bool)
        env.reset()
        held = env.sample_actions() if t % 7 == 0 else held  # noqa: F821
        if t % 5 == 2:
            mirror.lure(lured)
            playing &= ~theirs.step(mirror.their_actions(held))[2]  # So that VMAS notes its distances anew.
        mirror.copy_everything()
        obs, rewards, done, _ = theirs.step(mirror.their_actions(held))
        step = env.step(held)
        judged = playing & ~excused(mirror)
        left_out.append(playing & ~judged)
        assert torch.equal(step.done[playing], done[playing])
        for group, expected in mirror.by_group(mended(name, options, rewards)).items():
            torch.testing.assert_close(step[group].reward[judged], expected[judged], atol=peer.REWARD, rtol=0)
            terms.update({term: value[judged].count_nonzero() for term, value in step[group].reward_terms.items()})
        peer.copy_state(mirror.teams, env.world)  # Something may have respawned.
        for group, expected in mirror.by_group(obs).items():
            error = (env.observe()[group].obs - expected).abs().flatten(1).amax(1)
            doubtful = doubtful_lidar(env, error)
            assert (error[playing & ~doubtful] < peer.OBSERVATION).all(), group
            left_out[-1] |= doubtful & playing
        playing &= ~done
    tolerances = torch.tensor((1e-5, 5e-4) if env._plan.pins else (peer.POSITION, peer.VELOCITY))
    missed, own = (
        (torch.cat(each) > tolerances).any(-1).float().mean() if each else 0 for each in (errors, own_errors)
    )
    assert missed <= max(0.01 if env._plan.pins else peer.MOST_LEFT_OUT, own)
    assert torch.cat(left_out).float().mean() <= peer.MOST_LEFT_OUT
    assert options or not (
        unseen := {term for term, count in terms.items() if not count} - NEVER_PAID.get(name, set())
    ), unseen


NEVER_PAID = {  # by default, or only when all arrive at once, which the next test arranges
    "ball_trajectory": {"track", "nearness"},
    "discovery": {"collision", "time"},
    "wind_flocking": {"progress", "abreast", "energy"},
    **{name: {"arrival"} for name in ("navigation", "give_way", "multi_give_way")},
}


def doubtful_lidar(env, error):
    """From inside a disc VMAS reads below 0, and a ray that all but misses one magnifies rounding."""
    me, doubtful = env.world["agents"] if "agents" in env.groups else None, torch.zeros(ENVS, dtype=torch.bool)
    for sensor in env._plan.teams["agents"].sensors.values() if me else ():
        inside = env.world.distance("agents", sensor.sees, all_pairs=True) < env.world[sensor.sees].shape.radius
        doubtful |= inside.flatten(1).any(1) | ((error >= peer.OBSERVATION) & (error < 1e-3))
    return doubtful


@pytest.mark.parametrize(
    ("name", "options", "carried", "goal", "farthest"),
    [
        ("navigation", {}, "agents", "goals", 0.15),
        ("balance", {}, "package", "goal", 0.15),
        ("transport", {}, "packages", "goal", 0.4),
        ("reverse_transport", {}, "package", "goal", 0.8),
        ("give_way", {"done_on_completion": True}, "agents", "goals", 0.15),
        ("multi_give_way", {}, "agents", "goals", 0.15),
        ("passage", {}, "agents", "goals", 0.03),
        ("ball_passage", {}, "ball", "goal", 0.02),
        ("buzz_wire", {}, "ball", "goal", 0.02),
        ("joint_passage", {}, "rod", "goal", 0.009),
        ("joint_passage_size", {}, "rod", "goal", 0.009),
    ],
)
def test_arriving_is_rewarded_and_ends_the_episode_as_in_vmas(name, options, carried, goal, farthest):
    mirror = Mirror(name, 300, **options)
    for target, body in zip(mirror.teams[goal], mirror.teams[carried], strict=True):
        target.state.pos = body.state.pos + torch.linspace(0, farthest, 300)[:, None] * torch.tensor([0.6, 0.8])
        target.state.rot = body.state.rot + torch.tensor([0.0, 0.02, torch.pi]).repeat(100)[:, None] * (
            carried == "rod"
        )
    mirror.env.reset()
    still = {"agents": 0 * mirror.env.sample_actions()["agents"]}
    mirror.theirs.step(mirror.their_actions(still))  # VMAS remembers the distance before the goals were moved.
    mirror.copy_everything()
    step = mirror.env.step(still)
    _, rewards, done, _ = mirror.theirs.step(mirror.their_actions(still))
    arrived = step["agents"].reward_terms["arrival"][:, 0] > 0 if name == "multi_give_way" else done
    assert 80 < arrived.sum() < 250
    assert torch.equal(step.done, done)
    assert torch.equal(step.info["success"], done)
    assert (step["agents"].reward - torch.stack(rewards, 1)).abs().max() < peer.REWARD


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {}) for name in ("give_way", "multi_give_way", "buzz_wire", "joint_passage")]
    + [("give_way", {"mirror_passage": True})],
)
def test_the_walls_stand_where_vmas_has_them(name, options):
    mirror = Mirror(name, 2000, **options)
    mirror.env.reset()
    points = 5.2 * torch.rand(2000, 2) - 2.6
    lines = [e for e in mirror.theirs.world.landmarks if e.collide and not e.movable and "Line" in str(type(e.shape))]
    expected = torch.stack([mirror.theirs.world.get_distance_from_point(e, points) for e in lines], 1)
    ours = [
        mirror.world.clearance_at(points[:, None], t)[:, 0]
        for t in ("walls", "bays", "track")
        if t in mirror.world.teams
    ]
    torch.testing.assert_close(torch.cat(ours, 1).sort()[0], expected.sort()[0], atol=1e-5, rtol=0)


@pytest.mark.slow_after(15)
@pytest.mark.parametrize("name", [name for name in FROM_VMAS if name != "simple_crypto"])
def test_each_team_starts_over_the_same_area_as_in_vmas(name):
    """VMAS shuffles some things once for the whole batch, so this pools each team, over several resets."""
    mirror, ours, theirs = Mirror(name, 300), collections.defaultdict(list), collections.defaultdict(list)
    for _ in range(3 if name == "sampling" else 8):
        mirror.env.reset(), mirror.theirs.reset()
        for team in mirror.teams.keys() - {"gaps", "blocks"}:
            ours[team].append(mirror.world[team].pos.flatten(0, 1).clone())
            theirs[team].append(peer.state_of(mirror.teams[team])["pos"].flatten(0, 1))
    for team in ours:
        summaries = [
            torch.cat([x.mean(0), x.std(0), x.amin(0), x.amax(0)])
            for x in (torch.cat(ours[team]), torch.cat(theirs[team]))
        ]
        torch.testing.assert_close(*summaries, atol=0.08, rtol=0, msg=lambda text, team=team: f"{team}: {text}")


def test_in_world_comm_with_sight_a_forest_hides_those_in_it_from_those_outside():
    env = covey.make("simple_world_comm", 3, sight=True, num_adversaries=2, num_good_agents=1, num_forests=1)
    env.reset()
    env.world["forests"].pos, env.world["leader"].pos = (0, 0), (0.9, 0.9)
    env.world["agents"].pos = [[(0.1, 0)], [(0.1, 0)], [(0.6, 0)]]
    env.world["adversaries"].pos = [[(-0.1, 0)], [(-0.6, 0)], [(-0.6, 0)]]
    step = env.observe()
    assert step["adversaries"].obs[:, 0, 14].tolist() == pytest.approx([0.2, 0, 1.2])  # x to the robot
    assert step["adversaries"].obs[:, 0, 20].tolist() == [1, -1, -1]
    assert step["leader"].obs[:, 0, 14].tolist() == pytest.approx([-0.8, -0.8, -0.3])


@pytest.mark.parametrize("name", ["joint_passage", "joint_passage_size"])
def test_a_rod_on_its_goal_ends_its_episode_whatever_the_other_envs_do(name):
    env = covey.make(name, 2)
    env.reset()
    env.world["goal"].angle = env.world["rod"].angle
    env.world["goal"].pos = env.world["rod"].pos + torch.tensor([0.009, 0.011])[:, None, None] * 0.5**0.5
    assert env.step(torch.zeros(2, 2, 2)).done.tolist() == [True, False]
