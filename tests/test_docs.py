"""The manual's examples run, and its tables and links keep up with the code."""

import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import covey
from covey.api.presets import PRESETS
from covey.cli.main import main
from covey.scenarios import BUILT_IN, FAMILIES
from covey.sim.settings import TeamSettings, WorldSettings
from covey.util import options
from tests.support.envs import TAXI
from tests.support.runs import in_this_process

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
MANUAL = Path(os.environ.get("COVEY_TEST_MANUAL", ROOT))  # tools/released_examples.py gives an earlier commit's.
WITH_EXAMPLES = [
    page
    for page in (MANUAL / "README.md", *sorted((MANUAL / "docs").rglob("*.md")))
    if re.search(r"^```(python|sh\n([^`\n]*\n)*covey )", page.read_text("utf-8"), re.M)
]


def long_enough(trainer, *, plots):
    """For one update; for a replay buffer to be learned from; or if the page `plots`, for an episode to end."""
    config = trainer.config
    episode = ((config.env_args.get("max_steps") or 100) + 1) * config.num_envs
    return trainer.steps >= min(config.steps, 1500 if config.algo.replays else episode if plots else 1)


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    """As written, except that training is cut short."""
    shutil.copytree(MANUAL / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    finished = functools.partial(long_enough, plots="covey plot" in page.read_text("utf-8"))
    monkeypatch.setattr("covey.training.trainer.Trainer.finished", property(finished))
    monkeypatch.setattr("covey.parallel.executors.processes", in_this_process)  # Others would not be cut short.
    for name, text in re.findall(r"^```yaml\n# (\w+\.yaml)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S):
        Path(name).write_text(text)
    names, examples = {"__name__": "__main__"}, 0
    text = page.read_text("utf-8").replace("Taxi-v4", TAXI)
    for language, source in re.findall(r"^```(python|sh)\n(.*?)^```", text, re.M | re.S):
        if language == "python":
            exec(compile(source, page, "exec"), names)
            examples += 1
        for line in re.findall(r"^covey (.*)", source, re.M) if language == "sh" else ():
            assert main(shlex.split(line, comments=True)) == 0, line
            examples += 1
    assert examples


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_pages_that_the_source_names_exist():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "src").rglob("*.py"))
    named = set(re.findall(r"docs/[\w-]+\.md", source))
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []


PARTS = [covey.Controls, covey.Radio, covey.Lidar, covey.Neighbors, covey.BirdsEye]
PARTS += [getattr(covey.dynamics, name) for name in covey.dynamics.__all__]


@pytest.mark.parametrize("kind", [WorldSettings, TeamSettings, *PARTS])
def test_the_manual_has_every_constant(kind):
    page = (ROOT / "docs" / ("robots.md" if kind in PARTS else "physics.md")).read_text("utf-8")
    assert [name for name in options.fields(kind) if not re.search(rf"[`( ]{name}[`=]", page)] == []


@pytest.mark.slow
def test_gradient_descent_makes_the_trick_shot():
    program = (
        "from trick_shot import solve; a, *_, z = solve(rounds=60, num_envs=3); print(a.min().item(), z.max().item())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT / "examples")
    first, last = map(float, printed.split())
    assert first > 0.2
    assert last < 0.06


def test_the_manual_names_the_scenarios_whose_best_preset_is_another():
    (line,) = re.findall(r'^\| `"best"` \|(.*)', (ROOT / "docs" / "training.md").read_text("utf-8"), re.M)
    assert re.findall(r"`(\w+)`", line) == [name for name, preset in PRESETS.items() if preset.best]


def test_the_gallery_shows_every_scenario_and_names_those_with_a_heuristic():
    gallery, heuristics = (ROOT / "docs" / "gallery.md").read_text("utf-8").split("## ")[:2]
    games = (ROOT / "docs" / "games.md").read_text("utf-8")
    assert set(re.findall(r"images/(\w+)\.png", gallery + games)) == {*BUILT_IN, *FAMILIES}
    assert set(re.findall(r"`(\w+)`", heuristics)) == {
        name for name, kind in BUILT_IN.items() if "heuristic" in vars(kind)
    }
    assert sum(image.stat().st_size for image in (ROOT / "docs" / "images").iterdir()) < 5e6


def test_the_unsolved_scenarios_are_those_that_the_table_of_presets_shows():
    benchmarks, readme = (ROOT / "docs" / "benchmarks.md").read_text("utf-8"), (ROOT / "README.md").read_text("utf-8")
    rows = re.findall(r"^\| (\w+) \| [\d.]+M \|.* (\d+)%, (\d+)%, (\d+)% \|", benchmarks, re.M)
    unsolved = [name for name, *successes in rows if sum(map(int, successes)) / 3 < 80]
    assert re.findall(r"`(\w+)`", re.search(r"No preset solves (.*?)\.", readme)[1]) == unsolved
    assert re.findall(r"`(\w+)`", re.search(r"\*\*Unsolved\*\*(.*?)\.", benchmarks)[1]) == unsolved
