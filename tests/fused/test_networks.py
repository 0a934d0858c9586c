"""covey's actors and critics give the same with the fused perceptron as without, and a recorded run uses it."""

import copy
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from gymnasium import spaces as gym
from torch import nn

from covey.algos.optimizer import Optimizer
from covey.core.step import heads_of
from covey.data.batch import Batch
from covey.fused import launching
from covey.nn import Critic, DeterministicActor, QActor, SquashedActor, StochasticActor, TwinCritic
from covey.nn.mixers import QMixer
from covey.nn.task import Task
from covey.util import nested
from tests.support.envs import Counter
from tests.support.runs import rows
from tests.support.tasks import group_with
from tests.training.test_round import contents, train

ROWS, AGENTS = 5, 3
VECTOR, CHOICE, BOX = gym.Box(-1, 1, (6,)), gym.Discrete(4), gym.Box(-1, 1, (2,))


def task_of(action=BOX, obs=VECTOR, **keywords):
    heads, cpu = heads_of(group_with(action)), torch.device("cpu")
    return Task(observation_space=obs, heads=heads, agents=AGENTS, device=cpu, **keywords)


def mean(actor, batch):
    return actor(batch).mode()[0] + actor(batch).entropy(batch.action)[..., None] * isinstance(actor, StochasticActor)


def value(critic, batch):
    return critic(batch)


def of_action(critic, batch):
    return critic(batch, [batch.action[0].tanh() * next(critic.parameters()).sum()])  # The action needs a gradient.


# How to make it and to use it, and its forward launches.
NETWORKS = {
    "ppo": (lambda **k: StochasticActor(task_of(), **k), mean, 2),
    "sac": (lambda **k: SquashedActor(task_of(), activation="silu", **k), mean, 2),
    "ddpg": (lambda **k: DeterministicActor(task_of(), activation="elu", **k), mean, 2),
    "dqn": (lambda **k: QActor(task_of(CHOICE), **k), lambda actor, batch: actor(batch).by_head(None)[0], 1),
    "critic": (lambda **k: Critic(task_of(), activation="tanh", **k), value, 1),
    "central": (lambda **k: Critic(task_of(state_features=2), central=True, **k), value, 2),
    "remembering": (lambda **k: Critic(task_of(), memory_size=4, **k), value, 2),
    "encoder": (lambda **k: Critic(task_of(encoder=lambda _: nn.LayerNorm(6)), **k), value, 1),
    "twins": (lambda **k: TwinCritic(task_of(), **k), of_action, 1),
    "central twins": (lambda **k: TwinCritic(task_of(), central=True, **k), of_action, 2),
}


@pytest.fixture
def batch():
    obs, action, memory = (torch.randn(ROWS, AGENTS, n) for n in (6, 2, 4))
    alive = torch.rand(ROWS, AGENTS) < 0.8
    return Batch(obs=obs, action=[action], memory=memory, alive=alive, mask=None, state=torch.randn(ROWS, 2))


def outcome(network, use, batch):
    y = use(network, batch)
    return [y, *torch.autograd.grad(y.sin().sum(), [*network.parameters()], materialize_grads=True)]


