"""Whatever a hook reads or does, a compiled env behaves as an eager one."""

import collections
import contextvars
import functools
import os
import random
from dataclasses import asdict, dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import covey
from covey.dynamics import VelocityController
from covey.scenarios import navigation
from tests.support.stepping import envs_that_differ, with_state

SCALE = 1.0
STEPS = 12


@dataclass
class Base(covey.Scenario):
    max_steps = 5
    gain: float = 1.0
    limits: tuple[float, ...] = (1.0,)

    def __post_init__(self):
        self.calls, self.log, self.weights, self.table = 0, [1.0], torch.ones(2), np.ones(2)
        self.helper = SimpleNamespace(gain=1.0, scaled=lambda x, factor=1.0: factor * x)

    def build(self, world):
        world.add_agents("agents", 2, covey.Disc(0.1))

    def reset(self, world):
        world.scatter("agents", within=(-1, 1), gap=0.3)

    def observe(self, world):
        return world["agents"].pos

    def reward(self, world):
        return world["agents"].pos[..., 0]


def x_of(world):
    return world["agents"].pos[..., 0]


def counting(self, world):
    self.calls += 1
    return x_of(world) * self.calls


def counting_by_a_fields_name(self, world):
    self.size = self.size + 1
    return x_of(world) * self.size


def counting_on_the_class(self, world):
    type(self).size = type(self).size + 1
    return x_of(world) * self.size


def appending(self, world):
    self.log.append(1.0)
    return x_of(world) * len(self.log)


def catching(self, world):
    try:
        return torch.ones(3)[world.steps.long()]
    except IndexError:
        return x_of(world)


def overlapping(self, world):
    x = world["agents"].pos + 1
    x -= x[:, :1]
    return x[..., 0]


def matching(self, world):
    match self:
        case Base(gain=gain):
            return gain * x_of(world)


def starting_at_gain(self, world):
    world["agents"].pos = self.gain * world.uniform(2, 2)


def starting_as_told(self, world):
    world["agents"].pos = SCALE * self.helper.gain * world.uniform(2, 2)


def set_global(env, turn):
    globals()["SCALE"] = turn


def set_gain(env, turn):
    env.scenario.gain = turn


def move_by_hand(env, turn):
    env.world["agents"].pos[:, 0] = turn / 10
    env.world["agents"].mass = turn


