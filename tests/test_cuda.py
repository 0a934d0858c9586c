"""On an NVIDIA GPU, against the CPU. They are skipped where there is none."""

import runpy
from pathlib import Path

import onnxruntime
import pytest
import torch

import covey
from covey import connectors
from covey.algos import ALGORITHMS
from covey.api.env_resolution import resolve_env
from covey.api.together import train_together
from covey.api.train_options import TrainOptions
from covey.core.step import moved
from covey.fused import launching
from covey.fused.perceptron import perceptron
from covey.policy.facade import mapping_of
from covey.scenarios import BUILT_IN
from covey.training.trainer import Trainer
from covey.util import nested
from tests.fused import test_members, test_perceptron
from tests.sim.test_gradients import CASES, outcome
from tests.support.envs import Counter, Gift, Recall
from tests.support.learners import SMALL, SMALL_DREAMS, Jackpot, trained
from tests.support.runs import assert_same_run
from tests.support.stepping import GAMES, assert_steps_alike, compiled_and_eager
from tests.training.test_round import CASES as CASES_OF_ROUNDS
from tests.training.test_round import FAULTS, contents, counts_of
from tests.training.test_round import train as train_rounds

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

CPU = torch.device("cpu")
BUSY = {"continuous_actions": False, "shield": True, "walls": True, "neighbors": 2, "min_agents": 2}
CROWD = {"n_agents": 100, "world_spawning_x": 5, "world_spawning_y": 5, "neighbors": 4}
EXAMPLES = Path(__file__).parents[1] / "examples"
QUICK = {"num_envs": 10, "device": "cuda", "verbose": False}


def example(file, name):
    return runpy.run_path(str(EXAMPLES / file))[name]


def small(name):
    kind = ALGORITHMS[name]
    return SMALL_DREAMS if kind.models else SMALL if kind.replays else {"rollout_steps": 4}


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


@pytest.mark.parametrize(("name", "options"), [("navigation", BUSY), ("balance", {}), ("warehouse", {})])
def test_a_compiled_step_is_like_an_eager_one(name, options):
    assert_steps_alike(*compiled_and_eager(name, 200, device="cuda", max_steps=3, **options), 7, 2e-3, 0.97)


@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in (*BUILT_IN, *GAMES)), ("navigation", BUSY), ("navigation", CROWD)]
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


@pytest.mark.parametrize("case", CASES)
def test_gradients_of_contacts_joints_sensors_masses_and_sizes_are_those_of_the_cpu(case):
    def gradient(device):
        point = [0.1, -0.2, 0.15, 0.05, 0.2, 0.3, 0.1, 0.4, 0.2, 0.3, -0.1, 0.2]
        inputs = torch.tensor([point], device=device, requires_grad=True)
        outcome(case, inputs, device=device, differentiable=True).sum().backward()
        return inputs.grad.cpu()

    torch.testing.assert_close(gradient("cuda"), gradient("cpu"), atol=1e-3, rtol=1e-2)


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


@pytest.mark.parametrize("memory", ["lstm", "gru"])
def test_a_memory_task_is_solved(memory):
    algo = covey.PPO(memory=memory, memory_units=16, hidden=(16,), rollout_steps=14, lr=0.01)
    assert covey.evaluate(covey.train(Recall, algo, steps=6000, **QUICK), Recall).return_mean == 1


def test_dreamer_learns():
    chosen = {"sequence_length": 8, "minibatch_size": 128, "imagined_steps": 8, "imagined_starts": 64}
    chosen |= {"warmup_steps": 2000, "updates_per_step": 3}
    policy, *_ = trained(Jackpot, "dreamer", 3000, algo_args=chosen, device="cuda")
    assert covey.evaluate(policy, Jackpot, episodes=1).return_mean == 20


def assert_inspects_alike_on_the_cpu(policy, run, step, group=None, **load):
    ours = policy.inspect(step, group=group)
    theirs = covey.load(run, **load).inspect(step, group=group)
    torch.testing.assert_close(vars(ours), vars(theirs), atol=1e-3, rtol=1e-3, check_device=False)
    return ours


