"""A researcher's own loss, encoders and algorithm get resuming, loading and export like the built-in ones."""

import ast
import json
import runpy
from dataclasses import dataclass
from pathlib import Path

import gymnasium.spaces as gym
import numpy as np
import onnxruntime
import pytest
import torch

import covey
from covey.algos import ALGORITHMS
from covey.cli.main import main
from covey.policy.facade import mapping_of
from tests.support.envs import Bandit, Counter, Gift
from tests.support.learners import SMALL, SMALL_DREAMS
from tests.support.runs import assert_same_run, rows
from tests.support.tasks import robots
from tests.support.worlds import scenario

EXAMPLES = Path(__file__).parents[2] / "examples"
QUICK = {"num_envs": 10, "verbose": False}


def example(file, name):
    return runpy.run_path(str(EXAMPLES / file))[name]


def small(name):
    kind = ALGORITHMS[name]
    return SMALL_DREAMS if kind.models else SMALL if kind.replays else {"rollout_steps": 4}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "name"), [("smooth_actions.py", "Smooth"), ("attention_critic.py", "Attention"), ("awr.py", "AWR")]
)
def test_an_example_is_short_and_public_and_learns_resumes_loads_and_exports(file, name, tmp_path):
    source = (EXAMPLES / file).read_text()
    imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert {getattr(node, "module", None) or node.names[0].name for node in imports} <= {
        "covey",
        "torch",
        "dataclasses",
    }
    assert len(source.splitlines()) < 60
    assert "._" not in source.replace("__init__", "")

    own = example(file, name)
    method = {"algo": "mappo", "critic_encoder": own} if name == "Attention" else {"algo": own}

    def train(out, steps, **keywords):
        task = {"env_args": {"shared_rew": False, "n_agents": 2}, "verbose": False}
        return covey.train("navigation", steps=steps, out=tmp_path / out, **method, **task, **keywords)

    train("whole", 2000, num_envs=20)
    train("parts", 2000, num_envs=20, callbacks=[lambda row, _: True])
    train("parts", None)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")

    train("long", 80_000)
    with pytest.raises(ValueError, match=rf"code=\{{'{name}': {name}\}}"):
        covey.load(tmp_path / "long")
    policy = covey.load(tmp_path / "long", code={name: own})
    assert covey.evaluate(policy, episodes=100).success_rate > 0.7  # Random play never succeeds.
    covey.export(policy, tmp_path / "policy.onnx")
    obs = torch.randn(5, 1, 18)
    (action,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, {"obs": obs[:, 0].numpy()})
    np.testing.assert_allclose(action, policy.act(obs)[:, 0], atol=1e-5)


@pytest.mark.slow_after(9)
@pytest.mark.parametrize("name", ALGORITHMS)
def test_an_extra_term_is_descended_and_logged_in_every_family(name):
    """Action 1 pays 0.1, but the term pushes towards action 0."""

    @dataclass(frozen=True, kw_only=True)
    class Biased(ALGORITHMS[name]):
        beta: float = 0.0

        def loss(self, nets, batch):
            if name in ("dqn", "vdn", "qmix", "pqn"):
                bias = (nets.actor(batch).of([torch.zeros_like(batch.action[0])]) - 1).square()
            elif name == "dreamer":
                bias = nets.actor.policy(batch.model_state, None).probs()[0][:, 1].view_as(batch.valid)
            else:
                bias = nets.actor(batch).probs()[0][..., 1]
            return super().loss(nets, batch) | {"bias": self.beta * bias}

    env, seen = Bandit(gym.Discrete(2), pay=lambda obs, action: 0.1 * action), []
    keywords = {
        "steps": 700 if name.endswith(("td3", "dreamer")) else 400,  # Their actors learn more slowly.
        "algo_args": small(name) | {"beta": 100, "normalize_obs": False, "lr": 0.03},
        "callbacks": [lambda row, _: seen.append(row)],
    }
    if name == "pqn":  # The term's 1 is far beyond the scale of the returns.
        keywords["algo_args"] |= {"normalize_values": False}
    policy = covey.train(env, Biased, **keywords, **QUICK)
    assert policy.inspect(np.float32([0.5])).probs[0] > 0.8
    biases = [row["agents/bias"] for row in seen if "agents/bias" in row]
    assert biases[-1] < biases[0] / 2


