import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from covey import evaluate, train
from covey.algos import ALGORITHMS
from covey.cli.main import main
from covey.training.run import Run
from covey.util import nested
from tests.api.test_interface import PINNED
from tests.support.envs import TAXI

REACH = Path(__file__).parents[2] / "examples" / "reach.py"
SMALL = "--steps 400 --num-envs 20 --episodes 3"


@pytest.fixture
def covey(capsys, tmp_path, monkeypatch):
    """Runs a command line in an empty folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")

    def run(line, code=0):
        assert main(shlex.split(line)) == code
        out, err = capsys.readouterr()
        return err if code else out

    return run


def test_train_shows_its_settings_and_scores_and_eval_opens_the_run(covey):
    shown = covey(
        "train navigation --steps 0.4k --num-envs 2e1 --episodes 3 --lr 0.01 --lr-decay FALSE "
        "--env-args n_agents=2 shared_rew=fAlse max_steps=7"
    )
    for expected in (
        "2 agents",
        "from its preset",
        "lr=0.01 ",
        "lr_decay=False",
        "400 steps",
        "trained",
        "random",
        "collision",
    ):
        assert expected in shown
    (run,) = Path("runs").iterdir()
    assert Run(run).config().env_args["shared_rew"] is False
    assert "return per agent" in covey(shown.splitlines()[-1].partition("covey ")[2])
    result = json.loads(covey(f"eval {run.as_posix()} --episodes 5 --json"))
    assert (result["episodes"], result["length_mean"], result["illegal_actions"]) == (5, 7, 0)
    assert json.loads(covey(f"eval {run.as_posix()} --json --env-args max_steps=3"))["length_mean"] == 3


def test_each_run_gets_a_new_folder_and_repeating_out_resumes(covey):
    covey(f"train navigation {SMALL}"), covey(f"train navigation {SMALL}")
    assert len(list(Path("runs").iterdir())) == 2
    assert "Saving to [red]x" in covey(f"train navigation {SMALL} --out '[red]x'")
    assert "Already finished" in covey(f"train navigation {SMALL} --out '[red]x'")
    assert "Resuming at 400 steps" in covey(f"train navigation {SMALL} --out '[red]x' --steps 800")


def test_opening_a_run_never_imports_the_code_that_it_names(covey):
    shutil.copy(REACH, "my task.py")
    covey(f"train 'my task.py:Reach' {SMALL} --out run --env-args n_agents=2 max_steps=6")
    Path("my task.py").write_text(REACH.read_text() + "\nopen('imported', 'w').close()\n")
    error = covey("eval run", code=2)
    assert not Path("imported").exists()
    assert json.loads(covey(error.rpartition(": covey ")[2] + " --json"))["length_mean"] == 6
    assert Path("imported").exists()


def test_the_line_that_supplies_the_users_env_works_from_another_folder(covey, monkeypatch):
    shutil.copy(REACH, "task.py")
    covey(f"train task.py:Reach {SMALL} --out runs/a --env-args max_steps=6")
    monkeypatch.chdir("runs")
    assert json.loads(covey(covey("eval a", code=2).rpartition(": covey ")[2] + " --json"))["length_mean"] == 6


def test_an_error_in_the_users_own_file_says_where(covey):
    Path("task.py").write_text(REACH.read_text().replace("Disc(0.1)", "Disc(-0.1)"))
    assert "task.py:" in covey("train task.py:Reach", code=2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian navigation", "Did you mean 'train'"),
        ("train", "required: ENV"),
        ("train navigaton", "Did you mean 'navigation'"),
        ("train navigation --step 5", "unknown flag '--step'. Did you mean '--steps'"),
        ("train navigation --steps lots", "steps must be a whole number, got 'lots'"),
        ("train navigation --steps -5", "steps must be at least 1"),
        ("train navigation --num-envs 0", "num_envs must be at least 1"),
        ("train navigation --share-weights perhaps", "true or false"),
        ("train navigation --env-args n_agents", "KEY=VALUE"),
        ("train navigation --env-args n_agents=500", "cannot place 1000 bodies"),
        ("train balance --env-args package_mass=-1", "package_mass must be above 0"),
        ("eval nowhere", "nowhere is not a run"),
        ("list nav", "unknown scenario or algorithm"),
        ("bench navigation --seconds 0", "seconds must be above 0"),
        ("bench navigation --train --algo-args lr", "--algo-args takes KEY=VALUE"),
    ],
)
def test_bad_input_is_one_line_and_exit_code_2_and_leaves_nothing_behind(covey, line, message):
    (error,) = covey(line, code=2).splitlines()
    assert message in error
    assert not list(Path().iterdir())


def test_list_shows_scenarios_algorithms_and_options(covey):
    assert {"navigation", "simple_spread", "balance", "ppo", "mappo"} <= set(covey("list").split())
    assert "package_mass" in covey("list balance")
    assert "gae_lambda" in covey("list ppo")


def test_the_help_of_train_fits_a_screen_and_list_has_every_other_flag(covey, capsys, monkeypatch):
    listed = " ".join(covey(f"list {name}") for name in ALGORITHMS)
    monkeypatch.setenv("COLUMNS", "80")
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    shown = capsys.readouterr().out
    assert len(shown.splitlines()) <= 32
    released = re.findall(r"^covey train (--.*)", PINNED.read_text(), re.M)
    assert len(released) > 80
    assert set(released) - set(re.findall(r"--[\w-]+", shown + listed)) == set()
    for flag in ("--lr FLOAT|SCHEDULE", "--hidden N,N,...", "--memory lstm|gru|mingru", "--self-play pool"):
        assert flag in covey("list ppo")
    assert "--buffer-size" not in covey("list ppo")


def test_bench_shows_where_the_time_goes(monkeypatch, covey):
    monkeypatch.setenv("COVEY_COMPILE", "0")  # A compiled step is one part.
    shown = covey("bench navigation --num-envs 200 --seconds 0.05")
    for expected in ("env-steps/s", "physics", "scenario: observe", "restarting envs"):
        assert expected in shown
    assert sum(int(word[:-1]) for word in shown.split() if word.endswith("%")) == pytest.approx(100, abs=5)


@pytest.mark.slow
@pytest.mark.posix
def test_a_process_that_is_interrupted_or_killed_resumes_to_the_same_weights(tmp_path):
    def start(name):
        line = "-m covey train navigation --steps 16k --num-envs 20 --rollout-steps 8"
        line += " --episodes 1 --checkpoint-seconds 0 --out"
        pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, *line.split(), tmp_path / name], **pipes)

    def finish(process):
        return process.communicate(timeout=120)[1], process.returncode

    metrics = tmp_path / "cut" / "metrics.jsonl"
    for rows, stop in [(10, signal.SIGKILL), (30, signal.SIGINT), (55, signal.SIGKILL)]:
        process = start("cut")
        while process.poll() is None and (not metrics.exists() or metrics.read_bytes().count(b"\n") < rows):
            time.sleep(0.005)
        process.send_signal(stop)
        error, code = finish(process)
        if stop == signal.SIGINT:
            assert (code, error) == (
                130,
                f"Stopped and saved at step {Run(metrics.parent).saved_steps():,}. "
                f"To resume, repeat the command with --out {metrics.parent}\n",
            )
        else:
            assert code == -signal.SIGKILL
    assert [finish(process) for process in [start("cut"), start("whole")]] == [("", 0)] * 2  # No CUDA warning either.
    cut, whole = (nested.under("policy", Run(tmp_path / name).read_checkpoint()) for name in ("cut", "whole"))
    torch.testing.assert_close(cut, whole, atol=0, rtol=0)


def test_other_libraries_envs_train_and_say_where_their_masks_are(covey):
    shown = covey(
        f"train gym:{TAXI} {SMALL} --out run --eval-every 200 --eval-episodes 2 --env-args is_rainy=TRUE max_steps=9"
    )
    assert "Action masks: agents from info.action_mask" in shown
    assert Run("run").config().env_args == {"is_rainy": True, "max_steps": 9}
    assert json.loads(covey("eval run --episodes 9 --json"))["illegal_actions"] == 0
    assert json.loads(covey("eval run --episodes 9 --json --no-mask"))["illegal_actions"] > 0
    assert "hidden from the policy" in covey(f"train gym:{TAXI} {SMALL} --no-mask --init-from run --algo a2c")
    assert "against random" in covey(f"train pettingzoo:classic/tictactoe-v3 {SMALL}")
    assert "no problems" in covey("check gym:CartPole-v1")


def test_eval_prints_the_line_that_supplies_the_users_code(covey):
    policy = train("gym:gymnasium:CartPole-v1", steps=50, encoder=torch.nn.Identity, out="run", verbose=False)
    error = covey("eval run", code=2)
    assert "--env gym:gymnasium:CartPole-v1 --code Identity=torch.nn.modules.linear:Identity" in error
    shown = json.loads(covey(error.rpartition(": covey ")[2] + " --json"))
    assert shown["return_mean"] == evaluate(policy, "gym:CartPole-v1").return_mean


def test_the_env_that_a_run_asks_for_is_named_from_the_current_folder(covey, monkeypatch):
    own = Path(shutil.copy(REACH, "mine.py")).resolve()
    covey(f"train mine.py:Reach {SMALL} --out run")
    monkeypatch.chdir("run")
    assert f"{own.as_posix()}:Reach" in covey("tournament . random", code=2)
    with pytest.raises(ValueError, match=re.escape(repr(f"{own}:Reach"))):
        evaluate(".")
