import base64
import contextlib
import csv
import html.parser
import io
import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import gymnasium
import numpy as np
import pytest
from markdown_it import MarkdownIt

import covey
from covey.api import plotting
from covey.experiments import curves, latex, tables
from covey.experiments.cells import Record
from covey.experiments.scores import Scores
from covey.policy.config import RunConfig
from covey.scenarios import BUILT_IN
from covey.training.run import Run

QUICK = {"steps": 40, "num_envs": 4, "env_args": {"max_steps": 5}, "verbose": False}
NASTY = "=<script>alert(1)</script> a|b *c* $x_1$ \\input{x} 50% & [l](u) _é\n"


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text, self.sources = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text.append(data)

    def plots(self):
        """The words in each."""
        found = [base64.b64decode(each.partition(",")[2]) for each in self.sources if each.startswith("data:image/svg")]
        return [[*ElementTree.fromstring(each).itertext()] for each in found]


def scored(folder, score, seed=0, env="simple", grid=None, **keywords):
    """A run that a sweep has given that score."""
    covey.train(env, out=folder, seed=seed, **QUICK | keywords)
    scores = Scores(figures={"return_mean": score}, returns=[score] * 200, contest=False, trial_return=score)
    run = Run(folder)
    Record(grid=grid or {}, steps=run.saved_steps(), planned=run.config().steps, scores=scores).write(run)


def test_the_tables_have_the_known_statistics_of_any_tree_of_runs(tmp_path):
    known = {("simple", "ppo"): [1, 2, 4, 100], ("simple", "a2c"): [0, 0, 3, 3]}
    known |= {("wheel", "ppo"): [-9, -9, -9, -9], ("wheel", "a2c"): [-10, -10, -10, -10]}
    for (env, algo), scores in known.items():
        for seed, score in enumerate(scores):
            scored(tmp_path / algo / "deep" / f"{env}{seed}", score, seed, env, algo=algo)
    shutil.copytree(tmp_path / "ppo/deep/simple3", tmp_path / "the copy")
    report = covey.report(tmp_path, out=tmp_path / "report", videos=0)
    assert {(row["env"], row["algo"]): (row["seeds"], row["iqm"]) for row in report.rows} == {
        ("simple", "ppo"): (4, 3),
        ("simple", "a2c"): (4, 1.5),
        ("wheel", "ppo"): (4, -9),
        ("wheel", "a2c"): (4, -10),
    }
    assert report.notes == [f"{tmp_path / 'the copy'} is left out: it repeats {tmp_path / 'ppo/deep/simple3'}"]
    _, overall, improvement = report.tables
    assert [(name, cell.split()[0]) for name, cell in overall.rows] == [
        ("a2c", "0.00"),
        ("ppo", "0.76"),
    ]  # (.04 + 3) / 4
    assert [(*row[:3], row[3].split()[0]) for row in improvement.rows] == [
        ("ppo", "a2c", "2", "0.88")
    ]  # (12/16 + 1) / 2

    saved = csv.DictReader(io.StringIO((tmp_path / "report/table.csv").read_text()))
    assert [float(row["iqm"]) for row in saved] == [row["iqm"] for row in report.rows]
    run = json.loads((tmp_path / "report/marl-eval.json").read_text())["covey"]["simple"]["ppo"]["seed_2"]
    last = json.loads((tmp_path / "ppo/deep/simple2/metrics.jsonl").read_text().splitlines()[-1])
    assert run["absolute_metrics"] == {"return": [4] * 200}
    assert run[f"step_{len(run) - 2}"] == {"step_count": 40, "return": [last["return_mean"]]}

    again = covey.report(tmp_path / "ppo", reference=tmp_path / "report/curves.json", videos=0)
    words = Page(again._repr_html_()).plots()[1]
    assert {"simple", "wheel", "ppo"} <= {*words}
    assert any(word.endswith("curves.json: a2c") for word in words)