def assert_is_like_plain_torch(network, use, batch):
    with launching.allowed(False):
        expected = outcome(network, use, batch)
    torch.testing.assert_close(outcome(network, use, batch), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_gives_the_same_in_few_launches(interpreter, batch, name, share):
    make, use, launches = NETWORKS[name]
    network = make(hidden=(9, 8), share_weights=share)
    if len(name) % 2:  # Their weights then lie in one vector.
        Optimizer([weight for weight in network.parameters() if weight.numel()], None)
    assert_is_like_plain_torch(network, use, batch)
    interpreter.launched.clear()
    use(network, batch)
    assert interpreter.launched == ["perceptron_forward"] * launches


def test_a_mixer_and_an_observation_that_is_no_vector(interpreter, batch):
    teams, q, whole = torch.ones(AGENTS, 1), torch.randn(ROWS, AGENTS), batch.replace(parts=[batch])
    chosen = SimpleNamespace(q=q)
    assert_is_like_plain_torch(QMixer([task_of(state_features=2)], teams, 4), lambda m, b: m(chosen, b), whole)
    assert interpreter.launched.pop() == "perceptron_backward"
    critic = Critic(task_of(obs=gym.Tuple([CHOICE, VECTOR])), hidden=(8, 8), share_weights=False)
    interpreter.launched.clear()
    assert_is_like_plain_torch(critic, value, batch.replace(obs=(torch.randint(4, (ROWS, AGENTS)), batch.obs)))
    assert interpreter.launched


@pytest.mark.parametrize("change", ["hook", "parametrization", "alpha", "subclass"])
def test_a_layer_that_the_user_has_changed_still_runs_as_it_is(interpreter, batch, change):
    critic = Critic(task_of(), hidden=(8, 8), activation="elu")
    layers = critic.value.first
    if change == "hook":
        layers[1].register_forward_hook(lambda *given: 2 * given[-1])
    elif change == "parametrization":
        nn.utils.parametrize.register_parametrization(layers[1], "weight", nn.Softplus())
    elif change == "alpha":
        layers[0].alpha = 2.0
    else:
        layers[0] = type("Doubling", (nn.ELU,), {"forward": lambda self, x: 2 * x})()
    assert_is_like_plain_torch(critic, value, batch)


def test_an_observation_of_the_wrong_width_is_torchs_error(interpreter, batch):
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        Critic(task_of())(batch.replace(obs=batch.obs[..., :5]))


def test_a_gpu_without_tensor_cores_keeps_torchs_layers(interpreter, batch):
    interpreter.build_for((7, 5))
    Critic(task_of())(batch)
    assert not interpreter.launched


@pytest.mark.slow
def test_the_critics_of_many_runs_are_one_batch(interpreter, batch):
    critics = [Critic(task_of(), hidden=(8, 8), share_weights=False) for _ in range(2)]
    weights, _ = torch.func.stack_module_state(critics)
    critic = copy.deepcopy(critics[0])
    gradients = torch.vmap(torch.func.grad(lambda w: torch.func.functional_call(critic, w, batch).sin().sum()))
    found = gradients(nested.apply(torch.Tensor.detach, weights))
    assert interpreter.launched[-1] == "perceptron_backward"
    with launching.allowed(False):
        expected = zip(*(outcome(each, value, batch)[1:] for each in critics), strict=True)
    torch.testing.assert_close([*found.values()], [*map(torch.stack, expected)])


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "share"), [("mappo", False), ("qmix", True), ("sac", True)])
def test_a_recorded_run_is_like_an_eager_one(interpreter, algo, share, tmp_path):
    settings = {"share_weights": share} | ({"epochs": 1} if algo == "mappo" else {"updates_per_step": 0.2})
    with launching.allowed(False):
        train("eager", Counter, algo, rounds=5, algo_args=settings, out=tmp_path / "eager")
        assert not interpreter.launched
        trainer = train("graphs", Counter, algo, rounds=5, algo_args=settings, out=tmp_path / "fused")
    assert "perceptron_backward" in interpreter.launched
    assert any(graphs for label, graphs in trainer.compilation.graphs.items() if label.endswith("/update"))
    torch.testing.assert_close(contents(tmp_path / "fused"), contents(tmp_path / "eager"), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_acting_and_the_loss_agree_on_the_ratio(interpreter, tmp_path):
    with launching.allowed(False):
        train("graphs", Counter, "ppo", rounds=4, algo_args={"epochs": 1}, out=tmp_path)
    assert {"perceptron_backward", "categorical", "elementwise"} <= {*interpreter.launched}
    assert max(abs(x) for row in rows(tmp_path) for key, x in row.items() if key.endswith("/kl")) < 1e-12


@pytest.mark.slow
def test_a_run_on_a_cpu_never_imports_triton():
    program = "import covey, sys; from tests.support.envs import Counter\n"
    program += "covey.train(Counter, steps=200, verbose=False, compile=False); assert 'triton' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=100)
