"""The learner, on losses whose means and gradients are known."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

import covey
from covey.algos.base import Networks
from covey.algos.learner import Learner
from covey.nn.task import Task
from covey.policy.facade import mapping_of
from tests.support.envs import Market
from tests.support.learners import trained, updated

VALID = torch.tensor([[1, 1], [0, 1], [0, 0]]).bool()


def learning(loss=None, **methods):
    """Networks with the numbers `x` and `y`, both 1; and a function that takes steps and returns their figures."""
    methods |= {"loss": loss, "minibatches": lambda nets, batch: [batch]}
    kind = type("Toy", (covey.Algorithm,), {name: staticmethod(each) for name, each in methods.items()})
    algorithm = kind(lr=0.1, max_grad_norm=None)
    task = Task(observation_space=None, heads=None, agents=2, device=torch.device("cpu"))
    nets = Networks({"p": task}, {"p": nn.Module()}, torch.ones(2, 1), torch.Generator())
    nets.x, nets.y = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(()))
    learner = Learner(algorithm, nets)
    return nets, lambda steps=1: updated(learner, algorithm, [covey.Batch(valid=VALID)] * steps)


@pytest.mark.parametrize(
    ("values", "mean"),
    [([[1.0, 2], [100, 9], [100, 100]], 4), ([1.0, 5, 100], 3), ([[1.0], [5], [100]], 3), (7.0, 7)],
)
def test_a_term_is_averaged_over_the_valid_samples_or_the_rows_that_have_any(values, mean):
    _, update = learning(lambda nets, batch: {"term": nets.x * torch.tensor(values), "other": -2 * nets.x})
    assert update() == pytest.approx({"p/term": mean, "p/other": -2, "p/grad_norm": mean - 2, "p/lr": 0.1})


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda nets, _: {"bad": nets.x * torch.ones(2)}, r"'bad' must be .* \[row, agent\] = \[3, 2\].* got \[2\]"),
        (lambda nets, _: {"bad": nets.x * torch.ones(3, 2, 1)}, r"got \[3, 2, 1\]"),
        (lambda nets, _: {"bad": 1.0}, "got a float"),
        (lambda nets, _: nets.x, "must return a dict of tensors by name, got Parameter"),
        (lambda nets, _: {"bad": nets.x.detach()}, "no term of Toy's phase 'loss' has a gradient"),
    ],
)
def test_a_loss_of_the_wrong_form_is_refused(loss, message):
    with pytest.raises(ValueError, match=message):
        learning(loss)[1]()


@pytest.mark.parametrize("idle", [lambda nets: torch.tensor(3.0), lambda nets: 3 * nets.y])
def test_a_term_without_a_gradient_for_its_phase_warns_once_and_is_logged(idle):
    def loss(nets, batch):
        return {"term": 2 * nets.x, "idle": idle(nets)}

    with pytest.warns(UserWarning, match="no phase of Toy trains nets.y"):
        _, update = learning(phases=lambda nets: {"only": covey.Phase(loss, [nets.x])})
    with pytest.warns(UserWarning, match="'idle' has no gradient for what the phase 'only'") as caught:
        assert update(3)["p/idle"] == 3
    assert len(caught) == 1


def falling(*names, **keywords):
    """With a constant gradient, each of Adam's steps is as long as its rate."""
    return lambda nets: covey.Phase(
        lambda nets, batch: {"".join(names): 100 * sum(getattr(nets, name) for name in names)},
        [getattr(nets, name) for name in names],
        **keywords,
    )


def test_a_phase_runs_once_in_its_period_counted_across_updates():
    nets, update = learning(phases=lambda nets: {"a": falling("x")(nets), "b": falling("y", period=3)(nets)})
    assert "p/y" not in update(2)
    assert "p/y" in update(5)
    assert [nets.x.item(), nets.y.item()] == pytest.approx([1 - 0.7, 1 - 0.2], abs=1e-5)


@pytest.mark.parametrize("order", [1, -1])
def test_a_parameter_in_two_phases_is_moved_by_both(order):
    makers = {"a": falling("x"), "b": falling("x", "y", lr=0.01)}
    nets, update = learning(phases=lambda nets: {name: makers[name](nets) for name in list(makers)[::order]})
    update(4)
    assert [nets.x.item(), nets.y.item()] == pytest.approx([1 - 0.44, 1 - 0.04], abs=1e-5)


def test_a_later_phase_gets_the_columns_of_an_earlier_one_and_prepares_after_its_step():
    def phases(nets):
        return {
            "a": covey.Phase(lambda nets, batch: ({"a": 100 * nets.x}, {"old": 1 * nets.x}), [nets.x]),
            "b": covey.Phase(
                lambda nets, batch: {"b": nets.y * (batch.old - batch.new)},
                [nets.y],
                prepare=lambda nets, batch: batch.replace(new=1 * nets.x),
            ),
        }

    assert learning(phases=phases)[1]()["p/b"] == pytest.approx(0.1, abs=1e-5)


def test_phases_cannot_change_their_names():
    names = iter("ab")
    with pytest.raises(ValueError, match="must always have the same names"):
        learning(phases=lambda nets: {next(names): falling("x", "y")(nets)})[1]()


def test_a_random_order_of_phases_does_not_depend_on_what_else_a_worker_has_drawn():
    def draws(others):
        found = []

        def phases(nets):
            found.append(torch.rand((), generator=nets.generator).item())
            return {"a": falling("x", "y")(nets)}

        nets, update = learning(phases=phases)
        torch.rand(others, generator=nets.generator)
        update(5)
        return found[1:]

    assert draws(0) == draws(7)
    assert len(set(draws(0))) == 5


@pytest.mark.parametrize("base", [covey.PPO, covey.SAC])
def test_diagnostics_do_not_change_what_is_learned(base):
    @dataclass(frozen=True, kw_only=True)
    class Noisy(base):
        curious: bool = False

        def loss(self, nets, batch):
            return {name: term * torch.rand(()) for name, term in super().loss(nets, batch).items()}

        def diagnostics(self, nets, batch):
            if not self.curious:
                return {}
            return super().diagnostics(nets, batch) | {
                "luck": torch.rand((), generator=nets.generator) + torch.rand(())
            }

    def weights(curious):
        chosen = {"warmup_steps": 50, "updates_per_step": 1} if base.replays else {}
        algorithm = Noisy(curious=curious, hidden=(8,), rollout_steps=4, **chosen)
        rows = []
        policy = covey.train(
            Market, algorithm, steps=200, num_envs=5, verbose=False, callbacks=[lambda row, _: rows.append(row)]
        )
        assert ("seller/luck" in rows[-1]) == curious
        return mapping_of(policy).weights()

    torch.testing.assert_close(weights(True), weights(False), atol=0, rtol=0)


def test_a_column_that_prepare_replaces_reaches_a_built_in_loss():
    class Blind(covey.DQN):
        def prepare(self, nets, batch):
            return super().prepare(nets, batch).replace(obs=torch.full_like(batch.obs, torch.nan))

    with pytest.raises(FloatingPointError):
        trained(Market, Blind, 200)
