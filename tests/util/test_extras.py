import os
import tomllib
from pathlib import Path

import pytest

from covey.util.extras import EXTRAS, needing

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


def test_a_message_names_the_packages_that_the_extra_would_install():
    declared = {name: tuple(packages) for name, packages in PROJECT["optional-dependencies"].items()}
    del declared["dev"], declared["docs"]
    assert {name: extra.packages for name, extra in EXTRAS.items()} == declared


@pytest.mark.parametrize(
    ("extra", "variable", "off"),
    [
        ("onnx", "ORT_DISABLE_TELEMETRY", "1"),
        ("ray", "RAY_USAGE_STATS_ENABLED", "0"),
        ("rllib", "RAY_USAGE_STATS_ENABLED", "0"),
        ("wandb", "WANDB_ERROR_REPORTING", "false"),
    ],
)
def test_telemetry_is_off_before_a_library_is_imported_unless_the_user_has_chosen(extra, variable, off, monkeypatch):
    monkeypatch.setenv(variable, "")  # So that it is put back.
    monkeypatch.delenv(variable)
    with needing(extra, ""):
        assert os.environ[variable] == off
    os.environ[variable] = "chosen"
    with needing(extra, ""):
        assert os.environ[variable] == "chosen"
