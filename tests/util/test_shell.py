import shlex
from pathlib import PureWindowsPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.util import shell


@pytest.mark.parametrize(
    ("word", "on_windows", "elsewhere"),
    [
        ("gym:CartPole-v1", "gym:CartPole-v1", "gym:CartPole-v1"),
        (r"runs\a", "runs/a", r"'runs\a'"),
        (r"A=C:\My code\a.py:A", '"A=C:/My code/a.py:A"', r"'A=C:\My code\a.py:A'"),
        ("R&D", '"R&D"', "'R&D'"),
        ("a,b", '"a,b"', "a,b"),  # PowerShell would make a list of it.
        ("", '""', "''"),
    ],
)
def test_a_word_is_spelled_for_the_systems_shells(word, on_windows, elsewhere, monkeypatch):
    for windows, expected in ((True, on_windows), (False, elsewhere)):
        monkeypatch.setattr(shell, "_WINDOWS", windows)
        assert shell.command_line("covey", word) == f"covey {expected}"


@given(st.lists(st.text("aé \\/.'&;(#", min_size=1).map(PureWindowsPath)))
def test_git_bash_reads_a_line_for_windows_as_the_same_paths(paths):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shell, "_WINDOWS", True)
        read = shlex.split(shell.command_line(*paths), comments=True)
    assert read == [path.as_posix() for path in paths]
