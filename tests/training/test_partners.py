"""`policies` with a list: one partner is drawn for each episode, and plays it through."""

import json
import shlex
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import covey
from covey.cli.main import main
from covey.policy.facade import mapping_of
from covey.training.run import Run
from covey.training.storage import RolloutStorage
from covey.training.trainer import Trainer
from tests.support.conventions import Meeting, Walk, erratic, keeping, naming, untrained
from tests.support.runs import assert_same_run, in_this_process

GAME = "tests/support/conventions.py:Meeting"


def episodes_in(places, done):
    """From ``[time, env]`` twice: the places of each episode that has ended, as a tuple."""
    found = []
    for own, ends in zip(places.T, done.T, strict=True):
        found += [tuple(each.tolist()) for each in own.tensor_split(ends.nonzero()[:, 0] + 1)[:-1]]
    return found


def acted(policy, env, steps):
    """Its actions ``[time, env, agent]``, and where episodes ended."""
    step, found = env.reset(seed=0), []
    for _ in range(steps):
        step = env.step(action := policy(step, deterministic=False))
        found.append((action["agents"], step.done))
    return [torch.stack(each) for each in zip(*found, strict=True)]


@pytest.fixture(scope="module")
def learner():
    return keeping(0)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("how", ["eager", "graphs", "kernels"])
def test_in_training_each_episode_has_one_partner_who_starts_with_a_clear_memory(how):
    """What a partner sees does not depend on the learner, so it always takes one walk, which shows who played."""
    partners = [erratic(0), erratic(4), keeping(2)]
    walks = [tuple(acted(each, covey.make(Meeting, 1), 4)[0][:, 0, 1].tolist()) for each in partners]
    assert len({walk[0] for walk in walks}) == 3
    real, found = RolloutStorage.close, []

    def close(storage, steps, status):
        real(storage, steps, status)
        theirs = storage.batches(steps)["opponent/agents_1"]
        found.append([theirs.action[0][..., 0].clone(), (theirs.terminated | theirs.truncated)[..., 0].clone()])

    with (
        mock.patch.object(RolloutStorage, "close", close),
        mock.patch.object(Trainer, "advance", autospec=True, side_effect=Trainer.advance) as advance,
        mock.patch("covey.api.choices.Choices.compiles", return_value=how != "eager"),
        mock.patch("covey.algos.compilation.has_kernels", return_value=how == "kernels"),
    ):
        env, small = covey.make(Meeting, 64, ending=0.2, compile=how != "eager"), {"hidden": (8,), "rollout_steps": 7}
        covey.train(env, "ppo", steps=64 * 42, algo_args=small, policies={"agents_1": partners}, verbose=False)
    places, done = map(torch.cat, zip(*found, strict=True))
    played = [[walk[: len(each)] for walk in walks].index(each) for each in episodes_in(places, done)]
    shares = torch.tensor(played).bincount() / len(played)
    assert shares.tolist() == pytest.approx([1 / 3] * 3, abs=0.06)
    assert all(len(set(episodes_in(places[:, [env]], done[:, [env]]))) > 1 for env in range(64))
    compilation = advance.call_args.args[0].compilation
    assert len(compilation.kernels["act"]) == (how == "kernels")
    assert len(compilation.graphs["step"]) == (how != "eager")
    assert compilation.uncompiled.reasons == compilation.uncaptured.reasons == compilation.uncompiled.retraces == {}


@pytest.mark.slow
def test_a_random_partner_leaves_the_step_compiled(learner):
    with mock.patch.object(Trainer, "advance", autospec=True, side_effect=Trainer.advance) as advance:
        keywords = {"algo_args": {"hidden": (8,), "rollout_steps": 4}, "compile": True, "verbose": False}
        env = covey.make(Meeting, 16, compile=True)
        covey.train(env, "ppo", steps=256, policies={"agents_1": [learner, "random"]}, **keywords)
    compilation = advance.call_args.args[0].compilation
    assert len(compilation.kernels["act"]) == len(compilation.graphs["step"]) == 1


@pytest.mark.slow
def test_a_policy_learns_to_follow_whichever_partner_it_meets():
    """It can guess the first of four steps at best a third of the time, and then copy what it saw."""
    partners, small = [keeping(1), naming(2), "heuristic"], {"hidden": (32,), "rollout_steps": 8, "lr": 0.01}
    keywords = {"steps": 25_000, "num_envs": 64, "algo_args": small, "verbose": False}
    policy = covey.train(Meeting, "ppo", policies={"agents_1": partners}, **keywords)
    assert covey.evaluate(policy, episodes=600).return_mean == pytest.approx(3 + 1 / 3, abs=0.1)
    assert all(covey.evaluate(policy, policies={"agents_1": [each]}).return_mean >= 3 for each in partners)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=5), st.integers(0, 100))