@pytest.mark.parametrize("algo", ["qmix", "vdn", "mappo", "masac"])
def test_one_learner_spans_groups(algo, tmp_path):
    options = {"continuous_actions": False}
    policy = covey.train(
        "simple_speaker_listener", algo, steps=300, env_args=options, algo_args=small(algo), out=tmp_path, **QUICK
    )
    step = covey.make("simple_speaker_listener", 3, device="cuda", **options).reset()
    for group in step:
        assert assert_inspects_alike_on_the_cpu(policy, tmp_path, step, group).value.isfinite().all()


@pytest.mark.parametrize("algo", ["ppo", "mappo", "qmix", "masac"])
def test_a_team_encoder(algo, tmp_path):
    encoder, options = example("attention_critic.py", "Attention"), {"continuous_actions": False, "min_agents": 2}
    settings = {"env_args": options, "algo_args": small(algo), "team_encoder": encoder}
    policy = covey.train("navigation", algo, steps=300, out=tmp_path, **settings, **QUICK)
    step = covey.make("navigation", 3, device="cuda", **options).reset()
    assert_inspects_alike_on_the_cpu(policy, tmp_path, step, code={"Attention": encoder})


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_inspect_gives_what_it_does_on_the_cpu(algo, tmp_path):
    covey.train(Counter, algo, steps=200, algo_args=small(algo), out=tmp_path, **QUICK)
    policy = covey.load(tmp_path, device="cuda")
    found = assert_inspects_alike_on_the_cpu(policy, tmp_path, covey.make(Counter, 3, device="cuda").reset())
    assert found.probs.is_cuda
    assert policy.inspect([1.0], [0, 1, 0, 1]).probs.argmax() == policy.act_single([1.0], [0, 1, 0, 1])


