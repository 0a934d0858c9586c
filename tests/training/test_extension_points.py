"""A mixer of one's own, an actor whose agents choose in turn, and the examples that are built on covey's hooks."""

import ast
import itertools
import runpy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces as gym
from hypothesis import given, settings
from hypothesis import strategies as st

import covey
from covey.core.heads import Heads
from covey.data.batch import Batch
from covey.nn.mixers import ChosenValues
from covey.nn.q_values import QValues
from covey.nn.task import Task
from tests.support.games import Nim
from tests.support.learners import trained
from tests.support.matrix_games import EXPLORING, LEAST_MONOTONIC_LOSS, Distinct, Penalty, with_final_loss
from tests.support.runs import assert_same_run

EXAMPLES = Path(__file__).parents[2] / "examples"
QPLEX, MAT, LAGRANGIAN = (runpy.run_path(str(EXAMPLES / f"{name}.py")) for name in ("qplex", "mat", "lagrangian_mappo"))


@pytest.mark.parametrize("module", [QPLEX, MAT, LAGRANGIAN], ids=lambda module: Path(module["__file__"]).name)
def test_an_example_is_short_and_uses_public_names_alone(module):
    source = Path(module["__file__"]).read_text()
    nodes = list(ast.walk(ast.parse(source)))
    imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    attributes = [(ast.unparse(node.value), node.attr) for node in nodes if isinstance(node, ast.Attribute)]
    assert {getattr(n, "module", None) or n.names[0].name for n in imports} <= {"covey", "torch", "dataclasses"}
    assert {name for owner, name in attributes if owner == "covey"} <= {*covey.__all__, "nn"}
    assert {name for owner, name in attributes if owner == "covey.nn"} <= {*covey.nn.__all__}
    assert {name for _, name in attributes if name.startswith("_")} <= {"__init__"}
    assert len(source.splitlines()) < 60


def task_of(action_space, agents):
    return Task(
        observation_space=gym.Box(-1, 1, (2,)), heads=Heads(action_space, {}), agents=agents, device=torch.device("cpu")
    )


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.integers(0, 10**6))
def test_in_qplex_the_agents_best_legal_actions_are_the_best_joint_one(seed):
    torch.manual_seed(seed)
    task, joint = task_of(gym.Discrete(3), 3), torch.tensor([*itertools.product(range(3), repeat=3)])
    mixer = QPLEX["DuplexDueling"](type("Nets", (), {"tasks": [task], "teams": torch.ones(3, 1)}), 8, 2)
    table, mask = torch.randn(3, 3).expand(27, 3, 3), (torch.arange(3) != torch.randint(3, (3, 1))).expand(27, 3, 3)
    batch = Batch(obs=torch.randn(3, 2).expand(27, 3, 2), mask=mask, alive=torch.ones(27, 3).bool(), state=None)
    batch, values = batch.replace(parts=[batch]), QValues(task.heads, [table])
    mixed = mixer(ChosenValues(batch, [(task, values, [joint])]), batch)[:, 0]
    legal = mask.gather(-1, joint[..., None]).all(1)[:, 0]
    assert torch.equal(joint[mixed.where(legal, -torch.inf).argmax()], values.best(mask)[0][0])


@pytest.mark.slow
def test_compiled_qplex_represents_a_game_that_qmix_cannot():
    """One exact fit shows that. About one run in three stays in a local optimum, with the agents' values tied."""
    keywords = {"steps": 10_000, "num_envs": 10, "algo_args": EXPLORING, "compile": True, "verbose": False}
    runs = (with_final_loss(QPLEX["QPLEX"], seed=seed, **keywords) for seed in range(8))
    qplex = next((policy for policy, loss in runs if loss < LEAST_MONOTONIC_LOSS / 10), None)
    _, monotonic = with_final_loss("qmix", **keywords)
    assert qplex is not None
    assert covey.evaluate(qplex, Penalty, deterministic=True, episodes=4).return_mean == 8
    assert monotonic > 0.8 * LEAST_MONOTONIC_LOSS  # It is a mean over a few minibatches.
    assert qplex.inspect(covey.make(Penalty, 1).reset()).value[0].tolist() == pytest.approx([8, 8], abs=1)


@pytest.mark.parametrize(
    ("returned", "message"),
    [(lambda nets: Flat(nets.tasks, nets.teams), r"Flat must give \[row, side\]"), (lambda nets: 3, "must return a")],
)
def test_a_wrong_mixer_is_refused(returned, message):
    @dataclass(frozen=True, kw_only=True)
    class Own(covey.QMIX):
        def mixer(self, nets):
            return returned(nets)

    with pytest.raises(ValueError, match=message):
        trained(Penalty, Own, 200)


class Flat(covey.nn.Mixer):
    def forward(self, chosen, batch):
        return chosen.q.sum(1)


class Running(torch.nn.Module):
    """Each agent sees the sum of the actions before its own."""

    def __init__(self, features, action_features):
        super().__init__()
        self.layer = torch.nn.Linear(features + action_features, 8)

    def forward(self, features, previous, alive):
        return self.layer(torch.cat([features, previous.cumsum(1)], -1)).tanh()


def opinionated(space, decoder=Running):
    torch.manual_seed(0)
    actor = covey.nn.AutoregressiveActor(task_of(space, 3), decoder, hidden=(8,))
    torch.nn.init.normal_(actor.action.linear.weight)
    return actor


