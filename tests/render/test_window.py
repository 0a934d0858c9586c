import os
import shutil
import subprocess
import sys

import pytest
import torch

import covey
from covey.api.keyboard import pressed
from covey.cli.main import main
from covey.render.window import Keys

# It plays for real, and prints the forces and the colour of the window under the first robot after each step.
SPY = """
import pygame
from covey.cli.main import main
from covey.sim.env import SimEnv

def step(env, actions, step=SimEnv.step):
    result = step(env, actions)
    color = pygame.display.get_surface().get_at((50, 50))[:3]
    print(env.world["agents"].force.flatten().int().tolist(), color, flush=True)
    return result

SimEnv.step = step
words = "play dropout --env-args n_agents=2 --size 100 --follow agents_0 --view -0.5 0.5 --steps 300"
raise SystemExit(main(words.split()))
"""


@pytest.fixture
def display():
    if not (shutil.which("Xvfb") and shutil.which("xdotool")):
        assert "COVEY_NEEDS_XVFB" not in os.environ
        pytest.skip("this needs Xvfb and xdotool")
    command = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-screen", "0", "200x200x24"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        yield {k: v for k, v in os.environ.items() if k != "SDL_VIDEODRIVER"} | {
            "DISPLAY": f":{server.stdout.readline().strip()}"
        }
        server.terminate()


@pytest.mark.slow
def test_real_keys_drive_the_chosen_robot_in_a_real_window(display):
    def xdotool(*words):
        subprocess.run(["xdotool", *words], env=display, check=True, timeout=30)

    with subprocess.Popen([sys.executable, "-c", SPY], env=display, stdout=subprocess.PIPE, text=True) as game:
        try:
            assert any(line.startswith("[0, 0, 0, 0] (0, 114, 178)") for line in game.stdout)
            xdotool("mousemove", "100", "100", "keydown", "Right")
            assert any(line.startswith("[1, 0, 0, 0]") for line in game.stdout)
            xdotool("keyup", "Right", "key", "Tab", "keydown", "s")
            assert any(line.startswith("[0, 0, 0, -1]") for line in game.stdout)
            xdotool("keyup", "s", "key", "Escape")
            assert len(game.stdout.readlines()) < 100
            assert game.wait(30) == 0
        finally:
            game.kill()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_without_a_display_play_says_so(monkeypatch, capsys):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    assert main(["play", "simple"]) == 2
    assert "there is no display" in capsys.readouterr().err


def action_for(name, keys, group="agents", **options):
    env = covey.make(name, **options)
    action = pressed(env, group, env.reset()[group], keys)
    return (
        {key: part[0, 0].tolist() for key, part in action.items()}
        if isinstance(action, dict)
        else action[0, 0].tolist()
    )


def test_keys_mean_what_suits_the_robot_and_never_break_a_mask():
    up_right = Keys(axes=(1, 1, 0), digit=2)
    assert action_for("give_way", up_right) == [0.5, 0.5]
    assert action_for("simple", up_right, continuous_actions=False) == 8
    assert action_for("simple_speaker_listener", up_right, "speaker") == [0, 0, 1]
    assert action_for("simple_reference", up_right, continuous_actions=False) == 82
    assert action_for("warehouse", up_right) == {"drive": torch.tensor([0.8, -3]).tolist(), "hand": 0}
    assert action_for("gym:CartPole-v1", up_right) == 1
