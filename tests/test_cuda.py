"""On an NVIDIA GPU, against the CPU. They are skipped where there is none."""

import pytest
import torch

import covey
from covey import connectors
from covey.algos import ALGORITHMS
from covey.core import nested
from covey.core.step import moved
from covey.policy.facade import mapping_of
from covey.scenarios import BUILT_IN
from tests.support.envs import Counter, Gift

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

CPU = torch.device("cpu")
BUSY = {"continuous_actions": False, "shield": True, "walls": True, "neighbors": 2, "min_agents": 2}
CROWD = {"n_agents": 100, "world_spawning_x": 5, "world_spawning_y": 5, "neighbors": 4}


def share_alike(ours, theirs):
    """Of the envs. The devices round differently, which now and then decides a contact or a ray."""
    same = [
        torch.isclose(a.float(), b.float(), atol=2e-3, rtol=2e-3).flatten(1).all(1)
        for name in ours
        for a, b in zip(
            *(nested.tensors((s[name].obs, s[name].mask, s[name].reward)) for s in (ours, theirs)), strict=True
        )
    ]
    return torch.stack([*same, ours.done == theirs.done]).all(0).float().mean()


@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in BUILT_IN), ("navigation", BUSY), ("navigation", CROWD)]
)
def test_a_scenario_plays_the_same_episodes(name, options):
    here, there = (covey.make(name, 200, device=device, max_steps=3, **options) for device in ("cpu", "cuda"))
    assert share_alike(here.reset(), moved(there.reset(), CPU)) >= 0.97
    for _ in range(7):
        actions = here.sample_actions()
        there.restore(here.snapshot())  # Stiff joints are chaotic, so each step starts from the same state.
        assert share_alike(here.step(actions), moved(there.step(actions), CPU)) >= 0.9
    there.step(there.sample_actions())
    assert there.render(size=64).std() > 0


@pytest.mark.parametrize("name", ["navigation", "balance"])
def test_gradients_are_those_of_the_cpu(name):
    def gradient(device):
        env = covey.make(name, 16, device=device, differentiable=True)
        shape = env.reset()["agents"].reward.shape
        forces = torch.full((4, *shape, 2), 0.4, device=device, requires_grad=True)
        sum(env.step(force)["agents"].obs.sum() for force in forces).backward()
        return forces.grad.cpu()

    expected = gradient("cpu")
    assert expected.abs().max() > 0.01
    torch.testing.assert_close(gradient("cuda"), expected, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("algo", ALGORITHMS)
@pytest.mark.parametrize("env", ["navigation", "warehouse", Counter])
def test_a_run_trains_resumes_and_opens_on_the_cpu(env, algo, tmp_path):
    def train(steps):
        options = {"env_args": BUSY} if env == "navigation" else {}
        return covey.train(env, algo, steps=steps, num_envs=16, device="cuda", out=tmp_path, verbose=False, **options)

    train(1200)
    policy, copy = train(1300), covey.load(tmp_path)
    assert covey.evaluate(policy, None if isinstance(env, str) else env, episodes=4).illegal_actions == 0
    ours, theirs = (mapping_of(each).weights() for each in (policy, copy))
    torch.testing.assert_close(ours, theirs, check_device=False)


@pytest.mark.parametrize("algo", [covey.PPO(memory="lstm"), covey.DQN(warmup_steps=100)])
def test_memory_turns_and_connectors(algo):
    pieces = [connectors.Previous(), connectors.Flatten(), connectors.FrameStack(2), connectors.NormalizeRewards()]
    policy = covey.train(Gift, algo, steps=400, num_envs=4, connectors=pieces, device="cuda", verbose=False)
    assert covey.evaluate(policy, Gift, episodes=4).episodes == 4


def test_navigation_is_learned():
    assert covey.evaluate(covey.train("navigation", device="cuda", verbose=False), episodes=500).success_rate > 0.9
