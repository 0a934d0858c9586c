"""Optional libraries: the command that installs one that is missing, and the switch that turns its telemetry off."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple


class Extra(NamedTuple):
    packages: tuple[str, ...]
    """As in pyproject.toml. A message must name these: the package called covey on PyPI is another project's."""
    modules: tuple[str, ...]
    no_telemetry: Mapping[str, str] = MappingProxyType({})
    """Environment variables, which are read as the library is imported. The user's own values stand."""


_RAY = {"RAY_USAGE_STATS_ENABLED": "0"}
EXTRAS = {
    "onnx": Extra(("onnx>=1.17", "onnxscript>=0.6.2"), ("onnx", "onnxscript"), {"ORT_DISABLE_TELEMETRY": "1"}),
    "optuna": Extra(("optuna>=4.0",), ("optuna",)),
    "pettingzoo": Extra(("pettingzoo>=1.28",), ("pettingzoo",)),
    "ray": Extra(("ray[train]>=2.61",), ("ray",), _RAY),
    "rllib": Extra(("ray[rllib]>=2.61",), ("ray", "tree", "lz4", "scipy", "ormsgpack"), _RAY),
    "sb3": Extra(("stable-baselines3>=2.7", "sb3-contrib>=2.7"), ("stable_baselines3",)),
    "torchrl": Extra(("torchrl>=0.11",), ("torchrl", "tensordict")),
    "vmas": Extra(("vmas>=1.5.2,<1.6",), ("vmas",)),
    "wandb": Extra(("wandb>=0.20",), ("wandb",), {"WANDB_ERROR_REPORTING": "false"}),
}


@contextlib.contextmanager
def needing(extra: str, what: str) -> Iterator[None]:
    """Around code that imports the libraries of that `extra`, on behalf of `what`."""
    packages, modules, no_telemetry = EXTRAS[extra]
    for name, value in no_telemetry.items():
        os.environ.setdefault(name, value)
    try:
        yield
    except ModuleNotFoundError as error:
        missing = (error.name or "").partition(".")[0]
        if missing not in modules or sys.modules.get(missing):
            raise
        quoted = " ".join(f'"{package}"' for package in packages)
        raise ValueError(f"{what} needs {missing}: pip install {quoted}") from None