@pytest.mark.parametrize("decoder", [Running, MAT["Decoder"]])
@torch.no_grad()
def test_joint_actions_are_drawn_as_often_as_their_log_probabilities_say_and_never_illegal_ones(decoder):
    actor, joint = opinionated(gym.Discrete(3), decoder), torch.tensor([*itertools.product(range(3), repeat=3)])
    obs, mask = torch.randn(3, 2), torch.tensor([[1, 1, 1], [1, 0, 1], [0, 1, 1]]).bool()

    def policy(rows):
        return actor(Batch(obs=obs.expand(rows, 3, 2), mask=mask.expand(rows, 3, 3), alive=torch.ones(rows, 3).bool()))

    chances, drawing = policy(27).log_prob([joint]).sum(1).exp(), policy(20_000)
    (action,) = drawing.sample(torch.Generator().manual_seed(0))
    shares = (action @ torch.tensor([9, 3, 1])).bincount(minlength=27) / 20_000
    assert chances.sum() == pytest.approx(1)
    assert (chances > 0).sum() == 3 * 2 * 2
    assert not shares[chances == 0].any()
    torch.testing.assert_close(shares, chances, atol=0.012, rtol=0)
    torch.testing.assert_close(drawing.log_prob([action]), policy(20_000).log_prob([action]))
    by_agent = chances.view(3, 3, 3)
    apart = by_agent.sum((1, 2))[:, None, None] * by_agent.sum((0, 2))[:, None] * by_agent.sum((0, 1))
    assert (apart - by_agent).abs().max() > 0.02  # So choices that were made apart would fail.


@torch.no_grad()
def test_a_box_is_passed_on_too_but_not_the_action_of_an_absent_agent():
    actor = opinionated(gym.Tuple([gym.Box(-1, 1, (2,)), gym.Discrete(2)]))
    alive = torch.tensor([[True, True, True], [False, True, True]])
    policy = actor(Batch(obs=torch.randn(2, 3, 2), mask=None, alive=alive))
    box, choice = policy.sample(torch.Generator().manual_seed(0))
    before = policy.log_prob([box, choice])
    after = policy.log_prob([box + torch.tensor([1.0, 0, 0])[:, None], choice])
    assert (before == after).tolist() == [[False, False, False], [False, True, True]]


def test_a_decoder_that_looks_ahead_or_has_another_shape_is_refused():
    class Ahead(Running):
        def forward(self, features, previous, alive):
            return super().forward(features, previous.roll(-1, 1), alive)

    class Pooled(Running):
        def forward(self, features, previous, alive):
            return super().forward(features, previous, alive).mean(1)

    with pytest.raises(ValueError, match="Ahead lets an agent depend on the `previous` of a later one"):
        opinionated(gym.Discrete(3), Ahead)
    with pytest.raises(ValueError, match=r"Pooled must give \[row, agent, feature\]"):
        opinionated(gym.Discrete(3), Pooled)


def test_agents_that_choose_within_a_step_cannot_take_turns():
    @dataclass(frozen=True, kw_only=True)
    class Own(covey.PPO):
        def actor(self, task):
            return covey.nn.AutoregressiveActor(task, Running)

    with pytest.raises(ValueError, match="an autoregressive actor needs agents that act at once"):
        covey.train(Nim, Own, steps=100, num_envs=2, verbose=False)


class Masked(Distinct):
    def action_mask(self, world):
        return ~torch.eye(3, dtype=torch.bool, device=world.device).expand(world.num_envs, 3, 3)


@pytest.mark.slow
def test_the_compiled_transformer_coordinates_and_resumes_loads_and_exports_with_masks(tmp_path):
    def train(out, **keywords):
        small = {"steps": 12_000, "num_envs": 50, "algo_args": {"rollout_steps": 8, "entropy_coef": 0.0, "lr": 5e-3}}
        return covey.train(Masked, MAT["MAT"], out=tmp_path / out, compile=True, verbose=False, **small, **keywords)

    train("whole")
    train("parts", callbacks=[lambda row, _: True])
    train("parts")
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    policy = covey.load(tmp_path / "whole", code={"MAT": MAT["MAT"]})
    result = covey.evaluate(policy, Masked, deterministic=False, episodes=200)
    assert (result.return_mean > 0.9, result.illegal_actions) == (True, 0)
    with pytest.raises(ValueError, match="an autoregressive actor, so one agent cannot act alone"):
        policy.act_single(np.zeros(1, np.float32))

    covey.export(policy, tmp_path / "policy.onnx")
    obs, mask = torch.zeros(9, 3, 1), torch.arange(3) != torch.arange(27).view(9, 3, 1) * 7 // 5 % 3
    inputs = {"obs": obs.numpy(), "mask": mask.numpy(), "alive": np.ones((9, 3), bool)}
    (action,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, inputs)
    assert action.tolist() == policy.act(obs, mask, deterministic=True).tolist()
    assert mask.gather(-1, torch.tensor(action)[..., None]).all()
    assert not policy.inspect(obs, mask).probs[~mask].any()


class Toll(Penalty):
    """Action 0 pays 1, which its collision lowers by only 0.5."""

    def reward(self, world):
        fast = (world.memory["chosen"] == 0).float()
        return {"progress": fast, "collision": -0.5 * fast}


@pytest.mark.slow
def test_the_compiled_lagrangian_method_gives_up_reward_only_for_a_budget_that_binds():
    def cost(budget):
        seen, own = [], {"budget": budget, "multiplier_lr": 0.1, "rollout_steps": 4, "entropy_coef": 1.0}
        keywords = {"steps": 20_000, "num_envs": 50, "compile": True, "callbacks": [lambda row, _: seen.append(row)]}
        covey.train(Toll, LAGRANGIAN["Lagrangian"], algo_args=own, verbose=False, **keywords)
        return -np.mean([row["agents/reward/collision"] for row in seen[len(seen) // 2 :]]), seen[-1][
            "agents/multiplier"
        ]

    (bound, _), (free, multiplier) = cost(0.1), cost(1.0)
    assert bound <= 0.1 < 0.4 < free
    assert multiplier == 0
