"""Observations far from zero keep their detail: in training, evaluation, acting, a saved run and an export."""

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces as gym

import covey
from covey.connectors import FrameStack
from covey.policy.facade import mapping_of
from tests.support.foreign import Plain

FAR = {
    "northing": (gym.Box(-np.inf, np.inf, (2,), np.float64), [5.7e6, 0], [0.1, 0]),
    "undeclared": (gym.Box(-np.inf, np.inf, (2,)), [5.7e6, 0], [0.1, 0]),
    "nanoseconds": (gym.Box(0, 2**62, (2,), np.int64), [1_700_000_000 * 10**9, 0], [1, 0]),
    "in a narrow range": (gym.Box(500, 500.001, (2,), np.float64), [500, 500], [1e-5, 0]),
}


class Lane(gymnasium.Env):
    """Say whether the position is a `step` beyond the `line`."""

    action_space = gym.Discrete(2)

    def __init__(self, kind="northing"):
        box, *both = FAR[kind]
        self.line, self.shift = np.array(both, np.result_type(box.dtype, np.int64))
        self.observation_space = gym.Dict(at=box, other=gym.Box(-1, 1, (1,), np.float64))

    def show(self, beyond):
        return {"at": self.line + beyond * self.shift, "other": np.zeros(1)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.beyond = int(self.np_random.integers(2))
        return self.show(self.beyond), {}

    def step(self, action):
        return self.show(0), float(action == self.beyond), True, False, {}


@pytest.mark.parametrize("kind", FAR)
def test_the_networks_get_the_difference(kind):
    policy, lane = covey.train(Lane, steps=8, num_envs=4, env_args={"kind": kind}, verbose=False), Lane(kind)
    obs = {key: torch.tensor(np.stack([lane.show(0)[key], lane.show(1)[key]])) for key in ("at", "other")}
    seen = mapping_of(policy).modules["agents"].centering(obs)["at"]
    assert seen.dtype == torch.float32
    assert (seen[1] - seen[0]).tolist() == pytest.approx(lane.shift.tolist(), rel=1e-5)
    assert covey.make(Lane, kind=kind).reset()["agents"].obs["other"].dtype == torch.float32


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "keywords"),
    [("northing", {"connectors": [FrameStack(2)]}), ("nanoseconds", {"algo": "dqn"})],
)
def test_every_way_of_acting_tells_them_apart(kind, keywords, tmp_path):
    options, lane = {"env_args": {"kind": kind}, "out": tmp_path / "run", "verbose": False} | keywords, Lane(kind)
    covey.train(Lane, steps=1000, num_envs=4, **options)
    covey.train(Lane, steps=3000, **options)
    policy = covey.load(tmp_path / "run")
    assert covey.evaluate(policy, Lane, env_args={"kind": kind}, episodes=20, deterministic=True).return_mean == 1
    covey.export(policy, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    for beyond in (0, 1):
        policy.reset()
        obs = lane.show(beyond)
        assert policy.act_single(obs) == beyond
        inputs = {"obs.at": obs["at"][None], "obs.other": np.zeros((1, 1), np.float32)}
        inputs |= {each.name: np.zeros((1, each.shape[1]), "f") for each in session.get_inputs()[2:]}
        assert session.run(["action"], inputs)[0].item() == beyond


def test_float32_values_and_near_ones_are_left_as_they_are():
    for box, obs in [(gym.Box(0, 1e9, (1,)), np.float32([5e6])), (gym.Box(0, 1e9, (1,), np.float64), np.ones(1))]:
        group = covey.make(Plain(observation_space=box, obs=obs)).groups["agents"]
        assert (group.observation_space.dtype, group.raw.origins) == (np.float32, ())


def test_the_far_items_of_a_set_are_refused():
    space = gym.Dict(seen=gym.Sequence(gym.Box(0, 1e7, (1,), np.float64)))
    covey.make(Plain(observation_space=space, obs={"seen": (np.ones(1),)}))
    with pytest.raises(ValueError, match="Subtract an origin"):
        covey.make(Plain(observation_space=space, obs={"seen": (np.full(1, 5.7e6),)}))


def test_a_recording_keeps_its_detail():
    obs = {"at": np.array([[5.7e6, 0], [5.7e6 + 0.1, 0]]), "other": np.zeros((2, 1))}
    clone = covey.imitate(Lane, [{"obs": obs, "action": [0, 1]}], steps=4000, verbose=False)
    assert [clone.act_single(Lane().show(beyond)) for beyond in (0, 1)] == [0, 1]


def test_a_connector_of_the_users_is_never_given_shifted_values():
    class Own(covey.Connector):
        def to_policy(self, flow):
            assert flow.obs["at"].min() >= 500

    options = {"steps": 8, "num_envs": 4, "connectors": [Own()], "verbose": False}
    covey.train(Lane, env_args={"kind": "in a narrow range"}, **options)
    with pytest.raises(ValueError, match=r"float32.*Subtract that in the env"):
        covey.train(Lane, **options)
