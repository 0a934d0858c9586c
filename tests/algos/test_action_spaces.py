"""Every algorithm, on action spaces that float32 and int64 do not hold as they are."""

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces as gym
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import covey
from covey.algos import ALGORITHMS
from covey.connectors import Previous, RescaleActions
from covey.core import spaces
from covey.util import nested
from tests.support.learners import unlearning
from tests.support.tasks import Strict, awkward_spaces

pytestmark = pytest.mark.filterwarnings("ignore:.*Casting input x")
OBS, MOST = np.zeros(1, np.float32), np.finfo(np.float32).max
CHOICES = {
    "bits": gym.Box(0, 1, (2,), np.bool_),
    "grid": gym.MultiDiscrete([[2, 3], [1, 2]], np.uint8, start=[[250, 0], [7, 1]]),
    "levels": gym.Box(np.int8([-128, 5]), np.int8([-126, 5]), dtype=np.int8),
    "pick": gym.Discrete(3, start=-1, dtype=np.int16),
}
NUMBERS = {
    "bytes": gym.Box(0, 255, (1,), np.uint8),
    "far": gym.Box(np.float64([1e9, 0.1]), np.float64([1e9 + 1, 0.1]), dtype=np.float64),
    "half": gym.Box(-0.1, 0.1, (1,), np.float16),
    "open": gym.Box(np.float32([5, -np.inf, -1e10, -MOST, 7]), np.float32([np.inf, -5, 1e10, MOST, 7])),
    "top": gym.Box(2**63 - 100, 2**63 - 1, (1,), np.int64),
}
MIXED = gym.Dict(CHOICES | NUMBERS)


def trained(space, algo, seen=None, reward=None, steps=48, **keywords):
    kind, options = ALGORITHMS[algo], {"rollout_steps": 4}
    if kind.replays:
        options |= {"warmup_steps": steps // 2, "minibatch_size": 8, "updates_per_step": 0.25, "buffer_size": 400}
    options |= {"sequence_length": 2, "imagined_steps": 2} if kind.models else {"hidden": (8,)}
    env = lambda: Strict(space, seen, reward)  # noqa: E731
    with unlearning():
        return covey.train(env, algo, steps=steps, num_envs=4, algo_args=options, verbose=False, **keywords)


def assert_ready_for_the_env(policy, space):
    for deterministic in (True, False):
        action = policy.act_single(OBS, deterministic=deterministic)
        assert space.contains(action)
        assert policy.log_prob(OBS, action).isfinite()
    assert space.contains(nested.apply(lambda x: x.numpy()[0, 0, ...], policy.act(OBS[None, None])))
    found = policy.inspect(OBS)
    assert all(part.isfinite().all() for part in nested.tensors((found.probs, found.mean, found.std)))


@settings(max_examples=40, phases=[Phase.generate])
@given(awkward_spaces, st.sampled_from(["ppo", "sac"]))
def test_any_action_space_is_trained_on_and_kept_to(space, algo):
    assert_ready_for_the_env(trained(space, algo, steps=32), space)


@pytest.mark.slow_after(4)
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_algorithm_explores_every_entry_near_where_it_matters(algo, tmp_path):
    seen, space = [], MIXED if ALGORITHMS[algo].continuous else gym.Dict(CHOICES)
    trained(space, algo, seen, steps=160, out=tmp_path)
    for half in (seen[:80], seen[80:]) if space is MIXED else (seen,):  # With replay, the first is the warm-up.
        taken = {key: np.stack([action[key] for action in half]) for key in space}
        assert [np.unique(column).tolist() for column in taken["levels"].T] == [[-128, -127, -126], [5]]
        assert np.unique(taken["grid"][:, 0, 0]).tolist() == [250, 251]
        if space is MIXED:
            assert min(len(np.unique(column)) for key in NUMBERS for column in taken[key].T[:1]) > 20
            assert np.abs(taken["open"]).max() < 30
            assert taken["open"][:, :4].std(0).min() > 0.3
            assert (np.abs(taken["open"][:, :2]) == 5).mean() < 0.3
    assert_ready_for_the_env(policy := covey.load(tmp_path), space)
    assert covey.evaluate(policy, lambda: Strict(space), episodes=2).episodes == 2


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("algo", "box", "best", "tolerance"),
    [
        ("ppo", gym.Box(5, np.inf), 7, 0.3),
        ("ppo", gym.Box(-1e10, 1e10), -1.5, 0.3),
        ("sac", gym.Box(np.float32([-MOST, 3]), np.float32([-5, 3])), -9, 0.5),
        ("dqn", gym.Box(-50, 50, dtype=np.int16), 17, 3),
    ],
)
def test_the_best_action_is_learned(algo, box, best, tolerance):
    options = {"rollout_steps": 2, "lr": 1e-3} if algo == "ppo" else {"warmup_steps": 500, "updates_per_step": 3}
    env = lambda: Strict(box, reward=lambda action: -abs(float(action[0]) - best))  # noqa: E731
    policy = covey.train(env, algo, steps=4000, num_envs=32, algo_args=options, verbose=False)
    assert policy.act_single(OBS)[0] == pytest.approx(best, abs=tolerance)


