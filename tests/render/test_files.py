import json

import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image

import covey
from covey.api.plotting import experiments
from covey.cli.main import main
from covey.render import plots


@pytest.fixture(autouse=True)
def _headless(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DISPLAY", raising=False)


def train(out, **keywords):
    return covey.train("simple", steps=600, num_envs=4, out=out, verbose=False, env_args={"max_steps": 10}, **keywords)


def test_every_format_shows_the_same_steps():
    for name in ("new folder/é 100%.mp4", "a.gif", "a.PNG"):
        covey.record("heuristic", "navigation", out=name, steps=9, size=128)
    last = np.array(Image.open("a.PNG")).astype(int)
    about, *frames = imageio_ffmpeg.read_frames("new folder/é 100%.mp4")
    assert (len(frames), about["fps"]) == (10, 20)
    with Image.open("a.gif") as gif:
        assert (gif.n_frames, gif.info["duration"]) == (10, 50)
        first = np.array(gif.convert("RGB"))
        gif.seek(9)
        ends = [np.array(gif.convert("RGB")), np.frombuffer(frames[-1], np.uint8).reshape(last.shape)]
    assert all(np.abs(end - last).mean() < np.abs(first - last).mean() / 2 for end in ends)


def test_a_failure_leaves_an_older_file_as_it_was(tmp_path):
    def faulty(step):
        raise ValueError("no")

    (tmp_path / "a.mp4").write_bytes(b"old")
    with pytest.raises(ValueError, match="no"):
        covey.record(faulty, "simple", out="a.mp4")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("a.mp4", b"old")]


def test_the_command_draws_a_run_an_env_a_grid_and_another_librarys_env():
    train("run")
    assert main(["render", "run", "--out", "run.png", "--steps", "5", "--num-envs", "4", "--size", "100"]) == 0
    assert main(["render", "balance", "--out", "env.png", "--view", "-2", "2", "-1", "1", "--policy", "heuristic"]) == 0
    assert main(["render", "gym:CartPole-v1", "--out", "gym.gif", "--steps", "3", "--size", "120"]) == 0
    assert [Image.open(name).size for name in ("run.png", "env.png", "gym.gif")] == [(208, 208), (512, 256), (120, 80)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("render simple --out a.avi", "ends in .gif or .mp4 or .png"),
        ("render simple", "--out"),
        ("render runs/gone --out a.png", "is not a run"),
        ("render simple --out a.png --policy heuristic", "Simple has no heuristic"),
        ("render simple --out a.png --view 1 2 3", "view must be"),
        ("train simple --video a.png", "ends in .gif or .mp4"),
        ("plot nowhere", "is not a run"),
    ],
)
def test_a_bad_command_says_why_and_writes_nothing(words, message, capsys, tmp_path):
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_runs_that_differ_only_in_their_seed_share_a_band(tmp_path, capsys):
    for name, seed, lr, level in (("a", 0, 0.1, 1), ("b", 1, 0.1, 4), ("c", 0, 0.2, 9)):
        train(f"runs/{name}", seed=seed, algo_args={"lr": lr})
        rows = [{"steps": s, "seconds": 0, "return_mean": level * s if s else None} for s in (0, 100 + seed, 600)]
        (tmp_path / "runs" / name / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (axes,) = plots.draw_curves(experiments(["runs"], "steps", "return_mean"), "x", "y", tmp_path / "a.svg").axes
    assert [line.get_label() for line in axes.lines] == ["lr=0.1 (2 seeds)", "lr=0.2"]
    np.testing.assert_allclose(axes.lines[0].get_ydata(), 2.5 * axes.lines[0].get_xdata())
    np.testing.assert_allclose(axes.collections[0].get_paths()[0].get_extents().intervaly, (101, 2400))

    assert main(["plot", "runs/a", "runs/b"]) == 0
    assert Image.open("curves.png").size == (960, 600)
    assert main(["plot", "runs", "--metric", "return"]) == 2
    assert "Did you mean 'return_mean'" in capsys.readouterr().err