class Seen(gymnasium.Env):
    """It pays the random number with which its episode began."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)
    draws = set()  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.draw = float(np.float32(self.np_random.random()))
        return np.float32([0]), {}

    def step(self, action):
        self.draws.add(self.draw)
        return np.float32([0]), self.draw, True, False, {"makespan": 2 * self.draw}


def test_scores_are_from_episodes_that_neither_trained_nor_chose_the_weights(tmp_path):
    covey.train(Seen, out=tmp_path / "run", steps=100, num_envs=5, eval_every=50, eval_episodes=30, verbose=False)
    with pytest.raises(ValueError, match=r"imported only if you name it: --code Seen="):
        covey.report(tmp_path)
    used, Seen.draws = Seen.draws, set()
    keywords = {"code": {"Seen": Seen}, "episodes": 25, "deterministic": True}
    for metric in ("return_mean", "eval/return_mean", "info/makespan"):
        (row,) = covey.report(tmp_path, metric=metric, **keywords).rows
        assert row["iqm"] == pytest.approx(np.mean([*Seen.draws]) * (2 if "makespan" in metric else 1))
    assert len(used) >= 100 + 30
    assert (len(Seen.draws), used & Seen.draws) == (25, set())
    with pytest.raises(ValueError, match="chose the best weights"):
        covey.report(tmp_path, metric="eval/best_return", **keywords)
    with pytest.raises(ValueError, match="Did you mean 'info/makespan'"):
        covey.report(tmp_path, metric="makespan", **keywords)


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"algo": "a2c"}, None),
        ({"algo_args": {"lr": 0.1}}, None),
        ({"steps": 80}, "unequal steps: 40 for ppo, steps=40; 80 for ppo, steps=80"),
        ({"preset": "none"}, "different presets: a tuned preset for ppo, preset=default; none for ppo, preset=none"),
        ({"algo": covey.PPO()}, "different presets"),
        ({"env_args": {"max_steps": 5, "continuous_actions": False}}, "different kinds of action: continuous for"),
        ({"connectors": [covey.connectors.RewardApproach((2, 3))]}, "different reward shaping"),
        ({"eval_every": 20, "eval_episodes": 1}, "their weights chosen differently"),
    ],
)
def test_an_advantage_on_one_side_is_pointed_out(keywords, expected, tmp_path):
    scored(tmp_path / "a", 1)
    scored(tmp_path / "b", 2, **keywords)
    report = covey.report(tmp_path, videos=0)
    assert len(report.rows) == 2
    unfair = [note for note in report.notes if "unfair" in note]
    assert [expected in note for note in unfair] == [True] if expected else unfair == []


def test_unfinished_and_damaged_runs_are_left_out_by_name_and_a_stale_score_is_not_used(tmp_path):
    scored(tmp_path / "longer", 1e6)
    covey.train("simple", out=tmp_path / "longer", **QUICK | {"steps": 80})
    covey.train("simple", out=tmp_path / "stopped", callbacks=[lambda *_: True], **QUICK | {"steps": 9000})
    (tmp_path / "damaged/checkpoints").mkdir(parents=True)
    (tmp_path / "damaged/config.json").write_text("{")
    report = covey.report(tmp_path, videos=0)
    assert [row["iqm"] < 0 for row in report.rows] == [True]
    assert "damaged is left out" in report.notes[0]
    assert re.search("stopped is left out: it has trained for only .* of its 9,000 steps", report.notes[1])


def test_a_run_that_is_given_more_steps_and_then_killed_keeps_no_score(tmp_path):
    scored(tmp_path / "run", 1)
    with pytest.raises(ZeroDivisionError):
        covey.train("simple", out=tmp_path / "run", callbacks=[lambda *_: 1 / 0], **QUICK | {"steps": 80})
    with pytest.raises(ValueError, match="only 40 of its 80 steps"):
        covey.report(tmp_path)


def test_seeds_are_pooled_wherever_they_come_from_but_cells_of_a_grid_and_other_tasks_are_not(tmp_path):
    scored(tmp_path / "swept", 1, 0, grid={"algo": "ppo"})
    scored(tmp_path / "by hand", 3, 1)
    assert [(row["seeds"], row["iqm"]) for row in covey.report(tmp_path).rows] == [(2, 2)]
    scored(tmp_path / "alias", 1, 0, grid={"algo": "ippo"})
    assert len(covey.report([tmp_path / "swept", tmp_path / "alias"]).rows) == 2
    for count, algo in ((2, "ppo"), (3, "a2c")):
        given = {"max_steps": 5, "n_agents": count}
        scored(tmp_path / "tasks" / algo, 1, 0, "wheel", {"env_args": {"max_steps": 5}}, algo=algo, env_args=given)
    assert len(covey.report(tmp_path / "tasks").tables) == 1  # They share no task, so there is nothing to compare.


def test_runs_that_differ_only_in_their_code_are_not_pooled(tmp_path):
    for version, score in (("before", 1), ("after", 5)):
        for seed in (0, 1):
            scored(tmp_path / version / str(seed), score + seed, seed)
    assert [(row["seeds"], row["iqm"]) for row in covey.report(tmp_path).rows] == [(2, 5.5), (2, 1.5)]


def test_names_stay_text_in_every_format(tmp_path):
    for i, name in enumerate((NASTY, "_plain")):
        scored(tmp_path / str(i), i, grid={"algo": name})
    covey.report(tmp_path, out=(out := tmp_path / "report"), videos=1)
    shown = NASTY.replace("\n", r"\n")
    page = Page((out / "report.html").read_text(encoding="utf-8"))
    assert shown in page.text
    assert "script" not in page.tags
    assert [each.partition(";")[0] for each in page.sources] == ["data:image/svg+xml"] * 2 + ["data:video/mp4"]
    assert all("_plain" in words and any("=<script>alert(1)" in word for word in words) for words in page.plots())
    rendered = Page(MarkdownIt("commonmark").enable("table").render((out / "table.md").read_text(encoding="utf-8")))
    assert {shown, "_plain"} <= {*rendered.text}
    assert rendered.tags == {"p", "table", "thead", "tbody", "tr", "th", "td"}
    assert [*csv.reader(io.StringIO((out / "table.csv").read_text(encoding="utf-8")))][1][0] == "'" + shown
    assert NASTY in json.loads((out / "marl-eval.json").read_text())["covey"]["simple"]
    assert r"50\% \& {[}l{]}(u) \_" in (out / "table.tex").read_text(encoding="utf-8")


def test_latex_has_no_command_or_special_character_of_a_names():
    text = latex.document([tables.Table("t", ["m", "x"], [[r"\input{x} $^~#", "-1 [-2, 0]"]])], [])
    assert r"{\textbackslash}input\{x\} \${\textasciicircum}{\textasciitilde}\# & $-1$ {\scriptsize$[-2, 0]$}" in text
    assert latex.text("λ=1 e\u0301 語") == r"\ensuremath{\lambda}=1 {\'e} {U+8A9E}"


def test_the_shipped_curves_cover_their_studies_and_stay_small():
    presets, algorithms = (curves.read(name)[1] for name in ("presets", "algorithms"))
    robots = BUILT_IN.keys() - {"connect_four"}  # Its return against itself is always 0.
    assert {(curve.env, curve.seeds) for curve in presets} == {(name, 3) for name in robots}
    assert len({(curve.env, curve.method) for curve in algorithms if curve.seeds == 5}) == 3 * 6
    assert sum(path.stat().st_size for path in curves.SHIPPED.iterdir()) < 150_000


def test_covey_curves_are_drawn_only_beside_the_same_task(covey_line):
    covey.train("balance", out="same", steps=400, num_envs=2, env_args={"max_steps": 100}, verbose=False)
    covey.train(
        "balance", out="other", steps=400, num_envs=2, env_args={"max_steps": 100, "n_agents": 4}, verbose=False
    )
    assert "The reference has no curve" in covey_line("report other --reference algorithms --videos 0 --episodes 2")
    covey_line("report same --reference algorithms presets --videos 0 --episodes 2 --out page")
    assert "covey's algorithms: qmix" in Page(Path("page/report.html").read_text(encoding="utf-8")).plots()[1]
    assert "or one of algorithms, benchmark_study, presets" in covey_line("report same --reference preset", code=2)


def test_a_notebook_shows_recordings_and_remembers_a_class_from_a_cell(tmp_path):
    @dataclass(kw_only=True)
    class Mine(BUILT_IN["simple"]):
        pay: object = None

        def reward(self, world):
            return world["agents"].pos[..., 0] * 0 + self.pay()

    policy = covey.train(Mine, **QUICK | {"env_args": {"max_steps": 5, "pay": lambda: 2}}, out=tmp_path / "run")
    assert covey.evaluate(policy, episodes=3).return_mean == 10
    with pytest.raises(ValueError, match="trained on your own code, so give it again"):
        covey.evaluate(tmp_path / "run")
    for suffix, tag in (("png", "img"), ("mp4", "video")):
        page = Page(covey.record(policy, out=(out := tmp_path / f"it.{suffix}"), steps=2, size=64)._repr_html_())
        assert (page.tags, base64.b64decode(page.sources[0].partition(",")[2])) == ({tag}, out.read_bytes())


@pytest.mark.parametrize("is_old", [True, False])
def test_an_old_runs_curve_leaves_out_the_rows_in_which_only_the_shortest_episodes_have_ended(is_old, tmp_path):
    with mock.patch("covey.policy.config.FORMAT", 2) if is_old else contextlib.nullcontext():
        scored(tmp_path, 0)
    logged = [(10, 1, 1.0), (20, 3, 1.0), (30, 4, 0.25), (40, 9, 0.5)]  # There are 4 envs.
    rows = [{"steps": steps, "episodes": ended, "return_mean": mean, "loss": mean} for steps, ended, mean in logged]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    covey.report(tmp_path, videos=0, out=tmp_path / "report")
    (curve,) = curves.read(tmp_path / "report" / "curves.json")[1]
    assert (curve.steps[0], curve.iqm[0], max(curve.iqm)) == ((30, 0.25, 0.5) if is_old else (10, 1, 1))
    for metric, first in (("return_mean", [30, 0.25] if is_old else [10, 1]), ("loss", [10, 1])):
        ((plotted,),) = plotting.experiments([tmp_path], "steps", metric).values()
        assert plotted[0].tolist() == first


def test_own_code_is_called_by_its_class_and_what_is_missing_is_said(covey_line):
    for folder in ("a", "b"):
        Path(folder).mkdir()
        shutil.copy(Path(__file__).parents[2] / "examples" / "reach.py", folder)
        Path(folder, "reach.py").write_text(Path(folder, "reach.py").read_text() + f"\nReach.name = {folder!r}\n")
        scored(Path("runs", folder), 1, env=f"{folder}/reach.py:Reach")
    assert "| Reach |" in str(covey.report("runs/a"))
    assert all(f"{folder}/reach.py" in str(covey.report("runs")) for folder in "ab")
    with pytest.warns(UserWarning, match="no video of Reach: .*--code Reach=a/reach.py:Reach"):
        covey.report("runs/a", out="page")
    covey.train("simple", out="plain", **QUICK)
    with pytest.warns(UserWarning, match="no curves.pdf, .* only if a run has eval_every"):
        covey.report("plain", out="page", metric="eval/return_mean", videos=0, episodes=2)


def test_a_seed_that_is_added_to_an_older_study_joins_its_method(tmp_path):
    def as_format_2(config):
        data = to_json(config) | {"format": 2}
        for spec in data["policies"].values():
            spec["raw_stacks"] = spec.pop("stack_scaling") == "cnn"
            del spec["conventions"], spec["origins"], spec["algo"]["image_axes"]
        return data

    to_json = RunConfig.to_json
    with mock.patch.object(RunConfig, "to_json", as_format_2):
        scored(tmp_path / "old", 1, seed=0)
    scored(tmp_path / "new", 2, seed=1)
    assert [row["seeds"] for row in covey.report(tmp_path, videos=0).rows] == [2]
