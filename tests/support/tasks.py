"""Tiny envs whose right answers are known, written straight on the `Env` contract."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces as gym
from hypothesis import strategies as st

import covey
from covey.core import spaces
from covey.core.step import heads_of
from covey.util import nested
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


WHOLE = (np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64)


@st.composite
def awkward_boxes(draw):
    """Of any dtype. Each entry has its own ends, which may be equal, huge, infinite or hard to round."""
    dtype = np.dtype(draw(st.sampled_from([np.float16, np.float32, np.float64, np.float64, np.bool_, *WHOLE])))
    if dtype.kind == "f":
        most = float(np.finfo(dtype).max)
        ends = [0.0, 1e-60, 0.1, 0.3, 5.0, 1e4, 1e9, 1e9 + 1, 1e10, 1e39, most / 2, most]
        ends = [sign * end for end in ends if end <= most for sign in (1, -1)]
        lows, highs = [*ends, -np.inf], [*ends, np.inf]
    else:
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**63 - 1))
        ends = [least, least + 1, -3, 0, 1, 4, 100, 10**12, 10**12 + 99, most - 70, most - 1, most]
        lows = highs = [end for end in ends if least <= end <= most]
    shape = draw(st.sampled_from([(), (1,), (3,), (2, 2)]))
    pairs = [sorted(draw(st.tuples(*map(st.sampled_from, (lows, highs))))) for _ in np.ndindex(shape)]
    return gym.Box(*(np.array(end, dtype).reshape(shape) for end in zip(*pairs, strict=True)), dtype=dtype.type)


@st.composite
def awkward_choices(draw):
    limits = np.iinfo(draw(st.sampled_from(WHOLE)))
    start = draw(st.sampled_from([limits.min, 0, 3, min(limits.max, 2**63 - 1) - 4]))
    shape = draw(st.sampled_from([None, (2,), (2, 3), (2, 1, 2)]))
    if shape is None:
        return gym.Discrete(draw(st.integers(1, 4)), start=start, dtype=limits.dtype)
    counts = np.reshape([draw(st.integers(1, 4)) for _ in np.ndindex(shape)], shape)
    return gym.MultiDiscrete(counts, limits.dtype, start=np.full(shape, start, limits.dtype))


_awkward = st.one_of(awkward_boxes(), awkward_boxes(), awkward_choices(), st.just(gym.MultiBinary([2, 2])))
awkward_spaces = st.one_of(_awkward, st.builds(lambda a, b: gym.Dict(a=a, b=gym.Tuple([b])), _awkward, _awkward))


class Strict(gymnasium.Env):
    """Episodes of one step. It keeps its actions in `seen`, and refuses any that its space does not contain."""

    def __init__(self, space, seen=None, reward=None, obs=None, mask=None):
        self.action_space, self.observation_space = space, obs or gym.Box(-1, 1, (1,))
        self.seen, self.reward = [] if seen is None else seen, reward
        self.info = {} if mask is None else {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), self.info

    def step(self, action):
        assert self.action_space.contains(action), action
        self.seen.append(action)
        return self.observation_space.sample(), self.reward(action) if self.reward else 0.0, True, False, self.info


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
