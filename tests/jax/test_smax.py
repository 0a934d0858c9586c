"""`smax/` against JaxMARL's own."""

import numpy as np
import pytest
import torch

import covey
from covey.scenarios.smax import FAMILY
from covey.scenarios.smax.units import FIRST_ATTACK, MOVES

pytest.importorskip("jaxmarl")

import jax
from jaxmarl.environments.smax.smax_env import MAP_NAME_TO_SCENARIO

from tests.support.parity_smax import ReferenceEnv, compare, reference

ODD_RULES = {
    "num_allies": 4,
    "num_enemies": 3,
    "map_width": 20.0,
    "map_height": 14.0,
    "world_steps_per_env_step": 5,
    "time_per_step": 0.15,
    "see_enemy_actions": False,
    "walls_cause_death": False,
    "attack_mode": "random",
    "won_battle_bonus": 3.0,
    "use_self_play_reward": True,
    "unit_type_sight_ranges": (4.0, 7.0, 8.0, 9.0, 6.0, 5.5),
    "unit_type_weapon_cooldowns": (0.2, 1.0, 1.5, 0.7, 0.3, 0.4),
}


class Player:
    """Even envs close in and shoot the weakest enemy in reach, and odd ones play at random. It counts endings."""

    def __init__(self):
        self.generator, self.shots, self.deaths = torch.Generator().manual_seed(0), 0, 0

    def __call__(self, step):
        obs, mask = step["agents"].obs, step["agents"].mask
        enemies = obs[..., :-10].unflatten(-1, (-1, 13))[:, :, FIRST_ATTACK - mask.shape[-1] :]
        toward = enemies[..., 1:3].sum(2) + 0.1 * (0.5 - obs[..., -9:-7])
        skill = torch.cat([toward @ torch.tensor(MOVES).T, 100 - enemies[..., 0]], -1)
        skill[1::2] = torch.rand(skill[1::2].shape, generator=self.generator)
        actions = skill.where(mask, -torch.inf).argmax(-1)
        self.shots += int((actions >= FIRST_ATTACK).sum())
        self.deaths += int((mask.sum(-1) == 1).sum())
        return actions


def test_the_maps_are_the_references():
    assert set(FAMILY.tasks) == set(MAP_NAME_TO_SCENARIO)
    for task, theirs in MAP_NAME_TO_SCENARIO.items():
        ours = FAMILY.find(task)
        for name, value in vars(theirs).items():
            expected = tuple(value.tolist()) if name == "unit_types" else value
            assert expected == ((0,) * ours.num_units if getattr(ours, name) is None else getattr(ours, name))


@pytest.mark.parametrize(
    ("task", "options"),
    [("2s3z", {}), ("5m_vs_6m", {}), ("smacv2_5_units", {}), ("smacv2_5_units", ODD_RULES)],
    ids=["2s3z", "5m_vs_6m", "smacv2", "odd rules"],
)
def test_every_step_is_the_references(task, options):
    assert compare(task, player := Player(), 64, 110, **options) == 7040
    assert player.shots > 1000
    assert player.deaths > 1000


def test_the_time_limit_is_the_references():
    seen = []

    def stop(step):
        seen.append(step.state[0].clone())
        return torch.full((4, 3), 4)

    compare("3m", stop, 4, 103, enemy_shoots=False, walls_cause_death=False)
    assert [number for number, state in enumerate(seen) if state[3] == 0] == [0, 101]  # A cooldown starts at zero.


@pytest.mark.parametrize("changed", [{"attack_mode": "random"}, {"won_battle_bonus": 1.01}])
def test_a_changed_rule_is_noticed(changed):
    with pytest.raises(AssertionError, match="differs in"):
        compare("2s3z", Player(), 64, 110, changed=changed)


def test_a_policy_scores_alike_in_the_reference():
    policy = covey.train("smax/2s3z", steps=20_000, verbose=False)
    ours, theirs = (covey.evaluate(policy, env, episodes=100) for env in ("smax/2s3z", lambda: ReferenceEnv("2s3z")))
    assert ours.return_mean > 0.1
    assert abs(ours.return_mean - theirs.return_mean) < 4 * ours.return_std * np.sqrt(2 / 100)


def starts_differ(ours, theirs, allies):
    """By Kolmogorov and Smirnov's test at a level of 1e-5, on each number of the state, and on each distance."""

    def features(states):
        units = states[:, : states.shape[1] // 12 * 10].unflatten(1, (-1, 10))
        pos, kinds = units[..., 1:3], units[..., 4:]
        return torch.cat([states, torch.cdist(pos, pos).flatten(1), (kinds[:, :allies] @ kinds.mT).flatten(1)], 1)

    a, b = (features(states).T.contiguous().sort().values for states in (ours, theirs))
    points = torch.cat([a, b], 1)
    gap = (torch.searchsorted(a, points, right=True) - torch.searchsorted(b, points, right=True)).abs().max()
    return bool(gap / len(ours) > np.sqrt(-np.log(1e-5 / 2) / len(ours)))


@pytest.mark.parametrize(
    ("task", "options"),
    [("2s3z", {}), ("smacv2_5_units", {"num_allies": 3, "map_width": 40.0}), ("smacv2_5_units", {"num_enemies": 3})],
)
def test_starts_have_the_references_distribution(task, options):
    env, count = reference(task, **options), 8000
    theirs = jax.jit(jax.vmap(lambda key: env.reset(key)[0]["world_state"]))(jax.random.split(jax.random.key(0), count))
    theirs = torch.from_numpy(np.array(theirs))

    def ours(**changed):
        return covey.make(f"smax/{task}", count, compile=False, **options | changed).reset().state

    assert not starts_differ(ours(), theirs, env.num_allies)
    assert starts_differ(ours(unit_type_radiuses=(1.2,) * 6), theirs, env.num_allies)
