"""A round is a static program: it reads back twice, its replay equals running it, and its faults stop the run."""

import contextlib
import re
import sys
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

import covey
from covey import connectors
from covey.algos import ALGORITHMS
from covey.algos.compilation import Compilation
from covey.api.profiling import counting
from covey.cli.main import main
from covey.compiler.replaying import LaunchList
from covey.training import evaluation
from covey.training.run import Run
from covey.training.trainer import Trainer
from tests.support.envs import Counter, Gift
from tests.support.learners import SMALL_DREAMS
from tests.support.runs import rows
from tests.support.tasks import robots
from tests.support.worlds import scenario

ENVS = 6
BUSY = {"continuous_actions": False, "shield": True, "min_agents": 2, "n_agents": 3, "max_steps": 7}
SMOOTH = {"n_agents": 2, "max_steps": 7}
ROLLOUTS = {"hidden": (8,), "rollout_steps": 5}
REPLAYS = ROLLOUTS | {"warmup_steps": 40, "minibatch_size": 16, "updates_per_step": 0.6, "buffer_size": 150}
POOL = {"self_play": "pool", "eval_every": 60, "eval_episodes": 2}
DUEL = POOL | {"sides": [["agents_0"], ["agents_1"]]}
TRIO = POOL | {"sides": [["agents_0"], ["agents_1", "agents_2"]], "env_args": {"n_agents": 3, "max_steps": 3}}
STATIC = [name for name, kind in ALGORITHMS.items() if not kind.models]


def small(algo):
    kind = ALGORITHMS[algo] if isinstance(algo, str) else algo
    return SMALL_DREAMS | {"rollout_steps": 2} if kind.models else REPLAYS if kind.replays else ROLLOUTS