CHANGING = {
    "an attribute": ("reward", lambda self, w: self.gain * x_of(w), set_gain),
    "an attribute, in reset": ("reset", starting_at_gain, set_gain),
    "a global": ("reward", lambda self, w: SCALE * x_of(w), set_global),
    "a list": ("reward", lambda self, w: self.log[-1] * x_of(w), lambda env, turn: env.scenario.log.append(turn)),
    "an array": ("reward", lambda self, w: self.table[0] * x_of(w), lambda env, turn: env.scenario.table.fill(turn)),
    "another tensor": (
        "observe",
        lambda self, w: self.weights * w["agents"].pos,
        lambda env, turn: setattr(env.scenario, "weights", torch.full((2,), turn)),
    ),
    "a helper, in reset": ("reset", starting_as_told, lambda env, turn: setattr(env.scenario.helper, "gain", turn)),
    "a global, in reset": ("reset", starting_as_told, set_global),
    "a field, through asdict": (
        "reward",
        lambda self, w: asdict(self)["limits"][0] * x_of(w),
        lambda env, turn: setattr(env.scenario, "limits", (turn,)),
    ),
    "a function's defaults": (
        "reward",
        lambda self, w: self.helper.scaled(x_of(w)),
        lambda env, turn: setattr(env.scenario.helper.scaled, "__defaults__", (turn,)),
    ),
    "the hook itself": (
        "reward",
        Base.reward,
        lambda env, turn: setattr(env.scenario, "reward", lambda w: turn * x_of(w)),
    ),
}
UNTRACEABLE = {
    "counts its calls": counting,
    "counts in an attribute that bodies have too": counting_by_a_fields_name,
    "counts on its class": counting_on_the_class,
    "counts in a list": appending,
    "counts in a tensor": lambda self, w: x_of(w) * self.weights.add_(1),
    "branches on a value": lambda self, w: x_of(w) if w.steps[0] > 2 else -x_of(w),
    "takes a number out": lambda self, w: x_of(w) * w.steps.max().item(),
    "mixes the envs": lambda self, w: x_of(w) - x_of(w).mean(),
    "divides by their number": lambda self, w: x_of(w) / w.num_envs,
    "makes a tensor of their number": lambda self, w: x_of(w) * torch.tensor(w.num_envs),
    "rolls by their number": lambda self, w: x_of(w) * torch.arange(5.0).roll(w.num_envs, 0)[0],
    "counts in steps of their number": lambda self, w: x_of(w) * torch.arange(0, 3 * w.num_envs, w.num_envs)[1],
    "looks their number up": lambda self, w: x_of(w) * torch.arange(1000.0)[w.num_envs],
    "slices from their number": lambda self, w: x_of(w) * torch.arange(1000.0)[w.num_envs :][0],
    "branches on their number": lambda self, w: x_of(w) if w.num_envs < 50 else -x_of(w),
    "numbers them": lambda self, w: torch.arange(w.num_envs).float(),
    "draws from torch": lambda self, w: torch.rand(w.num_envs),
    "draws whole numbers from torch": lambda self, w: torch.randint(9, (w.num_envs,)),
    "draws from numpy": lambda self, w: x_of(w) * np.random.rand(),
    "draws from Python": lambda self, w: x_of(w) * random.random(),
    "catches an error": catching,
    "writes over its own source": overlapping,
    "has a class pattern": matching,
    "lists a tensor": lambda self, w: x_of(w) * torch.Tensor([self.weights[0]]),
    "lists a tensor by keyword": lambda self, w: x_of(w) * torch.tensor(data=[self.weights[0]]),
    "lists an index": lambda self, w: x_of(w)[:, [self.weights[0].long()]],
    "has a gradient": lambda self, w: x_of(w) * torch.ones(2, requires_grad=True),
}
REASONS = {
    "assigns to calls": ["counts its calls"],
    "side effect on 'size'": ["counts in an attribute that bodies have too", "counts on its class"],
    "side effect on a list": ["counts in a list"],
    "changes an input or a weight in place": ["counts in a tensor"],
    "picks or reorders rows": ["branches on a value"],
    "combines all rows": ["takes a number out"],
    "counts the envs, or combines": ["mixes the envs", "divides by their number", "numbers them"],
    "depends on the number of rows": [
        "branches on their number",
        "makes a tensor of their number",
        "rolls by their number",
        "counts in steps of their number",
        "looks their number up",
        "slices from their number",
    ],
    "draws from torch's generator": ["draws from torch"],
    "operator randint": ["draws whole numbers from torch"],
    "whose state cannot be watched": ["draws from numpy", "draws from Python"],
    "has a try statement": ["catches an error"],
    "overlaps its source": ["writes over its own source"],
    "has a class pattern": ["has a class pattern"],
    "takes a number out of one": ["lists a tensor"],
    "takes the numbers out of a tensor": ["lists a tensor by keyword", "lists an index"],
    "has a gradient": ["has a gradient"],
}


@pytest.fixture(autouse=True)
def _as_for_a_user(monkeypatch):
    monkeypatch.delenv("COVEY_COMPILE")