def test_evaluation_draws_each_entry_equally_often(learner, places, seed):
    listed = {"agents_1": [naming(place) for place in places]}
    result = covey.evaluate(learner, episodes=1000, seed=seed, policies=listed, deterministic=True)
    assert set(result.returns) == {4.0 * (place == 0) for place in places}
    assert result.return_mean == pytest.approx(4 * places.count(0) / len(places), abs=0.25)


def test_a_groups_list_draws_one_partner_for_all_its_agents_and_each_agents_list_its_own():
    env, own = {"env_args": {"n_agents": 3}}, {"agents_1": "second", "agents_2": "third"}
    split = untrained(policies=own, connectors={"second": [Walk(1)], "third": [Walk(2)]}, **env)
    listed = [split, naming(3)]

    def pairs(policies):
        actions, _ = acted(untrained(policies=policies, **env), covey.make(Meeting, 64, n_agents=3), 4)
        assert (actions[..., 1:] == actions[0, :, 1:]).all()
        return {tuple(each) for each in actions[0, :, 1:].tolist()}

    assert pairs({"agents": listed, "agents_0": "own"}) == {(1, 2), (3, 3)}
    assert pairs({"agents_1": listed, "agents_2": listed}) == {(1, 2), (1, 3), (3, 2), (3, 3)}


@pytest.mark.parametrize("is_listed", [False, True])
def test_a_partner_whose_agents_have_their_own_weights_plays_a_seat_with_that_seats(tmp_path, is_listed):
    apart = untrained(algo_args={"share_weights": False}, env_args={"n_agents": 3})
    with torch.no_grad():
        for name, weight in mapping_of(apart).learning["agents"].actor.action.named_parameters():
            if name.endswith("bias"):
                weight[int(name.split(".")[1]) + 1] += 100
    policies = {"agents_2": [apart] if is_listed else apart}
    untrained(policies=policies, env_args={"n_agents": 3}, out=tmp_path)
    assert (acted(covey.load(tmp_path), covey.make(Meeting, 8, n_agents=3), 2)[0][..., 2] == 3).all()
    scores = covey.cross_play({"apart": apart, "one": naming(1)}, env_args={"tip": 1}, seats=["agents_0"]).scores
    assert scores == {("apart", "apart"): 4, ("apart", "one"): 8, ("one", "apart"): 4, ("one", "one"): 8}


def test_a_partner_is_kept_when_its_agent_begins_a_new_life_and_drawn_again_on_a_reset():
    policy = untrained(policies={"agents_1": [untrained(connectors=[Walk(0, 1)]), naming(3)]})
    step = (env := covey.make(Meeting, 64)).reset()
    step = env.step(first := policy(step))
    step["agents"].terminated = torch.ones_like(step["agents"].terminated)
    assert torch.equal(policy(step)["agents"][:, 1], first["agents"][:, 1])  # The walk starts again, at 0.
    step["agents"].terminated = ~step["agents"].terminated
    policy.reset(torch.arange(64) < 32)
    after, went_on = policy(step)["agents"][:, 1], first["agents"][:, 1].clamp(min=1)
    assert torch.equal(after[32:], went_on[32:])
    assert set(after[:32][first["agents"][:32, 1] == 3].tolist()) == {0, 3}