@contextlib.contextmanager
def learner(how):
    """It yields `compile`. With "graphs", the learner is recorded as on a GPU; with "unlinked", nothing is."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("covey.api.choices.Choices.compiles", return_value=how != "eager"))
        if how == "graphs":
            stack.enter_context(mock.patch("covey.algos.compilation.has_kernels", return_value=False))
        if how == "unlinked":
            stack.enter_context(mock.patch.object(Compilation, "_may_capture", return_value=False))
        yield how != "eager" and "auto"


def train(how, env, algo, rounds=10, env_args=None, algo_args=None, around=None, **keywords):
    """On a compiled step, if `env` is a scenario. It gives the trainer. Each round runs within `around(trainer)`."""
    settings, real, trainers = small(algo) | (algo_args or {}), Trainer.advance, []
    if env not in (Counter, Gift):
        env = covey.make(env, ENVS, **{"compile": True} | (env_args or {}))

    def advance(trainer, intervals):
        trainers.append(trainer)
        with around(trainer) if around else contextlib.nullcontext():
            real(trainer, intervals)

    with learner(how) as compiled, mock.patch.object(Trainer, "advance", advance):
        keywords = {"steps": rounds * ENVS * settings["rollout_steps"], "num_envs": ENVS, "verbose": False} | keywords
        covey.train(env, algo, algo_args=settings, compile=compiled, **keywords)
    return trainers[-1]


def counts_of(how, env, algo, **keywords):
    """Of the last three rounds, which report their metrics."""
    found = []

    @contextlib.contextmanager
    def around(trainer):
        is_late = trainer.steps >= 7 * ENVS * trainer.collector.horizon
        with counting() if is_late else contextlib.nullcontext() as counts:
            yield
        found.extend([counts] * is_late)

    train(how, env, algo, around=around, **keywords)
    assert len(found) == 3
    return found


# Reads.


@pytest.mark.slow_after(3)
@pytest.mark.parametrize("algo", STATIC)
@pytest.mark.parametrize("how", ["eager", "graphs", "kernels"])
def test_a_round_reads_twice_whatever_its_length(algo, how):
    for length in (5, 15):
        found = counts_of(how, "navigation", algo, env_args=BUSY, algo_args={"rollout_steps": length})
        assert [each.reads for each in found] == [2, 2, 2]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["eager", "graphs", "kernels"])
@pytest.mark.parametrize(
    ("env", "algo", "keywords"),
    [
        ("simple_tag", "mappo", {"policies": {"adversaries": "random"}, "algo_args": {"memory": "gru"}}),
        ("navigation", "qmix", {"algo_args": {"memory": "gru", "sequence_length": 4}, "env_args": BUSY}),
        ("navigation", "matd3", {"algo_args": {"communication": "attention", "link_range": 0.5}, "env_args": SMOOTH}),
        ("navigation", "sac", {"connectors": [connectors.FrameStack(2), connectors.NormalizeRewards()]}),
    ],
)
def test_so_does_one_with_groups_memory_messages_or_connectors(env, algo, keywords, how):
    assert [each.reads for each in counts_of(how, env, algo, **keywords)] == [2, 2, 2]


def test_so_does_one_against_a_pool():
    assert [each.reads for each in counts_of("graphs", "navigation", "ppo", env_args=SMOOTH, **DUEL)] == [2, 2, 2]


def test_each_kind_of_read_is_counted():
    x, env = torch.ones(3), covey.make("simple", 2)
    with counting() as counts:
        x.numpy(), x.tolist(), x.nonzero(), x[x > 0], bool(x.any()), env._engine.take_events()
    assert (counts.reads, counts.launches) == (6, 2)


def test_an_env_that_steps_in_python_reads_at_each_step():
    assert all(each.reads > 5 for each in counts_of("eager", "navigation", "ppo", env_args={"compile": False}))


@pytest.mark.parametrize("how", ["graphs", pytest.param("kernels", marks=pytest.mark.slow)])
def test_no_python_runs_for_a_step_or_a_minibatch(how):
    def calls(length):
        found = []

        @contextlib.contextmanager
        def around(trainer):
            found.append([])
            sys.setprofile(lambda frame, event, _: event == "call" and found[-1].append(frame.f_code.co_name))
            yield
            sys.setprofile(None)

        options = {"rollout_steps": length, "minibatch_size": 6, "normalize_obs": False}
        train(how, "navigation", "ppo", 5, SMOOTH | {"max_steps": 500}, options, around)
        return found[-1]

    short, long = calls(4), calls(12)
    assert "loss" not in long
    assert len(long) <= len(short) + 20  # It would be thousands.


# Replays.


def contents(run):
    return {k: x for k, x in Run(run).read_checkpoint().items() if not re.search("seconds|/eager/|/retraces/", k)}


def assert_same(a, b):
    torch.testing.assert_close(contents(a), contents(b), atol=0, rtol=0)
    assert rows(a) == rows(b)


def stop_at(share):
    return [lambda row, _: row["steps"] >= share * 300]


SCHEDULE = [(0, 0.1), (300, 0.0)]
CASES = {
    "mappo": ("navigation", "mappo", {"env_args": BUSY, "algo_args": {"entropy_coef": SCHEDULE, "minibatch_size": 7}}),
    "qmix": ("navigation", "qmix", {"env_args": BUSY}),
    "masac": ("navigation", "masac", {"env_args": SMOOTH, "algo_args": {"target_entropy": SCHEDULE}}),
    "matd3": ("simple_speaker_listener", "matd3", {"env_args": {"max_steps": 7}}),
    "pg": ("navigation", "pg", {"env_args": SMOOTH}),
    "lstm": ("navigation", "ppo", {"env_args": BUSY, "algo_args": {"memory": "lstm", "memory_units": 4}}),
    "gru": ("navigation", "vdn", {"env_args": BUSY, "algo_args": {"memory": "gru", "sequence_length": 4}}),
    "messages": ("navigation", "ppo", {"env_args": SMOOTH, "algo_args": {"communication": "gnn", "link_range": 0.5}}),
    "opponent": ("simple_tag", "mappo", {"env_args": {"max_steps": 7}, "policies": {"adversaries": "random"}}),
    "pool": (
        "navigation",
        "mappo",
        TRIO | {"env_args": BUSY | {"max_steps": 3}, "algo_args": {"memory": "gru", "memory_units": 4}},
    ),
    "connectors": (
        "navigation",
        "dqn",
        {
            "env_args": BUSY,
            "connectors": [
                connectors.RewardApproach((4, 5)),
                connectors.Previous(),
                connectors.Flatten(),
                connectors.FrameStack(2),
                connectors.NormalizeRewards(),
            ],
        },
    ),
}


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("replayed", "run"), [("graphs", "eager"), ("kernels", "unlinked")])
def test_a_replayed_run_equals_one_in_python_bit_for_bit_and_resumes(case, replayed, run, tmp_path):
    env, algo, keywords = CASES[case]
    train(run, env, algo, out=tmp_path / "run", **keywords)
    compilation = train(replayed, env, algo, out=tmp_path / "replayed", **keywords).compilation
    assert_same(tmp_path / "run", tmp_path / "replayed")
    assert compilation.uncaptured.reasons == {}
    assert compilation.graphs["step"]
    assert any(graphs for label, graphs in compilation.graphs.items() if label.endswith("/update"))
    for callbacks in (stop_at(0.5), []):
        train(replayed, env, algo, out=tmp_path / "parts", callbacks=callbacks, **keywords)
    assert_same(tmp_path / "run", tmp_path / "parts")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "algo", "keywords", "captured"),
    [
        (Counter, "ppo", {}, ["acting", "storing", "agents/update"]),
        (Gift, "dqn", {}, ["acting", "storing", "replay"]),
        (Counter, "dreamer", {"rounds": 14}, ["acting", "agents/update"]),
        ("navigation", "happo", {"env_args": BUSY}, ["step", "agents/prepare", "agents/actor_0", "agents/critic"]),
        (Gift, "ppo", POOL, ["acting", "storing"]),
        ("navigation", "mappo", {"env_args": SMOOTH, "policies": {"agents_1": "heuristic"}}, ["agents/update"]),
        ("navigation", "ppo", TRIO | {"policies": {"agents_1": "heuristic"}}, ["agents_0/snapshot_1", "storing"]),
    ],
)
def test_the_static_parts_of_any_other_run_are_captured(env, algo, keywords, captured, tmp_path):
    train("eager", env, algo, out=tmp_path / "run", **keywords)
    compilation = train("graphs", env, algo, out=tmp_path / "replayed", **keywords).compilation
    assert_same(tmp_path / "run", tmp_path / "replayed")
    assert [label for label in captured if not compilation.graphs[label]] == []


WEIGHT = {"now": 0.0}


@dataclass(frozen=True, kw_only=True)
class Weighted(covey.PPO):
    def loss(self, nets, batch):
        return super().loss(nets, batch) | {"small_values": WEIGHT["now"] * nets.critic(batch).square()}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("weight", "said"),
    [
        (lambda steps: float(steps > 150), None),
        (lambda steps: steps / 300, "it reads a dict, which keeps changing"),
    ],
)
def test_a_loss_whose_state_changes_is_captured_anew_or_runs_in_python(weight, said, tmp_path, capsys):
    for how in ("eager", "graphs"):
        WEIGHT["now"] = 0.0
        callbacks = [lambda row, _: WEIGHT.update(now=weight(row["steps"]))]
        keywords = {"callbacks": callbacks, "out": tmp_path / how, "verbose": True}
        compilation = train(how, "navigation", Weighted, 12, SMOOTH, **keywords).compilation
    assert_same(tmp_path / "eager", tmp_path / "graphs")
    assert rows(tmp_path / "graphs")[-1]["agents/small_values"] > 0
    assert compilation.uncaptured.reasons.get("agents/loss") == said
    assert bool(compilation.graphs["agents/update"]) == (said is None)
    assert " ".join(capsys.readouterr().out.split()).count("Not captured") == (said is not None)


@pytest.mark.slow
@pytest.mark.parametrize("keeps_changing", [False, True])
def test_so_is_a_hook(keeps_changing):
    pay, found = {"now": 1.0}, []
    task = scenario(robots(2), reward=lambda world: pay["now"] * torch.ones(world.num_envs))

    def callback(row, _):
        found.append((pay["now"], row["return_mean"]))
        pay["now"] += keeps_changing or row["steps"] == 300

    options = {"max_steps": 1, "compile": "auto"}
    with mock.patch.dict("os.environ", COVEY_COMPILE="1"):
        trainer = train("graphs", task, "ppo", 6, options, {"rollout_steps": 25}, callbacks=[callback])
    assert [paid for paid, _ in found] == [mean for _, mean in found]
    assert found[-1][0] > 1
    assert bool(trainer.compilation.graphs["step"]) is not keeps_changing


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("how", ["graphs", "kernels"])
def test_the_update_follows_a_rollout_that_is_allocated_anew(how):
    """A term appears in mid-run, and so needs a column."""
    terms = {"wage": 1.0}

    class Earned(covey.PPO):
        def diagnostics(self, nets, batch):
            return {"reward": batch.reward}

    def callback(row, _):
        seen.append(row["agents/reward"])
        terms.update({"bonus": 100.0} if row["steps"] == 120 else {})

    task, seen = scenario(robots(2), reward=lambda w: {k: x * torch.ones(w.num_envs) for k, x in terms.items()}), []
    assert train(how, task, Earned, 8, callbacks=[callback]).compilation.graphs["agents/update"]
    assert seen == pytest.approx([1] * 4 + [101] * 4)


@pytest.mark.slow_after(1)
def test_code_that_is_first_met_in_diagnostics_has_no_side_effect_on_the_generator(monkeypatch):
    def diagnostics(self, nets, batch):
        return {"luck": torch.rand(batch.valid.shape, generator=nets.generator)}

    plain = train("graphs", "navigation", "ppo", 5, SMOOTH)
    monkeypatch.setattr(covey.PPO, "diagnostics", diagnostics)
    curious = train("graphs", "navigation", "ppo", 5, SMOOTH)
    assert curious.compilation.uncaptured.reasons == {}
    torch.testing.assert_close(curious.mapping.weights(), plain.mapping.weights(), atol=0, rtol=0)


@pytest.mark.parametrize("how", ["eager", "graphs"])
def test_explore_and_connectors_may_keep_what_they_are_shown(how):
    kept = []

    class Hoarding(covey.PPO):
        def explore(self, nets, actor, batch):
            kept.extend((each, each.clone()) for each in (batch.obs, batch.mask, batch.memory))
            return super().explore(nets, actor, batch)

    class Watching(covey.Connector):
        def to_policy(self, flow):
            kept.extend((each, each.clone()) for each in (flow.obs, flow.mask, flow.acting))

    train(how, "navigation", Hoarding, 3, BUSY, {"memory": "gru"}, connectors=[Watching()])
    assert len(kept) > 3 * 3 * 15
    assert all(torch.equal(*pair) for pair in kept)


def test_prepare_may_bootstrap_any_rows():
    class Optimist(covey.A2C):
        def prepare(self, nets, batch):
            every = batch.replace(truncated=batch.acting).with_advantages(lambda rows: rows.obs[..., 0], 0.5, 0.9)
            errors.append(every.advantage - (batch.reward + 0.5 * batch.next.obs[..., 0] - batch.obs[..., 0]))
            return super().prepare(nets, batch)

    errors = []
    train("eager", "navigation", Optimist, 2, SMOOTH | {"max_steps": 500})
    assert torch.stack(errors).abs().max() < 1e-6


def test_minibatches_of_many_sizes_are_no_obstacle():
    class Uneven(covey.PPO):
        def minibatches(self, nets, batch):
            for size in (30, 15, 10, 7):
                yield from batch.minibatches(size, nets.generator)

    assert train("graphs", "navigation", Uneven, 4, SMOOTH).compilation.uncaptured.reasons == {}


def test_a_prepare_with_side_effects_runs_between_the_graphs_and_may_keep_its_batches(capsys):
    kept = []

    class Keeping(covey.PPO):
        def prepare(self, nets, batch):
            kept.append((batch, batch.obs.clone()))
            return super().prepare(nets, batch)

    compilation = train("graphs", "navigation", Keeping, 6, SMOOTH, verbose=True).compilation
    assert len(kept) == 6
    assert all(torch.equal(batch.obs, obs) for batch, obs in kept)
    assert not torch.equal(kept[0][0].reward, kept[-1][0].reward)
    assert all(compilation.graphs[label] for label in ("step", "agents/loss", "agents/values"))
    assert "Not captured: agents/update, because it has a side effect on a list" in capsys.readouterr().out


def test_a_replay_that_differs_is_dropped_and_leaves_no_mark(tmp_path, monkeypatch):
    train("eager", "navigation", "sac", env_args=SMOOTH, out=tmp_path / "run")
    real = LaunchList._operator
    lossy = lambda self, entry: [] if entry.function is torch.ops.aten.tanh.default else real(self, entry)  # noqa: E731
    monkeypatch.setattr(LaunchList, "_operator", lossy)
    compilation = train("graphs", "navigation", "sac", env_args=SMOOTH, out=tmp_path / "spoiled").compilation
    assert compilation.uncaptured.reasons["agents/actor"] == "its first replay differed from running it"
    assert compilation.graphs["agents/critic"]  # It has no tanh.
    assert_same(tmp_path / "run", tmp_path / "spoiled")


@pytest.mark.parametrize("deterministic", [True, False])
def test_a_replayed_evaluation_equals_one_in_python(deterministic):
    options = {"memory": "gru", "memory_units": 4}
    policy = train("eager", "navigation", "ppo", 2, BUSY, options, connectors=[connectors.Previous()]).policy
    env = covey.make("navigation", ENVS, compile=True, **BUSY | {"max_steps": 20})
    expected = covey.evaluate(policy, env, episodes=20, deterministic=deterministic)
    with learner("graphs"), mock.patch.object(evaluation, "play_episodes", None), counting() as counts:
        assert covey.evaluate(policy, env, episodes=20, deterministic=deterministic) == expected
    assert counts.replayed > counts.launches / 2


# Faults.


def late(world):
    """``[env]``: true in env 2, from its 18th step on."""
    return (world.steps >= 18) & (world._engine.fields["env_id"] == 2)


def spoiled(value, world):
    return value.where(~late(world).view(-1, *[1] * (value.ndim - 1)), torch.nan)


def task_with(**hooks):
    ones = {"observe": lambda w: w.steps.float()[:, None, None].expand(-1, 2, 1), "reward": lambda w: w.steps.float()}
    return lambda: scenario(robots(2), **ones | hooks)


def lose_a_robot(world):
    world["agents"].pos = spoiled(world["agents"].pos, world)


class Stuck(covey.Connector):
    def to_policy(self, flow):
        flow.mask = (flow.obs < 18).expand(-1, -1, 9)


class Reckless(covey.PPO):
    def explore(self, nets, actor, batch):
        found = super().explore(nets, actor, batch)
        return found | {"action": [found["action"][0].masked_fill(batch.obs[..., 0] >= 18, 3)]}


class Overreaching(covey.PPO):
    def loss(self, nets, batch):
        index = (batch.obs >= 18).long()
        return super().loss(nets, batch) | {"picked": nets.critic(batch)[..., None].gather(2, index)[..., 0]}


class Diverging(covey.PPO):
    def loss(self, nets, batch):
        return super().loss(nets, batch) | {"root": (17.5 - batch.obs[..., 0] + 0 * nets.critic(batch)).sqrt()}


NOT_THREE = task_with(action_mask=lambda w: (torch.arange(9) != 3).expand(w.num_envs, 2, 9))
FAULTS = {
    "obs": (task_with(observe=lambda w: spoiled(w["agents"].pos, w)), {}, r"obs must be finite.* at \[2, 0, 0\]"),
    "illegal": (NOT_THREE, {"algo": Reckless}, "env 0, agent agents_0: action is choice 3, which is illegal"),
    "reward": (task_with(reward=lambda w: spoiled(w.steps.float(), w)), {}, r"reward must be finite.* at \[2, 0\]"),
    "last obs": (task_with(observe=lambda w: spoiled(w["agents"].pos, w)), {"limit": 18}, "of a truncated life"),
    "hook": (task_with(reward=lambda w: torch.ones(1)[late(w).long()]), {}, "index 1 is out of bounds"),
    "state": (task_with(after_step=lose_a_robot), {}, "env 2: the pos of agents_0 must be finite"),
    "empty mask": (task_with(), {"connectors": [Stuck()]}, "env 0, agent agents_0: action has no legal choice"),
    "loss": (task_with(), {"algo": Overreaching}, "index 1 is out of bounds"),
    "gradient": (task_with(), {"algo": Diverging}, r"the loss \(nan\) has no finite gradient"),
}


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_a_replayed_round_raises_eagers_error_and_reaches_no_checkpoint(fault, tmp_path):
    make, keywords, message = FAULTS[fault]
    keywords, messages = dict(keywords), set()
    algo, limit = keywords.pop("algo", "ppo"), keywords.pop("limit", 1000)
    for how, step in (("eager", False), ("eager", True), ("graphs", True), ("kernels", True)):
        options = {"max_steps": limit, "continuous_actions": False, "compile": step}
        saving = {"out": (out := tmp_path / f"{how} {step}"), "checkpoint_seconds": 0}
        with (
            mock.patch("covey.training.stagger.can_cut_short", return_value=False),
            pytest.raises((ValueError, IndexError, RuntimeError, FloatingPointError), match=message) as caught,
        ):
            train(how, make(), algo, 10, options, {"normalize_obs": False}, **saving, **keywords)
        messages.add((caught.type, str(caught.value)))
        saved = Run(out).read_checkpoint()
        assert saved["workers/0/counters"][0] == 15 * ENVS
        assert all(not each.isnan().any() for each in saved.values())
    assert len(messages) == 1


def test_nan_in_a_gradient_is_named_before_it_is_saved_by_a_replay_too(tmp_path):
    class Diverging(covey.DQN):
        def loss(self, nets, batch):
            return {"root": (0.5 - nets.progress + 0 * super().loss(nets, batch)["q_loss"]).sqrt()}

    with pytest.raises(FloatingPointError, match="no finite gradient"):
        train("graphs", "navigation", Diverging, env_args=BUSY, out=tmp_path, checkpoint_seconds=0)
    assert Run(tmp_path).read_checkpoint()["workers/0/counters"][0] == 150


@pytest.mark.slow
@pytest.mark.parametrize("keywords", [{}, DUEL])
def test_a_check_that_fails_only_in_the_replay_costs_nothing_but_time(keywords, tmp_path):
    """A hook leaves NaN behind as each episode ends. The restart clears it, so the public step has no quarrel."""

    def spoil(world):
        world["agents"].vel = world["agents"].vel.where((world.steps < 8)[:, None, None], torch.nan)

    for name, hooks in (("clean", {}), ("spoiled", {"after_step": spoil})):
        train("graphs", task_with(**hooks)(), "sac", env_args={"max_steps": 8}, out=tmp_path / name, **keywords)
    assert rows(tmp_path / "clean") == rows(tmp_path / "spoiled")


@pytest.mark.slow
def test_bench_shows_a_rounds_sections_reads_and_launches(capsys, monkeypatch):
    monkeypatch.delenv("COVEY_COMPILE")
    assert main(["bench", "simple", "--train", "--num-envs", "8", "--seconds", "0.05"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "A round makes 2 reads and" in shown
    assert all(name in shown for name in ("step", "agents/update", "Python between those"))
    assert sum(int(word[:-1]) for word in shown.split() if word.endswith("%")) == pytest.approx(100, abs=4)
    assert main(["bench", "simple", "--algo", "ppo"]) == 2