def assert_like_eager(hook, function, change=None, when=range(STEPS), envs=7):
    """Returns the stages that are eager in the end, and why."""
    records = []
    for mode in (False, "auto"):
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(0)
        set_global(None, 1.0)
        env = covey.make(type("Case", (Base,), {hook: function, "size": 0}), envs, compile=mode)
        records.append([with_state(env, env.reset())])
        for turn in range(STEPS):
            if change and turn in when:
                change(env, turn + 2.0)
            records[-1].append(with_state(env, env.step(env.sample_actions())))
            if turn == 1:  # From now on, episodes end at different steps.
                env.reset(where=torch.arange(envs) < 3)
    for ours, theirs in zip(*records, strict=True):
        assert envs_that_differ(ours, theirs, 1e-5)[1] == []
    return {name: reason for name, reason in env.compiled_parts().items() if reason}


def assert_falls_back(eager, hook, reason):
    assert list(eager) == [hook]
    assert reason in eager[hook]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", CHANGING)
def test_a_hook_is_traced_anew_once_what_it_reads_has_changed(name):
    assert assert_like_eager(*CHANGING[name], when=(3, 7)) == {}


@pytest.mark.parametrize("name", ["an attribute", "an attribute, in reset", "a list"])
def test_only_the_hook_whose_state_keeps_changing_turns_eager(name):
    assert_falls_back(assert_like_eager(*CHANGING[name]), CHANGING[name][0], "which keeps changing")


def test_changes_that_are_far_apart_never_make_a_hook_eager(monkeypatch):
    monkeypatch.setattr("covey.compiler.jit._STEPS_TO_REPAY", 2)
    assert assert_like_eager(*CHANGING["an attribute"], when=range(0, STEPS, 2)) == {}


@pytest.mark.parametrize("change", [lambda env, turn: env.scenario.weights.fill_(turn), move_by_hand])
def test_a_tensor_or_a_world_that_is_edited_needs_no_new_trace(change):
    assert assert_like_eager(*CHANGING["another tensor"][:2], change) == {}


@pytest.mark.slow_after(5)
@pytest.mark.parametrize("name", UNTRACEABLE)
def test_only_the_hook_that_cannot_be_traced_is_eager(name):
    (reason,) = (reason for reason, names in REASONS.items() if name in names)
    assert_falls_back(assert_like_eager("reward", UNTRACEABLE[name]), "reward", reason)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("hook", ["reset", "before_step", "after_step", "success", "info", "state", "terminated"])
def test_any_hook_that_counts_its_calls_is_called_as_often_as_in_eager(hook):
    def function(self, world):
        self.calls += 1
        flags = torch.full((world.num_envs,), self.calls % 3 == 0)
        if hook in ("reset", "before_step", "after_step"):
            world["agents"].angle = self.calls
        return {"info": {"calls": flags}, "state": flags[:, None].float()}.get(hook, flags)

    also = {"reset": "it is compiled only together with the hooks that observe"} if hook == "state" else {}
    assert assert_like_eager(hook, function) == {hook: "function assigns to calls"} | also