@pytest.mark.parametrize(("file", "name"), [("awr.py", "AWR"), ("smooth_actions.py", "Smooth")])
def test_an_example_learns_and_exports(file, name, tmp_path):
    task = {"env_args": {"shared_rew": False, "n_agents": 2}, "device": "cuda", "verbose": False}
    policy = covey.train("navigation", example(file, name), steps=80_000, **task)
    assert covey.evaluate(policy, episodes=100).success_rate > 0.7
    covey.export(policy, tmp_path / "policy.onnx")
    obs = torch.randn(5, 1, 18)
    (action,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, {"obs": obs[:, 0].numpy()})
    torch.testing.assert_close(torch.from_numpy(action), policy.act(obs)[:, 0].cpu(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("algo", ["mappo", "qmix", "masac", "dreamer"])
def test_with_deterministic_kernels_a_resumed_run_is_the_whole_one(algo, tmp_path):
    def train(out, **keywords):
        settings = {"env_args": BUSY, "algo_args": small(algo), "deterministic_kernels": True}
        covey.train("navigation", algo, steps=240, out=tmp_path / out, **settings, **QUICK, **keywords)

    train("whole")
    train("parts", callbacks=[lambda row, _: row["steps"] > 120])
    train("parts")
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize("case", CASES_OF_ROUNDS)
def test_a_round_is_captured_whole_and_reads_twice(case):
    env, algo, keywords = CASES_OF_ROUNDS[case]
    keywords = keywords | {"env_args": keywords["env_args"] | {"device": "cuda"}}
    assert train_rounds("kernels", env, algo, **keywords).compilation.uncaptured.reasons == {}
    assert [each.reads for each in counts_of("kernels", env, algo, **keywords)] == [2, 2, 2]


def test_a_captured_run_is_like_one_in_python(tmp_path):
    for how in ("eager", "kernels"):
        options = {"max_steps": 7, "device": "cuda"}
        train_rounds(how, "navigation", "mappo", env_args=options, out=tmp_path / how, deterministic_kernels=True)
    torch.testing.assert_close(contents(tmp_path / "kernels"), contents(tmp_path / "eager"), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("fault", ["obs", "reward", "state"])
def test_a_fault_in_a_graph_raises_its_error(fault):
    make, _, message = FAULTS[fault]
    with pytest.raises(ValueError, match=message.partition(r" at \[")[0].removeprefix("env 2: ")):
        train_rounds("kernels", make(), "ppo", env_args={"max_steps": 1000, "device": "cuda"})


@pytest.fixture
def verdicts(monkeypatch):
    """Of the kernels that a test tries."""
    if (gpu := launching.gpu_of(torch.device("cuda", 0))) is None or gpu.capability < (8, 0):
        pytest.skip("needs Triton, and a GPU with TF32")
    monkeypatch.setattr(launching, "verdicts", {})
    return launching.verdicts


@pytest.mark.parametrize(("precision", "tolerance"), [("highest", 1e-4), ("high", 2e-2)])
@pytest.mark.parametrize("members", [(), (3, 2)])
@pytest.mark.parametrize("widths", [[18, 64, 64, 5], [50, 128, 128, 1], [300, 33, 7, 20, 200]])
def test_the_fused_perceptron_is_right_and_repeats(verdicts, widths, members, precision, tolerance):
    with torch.device("cuda"):
        x = torch.randn(*members, 30_001, widths[0], requires_grad=True)
        layers = test_perceptron.layers_of(widths, "tanh", members)
    torch.set_float32_matmul_precision(precision)
    try:
        with launching.allowed():
            found, again = (test_perceptron.outcome(perceptron, x, layers) for _ in range(2))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert {*verdicts.values()} == {None}
    launching.require_close(found, test_perceptron.outcome(test_perceptron.by_formula, x, layers), tolerance)
    assert all(map(torch.equal, found, again))


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("algo", ["mappo", "qmix", "masac"])
def test_a_captured_round_uses_every_kernel_that_it_tries_and_an_eager_one_none(verdicts, algo, share):
    options = {"env_args": BUSY | {"device": "cuda"}, "algo_args": {"hidden": (64, 64), "share_weights": share}}
    train_rounds("eager", "navigation", algo, **options)
    assert not verdicts
    assert train_rounds("kernels", "navigation", algo, **options).compilation.uncaptured.reasons == {}
    assert {*verdicts.values()} == {None}


@pytest.mark.parametrize("case", test_members.CASES)
def test_neither_the_launches_of_a_batch_nor_a_members_result_depend_on_the_others(verdicts, case, monkeypatch):
    monkeypatch.delenv("COVEY_COMPILE")
    (few, weights), (more, expected) = (test_members.last_round(case, x, device="cuda") for x in ([0, 2], [1, 0, 2]))
    assert few == more
    assert {*verdicts.values()} == {None}
    torch.testing.assert_close(weights, expected, atol=2e-3, rtol=1e-2)


@pytest.mark.parametrize("triton", [True, False])
@pytest.mark.parametrize(("algo", "settings"), [("ppo", {}), ("qmix", {"warmup_steps": 2000})])
def test_a_batch_learns_resumes_and_opens_on_the_cpu(algo, settings, triton, tmp_path, monkeypatch):
    def train(**keywords):
        keywords |= {"algo": algo, "algo_args": settings, "steps": 200_000, "device": "cuda", "verbose": False}
        runs = [TrainOptions(seed=seed, out=tmp_path / f"{seed}", **keywords) for seed in range(4)]
        assert [(each.together, each.reason) for each in train_together(env, runs, 4)] == [(4, None)] * 4
        return [covey.evaluate(covey.load(each.out), episodes=200).return_mean for each in runs]

    monkeypatch.delenv("COVEY_COMPILE")
    if not triton:
        monkeypatch.setattr(launching, "gpu_of", {}.get)
    env = resolve_env("mpe/simple_spread")
    early, late = train(callbacks=[lambda *_: True]), train()
    assert len({*late}) == 4
    assert sum(late) > sum(early)


def test_a_batch_that_fills_the_gpu_is_halved(monkeypatch):
    def greedy(trainer, intervals):
        """Each member takes a third of what was free."""
        if not trainer.steps:
            trainer.ballast = torch.empty(free // 3, dtype=torch.uint8, device="cuda")
        advance(trainer, intervals)

    monkeypatch.delenv("COVEY_COMPILE")
    free, advance = torch.cuda.mem_get_info()[0], Trainer.advance
    monkeypatch.setattr(Trainer, "advance", greedy)
    endings = test_members.endings_of("mappo", range(4), device="cuda")
    assert [(each.together, each.reason) for each in endings] == [(2, None)] * 4


def test_navigation_is_learned():
    assert covey.evaluate(covey.train("navigation", device="cuda", verbose=False), episodes=500).success_rate > 0.9
