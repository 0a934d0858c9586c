"""A pool's snapshots are drawn by their priorities, and each plays as the policy that it was, in one trace."""

from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import torch

import covey
from covey import connectors
from covey.policy.facade import mapping_of
from covey.policy.mapping import PolicyMapping
from covey.training.league import League
from covey.training.snapshot_slots import SnapshotSlots
from covey.training.storage import RolloutStorage
from covey.training.trainer import Trainer
from tests.support.games import Tug

ENVS, ROUNDS, STEPS = 16, 6, 7


@dataclass(kw_only=True)
class Clock(Tug):
    """Every episode shows and pays the same, whatever is done. It may end after any step."""

    max_steps = 5
    ending: float = 0.2

    def observe(self, world):
        return dict.fromkeys(("red", "blue"), world.steps[:, None, None] * torch.tensor([[1.0], [-0.5]]))

    def reward(self, world):
        return {"red": world.steps / 2, "blue": -world.steps / 2}

    def terminated(self, world):
        return world.uniform(1)[:, 0] < self.ending


class Shifted(covey.Connector):
    """Its state is in no tensor."""

    shift = 0.0

    def to_policy(self, flow):
        flow.obs = flow.obs + self.shift

    def get_extra_state(self):
        return torch.tensor(self.shift)

    def set_extra_state(self, state):
        self.shift = float(state)


def played_against(admit, how, own):
    """The trainer; and red's actions, its own turns and its episodes' ends, each ``[time, env, agent, ...]``."""
    real, found = RolloutStorage.close, []

    def close(storage, steps, status):
        real(storage, steps, status)
        red = storage.batches(steps)["red"]
        found.append([each.clone() for each in (red.action[0], red.valid, red.terminated | red.truncated)])

    with (
        mock.patch.object(RolloutStorage, "close", close),
        mock.patch.object(League, "admit", admit),
        mock.patch.object(Trainer, "advance", autospec=True, side_effect=Trainer.advance) as advance,
        mock.patch("covey.api.choices.Choices.compiles", return_value=True),
        mock.patch("covey.algos.compilation.has_kernels", return_value=how == "kernels"),
    ):
        settings = {"hidden": (8,), "rollout_steps": STEPS, "memory": "gru", "memory_units": 4, "normalize_obs": True}
        plan = {"steps": ROUNDS * STEPS * ENVS, "eval_every": STEPS * ENVS, "eval_episodes": 2, "pool_share": 0.9}
        history = [*own, connectors.Previous(), connectors.Flatten(), connectors.FrameStack(2)]
        env = covey.make(Clock, ENVS, compile=True)
        covey.train(env, "ppo", algo_args=settings, connectors=history, self_play="pool", verbose=False, **plan)
    return advance.call_args.args[0], *map(torch.cat, zip(*found, strict=True))


def foretold(config, weights):
    """Red's actions in a whole episode, ``[time, agent, 2]``."""
    (mapping := PolicyMapping(config, torch.device("cpu"))).load_weights(weights, {})
    env, found = covey.make(Clock, 1, ending=0.0), []
    step = env.reset()
    for _ in range(Clock.max_steps):
        found.append(mapping(step))
        step = env.step(found[-1])
    return torch.cat([each["red"] for each in found])


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("how", "own"), [("graphs", []), ("graphs", [Shifted()]), ("kernels", [])])
def test_a_snapshot_plays_whole_episodes_with_its_own_weights_moments_and_memory(how, own):
    """Each replaces the whole pool, with games under way. They hardly explore, so their actions can be foretold."""
    made, generator = [], torch.Generator().manual_seed(0)

    def changed(name, value):
        noise = 0.2 * torch.rand(value.shape, generator=generator)
        return torch.full_like(value, -15) if name.endswith("log_std") else value + noise

    def admit(league, mapping):
        made.append({name: changed(name, value) for name, value in mapping.weights().items()})
        league.snapshots, league._threat = {len(made): made[-1]}, np.ones(len(made) + 1)
        return 0, 0, True

    trainer, actions, learned, ended = played_against(admit, how, own)
    expected, met = torch.stack([foretold(trainer.config, each) for each in made]), set()
    for env in range(ENVS):
        for times in torch.arange(ROUNDS * STEPS).tensor_split(ended[:-1, env, 0].nonzero()[:, 0] + 1):
            if not learned[times, env].all():
                assert not learned[times, env].any()
                errors = (expected[:, : len(times)] - actions[times, env].clamp(-1, 1)).abs().flatten(1).amax(1)
                (snapshot,) = (errors < 1e-4).nonzero()[:, 0].tolist()
                met.add(snapshot)
                assert 1 <= times[0] // STEPS - snapshot <= 2  # The newest, unless both slots were in use.
    assert met == set(range(ROUNDS - 1))
    compilation = trainer.compilation
    assert len(compilation.kernels["act"]) == (how == "kernels")
    assert len(compilation.graphs["step"]) == (not own)
    assert compilation.uncompiled.retraces == {}
    assert own or compilation.uncaptured.retraces == compilation.uncaptured.reasons == {}


def test_snapshots_are_drawn_by_their_priorities_into_the_slot_that_wants_one():
    mapping = mapping_of(covey.train(Tug, steps=1, num_envs=1, algo_args={"hidden": (2,)}, verbose=False))
    slots, generator = SnapshotSlots(mapping.config, mapping.device, 2), torch.Generator().manual_seed(0)
    snapshots = {k: {name: torch.full_like(x, k) for name, x in mapping.weights().items()} for k in (1, 2, 4, 7)}

    def drawn(wanted):
        slots.draw(torch.tensor(1), torch.tensor(wanted), generator)
        return [[*{float(x.flatten()[-1]) for x in each.weights().values()}] for each in slots.mappings]

    slots.restore([snapshots[7], snapshots[7]])
    slots.offer(snapshots, {1: 0.2, 2: 1.2, 4: 0.6})
    assert drawn(False) == [[7], [7]]
    others, counts = torch.tensor([drawn(True) for _ in range(2000)])[..., 0].long().T
    assert (others == 7).all()
    assert (counts.bincount() / 2000).tolist() == pytest.approx([0, 0.1, 0.6, 0, 0.3], abs=0.03)