def test_success_is_not_held_to_account_in_steps_in_which_it_is_not_asked():
    eager = assert_like_eager("success", lambda self, w: 9 // (w.steps - 1) > 0)
    assert_falls_back(eager, "success", "could raise an error in a step in which no episode ends")


def test_a_view_of_the_world_that_the_scenario_keeps_is_read_as_it_is_by_then():
    def keep_a_view(env, turn):
        env.scenario.weights = env.world["agents"].pos[0, 0]

    eager = assert_like_eager("reward", lambda self, w: x_of(w) * self.weights, keep_a_view, when=[2])
    assert_falls_back(eager, "reward", "reads the world by another way")


def behind_a_cache():
    settings = functools.cache(lambda: SimpleNamespace(gain=1.0))
    return lambda: settings().gain, lambda gain: setattr(settings(), "gain", gain)


def in_a_deque():
    gains = collections.deque([1.0], 2)
    return lambda: gains[-1], gains.append


def in_a_context():
    gain = contextvars.ContextVar("gain", default=1.0)
    return lambda: gain.get(), gain.set


def in_the_environment():
    return lambda: float(os.getenv("GAIN")), lambda gain: os.environ.update(GAIN=str(gain))


@pytest.mark.parametrize("mode", [False, "auto"])
@pytest.mark.parametrize("state", [behind_a_cache, in_a_deque, in_a_context, in_the_environment])
def test_the_next_episode_starts_from_the_state_as_it_is_then(state, mode, monkeypatch):
    """Although eager episodes are prepared ahead."""
    monkeypatch.setenv("GAIN", "1")
    read, write = state()

    def reset(self, world):
        world["agents"].angle = read()

    env = covey.make(type("Case", (Base,), {"reset": reset}), 2, max_steps=2, compile=mode)
    env.reset()
    env.step(still := torch.zeros(2, 2, 2))
    env.reset(where=torch.tensor([True, False]))
    for gain in (2.0, 3.0, 4.0):
        write(gain)
        restarted = env.step(still).done
        assert env.world["agents"].angle[restarted].tolist() == [[gain, gain]]


def through_reshape(self, world):
    flat = world["agents"].pos[:, 0].reshape(-1)  # A view with one env, and otherwise a copy.
    flat += 1


def crossing(self, world):
    arms = torch.cat([world["agents"].pos, x_of(world)[..., None] + 1], -1)
    return torch.cross(arms, arms.flip(1))[..., 2]


@pytest.mark.filterwarnings("ignore:Using torch.cross")
@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("hook", "function", "envs"),
    [
        ("reward", crossing, 3),
        ("after_step", through_reshape, 1),
        ("reward", lambda self, w: w["agents"].pos.squeeze().softmax(1)[..., 0].reshape(-1, 2), 1),
    ],
)
def test_an_operator_that_means_something_else_for_that_many_envs_is_eager(hook, function, envs):
    assert_falls_back(assert_like_eager(hook, function, envs=envs), hook, "depends on the number of rows")


def test_a_copy_that_one_env_does_not_need_is_no_reason():
    assert assert_like_eager("reward", lambda self, w: w["agents"].pos.contiguous()[..., 0], envs=1) == {}


def test_an_own_model_that_borrows_a_built_in_command_is_watched():
    class Borrower(covey.Dynamics):
        memory, command = VelocityController.memory, VelocityController.command
        integral_time = derivative_time = 0.0

        def __init__(self):
            self.gain = 1.0

    def build(self, world):
        self.model = Borrower()
        world.add_agents("agents", 2, covey.Disc(0.1), dynamics=self.model)

    assert assert_like_eager("build", build, lambda env, turn: setattr(env.scenario.model, "gain", turn), [4]) == {}


def test_a_mask_of_numbers_is_still_checked_at_every_step():
    def action_mask(self, world):
        return torch.ones(world.num_envs, 2, 9) + (world.steps > 1)[:, None, None]

    env = covey.make(type("Case", (Base,), {"action_mask": action_mask}), 3, continuous_actions=False)
    env.reset()
    env.step(env.sample_actions())
    with pytest.raises(ValueError, match=r"only 1 \(legal\) and 0"):
        env.step(env.sample_actions())


def test_a_number_that_happens_to_be_the_traces_number_of_rows_stays_a_number():
    assert assert_like_eager("reward", lambda self, w: 211 * x_of(w)) == {}


def test_a_built_in_scenarios_constants_are_watched_too(monkeypatch):
    env = covey.make("navigation", 3)
    env.reset()
    arrivals = [env.step(env.sample_actions())["agents"].reward_terms["arrival"].sum() for _ in range(2)]
    monkeypatch.setattr(navigation, "GOAL_RADIUS", 10.0)
    assert env.step(env.sample_actions())["agents"].reward_terms["arrival"].sum() > max(arrivals) == 0


def test_with_compile_true_a_hook_that_cannot_be_traced_is_an_error():
    env = covey.make(type("Case", (Base,), {"reward": counting}), compile=True)
    env.reset()
    with pytest.raises(ValueError, match=r"reward cannot be compiled, because counting assigns to calls\. Use"):
        env.step(env.sample_actions())
