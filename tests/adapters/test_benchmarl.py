"""BenchMARL is not among the dev extra's packages: `make test-benchmarl` installs it, and runs these."""

import importlib
from pathlib import Path

import pytest

pytest.importorskip("benchmarl")


@pytest.mark.parametrize("options", [{}, {"continuous_actions": False, "shield": True}])
def test_benchmarl_improves_the_return(options, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")  # BenchMARL pickles the task's class by name.
    before, after = importlib.import_module("with_benchmarl").main(6, **options)
    assert after > before + 0.5
