"""Tiny envs whose right answers are known, written straight on the `Env` contract."""

import numpy as np
import torch
from gymnasium import spaces as gym
from hypothesis import strategies as st

import covey
from covey.core import nested, spaces
from covey.core.step import heads_of
from tests.support.worlds import scenario

leaf_spaces = st.one_of(
    st.builds(gym.Discrete, st.integers(1, 6), start=st.integers(-2, 2)),
    st.lists(st.integers(1, 5), min_size=1, max_size=3).map(gym.MultiDiscrete),
    st.integers(1, 3).map(gym.MultiBinary),
    st.builds(
        lambda shape, low, width: gym.Box(low, low + width, tuple(shape)),
        st.lists(st.integers(1, 3), max_size=2),
        st.sampled_from([-1.0, 0.0, 2.0]),
        st.sampled_from([2.0, 0.5, np.inf]),
    ),
)
any_space = st.recursive(
    leaf_spaces,
    lambda inner: st.one_of(
        st.lists(inner, min_size=1, max_size=3).map(gym.Tuple),
        st.dictionaries(st.sampled_from("zyx"), inner, min_size=1).map(lambda d: gym.Dict(list(d.items()))),
    ),
    max_leaves=4,
)


def random_mask(group, batch):
    """Random, with at least one legal choice for every head."""
    heads = heads_of(group)
    by_path = {}
    for head in heads:
        if head.box is None:
            scores = torch.rand(*batch, *heads.mask_shape(head))
            by_path[head.path] = (scores > 0.6) | (scores == scores.amax(-1, keepdim=True))

    def make(path, leaf):
        if isinstance(leaf, gym.MultiDiscrete):
            return tuple(by_path[(*path, i)] for i in range(len(leaf.nvec)))
        return by_path.get(path)

    return spaces.assemble(group.action_space, make)


class Still(covey.Env):
    """Nothing ever happens. It shows one mask, and keeps the actions that reach it."""

    def __init__(self, group, mask=None, acting=None, num_envs=3, **keywords):
        super().__init__({group.name: group}, num_envs=num_envs, seed=0, device=torch.device("cpu"), **keywords)
        alive = torch.ones(num_envs, group.size, dtype=torch.bool)
        frame = covey.Frame.start(
            torch.zeros(num_envs, group.size, 1), mask, alive, alive if acting is None else acting
        )
        self.shown = covey.Step({group.name: frame}, torch.zeros(num_envs, dtype=torch.bool))
        self.received = []
        self.reset()

    def _advance(self, actions):
        self.received.append(nested.apply(torch.clone, dict(actions)))
        return self.shown, False

    def _restart(self, where, *, asked):
        return self.shown

    def _look(self):
        return self.shown

    def _reseed(self, seed):
        pass


def group_with(action_space, size=2, **keywords):
    return covey.Group("agents", size, gym.Box(-1, 1, (1,)), action_space, **keywords)


def robots(count=1, **keywords):
    return lambda world: world.add_agents("agents", count, covey.Disc(), collide=False, **keywords)


def lure():
    """Pushing right pays 1 and pushing left 0.5, but right is illegal on odd steps. The best return is 0.75 a step."""

    def action_mask(world):
        mask = torch.ones(world.num_envs, 1, 9, dtype=torch.bool)
        mask[world.steps % 2 == 1, :, 6:] = False
        return mask

    def reward(world):
        push = world["agents"].force[..., 0]
        return (push > 0) + 0.5 * (push < 0)

    return scenario(robots(), observe=lambda w: torch.ones(w.num_envs, 1, 1), action_mask=action_mask, reward=reward)