def test_a_script_sees_its_agents_alive_only_where_it_was_drawn(learner):
    seen = []

    def watching(frame):
        seen.append(frame.acting.sum().item())
        return torch.zeros(frame.acting.shape, dtype=torch.long)

    result = covey.evaluate(learner, episodes=50, policies={"agents_1": [watching, naming(1)]}, deterministic=True)
    assert seen == [result.returns.count(4.0)] * 4


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("algo", "compiled"), [("ppo", False), ("ppo", True), ("dqn", False)])
def test_a_run_holds_its_partners_and_resumes_in_the_middle_of_their_episodes(tmp_path, algo, compiled):
    keeping(1, out=tmp_path / "old", algo_args={"memory": "gru", "memory_units": 4})
    small = {"hidden": (8,), "rollout_steps": 3} | ({"warmup_steps": 24} if algo == "dqn" else {})
    partners = [tmp_path / "old", untrained(connectors=[Walk(1, 1)]), "random"]

    def train(name, **more):
        keywords = {"steps": 240, "num_envs": 8, "eval_every": 120, "eval_episodes": 8, "env_args": {"ending": 0.2}}
        keywords |= {"policies": {"agents_1": partners}, "compile": compiled, "verbose": False} | more
        return covey.train(Meeting, algo, algo_args=small, out=tmp_path / name, **keywords)

    whole = train("whole")
    with mock.patch.object(Trainer, "advance", stopping_at(72)), pytest.raises(KeyboardInterrupt):
        train("parts", checkpoint_seconds=0)
    assert Run(tmp_path / "parts").saved_steps() == 72
    train("parts")
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    with pytest.raises(ValueError, match="partner 2 of agents_1"):
        train("parts", policies={"agents_1": partners[:2]})
    (tmp_path / "old").rename(tmp_path / "gone")
    opened = covey.load(tmp_path / "whole", code={"Walk": Walk})
    assert covey.evaluate(opened, Meeting) == covey.evaluate(whole)


def stopping_at(steps, real=Trainer.advance):
    def advance(trainer, *arguments, **keywords):
        if trainer.steps >= steps:
            raise KeyboardInterrupt
        return real(trainer, *arguments, **keywords)

    return advance


def test_a_run_with_partners_can_be_a_partner_a_start_and_an_expert(learner):
    policy = keeping(2, policies={"agents_1": [learner, "random"]})
    actions, _ = acted(untrained(policies={"agents_1": [policy]}, init_from=policy), covey.make(Meeting, 8), 2)
    assert (actions == 2).all()  # It lends the policy that it learned, not its partners.
    clone = covey.imitate(Meeting, policy, steps=64, num_envs=4, verbose=False)
    assert [spec.partner for spec in mapping_of(clone).config.policies.values()][1:] == [
        ("agents_1", k) for k in (0, 1)
    ]
    assert policy.act(torch.zeros(200, 1, 2), group="agents_1").unique().tolist() == [0, 1, 2, 3]


def test_lists_come_from_the_command_line_and_from_a_study(tmp_path, capsys):
    keeping(1, out=(old := tmp_path / "ppo,seed=0"))
    (script := tmp_path / "mine.py").write_text("def stay(frame):\n    return frame.acting.long()\n")

    def listed(run):
        specs = json.loads((run / "config.json").read_text())["policies"].values()
        return [("run" if each["frozen"] else "script" if each["script"] else each["heuristic"]) for each in specs][1:]

    players = f"agents_1={old},random,heuristic,{script}:stay"
    line = ["train", GAME, "--policies", players, "--out", str(tmp_path / "new")]
    assert main(line + shlex.split("--steps 8 --num-envs 4 --episodes 2")) == 0
    assert listed(tmp_path / "new") == ["run", False, True, "script"]
    assert main(shlex.split(capsys.readouterr().out.rpartition("again with: covey")[2])) == 0

    study = {"env": GAME, "steps": 8, "num_envs": 4, "grid": {"seed": [0]}}
    study["policies"] = {"agents_1": [str(old), "random", f"{script}:stay"]}
    (tmp_path / "study.yaml").write_text(json.dumps(study))
    with mock.patch("covey.parallel.executors.processes", in_this_process):
        assert main(["sweep", str(tmp_path / "study.yaml"), "--out", str(tmp_path / "study")]) == 0
    (config,) = (tmp_path / "study").rglob("config.json")
    assert listed(config.parent) == ["run", False, "script"]


@pytest.mark.parametrize(
    ("listed", "error"),
    [([], "is empty"), (["fresh"], "no folder 'fresh'"), ([["random"]], "an opponent is"), ([3], "an opponent is")],
)
def test_a_list_holds_only_partners_that_do_not_learn(listed, error):
    with pytest.raises(ValueError, match=error):
        untrained(policies={"agents_1": listed})


def test_a_partner_that_cannot_play_there_is_refused_at_once(learner):
    with pytest.raises(ValueError, match="cannot play group"):
        untrained("navigation", policies={"agents_1": ["random", learner]})
    with pytest.raises(ValueError, match="heuristic"):
        untrained("gym:CartPole-v1", policies={"agent": ["heuristic"]})
    with pytest.raises(ValueError, match="nothing to train"):
        untrained(policies={"agents": ["random", learner]})
