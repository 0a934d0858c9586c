import functools
import pickle

import gymnasium
import numpy as np
import pytest

import covey
from covey.api.env_resolution import resolve_env


class Paying(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, pay=1.0):
        self.pay = pay

    def reset(self, seed=None, options=None):
        return np.zeros(1, "f"), {}

    def step(self, action):
        return np.zeros(1, "f"), self.pay, True, False, {}


@pytest.mark.parametrize(
    ("trained", "scored", "expected"),
    [
        ("gym:Wage-v0", Paying, 3),
        (Paying, "gym:Wage-v0", 3),
        ("gym:Wage-v0", "gym:Wage", 3),
        (functools.partial(Paying, 3.0), Paying, 3),
        ("gym:Wage-v0", "gym:Other-v0", 1),
    ],
)
def test_a_run_keeps_its_options_however_its_env_is_named(trained, scored, expected, tmp_path, monkeypatch):
    for name in ("Wage-v0", "Other-v0"):
        monkeypatch.setitem(gymnasium.registry, name, gymnasium.envs.registration.EnvSpec(name, Paying))
    env_args = None if isinstance(trained, functools.partial) else {"pay": 3.0}
    covey.train(trained, steps=64, num_envs=4, env_args=env_args, out=tmp_path, verbose=False)
    assert covey.evaluate(tmp_path, scored, episodes=2).return_mean == expected


def test_an_object_that_is_named_by_its_place_is_copied_for_evaluation(tmp_path):
    (file := tmp_path / "game.py").write_text("import gymnasium\nenv = gymnasium.make('CartPole-v1')")
    with covey.make(f"{file}:env") as made:
        first = resolve_env(made).origin
        second = resolve_env(made).independent()
    assert second.target.unwrapped is not first.target.unwrapped
    assert second.target.spec.id == "CartPole-v1"


def test_a_record_takes_its_keywords_and_its_gymnasium_id_to_another_process(monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Wage-v0", gymnasium.envs.registration.EnvSpec("Wage-v0", Paying))
    sent = pickle.dumps(resolve_env("gym:Wage-v0", {"pay": 3.0}))
    del gymnasium.registry["Wage-v0"]
    with covey.make(pickle.loads(sent)) as made:
        made.reset()
        assert [frame.reward.item() for frame in made.step(made.sample_actions()).values()] == [3.0]
