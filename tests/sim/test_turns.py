"""Agents with no body, and the `acting` hook."""

from dataclasses import dataclass

import pytest
import torch
from gymnasium.spaces import Discrete

import covey
from covey.core.env import locate
from covey.sim.kernels import launch


@dataclass
class Nim(covey.Scenario):
    """Players take one or two stones in turn, and whoever takes the last wins. Leaving a multiple of 3 wins."""

    stones: int = 7

    def build(self, world):
        world.add_agents("players", 2, action_space=Discrete(2))
        world.set_sides(["players_0"], ["players_1"])
        world.remember("left", dtype=torch.long, initial=self.stones)

    def reset(self, world):
        pass

    def acting(self, world):
        return world.steps[:, None] % 2 == torch.arange(2)

    def action_mask(self, world):
        return (world.memory["left"][:, None, None] > torch.arange(2)).expand(-1, 2, -1)

    def advance(self, world, actions):
        world.memory["left"] -= ((actions + 1) * self.acting(world)).sum(1)

    def observe(self, world):
        return torch.nn.functional.one_hot(world.memory["left"], 8).float()[:, None].expand(-1, 2, -1)

    def reward(self, world):
        return (1.0 - 2 * self.acting(world)) * self.terminated(world)[:, None]

    def terminated(self, world):
        return world.memory["left"] == 0

    def draw(self, world, canvas):
        canvas.disc([[10.0 * i, 50.0] for i in range(int(world.memory["left"]))], 4.0, "red")


class Mixed(covey.Scenario):
    """Two robots take turns to move, and a dispatcher has no body."""

    def build(self, world):
        world.add_agents("dispatcher", 1, action_space=Discrete(2))
        world.add_agents(
            "robots",
            2,
            covey.Disc(),
            pos=[(-0.5, 0), (-0.5, 1)],
            radio=covey.Radio(1),
            sensors={"l": covey.Lidar(1, 2)},
        )

    def reset(self, world):
        pass

    def after_step(self, world):
        world["dispatcher"].active = world.steps[:, None] < 2

    def control(self, world, actions):
        return {}

    def acting(self, world):
        return {"dispatcher": world.steps[:, None] >= 0, "robots": world.steps[:, None] % 2 == torch.arange(2)}

    def observe(self, world):
        return {"dispatcher": world.steps[:, None, None].float(), "robots": world["robots"].sense("l")}

    def reward(self, world):
        return dict.fromkeys(("dispatcher", "robots"), world.steps.float())


@pytest.mark.parametrize("compile", [False, True])
def test_players_alternate_and_a_waiting_players_action_is_ignored(compile):
    env = covey.make(Nim, 3, compile=compile)
    assert env.steps_per_round == 2
    assert env.reset()["players"].acting.tolist() == [[True, False]] * 3
    for turn, left in enumerate([5, 3, 1]):
        actions = torch.full((3, 2), 99 if turn == 1 else 0)
        actions[:, turn % 2] = 1
        frame = env.step(actions)["players"]
        assert frame.obs[:, 0].argmax(-1).tolist() == [left] * 3
        assert frame.acting.tolist() == [[turn % 2 == 1, turn % 2 == 0]] * 3
        assert frame.alive.all()
    with pytest.raises(ValueError, match=r"players_1.*illegal"):
        env.step(torch.ones(3, 2, dtype=torch.long))
    step = env.step(torch.tensor([[1, 0]] * 3))
    assert step["players"].reward.tolist() == [[-1, 1]] * 3
    assert step["players"].terminated.all()
    assert step["players"].acting.tolist() == [[True, False]] * 3


@pytest.mark.parametrize("compile", [False, True])
def test_a_robot_that_waits_neither_moves_nor_speaks_and_no_ray_hits_a_dispatcher(compile):
    env = covey.make(Mixed, 2, compile=compile)
    assert env.reset()["robots"].obs.tolist() == [[[2.0], [2.0]]] * 2
    actions = {"dispatcher": torch.zeros(2, 1, dtype=torch.long), "robots": torch.ones(2, 2, 3)}
    assert env.step(actions)["dispatcher"].acting.all()
    assert (env.world["robots"].vel[0] > 0).tolist() == [[True, True], [False, False]]
    assert env.world["robots"].memory["message"][0].tolist() == [[1], [0]]
    frame = env.step(actions)["dispatcher"]
    assert frame.terminated.all()
    assert not frame.acting.any()


def test_a_game_launches_no_physics(monkeypatch):
    launched, start = set(), launch.Launch.__init__
    monkeypatch.setattr(launch.Launch, "__init__", lambda self, k, *a: (launched.add(k.key), start(self, k, *a))[1])
    env = covey.make(Nim, 2, compile=False)
    env.reset()
    for _ in range(8):
        env.step(env.sample_actions())
    assert launched == {"finish", "compare_envs", "copy_envs"}


def test_what_needs_a_body_is_refused():
    world = covey.make(Mixed).world
    for use in (lambda: world["dispatcher"].pos, lambda: world.distance("robots", "dispatcher")):
        with pytest.raises(ValueError, match="'dispatcher' has no body"):
            use()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "needs a shape"),
        ({"action_space": Discrete(2), "mass": 2}, "leave out mass"),
        ({"action_space": Discrete(2), "pos": (1, 1), "radio": covey.Radio()}, "leave out radio, pos"),
    ],
)
def test_agents_with_no_shape_take_only_an_action_space(given, message):
    class Wrong(Nim):
        def build(self, world):
            world.add_agents("players", 2, **given)

    with pytest.raises(ValueError, match=message):
        covey.make(Wrong)


def test_turns_must_be_flags_for_each_agent():
    class Wrong(Nim):
        def acting(self, world):
            return world.steps % 2

    with pytest.raises(ValueError, match=r"Wrong.acting must give 'players' a bool tensor \[env, agent\]"):
        covey.make(Wrong)


def test_the_view_of_a_game_takes_in_what_it_draws():
    env = covey.make(Nim)
    env.reset()
    red, green, _ = env.render(size=128).astype(int).transpose(2, 0, 1)
    columns = (red - green > 50).any(0)
    assert (columns[1:] & ~columns[:-1]).sum() == 7


@pytest.mark.slow
def test_compiled_self_play_finds_the_winning_moves():
    policy = covey.train(Nim, steps=60_000, num_envs=100, compile=True, verbose=False)
    for left, take in {7: 1, 5: 2, 4: 1, 2: 2}.items():
        assert policy.act_single(torch.eye(8)[left], mask=[True, True]) == take - 1


def test_a_run_on_a_game_is_saved(tmp_path):
    covey.train(Nim, steps=200, num_envs=10, out=tmp_path / "run", verbose=False)
    assert covey.load(tmp_path / "run").act_single(torch.eye(8)[1], mask=[True, False]) == 0


def test_a_games_heuristic_plays_whether_or_not_discrete_actions_are_asked_for():
    class Solved(Nim):
        def heuristic(self, world):
            return (world.memory["left"] % 3 - 1).clamp_min(0)[:, None].expand(-1, 2)

    for env_args in ({}, {"continuous_actions": False}):
        assert covey.evaluate("heuristic", Solved, episodes=2, env_args=env_args).length_mean == 5


def test_a_link_range_needs_bodies():
    env = covey.make(Mixed)
    with pytest.raises(ValueError, match=r"link_range needs positions, but the agents of \['dispatcher'\]"):
        locate(env.reset())