@pytest.mark.parametrize(
    ("algo", "box", "values", "spacing", "keywords"),
    [
        ("sac", gym.Box(5, np.inf), np.arange(5.005, 40, 0.01), 0.01, {}),
        ("sac", gym.Box(-1e10, 1e10), np.arange(-20, 20, 0.01), 0.01, {}),
        ("sac", gym.Box(1e9, 1e9 + 4, dtype=np.float64), 1e9 + np.arange(0.001, 4, 0.002), 0.002, {}),
        ("sac", gym.Box(0, 999, dtype=np.uint16), np.arange(1000), 1, {}),
        ("sac", gym.Box(0, 999, dtype=np.uint16), np.arange(1000), 1, {"connectors": [RescaleActions(0, 4)]}),
        ("ppo", gym.Box(3, 9, dtype=np.uint8), np.arange(3, 10), 1, {}),
    ],
)
def test_log_prob_adds_up_to_one_in_the_envs_units(algo, box, values, spacing, keywords):
    policy, actions = trained(box, algo, steps=8, **keywords), values.astype(box.dtype)[:, None, None]
    total = policy.log_prob(np.zeros(actions.shape), actions).exp().sum() * spacing
    assert total == pytest.approx(1, abs=0.01)


def test_inspect_gives_the_envs_units():
    found = trained(MIXED, "ppo", steps=4).inspect(OBS)
    assert found.mean["open"].tolist() == pytest.approx([6, -6, 0, 0, 7], abs=0.2)
    assert (found.mean["far"] - torch.tensor([1e9, 0], dtype=torch.float64)).tolist() == pytest.approx(
        [0.5, 0.1], abs=0.1
    )
    assert found.std["far"].tolist() == pytest.approx([0.3, 0], abs=0.02)
    assert found.std["bytes"].tolist() == pytest.approx([0.6 * 128], abs=3)
    assert (found.mean["levels"], [len(each) for each in found.probs["levels"]]) == (None, [3, 1])


def test_rescaled_actions_stay_inside_any_finite_range():
    wide = gym.Box(-np.finfo(np.float64).max, np.finfo(np.float64).max, dtype=np.float64)
    space = gym.Dict(
        {key: part for key, part in MIXED.items() if key != "open"} | {"a": gym.Box(-MOST, MOST), "b": wide}
    )
    assert_ready_for_the_env(trained(space, "ppo", connectors=[RescaleActions()]), space)


@pytest.mark.slow
def test_an_exported_policy_gives_members(tmp_path):
    policy = trained(MIXED, "sac", connectors=[Previous(reward=False)], steps=8)
    covey.export(policy, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    outputs = session.run(None, {part.name: np.zeros([1, *part.shape[1:]], "f") for part in session.get_inputs()})
    action, expected = spaces.nest(MIXED, [output[0] for output in outputs]), policy.act_single(OBS)
    assert MIXED.contains(action)
    for key, part in expected.items():
        np.testing.assert_allclose(action[key] - part if part.dtype != bool else action[key] ^ part, 0, atol=1e-3)


def test_dqn_says_when_a_box_of_integers_is_too_wide():
    with pytest.raises(ValueError, match="at most 1,024 values"):
        trained(gym.Box(0, 5000, dtype=np.int32), "dqn")


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_it_still_compiles(algo):
    trained(gym.Dict({key: MIXED[key] for key in ("far", "levels", "open")}), algo, compile=True)