def test_only_the_same_class_resumes_a_run_and_one_that_changes_only_defaults_needs_no_code(tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class Tuned(covey.MAPPO):
        lr: float = 1e-4

    covey.train("navigation", Tuned, steps=20, out=tmp_path, **QUICK)
    algorithm = mapping_of(covey.load(tmp_path)).config.algo
    assert (algorithm.lr, algorithm.gamma) == (1e-4, 0.955)  # The preset gives way to the class's own default.
    for other, message in ((covey.MAPPO(), "own_algo"), ("mappo", "own_algo"), (None, "name it again: algo=Tuned")):
        with pytest.raises(ValueError, match=message):
            covey.train("navigation", other, steps=40, out=tmp_path, **QUICK)


def test_an_algorithm_in_a_file_works_from_the_command_line_and_on_workers(tmp_path, capsys):
    place, run = f"{EXAMPLES.as_posix()}/smooth_actions.py:Smooth", str(tmp_path / "run")
    words = [
        "train",
        "navigation",
        "--algo",
        place,
        "--steps",
        "500",
        "--episodes",
        "2",
        "--out",
        run,
        "--workers",
        "2",
    ]
    assert main([*words, "--algo-args", "beta=0.5", "--lr", "0:1e-3,1k:0"]) == 0
    assert json.loads((tmp_path / "run" / "config.json").read_text())["policies"]["agents"]["algo"]["beta"] == 0.5
    assert f"--code Smooth={place}" in capsys.readouterr().out
    assert main(["eval", run]) == 2
    assert f"--code Smooth={place}" in capsys.readouterr().err
    assert main(["eval", run, "--episodes", "2", "--code", f"Smooth={place}"]) == 0
    assert main(["plot", run, "--metric", "agents/smoothness_loss", "--out", str(tmp_path / "a.png")]) == 0
    assert main(["list", place]) == 0
    assert "weight of that penalty" in capsys.readouterr().out


def test_a_run_resumes_from_a_moved_file_but_not_with_another_modules_class(tmp_path):
    for place in ("a/smooth_actions.py", "b/smooth_actions.py", "b/other.py"):
        (tmp_path / place).parent.mkdir(exist_ok=True)
        (tmp_path / place).write_text((EXAMPLES / "smooth_actions.py").read_text())

    def train(place, steps):
        covey.train("simple", f"{tmp_path / place}:Smooth", steps=steps, out=tmp_path / "run", **QUICK)

    train("a/smooth_actions.py", 10)
    train("b/smooth_actions.py", 20)
    with pytest.raises(ValueError, match="'smooth_actions:Smooth' there but 'other:Smooth' here"):
        train("b/other.py", 30)
    with pytest.raises(ValueError, match=r"^what was given as Smooth cannot take the run's settings: .*'beta'"):
        covey.load(tmp_path / "run", code={"Smooth": covey.MAPPO})


def test_an_option_that_is_not_data_is_asked_for_as_an_object_and_a_new_option_strands_no_run(tmp_path):
    def make(**fields):
        namespace = {"__annotations__": dict.fromkeys(fields, object), **fields}
        return dataclass(frozen=True, kw_only=True)(type("Mine", (covey.PPO,), namespace))

    mine = make(shape=None)(shape=abs)
    covey.train(Counter, mine, steps=20, out=tmp_path, **QUICK)
    with pytest.raises(ValueError, match="'Mine': <the object>"):
        covey.load(tmp_path, code={"Mine": type(mine)})
    assert mapping_of(covey.load(tmp_path, code={"Mine": mine})).config.algo.shape is abs
    covey.train(Counter, make(shape=None, newer=1)(shape=abs), steps=40, out=tmp_path, **QUICK)
    assert rows(tmp_path)[-1]["steps"] == 40


def test_a_subclass_that_forgot_to_be_a_dataclass_is_refused():
    class Forgetful(covey.PPO):
        lr: float = 1e-4

    with pytest.raises(ValueError, match="Forgetful sets lr, but that has no effect without @dataclass"):
        covey.train(Counter, Forgetful(), steps=10, **QUICK)


class Swap(torch.nn.Module):
    """Each agent gets the sum of what the other living ones see."""

    def forward(self, obs, alive):
        seen = obs * alive[..., None]
        return seen.sum(1, keepdim=True) - seen


def secret():
    """Each of two robots is paid for pushing in a direction that only the other sees."""
    return scenario(
        robots(2),
        reset=lambda w: setattr(w["agents"], "angle", (w.uniform(2) - 0.5).sign()),
        observe=lambda w: w["agents"].angle.flip(1)[..., None],
        reward=lambda w: w["agents"].force[..., 0].sign() * w["agents"].angle,
        terminated=lambda w: w.steps >= 1,
    )


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", ["ppo", "mappo", "dqn", "qmix", "sac", "masac"])
def test_a_team_encoder_solves_what_no_agent_can_alone(name):
    def score(**keywords):
        choices = {"continuous_actions": False}
        policy = covey.train(secret(), name, steps=3000, algo_args=small(name), env_args=choices, **keywords, **QUICK)
        return covey.evaluate(policy, secret(), episodes=400).return_mean

    assert score(team_encoder=Swap) == 1
    assert name not in ("ppo", "dqn") or abs(score()) < 0.2


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_a_critic_encoder_informs_the_critic_but_not_the_actor(name):
    task = scenario(
        robots(2),
        reset=lambda w: setattr(w["agents"], "angle", w.uniform(2)),
        observe=lambda w: w["agents"].angle.flip(1)[..., None],
        reward=lambda w: w["agents"].angle,
        terminated=lambda w: w.steps >= 1,
    )
    policy = covey.train(task, name, steps=4000, algo_args=small(name), critic_encoder=Swap, **QUICK)
    step = covey.make(task, 50).reset()
    assert (policy.inspect(step).value - step["agents"].obs[..., 0].flip(1)).abs().mean() < 0.05
    assert policy.inspect(step["agents"].obs).value is None
    assert policy.act_single(np.float32([0.5])).shape == (2,)


def test_a_team_policy_exports_whole_and_heeds_who_is_alive(tmp_path):
    class Mix(torch.nn.Module):
        def __init__(self, space):
            super().__init__()
            self.layer = torch.nn.Linear(space.shape[0], 8)

        def forward(self, obs, alive, links):
            return self.layer(obs) + links.float() @ self.layer(obs).tanh()

    settings, options = {"memory": "gru", "share_weights": False}, {"min_agents": 1, "max_steps": 4}
    covey.train(
        "navigation",
        "ppo",
        steps=100,
        team_encoder=Mix,
        algo_args=settings,
        env_args=options,
        out=tmp_path / "run",
        **QUICK,
    )
    policy = covey.load(tmp_path / "run", code={"Mix": Mix})
    covey.export(policy, tmp_path / "team.onnx")
    session, env = onnxruntime.InferenceSession(tmp_path / "team.onnx"), covey.make("navigation", 7, **options)
    step, memory = env.reset(), np.zeros((7, 4, 65), np.float32)
    for _ in range(3):
        frame, actions = step["agents"], policy(step)
        action, memory = session.run(None, {"obs": frame.obs.numpy(), "alive": frame.alive.numpy(), "memory": memory})
        np.testing.assert_allclose(action[frame.alive], actions["agents"][frame.alive], atol=1e-5)
        step = env.step(actions)
    assert not frame.alive.all()
    some, everyone = (policy.inspect(frame.obs, alive=alive).mean for alive in (frame.alive, None))
    assert torch.equal((some != everyone).any(-1).any(-1), ~frame.alive.all(1))
    for alone in (lambda: policy.act_single(frame.obs[0, 0]), lambda: policy.act(frame.obs[:, :1], group="agents_0")):
        with pytest.raises(ValueError, match="one agent cannot act alone"):
            alone()


class Flat(torch.nn.Module):
    def forward(self, obs, alive):
        return obs.flatten(1)


class Ones(torch.nn.Module):
    def forward(self, obs, alive):
        return alive[..., None].float()


@pytest.mark.parametrize(
    ("env", "keywords", "message"),
    [
        (Gift, {"team_encoder": Ones}, "a team_encoder needs agents that act at once"),
        (Gift, {"critic_encoder": Ones, "algo": "sac"}, "a critic_encoder needs agents that act at once"),
        (Counter, {"team_encoder": Swap, "algo": "dreamer"}, "Dreamer has no network that could take a team_encoder"),
        (Counter, {"critic_encoder": Swap, "algo": "dqn"}, "DQN has no network that could take a critic_encoder"),
        (Counter, {"team_encoder": Flat}, r"Flat must give \[batch, agent, feature\]"),
        (Counter, {"critic_encoder": torch.nn.Linear(1, 2)}, r"must take \(obs, alive\)"),
        (Counter, {"team_encoder": Swap, "encoder": torch.nn.Linear(1, 2)}, "give only one"),
        (Counter, {"algo": type("Empty", (covey.Algorithm,), {})}, "must define loss"),
        (Counter, {"algo": Swap}, "algo must be a subclass"),
    ],
)
def test_what_cannot_work_is_refused(env, keywords, message):
    with pytest.raises(ValueError, match=message):
        covey.train(env, steps=100, **keywords, **QUICK)
